"""Lowerings of ONNX operators to the compiler's primitives, shared by all back ends."""

from partita.utils.packages import import_submodules
from partita_compiler.lowering.registry import LOWERINGS

import_submodules(__name__)

__all__ = ["LOWERINGS"]
