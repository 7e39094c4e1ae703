"""AffineGrid, DeformConv, and pooling over regions of interest (ROIs)."""

import math
from collections.abc import Sequence

import numpy as np

from partita.operators.geometry.windows import get_conv_windows
from partita_cpu.reference.nn.sliding_windows import Ints, get_output_sizes
from partita_cpu.reference.precision import compute_in_float32
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import (
    check_at_least,
    check_range,
    check_rank,
    check_shape,
    get_option,
    reshape_per_channel,
)
from partita_cpu.reference.vision.grid_sample import clamp_to_margin, compute_linear_taps, sample_image


@register_kernel("AffineGrid", since=20)
@compute_in_float32
def affine_grid(theta: np.ndarray, size: np.ndarray, *, align_corners: int) -> np.ndarray:
    if size.shape not in ((4,), (5,)):
        raise ValueError(f"size has shape {list(size.shape)}; expected [4] or [5]")
    batch, _, *sizes = size.tolist()
    rank = len(sizes)
    check_shape("theta", theta, batch, rank, rank + 1)
    points = np.ones((*sizes, rank + 1), theta.dtype)
    for axis, count in enumerate(sizes):
        extent = 1 if align_corners else 1 - 1 / max(count, 1)
        line = np.linspace(-extent, extent, count)
        points[..., rank - 1 - axis] = line.reshape(count, *[1] * (rank - 1 - axis))
    return (points.reshape(-1, rank + 1) @ theta.mT).reshape(batch, *sizes, rank)


