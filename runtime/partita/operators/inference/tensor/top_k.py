"""Shape rule of TopK."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo, get_scalar
from partita.operators.geometry import shape_ops
from partita.operators.inference.registry import register_rule


@register_rule("TopK", shape_inputs=[1])
def top_k(x: ValueInfo, k: Any, *, axis: int, **_: Any) -> list[Shape]:
    return [shape_ops.replace_axis(x.dims, axis, get_scalar(k))] * 2
