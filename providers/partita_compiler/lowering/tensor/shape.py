"""Data movement operators. Each maps an output index to an input index or a fill value."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim, guard_equal
from partita.ir.value_info import ValueInfo, get_scalar
from partita.operators.geometry import shape_ops
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Index, IndirectIndex, Scalar, apply_function, make_branch, make_literal
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor, reshape_tensor, transpose_tensor
from partita_compiler.lowering.common import clamp_scalar, fill_tensor
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_shape

_MAX_CONCAT_PARTS = 32  # Per kernel.


@lowering("Shape", "Size", is_data_movement=True)
def shape_or_size(out: ValueInfo, x: Tensor, **_: Any) -> Tensor:
    raise ValueError(f"the input's rank, {x.rank}, is too high to fold")  # Inference folds all other nodes.


@lowering("Reshape", since=5, is_data_movement=True)
@lowering("Identity", "Flatten", "Squeeze", "Unsqueeze", is_data_movement=True)
def reshape(out: ValueInfo, x: Tensor, operand: ValueInfo | None = None, **_: Any) -> Tensor:
    return reshape_tensor(x, out.dims)


@lowering("Transpose", is_data_movement=True)
def transpose(out: ValueInfo, x: Tensor, *, perm: Any = None) -> Tensor:
    return transpose_tensor(x, shape_ops.get_permutation(x.rank, perm))


@lowering("Expand", is_data_movement=True)
def expand(out: ValueInfo, x: Tensor, shape: ValueInfo) -> Tensor:
    return compute_tensor(out.dims, lambda i: x.load_broadcast(i, out.dims))


@lowering("Tile", since=6, is_data_movement=True)
def tile(out: ValueInfo, x: Tensor, repeats: ValueInfo) -> Tensor:
    return compute_tensor(out.dims, lambda i: x[[k % size for k, size in zip(i, x.shape, strict=True)]])


@lowering("Slice", is_data_movement=True)
def slice_(out: ValueInfo, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    spans = shape_ops.get_slice_spans(x.shape, starts, ends, axes, steps)
    return compute_tensor(out.dims, lambda i: x[[span.start + k * span.step for k, span in zip(i, spans, strict=True)]])


def _load_with_offset(x: Tensor, indices: Indices, axis: int, offset: Dim) -> Scalar:
    return x[tensors.replace_indices(indices, [axis], [indices[axis] + offset])]


def slice_axis(x: Tensor, axis: int, start: Dim, size: Dim) -> Tensor:
    shape = tuple(tensors.replace_indices(x.shape, [axis], [size]))
    return compute_tensor(shape, lambda i: _load_with_offset(x, i, axis, start))


@lowering("Split", since=2, is_data_movement=True)
def split(
    out: ValueInfo, x: Tensor, split: Any = None, *, axis: int, output_count: int, num_outputs: int = 0
) -> list[Tensor]:
    axis = shape_ops.normalize_axis(axis, x.rank)
    sizes = shape_ops.get_split_sizes(x.shape[axis], split, output_count)
    starts = itertools.accumulate(sizes, initial=0)
    return [slice_axis(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def concatenate_tensors(parts: Sequence[Tensor], axis: int) -> Tensor:
    while len(parts) > _MAX_CONCAT_PARTS:
        starts = range(0, len(parts), _MAX_CONCAT_PARTS)
        parts = [concatenate_tensors(parts[start : start + _MAX_CONCAT_PARTS], axis) for start in starts]
    edges = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def select_part(indices: Indices, low: int, high: int) -> Scalar:
        if high - low == 1:
            return _load_with_offset(parts[low], indices, axis, -edges[low])
        middle = (low + high) // 2
        distance = indices[axis] - edges[middle]
        return make_branch(distance, select_part(indices, middle, high), select_part(indices, low, middle))

    shape = tuple(tensors.replace_indices(parts[0].shape, [axis], [edges[-1]]))
    return compute_tensor(shape, lambda i: select_part(i, 0, len(parts)))


@lowering("Concat", since=4, is_data_movement=True)
def concat(out: ValueInfo, *parts: Tensor, axis: int) -> Tensor:
    axis = shape_ops.normalize_axis(axis, out.rank)
    return concatenate_tensors([part for part in parts if part.shape[axis] != 0], axis)


def _load_or_fill(x: Tensor, widths: Sequence[tuple[Dim, Dim]], indices: Indices, fill: Scalar | float) -> Scalar:
    inner = [index - begin for index, (begin, _) in zip(indices, widths, strict=True)]
    return scalars.make_bounds_check(list(zip(inner, x.shape, strict=True)), x[inner], fill)


def pad_tensor(x: Tensor, widths: Sequence[tuple[Dim, Dim]], fill: Scalar | float) -> Tensor:
    shape = tuple(n + a + b for n, (a, b) in zip(x.shape, widths, strict=True))
    result = compute_tensor(shape, lambda i: _load_or_fill(x, widths, i, fill))
    fill_value = fill.value if isinstance(fill, scalars.Literal) else fill
    if fill_value == 0 and isinstance(source := result.source, tensors.Compute):
        result.source = tensors.ZeroPadded(source.axes, source.body, x, widths)
    return result


def _map_padding_index(mode: str, index: Dim, size: Dim) -> Dim:
    """Map an index outside the axis to the index that padding `mode` reads."""
    if guard_equal(size, 1):
        return 0
    if mode == "wrap":
        return index % size
    if mode == "edge":
        return IndirectIndex(clamp_scalar(Index(index), 0, Index(size - 1)), size).dim
    phase = Index(index % (2 * size - 2) - (size - 1))
    return IndirectIndex(Index(size - 1) - apply_function("abs", phase), size).dim


@lowering(
    "Pad",
    since=2,
    is_data_movement=True,
    predicate=lambda node: node.attributes["mode"] in ("constant", "edge", "reflect", "wrap"),
    limits="modes constant, edge, reflect and wrap",
)
def pad(
    out: ValueInfo,
    x: Tensor,
    pads: Any,
    constant_value: Tensor | None = None,
    axes: Any = None,
    *,
    mode: str,
    value: float = 0,
) -> Tensor:
    widths = shape_ops.get_pad_widths(x.rank, pads, axes)
    if mode == "constant":
        if constant_value is None or constant_value.size == 0:
            return pad_tensor(x, widths, value)
        return pad_tensor(x, widths, constant_value.load_scalar())
    # Crop first, so that only the remaining elements are repeated.
    for axis, (begin, end) in enumerate(widths):
        if begin < 0 or end < 0:
            start = max(-begin, 0)
            x = slice_axis(x, axis, start, max(x.shape[axis] + min(end, 0) - start, 0))
            widths[axis] = max(begin, 0), max(end, 0)
    if any(guard_equal(size, 0) for size in x.shape):
        raise ValueError(f"mode is {mode!r} and the cropped shape is {list(x.shape)}; expected a non-empty input")

    def load_element(indices: Indices) -> Scalar:
        axis_tuples = zip(indices, x.shape, widths, strict=True)
        source_indices = [i if w == (0, 0) else _map_padding_index(mode, i - w[0], n) for i, n, w in axis_tuples]
        # The interior uses contiguous loads.
        return _load_or_fill(x, widths, indices, x[source_indices])

    return compute_tensor(out.dims, load_element)


@lowering("DepthToSpace", is_data_movement=True)
def depth_to_space(out: ValueInfo, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, *_), (height, width) = out.dims, x.shape[2:]
    block = blocksize, blocksize
    channel_shape, perm = {
        "DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3)),
    }[mode]
    if not guard_equal(x.size, tensors.multiply_dims(out.dims)):
        raise ValueError(f"the input has {x.shape[1]} channels; expected a multiple of blocksize**2, {blocksize**2}")
    return reshape_tensor(transpose_tensor(reshape_tensor(x, (batch, *channel_shape, height, width)), perm), out.dims)


@lowering("SpaceToDepth", is_data_movement=True)
def space_to_depth(out: ValueInfo, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if not guard_equal(x.size, tensors.multiply_dims(out.dims)):
        raise ValueError(
            f"the input has spatial shape {list(x.shape[2:])}; expected multiples of blocksize {blocksize}"
        )
    blocks = reshape_tensor(x, (*x.shape[:2], out.dims[2], blocksize, out.dims[3], blocksize))
    perm = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return reshape_tensor(transpose_tensor(blocks, perm), out.dims)


@lowering("Trilu", is_data_movement=True)
def trilu(out: ValueInfo, x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    offset = make_literal(0, dtypes.INT64) if k is None else k.load_scalar()

    def load_element(indices: Indices) -> Scalar:
        diagonal = Index(indices[-1] - indices[-2])
        return scalars.make_select(diagonal >= offset if upper else diagonal <= offset, x[indices], 0)

    return compute_tensor(x.shape, load_element)


@lowering("EyeLike", is_data_movement=True)
def eye_like(out: ValueInfo, x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    def load_element(indices: Indices) -> Scalar:
        row, column = indices
        return apply_function("eq", Index(column - row), k)

    return compute_tensor(x.shape, load_element)


@lowering("OneHot", since=9, is_data_movement=True)
def one_hot(out: ValueInfo, indices: Tensor, depth: ValueInfo, values: Tensor, *, axis: int) -> Tensor:
    axis = shape_ops.normalize_axis(axis, out.rank)
    check_shape("values", values, 2)

    def load_element(i: Indices) -> Scalar:
        hot_index = scalars.make_cast(indices[[*i[:axis], *i[axis + 1 :]]], dtypes.INT64)
        hot_index = scalars.make_select(hot_index < 0, hot_index + Index(out.dims[axis]), hot_index)
        return scalars.make_select(apply_function("eq", hot_index, Index(i[axis])), values[[1]], values[[0]])

    return compute_tensor(out.dims, load_element)


# Floats cannot be symbolic, so each new float limit would recompile.
@lowering("Range", unsupported_dtypes=dtypes.FLOATS)
def range_(out: ValueInfo, start: ValueInfo, limit: ValueInfo, delta: ValueInfo, **_: Any) -> Tensor:
    return compute_tensor(out.dims, lambda i: Index(get_scalar(start) + i[0] * int(get_scalar(delta))))


@lowering("ConstantOfShape", is_data_movement=True)
def constant_of_shape(out: ValueInfo, shape: ValueInfo, *, value: np.ndarray | None = None) -> Tensor:
    return fill_tensor(out, 0 if value is None else value.reshape(()))
