"""Dtype and shape inference. `outputs.py` is the entry point; shape rules have one module per operator family."""

from partita.operators.inference.registry import SHAPE_RULES
from partita.utils.packages import import_submodules

import_submodules(__name__)

__all__ = ["SHAPE_RULES"]
