"""Operators whose output size depends on the input values."""

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.tensor.gather import gather
from partita_cpu.reference.validation import check_rank


@register_kernel("Unique", since=11)
def unique(x: np.ndarray, *, sorted: int, axis: int | None = None) -> tuple[np.ndarray, ...]:
    if axis is None:
        x, axis = x.ravel(), 0
    axis = shape_ops.normalize_axis(axis, x.ndim)
    keys = x.astype(np.float32) if x.dtype in dtypes.FLOATS_16BIT else x
    if x.ndim > 1:  # NumPy cannot compare slices of strings, so replace each element by its sort rank.
        keys = np.unique(keys, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    inverse = inverse.ravel()
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), *(part.astype(np.int64) for part in (first, inverse, counts))


@register_kernel("NonZero", since=9)
def non_zero(x: np.ndarray) -> np.ndarray:
    # np.flatnonzero is many times faster than np.nonzero on several axes.
    flat = np.flatnonzero(x.astype(bool, copy=False))
    indices = np.empty((x.ndim, len(flat)), np.int64)
    indices[-1:] = flat
    for axis in range(x.ndim - 1, 0, -1):
        outer = np.floor_divide(indices[axis], x.shape[axis], out=indices[axis - 1])
        indices[axis] -= outer * x.shape[axis]
    return indices


@register_kernel("Compress", since=9)
def compress(x: np.ndarray, condition: np.ndarray, *, axis: int | None = None) -> np.ndarray:
    check_rank("condition", condition, 1)
    return gather(x.ravel() if axis is None else x, np.flatnonzero(condition), axis=axis or 0)
