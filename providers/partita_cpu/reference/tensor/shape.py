"""Operators that query shapes, or rearrange, pad or create tensors.

The kernels from Identity to Concat also run on object arrays of symbolic sizes, so they must only move elements and
always return arrays.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Shape
from partita.ir.value_info import get_elements, get_scalar
from partita.operators.geometry import shape_ops
from partita.utils.signals import reraise_signal_exception
from partita_cpu.reference.precision import cast_array, create_zero, widen_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_at_least, check_rank, check_shape, get_option, to_scalar


def _validate_shape(shape: Shape) -> list[int]:
    sizes = [int(size) for size in shape]
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape {sizes} has a negative size")
    return sizes


@register_kernel("Shape")
def shape(x: np.ndarray, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


@register_kernel("Size")
def size(x: np.ndarray) -> np.ndarray:
    return np.array(x.size, np.int64)


@register_kernel("Identity")
def identity(x: Any) -> Any:
    return x


@register_kernel("Reshape", since=5, quiet=True)
def reshape(x: np.ndarray, shape: np.ndarray, *, allowzero: int = 0) -> np.ndarray:
    sizes = shape.tolist()
    try:  # Fast path: NumPy interprets these sizes as ONNX does.
        if 0 not in sizes and min(sizes) >= -1:
            return x.reshape(sizes)
    except (TypeError, ValueError) as error:
        reraise_signal_exception(error)
    return x.reshape(_validate_shape(shape_ops.resolve_reshape(x.shape, shape, allowzero)))


@register_kernel("Flatten")
def flatten(x: np.ndarray, *, axis: int) -> np.ndarray:
    return x.reshape(shape_ops.flatten_shape(x.shape, axis))  # type: ignore[arg-type]


@register_kernel("Squeeze")
def squeeze(x: np.ndarray, axes: Any = None) -> np.ndarray:
    return x.reshape(_validate_shape(shape_ops.squeeze_shape(x.shape, axes)))


@register_kernel("Unsqueeze")
def unsqueeze(x: np.ndarray, axes: Any) -> np.ndarray:
    return x.reshape(_validate_shape(shape_ops.unsqueeze_shape(x.shape, axes)))


@register_kernel("Transpose")
def transpose(x: np.ndarray, *, perm: Any = None) -> np.ndarray:
    return x.transpose(shape_ops.get_permutation(x.ndim, perm))


@register_kernel("Slice")
def slice_(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    spans = shape_ops.get_slice_spans(x.shape, starts, ends, axes, steps)
    strided: Any = (*(slice(span.start, None, span.step) for span in spans), ...)
    trimmed: Any = (*(slice(span.length) for span in spans), ...)
    return x[strided][trimmed]


@register_kernel("Split", since=2)
def split(
    x: np.ndarray,
    split: Any = None,
    *,
    axis: int,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[np.ndarray, ...]:
    if num_outputs not in (None, output_count):
        raise ValueError(f"num_outputs is {num_outputs}; expected the node's output count, {output_count}")
    axis = shape_ops.normalize_axis(axis, x.ndim)
    sizes = shape_ops.get_split_sizes(x.shape[axis], split, output_count)
    return tuple(np.split(x, list(itertools.accumulate(map(int, sizes[:-1]))), axis))


@register_kernel("Expand", since=8)
def expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, _validate_shape(shape_ops.broadcast_shapes(x.shape, tuple(get_elements(shape)))))


@register_kernel("Tile", since=6)
def tile(x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    counts = get_elements(repeats)
    if len(counts) != x.ndim or any(count < 0 for count in counts):
        raise ValueError(f"repeats is {counts}; expected {x.ndim} non-negative counts")
    return np.tile(x, counts)


@register_kernel("Concat", since=4)
def concat(*parts: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(parts, shape_ops.normalize_axis(axis, parts[0].ndim))


@register_kernel("Pad", since=2)
def pad(
    x: np.ndarray,
    pads: Any,
    constant_value: np.ndarray | None = None,
    axes: np.ndarray | None = None,
    *,
    mode: str,
    value: float | None = None,
) -> np.ndarray:
    modes = {"constant": False, "reflect": True, "edge": True, "wrap": True}
    copies_elements = get_option("mode", mode, modes)
    widths: Any = shape_ops.get_pad_widths(x.ndim, pads, axes)
    sizes = _validate_shape(tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True)))
    # Crop first, so that the other modes repeat only the remaining elements.
    crop: Any = tuple(
        slice(max(-pad_begin, 0), max(size + min(pad_end, 0), 0))
        for size, (pad_begin, pad_end) in zip(x.shape, widths, strict=True)
    )
    x = x[crop] if x.ndim else x
    added_widths = [(max(pad_begin, 0), max(pad_end, 0)) for pad_begin, pad_end in widths]
    if copies_elements and 0 not in sizes:
        if not x.size:
            raise ValueError(f"mode {mode!r} has no elements to repeat: the cropped input has shape {list(x.shape)}")
        pad_by_copying: Any = np.pad
        return pad_by_copying(x, added_widths, mode) if x.ndim else x
    if constant_value is None or not constant_value.size:
        constant_value = create_zero(x.dtype) if value is None else np.array(value)
    result = np.full(sizes, to_scalar("constant_value", constant_value), x.dtype)
    if x.size:
        corner = [pad_begin for pad_begin, _ in added_widths]
        interior: Any = *map(slice, corner, np.add(corner, x.shape)), ...
        result[interior] = x
    return result


def _get_block_permutation(x: np.ndarray, blocksize: int, mode: str) -> list[int]:
    """Return the permutation of the six axes of the split input that puts the two block axes after H and W."""
    check_rank("the input", x, 4)
    check_at_least("blocksize", blocksize, 1)
    return get_option("mode", mode, {"DCR": [0, 3, 4, 1, 5, 2], "CRD": [0, 1, 4, 2, 5, 3]})


@register_kernel("DepthToSpace")
def depth_to_space(x: np.ndarray, *, blocksize: int, mode: str = "DCR") -> np.ndarray:
    order = _get_block_permutation(x, blocksize, mode)
    batch, channels, height, width = x.shape
    output_channels, remainder = divmod(channels, blocksize**2)
    if remainder:
        raise ValueError(f"the input has {channels} channels; expected a multiple of blocksize**2 = {blocksize**2}")
    blocked_shape = np.array([batch, output_channels, height, blocksize, width, blocksize])
    blocks = x.reshape(blocked_shape[np.argsort(order)]).transpose(order)
    return blocks.reshape(batch, output_channels, height * blocksize, width * blocksize)


@register_kernel("SpaceToDepth")
def space_to_depth(x: np.ndarray, *, blocksize: int, mode: str = "DCR") -> np.ndarray:
    order = _get_block_permutation(x, blocksize, mode)
    batch, channels, height, width = x.shape
    if height % blocksize or width % blocksize:
        raise ValueError(
            f"the input has height {height} and width {width}; expected multiples of blocksize {blocksize}"
        )
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    return blocks.transpose(np.argsort(order)).reshape(batch, channels * blocksize**2, rows, columns)


@register_kernel("Trilu", since=14)
def trilu(x: np.ndarray, k: np.ndarray | None = None, *, upper: int) -> np.ndarray:
    if x.ndim < 2:
        raise ValueError(f"the input has shape {list(x.shape)}; expected rank 2 or more")
    offset = 0 if k is None else int(get_scalar(k))
    diagonal = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(diagonal >= offset if upper else diagonal <= offset, x, create_zero(x.dtype))


@register_kernel("ConstantOfShape", since=9)
def constant_of_shape(shape: np.ndarray, *, value: np.ndarray | None = None) -> np.ndarray:
    fill = create_zero(dtypes.FLOAT32) if value is None else to_scalar("value", value)
    return np.full(_validate_shape(tuple(get_elements(shape))), fill, fill.dtype)


@register_kernel("EyeLike", since=9)
def eye_like(x: np.ndarray, *, k: int, dtype: int | None = None) -> np.ndarray:
    check_rank("the input", x, 2)
    return np.eye(x.shape[0], x.shape[1], k, dtypes.from_onnx(dtype) if dtype else x.dtype)


@register_kernel("Range", since=11)
def range_(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = 1) -> np.ndarray:
    steps = np.arange(int(shape_ops.get_range_length(start, limit, delta)))
    first, step = widen_array(to_scalar("start", start)), widen_array(to_scalar("delta", delta))
    if start.dtype in dtypes.FLOATS_16BIT:
        first = first.astype(dtypes.from_onnx(stash_type))
    return cast_array(first + steps.astype(first.dtype) * step, start.dtype)


@register_kernel("OneHot", since=9)
def one_hot(indices: np.ndarray, depth: np.ndarray, values: np.ndarray, *, axis: int) -> np.ndarray:
    count = int(get_scalar(depth))
    check_at_least("depth", count, 1)
    check_shape("values", values, 2)
    axis = shape_ops.normalize_axis(axis, indices.ndim + 1)
    class_indices = np.expand_dims(indices.astype(np.int64), axis)
    classes = np.arange(count).reshape(count, *[1] * (indices.ndim - axis))
    return values[(np.where(class_indices < 0, class_indices + count, class_indices) == classes).astype(np.intp)]


@register_kernel("CenterCropPad", since=18)
def center_crop_pad(x: np.ndarray, shape: np.ndarray, *, axes: Sequence[int] | None = None) -> np.ndarray:
    axes = range(x.ndim) if axes is None else shape_ops.normalize_axes(axes, x.ndim)
    check_shape("shape", shape, len(axes))
    target_sizes = dict(zip(axes, shape.tolist(), strict=True))
    sizes = [target_sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    result = np.full(sizes, create_zero(x.dtype), x.dtype)
    overlap_sizes = [min(pair) for pair in zip(x.shape, sizes, strict=True)]

    def get_center_slices(array: np.ndarray) -> tuple[slice, ...]:
        pairs = zip(array.shape, overlap_sizes, strict=True)
        return tuple(slice((size - overlap) // 2, (size + overlap) // 2) for size, overlap in pairs)

    result[get_center_slices(result)] = x[get_center_slices(x)]
    return result
