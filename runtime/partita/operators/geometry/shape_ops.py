"""Shape arithmetic for concrete and symbolic sizes. Invalid input raises ValueError."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from partita.ir.dims import (
    Dim,
    Expr,
    Shape,
    Undecided,
    ceil_divide,
    guard_equal,
    make_unknown,
    may_equal,
    multiply_dims,
)
from partita.ir.value_info import get_elements, get_scalar

# Exporters encode an open slice bound as the largest int32 or int64; no axis is that long.
_MAX_SLICE_BOUND = 2**31 - 1


def try_compute_size(compute_size: Callable[[], Dim]) -> Dim:
    """Return `compute_size()`, or an unknown size if it is undecided, so that the other axes stay known."""
    try:
        return compute_size()
    except Undecided:
        return make_unknown()


def normalize_axis(axis: Dim, rank: int) -> int:
    axis = int(axis)
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Any, rank: int) -> list[int]:
    result = [normalize_axis(axis, rank) for axis in get_elements(axes)]
    if len(set(result)) < len(result):
        raise ValueError(f"axes {get_elements(axes)} name an axis twice")
    return result


def get_reduced_axes(rank: int, axes: Any, noop_with_empty_axes: int = 0) -> list[int]:
    return normalize_axes(axes, rank) or ([] if noop_with_empty_axes else list(range(rank)))


def reduce_shape(shape: Shape, axes: Sequence[int], keepdims: int) -> Shape:
    return tuple(1 if i in axes else dim for i, dim in enumerate(shape) if keepdims or i not in axes)


def replace_axis(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    axis = normalize_axis(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    def broadcast_dims(a: Dim, b: Dim) -> Dim:
        if a == 1 or a == b:
            return b
        if b == 1:
            return a
        if isinstance(b, int):
            a, b = b, a
        try:
            if guard_equal(a, b) or guard_equal(b, 1):
                return a
            if guard_equal(a, 1):
                return b
        except Undecided:
            return a if isinstance(a, int) else make_unknown()
        raise ValueError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")

    rank = max(map(len, shapes))
    result: Shape = (1,) * rank
    for shape in shapes:
        result = tuple(map(broadcast_dims, result, (1,) * (rank - len(shape)) + tuple(shape)))
    return result


def get_permutation(rank: int, perm: Any) -> list[int]:
    order = list(range(rank))[::-1] if perm is None else normalize_axes(perm, rank)
    if len(order) != rank:
        raise ValueError(f"perm {order} has {len(order)} axes; expected {rank}")
    return order


def resolve_reshape(shape: Shape, target: Any, allowzero: int = 0) -> Shape:
    target_dims = get_elements(target)

    def make_error() -> ValueError:
        return ValueError(f"cannot reshape {list(shape)} to {target_dims}")

    def resolve_dim(axis: int, dim: Dim) -> Dim:
        if axis < len(shape) and dim == shape[axis]:
            return dim
        if dim < -1:
            raise make_error()
        if not allowzero and guard_equal(dim, 0):
            if axis >= len(shape):
                raise make_error()
            return shape[axis]
        return -1 if guard_equal(dim, -1) else dim

    result = [try_compute_size(lambda: resolve_dim(*item)) for item in enumerate(target_dims)]  # noqa: B023
    if -1 in result:
        rest = multiply_dims(dim for dim in result if dim != -1)
        if result.count(-1) > 1 or rest == 0:
            raise make_error()
        result[result.index(-1)] = multiply_dims(shape) // rest
    if not may_equal(multiply_dims(result), multiply_dims(shape)):
        raise make_error()
    return tuple(result)


def flatten_shape(shape: Shape, axis: int) -> Shape:
    axis = axis if axis == len(shape) else normalize_axis(axis, len(shape))
    return multiply_dims(shape[:axis]), multiply_dims(shape[axis:])


def squeeze_shape(shape: Shape, axes: Any) -> Shape:
    dropped = normalize_axes(axes, len(shape)) or [i for i, dim in enumerate(shape) if guard_equal(dim, 1)]
    if not all(may_equal(shape[axis], 1) for axis in dropped):
        raise ValueError(f"cannot squeeze axes {dropped} of {list(shape)}")
    return reduce_shape(shape, dropped, keepdims=False)


def unsqueeze_shape(shape: Shape, axes: Any) -> Shape:
    rank = len(shape) + len(get_elements(axes))
    added, rest = normalize_axes(axes, rank), iter(shape)
    return tuple(1 if axis in added else next(rest) for axis in range(rank))


class Span(NamedTuple):
    """The elements that a slice selects along one axis."""

    start: Dim
    step: int
    length: Dim


def get_slice_spans(shape: Shape, starts: Any, ends: Any, axes: Any, steps: Any) -> list[Span]:
    starts, ends = get_elements(starts), get_elements(ends)
    axes = normalize_axes(range(len(starts)) if axes is None else axes, len(shape))
    steps = [1] * len(starts) if steps is None else [int(step) for step in get_elements(steps)]
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError(f"starts {starts}, ends {ends}, axes {axes} and steps {steps} differ in length")
    if 0 in steps:
        raise ValueError(f"a step is zero in steps {steps}; expected nonzero values")
    spans = [Span(0, 1, size) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        try:
            spans[axis] = _compute_span(shape[axis], start, end, step)
        except Undecided:
            spans[axis] = Span(make_unknown(), step, make_unknown())
    return spans


def _compute_span(size: Dim, start: Dim, end: Dim, step: int) -> Span:
    def clamp_index(index: Dim, low: int, high: Dim) -> Dim:
        if isinstance(index, int) and isinstance(size, Expr) and abs(index) >= _MAX_SLICE_BOUND:
            return high if index > 0 else low
        index = index + size if index < 0 else index
        return low if index < low else index if index <= high else high

    if size == 0:
        return Span(0, 1, 0)
    if step > 0:
        start, end = clamp_index(start, 0, size), clamp_index(end, 0, size)
    else:
        start, end = clamp_index(start, 0, size - 1), clamp_index(end, -1, size - 1)
    distance = end - start if step > 0 else start - end
    return Span(start, step, ceil_divide(distance, min(abs(step), _MAX_SLICE_BOUND)) if distance >= 0 else 0)


def get_split_sizes(size: Dim, split: Any, count: int) -> list[Dim]:
    sizes = get_elements(split)
    if not sizes:
        chunk = ceil_divide(size, count)
        sizes = [*[chunk] * (count - 1), size - chunk * (count - 1)]
    has_negative = any(isinstance(part, int) and part < 0 for part in sizes)
    if len(sizes) != count or has_negative or not may_equal(sum(sizes), size):
        raise ValueError(f"cannot split an axis of {size} into {count} parts of {sizes}")
    return sizes


def get_pad_widths(rank: int, pads: Any, axes: Any = None) -> list[tuple[Dim, Dim]]:
    """Return (pad_begin, pad_end) for each axis. A negative width crops."""
    pads, axes = get_elements(pads), normalize_axes(range(rank) if axes is None else axes, rank)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"{len(pads)} pads do not fit {len(axes)} axes; expected {2 * len(axes)} pads")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    for axis, pad_begin, pad_end in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis] = pad_begin, pad_end
    return widths


class Scaling(NamedTuple):
    """The output size and scale of one Resize axis."""

    size: Dim
    scale: float | None  # None means the ratio of the output size to the input size.


def get_resize_targets(
    shape: Shape, scales: Any, sizes: Any, axes: Any = None, policy: str = "stretch"
) -> dict[int, Scaling]:
    axes = get_reduced_axes(len(shape), axes)
    scales, sizes = get_elements(scales), get_elements(sizes)
    if (scales and sizes) or len(scales or sizes) != len(axes):
        raise ValueError(f"either scales {scales} or sizes {sizes} must have a value for each of {len(axes)} axes")
    if not all(scale > 0 for scale in scales) or any(isinstance(n, int) and n < 0 for n in sizes):
        raise ValueError(f"scales {scales} must be positive, and sizes {sizes} nonnegative")
    value_by_axis = dict(zip(axes, scales or sizes, strict=True))
    if scales:
        return {axis: Scaling(_scale_size(shape[axis], scale), scale) for axis, scale in value_by_axis.items()}
    if policy == "stretch":
        return {axis: Scaling(size, None) for axis, size in value_by_axis.items()}
    if policy not in ("not_larger", "not_smaller"):
        raise ValueError(f"keep_aspect_ratio_policy {policy!r} is unknown; expected stretch, not_larger or not_smaller")
    ratios = [int(size) / max(int(shape[axis]), 1) for axis, size in value_by_axis.items()]
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return {axis: Scaling(int(ratio * int(shape[axis]) + 0.5), ratio) for axis in axes}


def _scale_size(size: Dim, scale: float) -> Dim:
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= 16:  # Exact in float32, so the size can stay symbolic.
        return size * numerator // denominator
    # Rounded to float32 first, so that a scale of 0.7 maps 10 to 7 and not to 6.
    return try_compute_size(lambda: int(struct.unpack("f", struct.pack("f", scale * int(size)))[0]))


def get_range_length(start: Any, limit: Any, delta: Any) -> Dim:
    distance: Any = get_scalar(limit) - get_scalar(start)
    step: Any = get_scalar(delta)
    if step == 0:
        raise ValueError("delta is zero; expected a nonzero value")
    if isinstance(distance, float):
        return max(math.ceil(distance / step), 0)
    step = int(step)
    distance = distance if step > 0 else -distance
    return ceil_divide(distance, abs(step)) if distance >= 0 else 0


def get_matmul_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b or not may_equal(a[-1], b[-2] if len(b) > 1 else b[0]):
        raise ValueError(f"cannot multiply matrices of shapes {list(a)} and {list(b)}")
    return (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
