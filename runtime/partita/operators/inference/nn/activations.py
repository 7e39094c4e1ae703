"""Shape rule of Dropout. The activations share the shape-preserving rule in `math/elementwise.py`."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.inference.registry import register_rule


@register_rule("Dropout")
def dropout(x: ValueInfo, *_: ValueInfo | None, **__: Any) -> list[Shape]:
    return [x.dims, x.dims]
