"""AffineGrid, RoiAlign and DeformConv."""

import math
from typing import Any

from partita.ir import dtypes
from partita.ir.dims import Dim, Shape, guard_equal, multiply_dims
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import windows as geometry
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Index, IndirectIndex, Scalar, apply_function, make_cast, make_select
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor, linearize_index, materialize_tensor
from partita_compiler.lowering.common import convert_dim_to_scalar, get_channels_last_order
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_shape, load_with_bounds_check
from partita_compiler.lowering.vision.grid_sample import clamp_position, compute_taps, interpolate_taps
from partita_compiler.passes.contractions import make_contraction


def _materialize_channels_last(x: Tensor) -> Tensor:
    return materialize_tensor(x, get_channels_last_order(x.rank))


def _materialize_table(shape: Shape, expression: Any) -> Tensor:
    """Materialize `expression` in row-major order, so that it is computed once and never fused."""
    return materialize_tensor(compute_tensor(shape, expression), range(len(shape)))


@lowering("AffineGrid", since=20)
def affine_grid(out: ValueInfo, theta: Tensor, size: ValueInfo, *, align_corners: int) -> Tensor:
    batch, *sizes, rank = out.dims
    if rank not in (2, 3):
        raise ValueError(f"size has {rank + 2} elements; expected 4 or 5")
    check_shape("theta", theta, batch, rank, rank + 1)

    def compute_coordinate(index: Dim, count: Dim) -> Scalar:
        doubled = make_cast(Index(2 * index + (not align_corners)), theta.dtype)
        return doubled / apply_function("max", convert_dim_to_scalar(count - bool(align_corners), theta.dtype), 1) - 1

    # Precompute a full row of each coefficient, so that a grid row vectorizes with contiguous loads.
    row = batch, sizes[-1], rank
    start = _materialize_table(
        row, lambda i: theta[i[0], i[2], 0] * compute_coordinate(i[1], sizes[-1]) + theta[i[0], i[2], rank]
    )
    slopes = _materialize_table((rank - 1, *row), lambda i: theta[i[1], i[3], rank - 1 - i[0]])

    def compute_element(i: Indices) -> Scalar:
        result = start[i[0], i[-2], i[-1]]
        for axis, count in enumerate(sizes[:-1]):
            result += slopes[axis, i[0], i[-2], i[-1]] * compute_coordinate(i[1 + axis], count)
        return result

    return compute_tensor(out.dims, compute_element)


