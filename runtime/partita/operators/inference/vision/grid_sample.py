"""Shape rule of GridSample."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.inference.registry import register_rule


@register_rule("GridSample", since=16)
def grid_sample(x: ValueInfo, grid: ValueInfo, **_: Any) -> Shape:
    return *x.dims[:2], *grid.dims[1:-1]
