"""Scatter operators: a copy of the data, then updates at data-dependent indices."""

from collections.abc import Callable, Sequence
from typing import Any

from partita.ir import dims, dtypes
from partita.ir.dims import Dim
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Index, Literal, Scalar
from partita_compiler.ir.templates import Scatter, make_scatter
from partita_compiler.ir.tensors import Indices, Load, Tensor, compute_tensor, get_indices, make_axes, replace_indices
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.tensor.gather import check_indices_shape
from partita_compiler.lowering.validation import check_index, check_shape

_REDUCTIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}
_SCATTER_TRAITS: dict[str, Any] = {
    "primitive": Scatter,
    "predicate": lambda node: (
        (reduction := node.attributes.get("reduction", "none")) in _REDUCTIONS
        and (reduction == "none" or node.reads[0].dtype != dtypes.BOOL)
        and all(v.dtype in (dtypes.INT32, dtypes.INT64) for v in node.reads[1:2])
    ),
    "limits": "int32 or int64 indices; no reduction by mean, and none of bool",
}


def _apply_updates(x: Tensor, updates: Tensor, compute_target: Callable[[Indices], Indices], reduction: str) -> Tensor:
    if 0 in updates.shape:
        return x
    return make_scatter(x, updates.shape, compute_target, compute_target, updates.__getitem__, _REDUCTIONS[reduction])


@lowering("Scatter", since=9, until=10, **_SCATTER_TRAITS)
@lowering("ScatterElements", since=11, **_SCATTER_TRAITS)
def scatter_elements(
    out: ValueInfo, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    axis = shape_ops.normalize_axis(axis, x.rank)
    check_indices_shape(x, indices, axis)
    check_shape("updates", updates, *indices.shape)

    def compute_target(i: Indices) -> Indices:
        return replace_indices(i, [axis], [check_index(indices[i], x.shape[axis])])

    return _apply_updates(x, updates, compute_target, reduction)


@lowering("ScatterND", since=11, **_SCATTER_TRAITS)
def scatter_nd(out: ValueInfo, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    outer_rank, index_count = indices.rank - 1, int(indices.shape[-1])
    if index_count > x.rank:
        raise ValueError(f"indices has {index_count} columns; expected at most the data's rank, {x.rank}")
    check_shape("updates", updates, *indices.shape[:-1], *x.shape[index_count:])
    if reduction == "none" and 0 not in updates.shape and (y := _match_slice_assignment(x, indices, updates)):
        return y

    def compute_target(i: Indices) -> Indices:
        data_indices = (check_index(indices[[*i[:outer_rank], k]], x.shape[k]) for k in range(index_count))
        return [*data_indices, *i[outer_rank:]]

    return _apply_updates(x, updates, compute_target, reduction)


def _get_index_expression(value: Scalar) -> Dim | None:
    """Return `value` as an index expression, if it loads from a concatenation of ranges and constants."""
    while isinstance(value, Load) and isinstance(value.tensor.source, tensors.Compute):
        value = value.tensor.source.substitute_indices(value.indices)
    if isinstance(value, Literal):
        return value.value
    return value.index if isinstance(value, Index) and not value.children else None


def _match_slice_assignment(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    """Match `x[a:b, c] = updates`, which exporters emit as an index grid, and return it as a fusible expression."""
    axes = make_axes(indices.shape[:-1])
    unused = {axis: position for position, axis in enumerate(axes) if axis.extent != 1}
    # For each column of `indices`: its start value, and the axis along which it increments.
    slices: list[tuple[Dim, int | None]] = []
    for column in range(int(indices.shape[-1])):
        if (start := _get_index_expression(indices[[*get_indices(axes), column]])) is None:
            return None
        index_axis = next((axis for axis in unused if axis in dims.get_symbols(start)), None)
        start = start if index_axis is None else start - index_axis.dim
        if not dims.get_symbols(start).isdisjoint(axes):
            return None
        slices.append((start, None if index_axis is None else unused.pop(index_axis)))
    sizes: Sequence[Dim] = [1 if index_axis is None else updates.shape[index_axis] for _, index_axis in slices]
    ends = [start + size for (start, _), size in zip(slices, sizes, strict=True)]
    if unused or any(start < 0 for start, _ in slices) or any(map(lambda a, b: a > b, ends, x.shape)):
        return None

    def load_element(i: Indices) -> Scalar:
        offsets = [index - start for index, (start, _) in zip(i, slices, strict=False)]
        axis_offsets = {index_axis: offset for offset, (_, index_axis) in zip(offsets, slices, strict=True)}
        update = updates[[*(axis_offsets.get(axis, 0) for axis in range(len(axes))), *i[len(slices) :]]]
        return scalars.make_bounds_check(list(zip(offsets, sizes, strict=True)), update, x[i])

    return compute_tensor(x.shape, load_element)
