"""GridSample, and sampling of an image at fractional coordinates."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from partita_cpu.reference.precision import cast_array, create_zero, widen_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_spatial_rank, get_option

Taps = list[tuple[np.ndarray, np.ndarray]]  # Integer coordinates along one axis, and their weights.
BoundaryFunction = Callable[[np.ndarray, int], np.ndarray]  # Maps integer coordinates into an axis of a given size.

_CUBIC_COEFFICIENT = -0.75
_MAX_COORDINATE = 2.0**40  # Coordinates are clamped to this magnitude, so that they convert to int64.


def _compute_nearest_taps(position: np.ndarray) -> Taps:
    return [(np.rint(position), np.ones_like(position))]


def compute_linear_taps(position: np.ndarray) -> Taps:
    below = np.floor(position)
    fraction = position - below
    return [(below, 1 - fraction), (below + 1, fraction)]


def _compute_cubic_taps(position: np.ndarray) -> Taps:
    (below, complement), (above, fraction) = compute_linear_taps(position)

    def compute_inner_weight(distance: np.ndarray) -> np.ndarray:
        return ((_CUBIC_COEFFICIENT + 2) * distance - (_CUBIC_COEFFICIENT + 3)) * distance * distance + 1

    outer = _CUBIC_COEFFICIENT * fraction * complement
    return [
        (below - 1, outer * complement),
        (below, compute_inner_weight(fraction)),
        (above, compute_inner_weight(complement)),
        (above + 1, outer * fraction),
    ]


def clamp_to_margin(index: np.ndarray, size: int) -> np.ndarray:
    return np.clip(index, -1, size)


def _clamp_to_border(index: np.ndarray, size: int) -> np.ndarray:
    return np.clip(index, 0, size - 1)


def _reflect_at_centers(index: np.ndarray, size: int) -> np.ndarray:
    period = max(2 * size - 2, 1)
    return np.minimum(index % period, -index % period)


def _reflect_at_edges(index: np.ndarray, size: int) -> np.ndarray:
    return np.minimum(index % (2 * size), (-1 - index) % (2 * size))


def sample_image(x: np.ndarray, taps: Sequence[Taps], apply_boundary: BoundaryFunction) -> np.ndarray:
    """Interpolate `x` to [batch, points, channels], from `taps` of shape [batch, points] for each spatial axis."""
    batch, channels, *sizes = x.shape
    # Use a channels-last layout, so that a tap reads contiguous memory, and a zero margin around the image.
    padded = [size + 2 for size in sizes]
    table = np.full((batch, *padded, channels), create_zero(x.dtype), x.dtype)
    table[:, *[slice(1, -1)] * len(sizes)] = np.moveaxis(x, 1, -1)
    table = table.reshape(batch * math.prod(padded), channels)

    def compute_offsets(axis: int, position: np.ndarray) -> np.ndarray:
        index = np.fmin(np.fmax(position, -_MAX_COORDINATE), _MAX_COORDINATE).astype(np.int64)
        return (apply_boundary(index, sizes[axis]) + 1) * math.prod(padded[axis + 1 :])

    axis_taps = [
        [(compute_offsets(axis, position), weight) for position, weight in row] for axis, row in enumerate(taps)
    ]
    image_offsets = np.arange(batch)[:, None] * math.prod(padded)
    if all(len(row) == 1 for row in axis_taps):  # No arithmetic, so any dtype is supported.
        return table.take(sum((row[0][0] for row in axis_taps), image_offsets), axis=0)
    result = np.zeros((*taps[0][0][0].shape, channels), x.dtype)
    for corner in itertools.product(*axis_taps):
        offsets, weights = zip(*corner, strict=True)
        values = table.take(sum(offsets, image_offsets), axis=0)
        values *= functools.reduce(np.multiply, weights)[..., None]
        result += values
    return result


_TAP_FUNCTIONS = {
    "nearest": _compute_nearest_taps,
    **dict.fromkeys(("linear", "bilinear"), compute_linear_taps),
    **dict.fromkeys(("cubic", "bicubic"), _compute_cubic_taps),
}


@register_kernel("GridSample", since=16)
def grid_sample(x: np.ndarray, grid: np.ndarray, *, mode: str, padding_mode: str, align_corners: int) -> np.ndarray:
    check_spatial_rank(x)
    rank = x.ndim - 2
    if grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), rank):
        raise ValueError(f"grid has shape {list(grid.shape)}; expected [{len(x)}, {rank} spatial sizes, {rank}]")
    if grid.size and 0 in x.shape[2:]:
        raise ValueError(f"X has shape {list(x.shape)}; expected nonzero spatial sizes")
    compute_taps = get_option("mode", mode, _TAP_FUNCTIONS)
    reflect = _reflect_at_centers if align_corners else _reflect_at_edges
    boundary_functions = {"zeros": clamp_to_margin, "border": _clamp_to_border, "reflection": reflect}
    apply_boundary = get_option("padding_mode", padding_mode, boundary_functions)

    points = widen_array(grid).reshape(len(x), math.prod(grid.shape[1:-1]), rank)
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        shifted = points[..., rank - 1 - axis] + 1  # A grid lists the last axis first.
        taps.append(compute_taps(shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2))
    values = x
    if mode != "nearest":
        values = x.astype(np.result_type(widen_array(x[:0]).dtype, np.float32), copy=False)
    result = sample_image(values, taps, apply_boundary).mT.reshape(*x.shape[:2], *grid.shape[1:-1])
    return np.ascontiguousarray(cast_array(result, x.dtype))
