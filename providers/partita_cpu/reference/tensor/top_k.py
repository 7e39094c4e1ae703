"""TopK, by a stable sort or, for a small k, by partial selection."""

from typing import Any

import numpy as np

from partita.ir.value_info import get_scalar
from partita.operators.geometry import shape_ops
from partita_cpu.reference.precision import widen_array
from partita_cpu.reference.registry import register_kernel

_MAX_ITERATIVE_K = 8  # Up to this k, repeated argmax is faster than partitioning.
_MIN_SELECTION_ELEMENTS = 1024  # For fewer elements, a full sort is faster than selection.


def _sort_indices(keys: np.ndarray, largest: int) -> np.ndarray:
    """Argsort along the last axis. Ties are broken by the lower index, and NaN is largest."""
    if not largest:
        return np.argsort(keys, kind="stable")
    # Negating the keys would overflow integers.
    return keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]


def _select_by_repeated_extremum(rows: np.ndarray, count: int, largest: int) -> np.ndarray:
    """Find each row's top `count` indices by repeatedly replacing its extremum with a sentinel."""
    sentinel = -np.inf if largest else np.inf
    remaining, row_indices = rows.copy(), np.arange(len(rows))
    order, is_valid = np.empty((len(rows), count), np.intp), np.ones(len(rows), bool)
    for rank in range(count):
        order[:, rank] = indices = remaining.argmax(1) if largest else remaining.argmin(1)
        # The element may be a sentinel, and argmin treats NaN as the minimum.
        is_valid &= (
            remaining[row_indices, indices] != sentinel if largest else remaining[row_indices, indices] < sentinel
        )
        remaining[row_indices, indices] = sentinel
    if not is_valid.all():
        order[~is_valid] = _sort_indices(rows[~is_valid], largest)[:, :count]
    return order


def _select_top_indices(rows: np.ndarray, count: int, largest: int) -> np.ndarray:
    """Find each row's top `count` indices. Only a row with a tie at the threshold is fully sorted."""
    if count <= _MAX_ITERATIVE_K and rows.dtype.kind == "f":
        return _select_by_repeated_extremum(rows, count, largest)
    size = rows.shape[1]
    kth_index = size - count if largest else count - 1
    threshold = np.partition(rows, kth_index)[:, kth_index, None]
    is_selected = ~(rows < threshold) if largest else rows <= threshold
    is_tied = is_selected.sum(1, np.int32) != count
    is_selected[is_tied] = np.arange(size) < count  # Placeholders, so that every row selects `count` elements.
    flat = np.flatnonzero(is_selected).reshape(-1, count)
    order = np.take_along_axis(flat % size, _sort_indices(rows.take(flat), largest), 1)
    order[is_tied] = _sort_indices(rows[is_tied], largest)[:, :count]
    return order


@register_kernel("TopK")
def top_k(x: np.ndarray, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[np.ndarray, np.ndarray]:
    axis, count = shape_ops.normalize_axis(axis, x.ndim), int(get_scalar(k))
    size = x.shape[axis]
    if not 0 <= count <= size:
        raise ValueError(f"k is {count}; expected a value in [0, {size}], the size of axis {axis}")
    keys = np.moveaxis(widen_array(x), axis, -1)
    if count and size >= 4 * count and keys.size >= _MIN_SELECTION_ELEMENTS:
        order = _select_top_indices(keys.reshape(-1, size), count, largest).reshape(*keys.shape[:-1], count)
    else:
        order = _sort_indices(keys, largest)[..., :count]
    indices = np.moveaxis(order, -1, axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices
