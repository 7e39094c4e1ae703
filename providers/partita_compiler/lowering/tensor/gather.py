"""Gather operators and ReverseSequence: loads at data-dependent indices."""

from typing import Any

from partita.ir import dtypes
from partita.ir.dims import guard_equal
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir import scalars
from partita_compiler.ir.scalars import IndirectIndex, Scalar
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor, replace_indices
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_index, check_length, load_with_bounds_check

_GATHER_TRAITS: dict[str, Any] = {
    "is_data_movement": True,
    "predicate": lambda node: node.reads[-1].dtype in (dtypes.INT32, dtypes.INT64),
    "limits": "int32 or int64 indices",
}


@lowering("Gather", **_GATHER_TRAITS)
def gather(out: ValueInfo, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = shape_ops.normalize_axis(axis, x.rank)
    end = axis + indices.rank
    return compute_tensor(
        out.dims,
        lambda i: load_with_bounds_check(x, [*i[:axis], check_index(indices[i[axis:end]], x.shape[axis]), *i[end:]]),
    )


def check_indices_shape(x: Tensor, indices: Tensor, axis: int) -> None:
    pairs = enumerate(zip(indices.shape, x.shape, strict=True))
    if any(other != axis and index_size > size for other, (index_size, size) in pairs):
        raise ValueError(
            f"indices has shape {list(indices.shape)}; expected at most {list(x.shape)} except on axis {axis}"
        )


@lowering("GatherElements", **_GATHER_TRAITS)
def gather_elements(out: ValueInfo, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = shape_ops.normalize_axis(axis, x.rank)
    check_indices_shape(x, indices, axis)
    return compute_tensor(
        out.dims,
        lambda i: load_with_bounds_check(x, replace_indices(i, [axis], [check_index(indices[i], x.shape[axis])])),
    )


@lowering("GatherND", **_GATHER_TRAITS)
def gather_nd(out: ValueInfo, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    outer_rank, index_count = indices.rank - 1, int(indices.shape[-1])
    if not 0 <= batch_dims <= outer_rank or not all(map(guard_equal, x.shape[:batch_dims], indices.shape)):
        raise ValueError(f"batch_dims is {batch_dims}; expected common leading axes of {x.shape} and {indices.shape}")

    def load_element(i: Indices) -> Scalar:
        data_indices = [check_index(indices[[*i[:outer_rank], k]], x.shape[batch_dims + k]) for k in range(index_count)]
        return load_with_bounds_check(x, [*i[:batch_dims], *data_indices, *i[outer_rank:]])

    return compute_tensor(out.dims, load_element)


@lowering("ReverseSequence", since=10, **_GATHER_TRAITS)
def reverse_sequence(out: ValueInfo, x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError(f"batch_axis is {batch_axis} and time_axis is {time_axis}; expected 0 and 1, in either order")
    if not guard_equal(lengths.size, x.shape[batch_axis]):
        raise ValueError(f"sequence_lens has {lengths.size} elements; expected {x.shape[batch_axis]}")
    steps = x.shape[time_axis]

    def load_element(i: Indices) -> Scalar:
        time, length = scalars.Index(i[time_axis]), check_length(lengths[[i[batch_axis]]], steps)
        source = scalars.make_select(time < length, length - 1 - time, time)
        return load_with_bounds_check(x, replace_indices(i, [time_axis], [IndirectIndex(source, steps).dim]))

    return compute_tensor(out.dims, load_element)
