"""The Reduce operators, ArgMax and ArgMin."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import multiply_dims
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Index, Scalar, apply_function, make_select
from partita_compiler.ir.tensors import Indices, Tensor, reduce_tensor
from partita_compiler.lowering.common import convert_dim_to_scalar, map_elements
from partita_compiler.lowering.math.elementwise import is_nan
from partita_compiler.lowering.registry import lowering

Axes = Sequence[int]


def reduce_mean(x: Tensor, axes: Axes) -> Tensor:
    count = convert_dim_to_scalar(multiply_dims(x.shape[axis] for axis in axes), x.dtype)
    return map_elements(lambda summed: summed / count, reduce_tensor("add", x, axes))


def square_elements(x: Tensor) -> Tensor:
    return map_elements(lambda value: value * value, x)


def _reduce_log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    def zero_if_infinite(maximum: Scalar) -> Scalar:
        return make_select(apply_function("abs", maximum) < np.inf, maximum, 0)

    maximum = map_elements(zero_if_infinite, reduce_tensor("max", x, axes))
    exponentials = map_elements(lambda value, shift: apply_function("exp", value - shift), x, maximum)
    summed = reduce_tensor("add", exponentials, axes)
    return map_elements(lambda value, shift: apply_function("log", value) + shift, summed, maximum)


def _register_reduction(op_type: str, function: Callable[[Tensor, Axes], Tensor], **traits: Any) -> None:
    @lowering(op_type, **traits)
    def lower_node(
        out: ValueInfo, x: Tensor, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        return function(x, shape_ops.get_reduced_axes(x.rank, axes, noop_with_empty_axes))


_register_reduction("ReduceSum", lambda x, axes: reduce_tensor("add", x, axes))
_register_reduction("ReduceProd", lambda x, axes: reduce_tensor("mul", x, axes))
_register_reduction("ReduceMax", lambda x, axes: reduce_tensor("max", x, axes))
_register_reduction("ReduceMin", lambda x, axes: reduce_tensor("min", x, axes))
_register_reduction("ReduceL1", lambda x, axes: reduce_tensor("add", map_elements("abs", x), axes))
_register_reduction("ReduceSumSquare", lambda x, axes: reduce_tensor("add", square_elements(x), axes))
_register_float_reduction = functools.partial(_register_reduction, unsupported_dtypes=dtypes.INTEGERS)
_register_float_reduction("ReduceMean", reduce_mean)
_register_float_reduction("ReduceL2", lambda x, a: map_elements("sqrt", reduce_tensor("add", square_elements(x), a)))
_register_float_reduction("ReduceLogSum", lambda x, axes: map_elements("log", reduce_tensor("add", x, axes)))
_register_float_reduction("ReduceLogSumExp", _reduce_log_sum_exp)


def find_extremum_index(function: str, x: Tensor, axis: int, select_last: bool) -> Tensor:
    if x.shape[axis] == 0:
        raise ValueError(f"axis {axis} of shape {list(x.shape)} is empty; expected at least one element")
    extremum = reduce_tensor(function, x, [axis])

    def select_candidate(indices: Indices) -> Scalar:
        value = x[indices]
        is_extremum = apply_function("eq", value, extremum.load_broadcast(indices, x.shape))
        is_candidate = apply_function("or", is_extremum, is_nan(value))
        return make_select(is_candidate, Index(indices[axis]), -1 if select_last else 2**62)

    return reduce_tensor("max" if select_last else "min", tensors.compute_tensor(x.shape, select_candidate), [axis])


@lowering("ArgMax")
def arg_max(out: ValueInfo, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return find_extremum_index("max", x, shape_ops.normalize_axis(axis, x.rank), bool(select_last_index))


@lowering("ArgMin")
def arg_min(out: ValueInfo, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return find_extremum_index("min", x, shape_ops.normalize_axis(axis, x.rank), bool(select_last_index))