@register_kernel("DeformConv", since=19)
@compute_in_float32
def deform_conv(
    x: np.ndarray,
    w: np.ndarray,
    offset: np.ndarray,
    bias: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> np.ndarray:
    sliding = {"strides": strides, "dilations": dilations, "pads": pads}
    windows = get_conv_windows(x.shape, w.shape, group=group, kernel_shape=kernel_shape, **sliding)
    (batch, channels), sizes, rank = x.shape[:2], get_output_sizes(windows), len(windows)
    if offset_group < 1 or channels % offset_group:
        raise ValueError(f"offset_group is {offset_group}; expected a divisor of the channel count, {channels}")
    tap_count, output_size = math.prod(w.shape[2:]), math.prod(sizes)
    check_shape("offset", offset, batch, offset_group * tap_count * rank, *sizes)

    # Each offset group is sampled as a separate image.
    images, points = batch * offset_group, tap_count * output_size
    shifts = offset.reshape(images, tap_count, rank, output_size)
    tap_indices = np.indices(w.shape[2:]).reshape(rank, tap_count, 1)
    output_indices = np.indices(sizes).reshape(rank, 1, output_size)
    taps = []
    for axis, window in enumerate(windows):
        regular = output_indices[axis] * window.stride + tap_indices[axis] * window.dilation
        position = shifts[:, :, axis] + (regular - int(window.pad_begin)).astype(x.dtype)
        taps.append(compute_linear_taps(position.reshape(images, points)))
    columns = sample_image(x.reshape(images, channels // offset_group, *x.shape[2:]), taps, clamp_to_margin)
    if mask is not None:
        check_shape("mask", mask, batch, offset_group * tap_count, *sizes)
        columns *= mask.reshape(images, points, 1)

    reduction_size = math.prod(w.shape[1:])
    grouped_result = w.reshape(group, len(w) // group, reduction_size) @ columns.mT.reshape(
        batch, group, reduction_size, output_size
    )
    result = grouped_result.reshape(batch, len(w), *sizes)
    return result if bias is None else result + reshape_per_channel("bias", bias, result)


def _check_rois(x: np.ndarray, rois: np.ndarray, columns: int, bins: Sequence[int]) -> None:
    check_rank("X", x, 4)
    if rois.ndim != 2 or rois.shape[1] != columns:
        raise ValueError(f"rois has shape {list(rois.shape)}; expected [N, {columns}]")
    if not np.isfinite(rois).all():
        raise ValueError(f"rois contains {rois[~np.isfinite(rois)][0]}; expected finite values")
    if len(bins) != 2 or min(bins) < 1:
        raise ValueError(f"the pooled shape is {list(bins)}; expected two positive sizes")


def _compute_bin_taps(
    start: float, length: float, bins: int, sampling_ratio: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel indices and weights of each bin along one axis: two per sample."""
    width = length / bins
    samples = sampling_ratio or max(math.ceil(width), 0)
    dtype = np.result_type(width)
    sample_offsets = (np.arange(samples, dtype=dtype) + 0.5) * width / max(samples, 1)
    positions = start + np.arange(bins, dtype=dtype)[:, None] * width + sample_offsets
    is_inside = (positions >= -1) & (positions <= size)
    fraction, below = np.modf(np.clip(positions, 0, size - 1))
    pixels = np.hstack([below, np.minimum(below + 1, size - 1)]).astype(np.int64)
    return pixels, np.hstack([(1 - fraction) * is_inside, fraction * is_inside])


@register_kernel("RoiAlign", since=10)
@compute_in_float32
def roi_align(
    x: np.ndarray,
    rois: np.ndarray,
    batch_indices: np.ndarray,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",  # The behavior of opset 10.
) -> np.ndarray:
    bins = output_height, output_width
    _check_rois(x, rois, 4, bins)
    check_shape("batch_indices", batch_indices, len(rois))
    check_range("batch_indices", batch_indices, 0, len(x) - 1, IndexError)
    check_at_least("sampling_ratio", sampling_ratio, 0)
    is_average = get_option("mode", mode, {"avg": True, "max": False})
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = get_option("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    corners = rois * spatial_scale - shift
    starts, lengths = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if not shift:
        lengths = np.maximum(lengths, 1)

    _, channels, height, width = x.shape
    images = np.ascontiguousarray(x.reshape(len(x), channels, height * width).mT)
    result = np.zeros((len(rois), channels, *bins), x.dtype)
    for pooled, image, start, length in zip(result, batch_indices, starts, lengths, strict=True):
        rows, row_weights = _compute_bin_taps(start[1], length[1], bins[0], sampling_ratio, height)
        columns, column_weights = _compute_bin_taps(start[0], length[0], bins[1], sampling_ratio, width)
        taps = rows.shape[1] * columns.shape[1]
        if not taps:
            continue
        pixels = (rows[:, None, :, None] * width + columns[:, None, :]).reshape(*bins, taps)
        weights = (row_weights[:, None, :, None] * column_weights[:, None, :]).reshape(*bins, 1, -1)
        values = images[image].take(pixels, axis=0)
        # As in onnxruntime, mode "max" takes the largest weighted pixel, not the largest interpolated sample.
        reduced = (weights @ values)[:, :, 0] / (taps // 4) if is_average else (weights.mT * values).max(axis=2)
        pooled[...] = reduced.transpose(2, 0, 1)
    return result


def _compute_bin_maxima(x: np.ndarray, first: int, last: int, bins: int) -> np.ndarray:
    """Max-pool axis 0 from `first` to `last` inclusive. A bin outside the axis yields 0."""
    width = np.float32(max(last - first + 1, 1)) / np.float32(bins)
    edges = np.arange(bins + 1, dtype=np.float32) * width
    starts = np.clip(np.floor(edges[:-1]).astype(np.int64) + first, 0, len(x))
    ends = np.clip(np.ceil(edges[1:]).astype(np.int64) + first, 0, len(x))
    # A narrow bin repeats its last pixel, so that all bins are read at once.
    pixels = np.minimum(starts[:, None] + np.arange(max((ends - starts).max(), 1)), ends[:, None] - 1)
    maxima = x[pixels].max(axis=1)
    maxima[ends <= starts] = 0
    return maxima


@register_kernel("MaxRoiPool")
@compute_in_float32
def max_roi_pool(x: np.ndarray, rois: np.ndarray, *, pooled_shape: Sequence[int], spatial_scale: float) -> np.ndarray:
    _check_rois(x, rois, 5, pooled_shape)
    indices = rois[:, 0].astype(np.int64)
    check_range("the batch index column of rois", indices, 0, len(x) - 1, IndexError)
    scaled = rois[:, 1:] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64)  # Round half away from zero.
    images = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    result = np.empty((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for pooled, image, (left, top, right, bottom) in zip(result, indices, corners, strict=True):
        strips = _compute_bin_maxima(images[image], top, bottom, pooled_shape[0])
        pooled[...] = _compute_bin_maxima(strips.swapaxes(0, 1), left, right, pooled_shape[1]).T
    return result
