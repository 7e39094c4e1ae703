"""Shape rules of the reductions."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita.operators.inference.registry import register_rule

_REDUCING = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
"""


@register_rule(*_REDUCING.split(), shape_inputs=[1])
def reduce_axes(x: ValueInfo, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Shape:
    axes = shape_ops.get_reduced_axes(x.rank, axes, noop_with_empty_axes)
    return shape_ops.reduce_shape(x.dims, axes, keepdims)


@register_rule("ArgMax", "ArgMin")
def arg_min_max(x: ValueInfo, *, axis: int, keepdims: int, **_: Any) -> Shape:
    return shape_ops.reduce_shape(x.dims, [shape_ops.normalize_axis(axis, x.rank)], keepdims)
