"""Shape rules of the gather operators."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita.operators.inference.registry import register_rule


@register_rule("Gather")
def gather(x: ValueInfo, indices: ValueInfo, *, axis: int) -> Shape:
    return shape_ops.replace_axis(x.dims, axis, *indices.dims)


@register_rule("GatherElements")
def gather_elements(x: ValueInfo, indices: ValueInfo, **_: Any) -> Shape:
    return indices.dims


@register_rule("GatherND")
def gather_nd(x: ValueInfo, indices: ValueInfo, *, batch_dims: int = 0) -> Shape:
    return (*indices.dims[:-1], *x.dims[batch_dims + int(indices.dims[-1]) :])
