"""Reductions along axes, and ArgMax and ArgMin."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita_cpu.reference.precision import compute_in_float32, get_highest_value, get_lowest_value, widen_array
from partita_cpu.reference.registry import register_kernel

Axes = tuple[int, ...]
Reduction = Callable[[np.ndarray, Axes], np.ndarray]


def _register_reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    """Register a function that reduces the given axes to size 1."""

    def register_reduction(reduce: Reduction) -> Reduction:
        @register_kernel(op_type)
        @compute_in_float32
        def run_kernel(x: np.ndarray, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> np.ndarray:
            axes = tuple(shape_ops.get_reduced_axes(x.ndim, axes, noop_with_empty_axes))
            result = np.asarray(reduce(x, axes))
            return result if keepdims else result.squeeze(axes)

        return reduce

    return register_reduction


def _convert_to_float(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) if x.dtype in dtypes.INTEGERS else x


@_register_reduction("ReduceSum")
def reduce_sum(x: np.ndarray, axes: Axes) -> np.ndarray:
    # NumPy sums pairwise only along contiguous memory; otherwise float32 rounding errors would accumulate.
    is_pairwise = x.flags.c_contiguous and sorted(axes) == list(range(x.ndim - len(axes), x.ndim))
    if x.dtype == dtypes.FLOAT32 and not is_pairwise:
        return x.sum(axes, np.float64, keepdims=True).astype(x.dtype)
    return x.sum(axes, keepdims=True)


@_register_reduction("ReduceMean")
def reduce_mean(x: np.ndarray, axes: Axes) -> np.ndarray:
    count = math.prod(x.shape[axis] for axis in axes)
    sums = reduce_sum(x, axes)
    if x.dtype in dtypes.INTEGERS:
        return (sums - np.fmod(sums, count)) // count
    return sums / count


@_register_reduction("ReduceProd")
def reduce_prod(x: np.ndarray, axes: Axes) -> np.ndarray:
    return x.prod(axes, keepdims=True)


@_register_reduction("ReduceMax")
def reduce_max(x: np.ndarray, axes: Axes) -> np.ndarray:
    return x.max(axes, keepdims=True, initial=get_lowest_value(x.dtype))


@_register_reduction("ReduceMin")
def reduce_min(x: np.ndarray, axes: Axes) -> np.ndarray:
    return x.min(axes, keepdims=True, initial=get_highest_value(x.dtype))


@_register_reduction("ReduceSumSquare")
def reduce_sum_square(x: np.ndarray, axes: Axes) -> np.ndarray:
    return reduce_sum(x * x, axes)


@_register_reduction("ReduceL1")
def reduce_l1(x: np.ndarray, axes: Axes) -> np.ndarray:
    return reduce_sum(np.abs(x), axes)


@_register_reduction("ReduceL2")
def reduce_l2(x: np.ndarray, axes: Axes) -> np.ndarray:
    return np.sqrt(reduce_sum_square(_convert_to_float(x), axes))


@_register_reduction("ReduceLogSum")
def reduce_log_sum(x: np.ndarray, axes: Axes) -> np.ndarray:
    return np.log(reduce_sum(_convert_to_float(x), axes))


@_register_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: np.ndarray, axes: Axes) -> np.ndarray:
    x = _convert_to_float(x)
    maximum = reduce_max(x, axes)
    shift = np.where(np.isfinite(maximum), maximum, 0)
    return shift + reduce_log_sum(np.exp(x - shift), axes)


def _create_arg_reduction(find_index: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def run_kernel(x: np.ndarray, *, axis: int, keepdims: int, select_last_index: int = 0) -> np.ndarray:
        axis = shape_ops.normalize_axis(axis, x.ndim)
        keys = widen_array(np.flip(x, axis) if select_last_index else x)
        indices = find_index(keys, axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - indices if select_last_index else indices, np.int64)

    return run_kernel


register_kernel("ArgMax")(_create_arg_reduction(np.argmax))
register_kernel("ArgMin")(_create_arg_reduction(np.argmin))