@lowering(
    "RoiAlign", since=10, predicate=lambda node: node.attributes["sampling_ratio"] > 0, limits="a fixed sampling_ratio"
)
def roi_align(
    out: ValueInfo,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    count, taps = out.dims[0], 2 * sampling_ratio
    check_shape("rois", rois, count, 4)
    check_shape("batch_indices", batch_indices, count)
    if x.rank != 4 or 0 in x.shape:
        raise ValueError(f"the input has shape {list(x.shape)}; expected a non-empty tensor of rank 4")
    shift = {"half_pixel": 0.5, "output_half_pixel": 0.0}[coordinate_transformation_mode]

    def build_tap_tables(corner: int, bins: int, size: Dim) -> tuple[Tensor, Tensor]:
        """Build tables of the pixel index and weight for each region, bin and tap along one axis."""

        def compute_tap(i: Indices) -> tuple[Scalar, Scalar]:
            start, end = (rois[i[0], side] * spatial_scale - shift for side in (corner, corner + 2))
            width = (end - start if shift else apply_function("max", end - start, 1)) / bins
            bin_offset = (make_cast(Index(i[2] // 2), x.dtype) + 0.5) * width / sampling_ratio
            position = start + make_cast(Index(i[1]), x.dtype) * width + bin_offset
            is_inside = apply_function("and", -position <= 1, position <= convert_dim_to_scalar(size, x.dtype))
            lower = apply_function("floor", clamp_position(position, size))
            fraction, is_upper = clamp_position(position, size) - lower, Index(i[2] - i[2] // 2 * 2)
            pixel = apply_function("min", make_cast(lower, dtypes.INT64) + is_upper, Index(size - 1))
            weight = make_select(apply_function("eq", is_upper, 1), fraction, 1 - fraction)
            # A non-finite region yields an out-of-range pixel, so that the reference raises the error.
            is_finite = apply_function("abs", end - start) < math.inf
            return make_select(is_finite, pixel, Index(size)), make_select(is_inside, weight, 0)

        shape = count, bins, taps
        return _materialize_table(shape, lambda i: compute_tap(i)[0]), _materialize_table(
            shape, lambda i: compute_tap(i)[1]
        )

    rows, row_weights = build_tap_tables(1, output_height, x.shape[2])
    columns, column_weights = build_tap_tables(0, output_width, x.shape[3])
    images = _materialize_channels_last(x)

    def weight_sample(i: Indices, k: Indices) -> Scalar:
        image = batch_indices[[i[0]]]
        row_tap, column_tap = (i[0], i[2], k[0]), (i[0], i[3], k[1])
        coordinates = make_select(image < 0, Index(x.shape[0]), image), rows[row_tap], columns[column_tap]
        n, h, w = (IndirectIndex(v, x.shape[a]).dim for v, a in zip(coordinates, (0, 2, 3), strict=True))
        return row_weights[row_tap] * column_weights[column_tap] * load_with_bounds_check(images, (n, i[1], h, w))

    def compute_element(i: Indices) -> Scalar:
        result = tensors.make_reduction({"avg": "add", "max": "max"}[mode], (taps, taps), lambda k: weight_sample(i, k))
        return result / sampling_ratio**2 if mode == "avg" else result

    return _materialize_channels_last(compute_tensor(out.dims, compute_element))


@lowering("DeformConv", since=19)
def deform_conv(
    out: ValueInfo,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **attributes: Any,
) -> Tensor:
    windows = geometry.get_conv_windows(x.shape, w.shape, group=group, **attributes)
    (batch, filters, *output_sizes), rank, kernel = out.dims, len(windows), w.shape[2:]
    taps, offset_group_channels = multiply_dims(kernel), x.shape[1] // max(offset_group, 1)
    if not guard_equal(offset_group_channels * offset_group, x.shape[1]) or 0 in x.shape:
        raise ValueError(f"offset_group is {offset_group}; expected it to divide the channels of a non-empty {x.shape}")
    check_shape("offset", offset, batch, offset_group * taps * rank, *output_sizes)
    if mask is not None:
        check_shape("mask", mask, batch, offset_group * taps, *output_sizes)
    images = _materialize_channels_last(x)

    def sample_element(i: Indices) -> Scalar:
        n, output_indices, tap, (offset_group_index, channel) = i[0], i[1 : 1 + rank], i[1 + rank : -2], i[-2:]
        tap_index = offset_group_index * taps + linearize_index(tap, kernel)
        axis_taps = []
        for axis, window in enumerate(windows):
            base_position = output_indices[axis] * window.stride + tap[axis] * window.dilation - window.pad_begin
            position = offset[[n, tap_index * rank + axis, *output_indices]] + make_cast(Index(base_position), x.dtype)
            axis_taps.append(compute_taps(position, x.shape[2 + axis], "linear"))
        value = interpolate_taps(images, (n, offset_group_index * offset_group_channels + channel), axis_taps)
        return value if mask is None else value * mask[[n, tap_index, *output_indices]]

    samples = _materialize_table((batch, *output_sizes, *kernel, offset_group, offset_group_channels), sample_element)
    columns = tensors.reshape_tensor(samples, (batch, *output_sizes, *kernel, x.shape[1]))
    group_channels, group_filters = w.shape[1], filters // group
    result = make_contraction(
        (batch, group, group_filters, *output_sizes),
        (*kernel, group_channels),
        lambda i, k: columns[[i[0], *i[3:], *k[:-1], i[1] * group_channels + k[-1]]],
        lambda i, k: w[[i[1] * group_filters + i[2], k[-1], *k[:-1]]],
    )
    result = tensors.reshape_tensor(result, out.dims)
    if bias is None:
        return result
    check_shape("bias", bias, filters)
    return compute_tensor(out.dims, lambda i: result[i] + bias[[i[1]]])
