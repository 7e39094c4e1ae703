"""The innermost loops of the GEMM, convolution, attention and RNN kernels. `base.py` defines the interface."""

from partita.utils.packages import import_submodules
from partita_cpu.kernels.microkernels.base import Microkernel
from partita_cpu.kernels.microkernels.floats import FLOAT32_MICROKERNEL

__all__ = ["FLOAT32_MICROKERNEL", "Microkernel"]

# Cached machine code contains registry indices, so the registration order must not depend on the importer.
import_submodules(__name__)
