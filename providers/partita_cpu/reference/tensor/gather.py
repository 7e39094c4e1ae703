"""Operators that read their input at data-dependent indices."""

from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita.utils.signals import reraise_signal_exception
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_lengths

Index = tuple[np.ndarray, ...]


def _check_indices(indices: np.ndarray, size: int, axis: int) -> np.ndarray:
    if indices.dtype not in dtypes.INTEGERS:
        raise ValueError(f"indices has dtype {dtypes.get_name(indices.dtype)}; expected integers")
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for axis {axis} of size {size}")
    return indices


@register_kernel("Gather", quiet=True)
def gather(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    if indices.dtype.kind == "i" and indices.size:
        try:  # Fast path: NumPy checks the bounds of these indices itself.
            if x.ndim == 1 and axis == 0 and indices.ndim:
                return x[indices]
            if indices.size == 1 and 0 <= axis < x.ndim > 1:
                return x[(slice(None),) * axis + (indices.item(),) + (None,) * indices.ndim]
        except IndexError as error:
            reraise_signal_exception(error)
    axis = shape_ops.normalize_axis(axis, x.ndim)
    # The ellipsis makes a rank-0 result an array. Unlike `take`, this never copies all of `x`.
    index: Any = (*[slice(None)] * axis, _check_indices(indices, x.shape[axis], axis), ...)
    return x[index]


def create_element_index(x: np.ndarray, indices: np.ndarray, axis: int) -> Index:
    """Build the NumPy index of GatherElements: an open grid whose coordinate on `axis` is `indices`."""
    axis = shape_ops.normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[other] > x.shape[other] for other in range(x.ndim) if other != axis):
        raise ValueError(
            f"indices has shape {list(indices.shape)}; expected at most {list(x.shape)}, except on axis {axis}"
        )
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = _check_indices(indices, x.shape[axis], axis)
    return tuple(index)


def create_slice_index(x: np.ndarray, indices: np.ndarray, batch_dims: int = 0) -> Index:
    """Build the NumPy index into `x[None]` of GatherND: each row of `indices` selects a slice within its batch."""
    if not 0 <= batch_dims < indices.ndim or batch_dims + indices.shape[-1] > x.ndim:
        raise ValueError(
            f"indices has shape {list(indices.shape)}; expected a rank above batch_dims {batch_dims} "
            f"and a last size of at most {x.ndim - batch_dims}, for data of shape {list(x.shape)}"
        )
    if any(x.shape[axis] not in (1, indices.shape[axis]) for axis in range(batch_dims)):
        raise ValueError(
            f"indices has batch shape {list(indices.shape[:batch_dims])}; expected {list(x.shape[:batch_dims])}"
        )
    grid = np.indices(indices.shape[:-1], sparse=True)
    batches = [grid[axis] * (x.shape[axis] != 1) for axis in range(batch_dims)]
    columns = enumerate(np.moveaxis(indices, -1, 0), batch_dims)
    coordinates = [_check_indices(column, x.shape[axis], axis) for axis, column in columns]
    # The first coordinate indexes the added axis. It determines the result's shape even if the rows are empty.
    return np.zeros(indices.shape[:-1], np.intp), *batches, *coordinates


@register_kernel("GatherElements", since=11)
def gather_elements(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    return x[create_element_index(x, indices, axis)]


@register_kernel("GatherND", since=11)
def gather_nd(x: np.ndarray, indices: np.ndarray, *, batch_dims: int = 0) -> np.ndarray:
    return x[None][create_slice_index(x, indices, batch_dims)]


@register_kernel("ReverseSequence", since=10)
def reverse_sequence(x: np.ndarray, lengths: np.ndarray, *, batch_axis: int = 1, time_axis: int = 0) -> np.ndarray:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise ValueError(
            f"batch_axis is {batch_axis} and time_axis is {time_axis}; "
            f"expected the first two axes of the input, whose shape is {list(x.shape)}"
        )
    step_count, batch_size = x.shape[time_axis], x.shape[batch_axis]
    check_lengths("sequence_lens", lengths, batch_size, step_count)
    times, rows = np.arange(step_count)[:, None], np.arange(batch_size)
    sources = np.where(times < lengths, lengths - 1 - times, times)
    return x[rows[:, None], sources.T] if time_axis else x[sources, rows]
