"""Conv, ConvTranspose and Col2Im."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim, Shape, ceil_divide, multiply_dims, proves_nonnegative
from partita.ir.value_info import ValueInfo, get_elements
from partita.operators.geometry import windows as geometry
from partita.operators.geometry.windows import Window
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Apply, Scalar, make_literal
from partita_compiler.ir.tensors import Indices, Load, Tensor, Weight, compute_tensor, linearize_index, reshape_tensor
from partita_compiler.lowering.common import get_channels_last_order, map_elements
from partita_compiler.lowering.int8.qdq_fusion import fuse_qdq_convolution
from partita_compiler.lowering.nn.normalization import reshape_per_channel
from partita_compiler.lowering.nn.pooling import load_window_element
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.tensor.shape import concatenate_tensors, pad_tensor
from partita_compiler.lowering.validation import check_shape
from partita_compiler.passes.contractions import make_contraction

# Below this channel count, the input is padded explicitly, so that each kernel row reads a contiguous range.
_PADDED_COPY_CHANNEL_LIMIT = 8
_NARROW_GROUP_SIZES = (1, 2, 4, 8)  # Filters per group.


def _ensure_channels_last(x: Tensor) -> Tensor:
    """Copy `x` to channels-last order if necessary. Layout assignment can reorder a computed tensor, but no input."""
    axes = tensors.make_axes(x.shape)
    match x[tensors.get_indices(axes)]:
        case Load(tensor=Tensor(source=tensors.Input())) as load:
            is_strided = any(axis != load.tensor.rank - 1 for axis in tensors.find_axes_using(load, axes[1]))
        case Load() as load:
            is_strided = False
        case _:
            is_strided = True
    return tensors.copy_tensor(x, get_channels_last_order(x.rank)) if is_strided else x


def _fold_input_padding(x: Tensor, windows: list[Window]) -> tuple[Tensor, list[Window]]:
    """Fold a preceding zero Pad into `windows`, which avoids a copy."""
    if not isinstance(pad := x.source, tensors.ZeroPadded) or 0 in pad.inner.shape:
        return x, windows
    is_nonnegative = all(proves_nonnegative(width) for pair in pad.widths for width in pair)
    if not is_nonnegative or pad.inner.shape[:2] != x.shape[:2]:
        return x, windows
    return pad.inner, [
        window._replace(size=size, pad_begin=window.pad_begin + begin, pad_end=window.pad_end + end)
        for window, size, (begin, end) in zip(windows, pad.inner.shape[2:], pad.widths[2:], strict=True)
    ]


def _upcast_weight(w: Tensor) -> Tensor:
    """Fold the float32 upcast of a 16-bit weight into a new weight, which can have any layout."""
    identity_indices = tensors.get_indices(tensors.make_axes(w.shape))
    match tensors.match_upcast_weight(w[identity_indices]):
        case Apply(operands=(Load(Tensor(shape=w.shape, source=Weight(array)), indices),)):
            if indices == identity_indices:
                return tensors.make_weight(array.astype(w.dtype))
    return w


def build_convolution(x: Tensor, w: Tensor, windows: list[Window], group: int) -> Tensor:
    x, windows = _fold_input_padding(x, windows)
    batch, filters, group_channels = x.shape[0], w.shape[0], w.shape[1]
    output_sizes = tuple(window.output for window in windows)
    taps: Shape = tuple(window.kernel_size for window in windows)
    group_filters = filters // group
    is_narrow = (
        group > 1 and group_filters in _NARROW_GROUP_SIZES and group_channels in range(1, int(group_filters) + 1)
    )
    w = _upcast_weight(w) if is_narrow else w
    if (is_narrow or group_filters == 1) and isinstance(w.source, Weight):
        # These filters are not packed; the kernel reads them in place, vectorized over channels.
        order = (*range(1, w.rank), 0) if is_narrow or group_channels == 1 else get_channels_last_order(w.rank)
        w = Tensor(w.dtype, w.shape, w.source, order=order)
    if is_narrow:
        return _build_narrow_group_convolution(x, w, windows, group_filters)

    if (
        isinstance(group_channels, int)
        and group_channels < _PADDED_COPY_CHANNEL_LIMIT
        and any(window.pad_begin != 0 or window.pad_end != 0 for window in windows)
    ):
        x = pad_tensor(x, [(0, 0), (0, 0), *((window.pad_begin, window.pad_end) for window in windows)], 0)
        windows = [
            window._replace(size=window.size + window.pad_begin + window.pad_end, pad_begin=0, pad_end=0)
            for window in windows
        ]
    x = _ensure_channels_last(x)
    axes = tensors.make_axes(x.shape)
    result = make_contraction(
        (batch, group, group_filters, *output_sizes),
        (*taps, group_channels),
        lambda i, k: load_window_element(x, (i[0], i[1] * group_channels + k[-1]), i[3:], k[:-1], windows, 0),
        lambda i, k: w[[i[1] * group_filters + i[2], k[-1], *k[:-1]]],
        tensors.Convolution(windows, axes, x[tensors.get_indices(axes)]) if group_filters != 1 else None,
    )
    result.order = get_channels_last_order(result.rank, channel_axes=2)
    return reshape_tensor(result, (batch, filters, *output_sizes))


def _build_narrow_group_convolution(x: Tensor, w: Tensor, windows: list[Window], group_filters: Dim) -> Tensor:
    """Convolve with one sliding window over all channels, because a single group would not fill a vector."""
    x, (filters, group_channels, *taps) = _ensure_channels_last(x), w.shape

    def compute_element(i: Indices) -> Scalar:
        def compute_term(k: Indices) -> Scalar:
            *outer, channel, last = k
            source = i[0], i[1] // group_filters * group_channels + channel
            tap = load_window_element(x, source, i[2:], (*outer, last), windows, 0)
            return tap * w[[i[1], channel, *outer, last]]

        return tensors.make_reduction("add", (*taps[:-1], group_channels, taps[-1]), compute_term)

    result = compute_tensor((x.shape[0], filters, *(window.output for window in windows)), compute_element)
    if group_filters != 1:
        result.order = get_channels_last_order(result.rank)
    return result


def _add_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return result
    return map_elements(operator.add, result, reshape_per_channel(tensors.cast_tensor(bias, result.dtype), result))


@lowering("Conv", unsupported_dtypes=[dtypes.FLOAT64], provider_attributes=["int8_operand_dtype"])
def conv(
    out: ValueInfo,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    int8_operand_dtype: np.dtype | None = None,
    **attributes: Any,
) -> Tensor:
    windows = geometry.get_conv_windows(x.shape, w.shape, **attributes)
    group = attributes["group"]
    fused = fuse_qdq_convolution(x, w, int8_operand_dtype, windows, group)
    return _add_bias(fused or build_convolution(x, w, windows, group), bias)


@lowering(
    "ConvTranspose",
    unsupported_dtypes=[dtypes.FLOAT64],
    handles_half_precision=True,
    predicate=lambda node: node.reads[1].constant is not None,
    limits="constant weight",
)
def conv_transpose(out: ValueInfo, x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    """Run an ordinary convolution for each stride phase, and interleave the results."""
    group = attributes["group"]
    windows = geometry.get_conv_transpose_windows(x.shape, w.shape, **attributes)
    assert isinstance(w.source, Weight)
    x, strides = tensors.cast_tensor(x, dtypes.FLOAT32), tuple(window.stride for window in windows)
    # If the stride divides the kernel size, one convolution computes all phases. Zero-padding other kernels to such
    # a size would propagate a NaN to outputs that do not depend on it.
    phases = list(itertools.product(*map(range, strides)))
    is_even = all(window.dilation == 1 and window.kernel_size % window.stride == 0 for window in windows)
    batches = [phases] if is_even else [[phase] for phase in phases]
    parts = [_convolve_phases(x, w.source.array, bias, windows, group, b) for b in batches]
    concatenated, group_filters = concatenate_tensors(parts, 1), w.shape[1]

    def compute_element(i: Indices) -> Scalar:
        shifted = [index + window.pad_begin for index, window in zip(i[2:], windows, strict=True)]
        phase = tensors.linearize_index(list(map(operator.mod, shifted, strides)), strides)
        if is_even:
            channel = (i[1] // group_filters * len(phases) + phase) * group_filters + i[1] % group_filters
        else:
            channel = phase * (group * group_filters) + i[1]
        return concatenated[[i[0], channel, *map(operator.floordiv, shifted, strides)]]

    return compute_tensor(out.dims, compute_element)


def _convolve_phases(
    x: Tensor,
    weight: np.ndarray,
    bias: Tensor | None,
    windows: list[Window],
    group: int,
    phases: Sequence[Sequence[int]],
) -> Tensor:
    """Convolve `phases`, whose taps have the same offsets. Output channels are ordered by group, phase, filter."""

    def list_phase_taps(phase: Sequence[int]) -> list[list[int]]:
        """List the kernel taps of `phase` on each axis, in the order of the inputs that they multiply."""
        return [
            [tap for tap in reversed(range(window.kernel_size)) if tap * window.dilation % window.stride == remainder]
            for window, remainder in zip(windows, phase, strict=True)
        ]

    taps, filter_count = list_phase_taps(phases[0]), group * weight.shape[1]
    lengths = [ceil_divide(window.output + window.pad_begin, window.stride) for window in windows]
    if all(taps):
        phase_windows = []
        for window, axis_taps, length in zip(windows, taps, lengths, strict=True):
            dilation = window.dilation // math.gcd(window.dilation, window.stride)
            begin = axis_taps[0] * window.dilation // window.stride
            end = max(length + (len(axis_taps) - 1) * dilation - begin - window.size, 0)
            phase_windows.append(Window(window.size, len(axis_taps), 1, dilation, begin, end, length))
        channels = list(map(range, weight.shape[:2]))
        by_phase = np.stack([weight[np.ix_(*channels, *list_phase_taps(phase))] for phase in phases], 1)
        grouped = np.moveaxis(by_phase.reshape(group, -1, *by_phase.shape[1:]), 1, 3)
        filters = tensors.make_weight(grouped.reshape(-1, *grouped.shape[3:]).astype(dtypes.FLOAT32))
        result = build_convolution(x, filters, phase_windows, group)
    else:
        shape = x.shape[0], filter_count, *lengths
        result = compute_tensor(shape, lambda _: make_literal(0, dtypes.FLOAT32))
    if bias is None:
        return result
    if bias.shape != (filter_count,):
        raise ValueError(f"bias has shape {list(bias.shape)}; expected [{filter_count}]")
    # Add the bias before interleaving, so that the interleaving is a view that its consumer can inline.
    return _add_bias(result, _repeat_bias_per_phase(bias, group, len(phases)))


def _repeat_bias_per_phase(bias: Tensor, group: int, phase_count: int) -> Tensor:
    rows = reshape_tensor(bias, (group, 1, bias.size // group))
    shape = group, phase_count, rows.shape[2]
    repeated = compute_tensor(shape, lambda i: rows.load_broadcast(i, shape))
    return tensors.copy_tensor(reshape_tensor(repeated, (bias.size * phase_count,)))


@lowering("Col2Im", since=18, unsupported_dtypes=(dtypes.BOOL,))
def col2im(
    out: ValueInfo, columns: Tensor, image_shape: ValueInfo, block_shape: ValueInfo, **attributes: Any
) -> Tensor:
    block = [int(size) for size in get_elements(block_shape)]
    windows = geometry.get_sliding_windows(out.dims[2:], kernel_shape=block, **attributes)
    counts = tuple(window.output for window in windows)
    check_shape("the input", columns, out.dims[0], out.dims[1] * math.prod(block), multiply_dims(counts))

    def compute_term(i: Indices, tap: Indices) -> Scalar:
        """Load the contribution of the patch, if any, whose `tap` covers output pixel `i`."""
        patch: list[Dim] = []
        bounds: list[tuple[Dim, Dim]] = []
        for index, tap_index, window in zip(i[2:], tap, windows, strict=True):
            start = index + window.pad_begin - tap_index * window.dilation
            patch.append(start // window.stride)
            bounds += (patch[-1], window.output), (start - patch[-1] * window.stride, 1)
        row = linearize_index((i[1], *tap), (out.dims[1], *block))
        return scalars.make_bounds_check(bounds, columns[i[0], row, linearize_index(patch, counts)], 0)

    return compute_tensor(out.dims, lambda i: tensors.make_reduction("add", tuple(block), lambda k: compute_term(i, k)))
