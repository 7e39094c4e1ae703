"""Operators that write to a copy of their input at data-dependent indices."""

import operator
from collections.abc import Callable

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita_cpu.reference.precision import compute_in_float32
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.tensor.gather import Index, create_element_index, create_slice_index
from partita_cpu.reference.validation import check_range, check_shape, get_option


def _scatter_mean(result: np.ndarray, index: Index, updates: np.ndarray) -> None:
    """Average the updates with the original value. An integer mean rounds down."""
    counts = np.ones(result.shape, np.int64)
    np.add.at(counts, index, 1)
    is_integer = result.dtype in dtypes.INTEGERS
    sum_dtype = object if is_integer else np.float64  # So that the sum cannot overflow.
    sums = result.astype(sum_dtype)
    np.add.at(sums, index, updates.astype(sum_dtype))
    result[...] = sums // counts if is_integer else sums / counts


_SCATTER_FUNCTIONS: dict[str, Callable[..., None]] = {
    "none": operator.setitem,
    "add": np.add.at,
    "mul": np.multiply.at,
    "max": np.maximum.at,
    "min": np.minimum.at,
    "mean": _scatter_mean,
}


def _scatter_into_copy(x: np.ndarray, index: Index, updates: np.ndarray, reduction: str) -> np.ndarray:
    result = x.copy()
    get_option("reduction", reduction, _SCATTER_FUNCTIONS)(result, index, updates)
    return result


@register_kernel("Scatter", since=9, until=10)
@register_kernel("ScatterElements", since=11)
@compute_in_float32
def scatter_elements(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int, reduction: str = "none"
) -> np.ndarray:
    check_shape("updates", updates, *indices.shape)
    return _scatter_into_copy(x, create_element_index(x, indices, axis), updates, reduction)


@register_kernel("ScatterND", since=11)
@compute_in_float32
def scatter_nd(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, reduction: str = "none") -> np.ndarray:
    index = create_slice_index(x, indices)
    check_shape("updates", updates, *indices.shape[:-1], *x.shape[indices.shape[-1] :])
    return _scatter_into_copy(x[None], index, updates, reduction).reshape(x.shape)


@register_kernel("TensorScatter", since=24)
def tensor_scatter(
    cache: np.ndarray,
    update: np.ndarray,
    write_indices: np.ndarray | None = None,
    *,
    axis: int,
    mode: str,
) -> np.ndarray:
    is_circular = get_option("mode", mode, {"linear": False, "circular": True})
    axis = shape_ops.normalize_axis(axis, cache.ndim)
    if axis == 0:
        raise ValueError(f"axis is {axis}, the batch axis; expected another axis")
    capacity = cache.shape[axis]
    if update.ndim != cache.ndim or update.shape[axis] > capacity:
        raise ValueError(
            f"update has shape {list(update.shape)}; expected at most past_cache's shape {list(cache.shape)}"
        )
    count = update.shape[axis]
    check_shape("update", update, *cache.shape[:axis], count, *cache.shape[axis + 1 :])
    starts = np.zeros(len(cache), np.int64) if write_indices is None else write_indices
    check_shape("write_indices", starts, len(cache))
    if not is_circular:
        check_range("write_indices", starts, 0, capacity - count, IndexError)
    positions = (starts[:, None] + np.arange(count)) % max(capacity, 1)
    result = cache.copy()
    result.swapaxes(1, axis)[np.arange(len(cache))[:, None], positions] = update.swapaxes(1, axis)
    return result
