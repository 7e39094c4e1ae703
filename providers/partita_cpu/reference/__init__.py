"""NumPy kernels, one module per operator family. They define the expected results of every other provider."""

from partita.utils.packages import import_submodules
from partita_cpu.reference.registry import KERNELS

import_submodules(__name__)

__all__ = ["KERNELS"]
