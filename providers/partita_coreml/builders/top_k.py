"""TopK."""

from typing import Any

from partita.ir.value_info import get_scalar
from partita.operators.geometry.shape_ops import normalize_axis
from partita_coreml.builders.interface import builder
from partita_coreml.mil import Mil, Var


@builder("TopK", outputs=2)
def top_k(mil: Mil, x: Var, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> Var:
    return mil.topk(x, k=int(get_scalar(k)), axis=normalize_axis(axis, x.rank), ascending=not largest)
