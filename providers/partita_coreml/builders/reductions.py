"""The Reduce operators, ArgMax and ArgMin."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from partita.operators.geometry import shape_ops
from partita.operators.geometry.shape_ops import normalize_axis
from partita_coreml.builders.interface import builder
from partita_coreml.mil import Mil, Var
from partita_coreml.tensor_types import ALL_DTYPES, FLOATS, NUMERIC_DTYPES

Reduction = Callable[[Mil, Var, Sequence[int]], Var]


def reduce_axes(mil: Mil, kind: str, x: Var, axes: Sequence[int]) -> Var:
    """Apply MIL's `reduce_<kind>` with keep_dims. Return `x` if `axes` is empty."""
    return getattr(mil, f"reduce_{kind}")(x, axes=list(axes), keep_dims=True) if axes else x


def _create_reduction(kind: str) -> Reduction:
    return lambda mil, x, axes: reduce_axes(mil, kind, mil.cast_to_numeric(x), axes)


def reduce_l1(mil: Mil, x: Var, axes: Sequence[int]) -> Var:
    return reduce_axes(mil, "sum", mil.abs(x), axes)


def reduce_sum_square(mil: Mil, x: Var, axes: Sequence[int]) -> Var:
    return reduce_axes(mil, "sum", mil.mul(x, x), axes)


def reduce_l2(mil: Mil, x: Var, axes: Sequence[int]) -> Var:
    return mil.sqrt(reduce_sum_square(mil, x, axes))


def _reduce_log_sum(mil: Mil, x: Var, axes: Sequence[int]) -> Var:
    return mil.log(reduce_axes(mil, "sum", x, axes))


def _reduce_log_sum_exp(mil: Mil, x: Var, axes: Sequence[int]) -> Var:
    maximum = reduce_axes(mil, "max", x, axes)
    shift = mil.select(mil.less(mil.abs(maximum), np.inf), maximum, 0)  # inf - inf is NaN.
    return mil.add(_reduce_log_sum(mil, mil.exp(mil.sub(x, shift)), axes), shift)


def _register_reduction(op_type: str, reduction: Reduction, dtypes: tuple[np.dtype, ...] = FLOATS) -> None:
    @builder(op_type, dtypes=dtypes)
    def build_node(mil: Mil, x: Var, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Var:
        return reduction(mil, x, shape_ops.get_reduced_axes(x.rank, axes, noop_with_empty_axes))


_register_reduction("ReduceSum", _create_reduction("sum"), NUMERIC_DTYPES)
_register_reduction("ReduceMax", _create_reduction("max"), ALL_DTYPES)
_register_reduction("ReduceMin", _create_reduction("min"), ALL_DTYPES)
_register_reduction("ReduceMean", _create_reduction("mean"))
_register_reduction("ReduceProd", _create_reduction("prod"))
_register_reduction("ReduceL1", reduce_l1)
_register_reduction("ReduceL2", reduce_l2)
_register_reduction("ReduceSumSquare", reduce_sum_square)
_register_reduction("ReduceLogSum", _reduce_log_sum)
_register_reduction("ReduceLogSumExp", _reduce_log_sum_exp)


ARG_REDUCTIONS = {"ArgMax": "reduce_argmax", "ArgMin": "reduce_argmin"}


def _register_arg_reduction(op_type: str, operation: str) -> None:
    @builder(op_type, dtypes=NUMERIC_DTYPES)
    def build_node(mil: Mil, x: Var, *, axis: int, keepdims: int, select_last_index: int = 0) -> Var:
        axis = normalize_axis(axis, x.rank)
        source = mil.reverse(x, axes=[axis]) if select_last_index else x
        indices = getattr(mil, operation)(source, axis=axis, keep_dims=bool(keepdims) or x.rank == 1)
        return mil.sub(x.shape[axis] - 1, indices) if select_last_index else indices


for _item in ARG_REDUCTIONS.items():
    _register_arg_reduction(*_item)
