"""Gather operators. Core ML does not check index bounds; `runtime/ranges.py` does so before each prediction."""

import math

import numpy as np

from partita.operators.geometry.shape_ops import normalize_axis
from partita_coreml.builders.interface import builder
from partita_coreml.mil import Mil, Var
from partita_coreml.tensor_types import ALL_DTYPES


def _normalize_indices(mil: Mil, indices: Var, sizes: int | np.ndarray) -> Var:
    """Make negative indices non-negative, because Core ML versions interpret them differently."""
    if indices.val is not None:
        return mil.add_constant(np.where(indices.val < 0, indices.val + sizes, indices.val))
    return mil.select(mil.less(indices, 0), mil.add(indices, sizes), indices)


@builder("Gather", dtypes=ALL_DTYPES)
def gather(mil: Mil, x: Var, indices: Var, *, axis: int) -> Var:
    axis = normalize_axis(axis, x.rank)
    positions = _normalize_indices(mil, indices, x.shape[axis])
    return mil.gather(mil.cast_to_numeric(x), indices=positions, axis=axis)


@builder("GatherElements", since=11, dtypes=ALL_DTYPES)
def gather_elements(mil: Mil, x: Var, indices: Var, *, axis: int) -> Var:
    axis = normalize_axis(axis, x.rank)
    sizes = [*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]]
    cropped = mil.slice_by_sizes(mil.cast_to_numeric(x), [0] * x.rank, sizes)
    positions = _normalize_indices(mil, indices, x.shape[axis])
    return mil.gather_along_axis(cropped, indices=positions, axis=axis)


@builder("GatherND", since=11, dtypes=ALL_DTYPES)
def gather_nd(mil: Mil, x: Var, indices: Var, *, batch_dims: int = 0) -> Var:
    """Reshape `x` to a matrix and gather its rows."""
    index_count, batches = indices.shape[-1], math.prod(x.shape[:batch_dims])
    sizes = np.array(x.shape[batch_dims : batch_dims + index_count])
    count = int(sizes.prod())
    positions = _normalize_indices(mil, mil.reshape(indices, (batches, -1, index_count)), sizes)
    strides, starts = count // sizes.cumprod(), np.arange(batches)[:, None] * count
    if positions.val is None:
        rows = mil.add(mil.reduce_sum(mil.mul(positions, strides), axes=[2], keep_dims=False), starts)
    else:
        rows = positions.val @ strides + starts
    return mil.gather(mil.reshape(mil.cast_to_numeric(x), (batches * count, -1)), indices=rows, axis=0)
