"""Conv and ConvTranspose as GEMMs, and Col2Im."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.operators.geometry.windows import Window, get_conv_transpose_windows, get_conv_windows, get_sliding_windows
from partita_cpu.reference.nn.sliding_windows import Ints, get_output_sizes, get_tap_index, get_tap_views, iterate_taps
from partita_cpu.reference.precision import compute_in_float32
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import reshape_per_channel

# im2col replicates the input once per kernel tap, so it runs in blocks of about this many elements.
_MAX_IM2COL_ELEMENTS = 1 << 23


def _add_bias(result: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    if bias is not None:
        result += reshape_per_channel("bias", bias, result)
    return result


def _crop_padding(padded: np.ndarray, windows: Sequence[Window], sizes: Sequence[int]) -> np.ndarray:
    slices = [slice(window.pad_begin, window.pad_begin + size) for window, size in zip(windows, sizes, strict=True)]
    index: Any = ..., *slices
    return padded[index]


def compute_convolution(x: np.ndarray, w: np.ndarray, windows: Sequence[Window], group: int) -> np.ndarray:
    """Compute a convolution without bias, in the dtype of the operands."""
    result = np.empty((len(x), len(w), *get_output_sizes(windows)), x.dtype)
    if not result.size:
        return result
    reduction_size = math.prod(w.shape[1:])
    filters = w.reshape(group, len(w) // group, reduction_size)
    views = list(get_tap_views(x, windows))
    row_size = max(group * reduction_size * math.prod(result.shape[3:]), 1)
    rows_per_block = max(_MAX_IM2COL_ELEMENTS // row_size, 1)
    images_per_block = max(rows_per_block // result.shape[2], 1)
    for image in range(0, len(x), images_per_block):
        for row in range(0, result.shape[2], rows_per_block):
            block = np.s_[image : image + images_per_block, :, row : row + rows_per_block]
            target = result[block]
            block_views = [view[block] for view in views]
            unfolded = np.stack(block_views, axis=2) if len(block_views) > 1 else block_views[0]
            columns = unfolded.reshape(len(target), group, reduction_size, math.prod(target.shape[2:]))
            target[...] = (filters @ columns).reshape(target.shape)
    return result


@register_kernel("Conv")
@compute_in_float32
def conv(
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> np.ndarray:
    attributes: Any = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    windows = get_conv_windows(x.shape, w.shape, group=group, kernel_shape=kernel_shape, **attributes)
    return _add_bias(compute_convolution(x, w, windows, group), bias)


@register_kernel("ConvTranspose")
@compute_in_float32
def conv_transpose(
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> np.ndarray:
    windows = get_conv_transpose_windows(
        x.shape,
        w.shape,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        output_padding=output_padding,
        output_shape=output_shape,
    )
    batch, channels, *sizes = x.shape
    leading_shape = batch, w.shape[1] * group
    columns = x.reshape(batch, group, channels // group, math.prod(sizes))
    filters = w.reshape(group, channels // group, *w.shape[1:]).swapaxes(1, 2)

    # Accumulate each tap into a padded output, and crop the padding at the end.
    extents = [
        int(max((window.size - 1) * window.stride + window.effective_kernel_size, window.pad_begin + window.output))
        for window in windows
    ]
    padded = np.zeros((*leading_shape, *extents), x.dtype)
    for tap in iterate_taps(windows):
        tap_index: Any = ..., *tap
        contribution = np.ascontiguousarray(filters[tap_index]) @ columns
        padded[get_tap_index(windows, tap, sizes)] += contribution.reshape(*leading_shape, *sizes)
    return _add_bias(_crop_padding(padded, windows, get_output_sizes(windows)), bias)


@register_kernel("Col2Im", since=18)
@compute_in_float32
def col2im(
    columns: np.ndarray,
    image_shape: np.ndarray,
    block_shape: np.ndarray,
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> np.ndarray:
    windows = get_sliding_windows(
        tuple(image_shape.tolist()),
        kernel_shape=block_shape.tolist(),
        strides=strides,
        dilations=dilations,
        pads=pads,
    )
    counts, block_size = get_output_sizes(windows), math.prod(block_shape.tolist())
    if columns.ndim != 3 or columns.shape[1] % block_size or columns.shape[2] != math.prod(counts):
        raise ValueError(
            f"the input has shape {list(columns.shape)}; "
            f"expected [N, C * {block_size}, {math.prod(counts)}] for {math.prod(counts)} blocks"
        )
    leading_shape = len(columns), columns.shape[1] // block_size
    blocks = columns.reshape(*leading_shape, block_size, *counts)
    extents = [int(window.pad_begin + window.size + window.pad_end) for window in windows]
    padded = np.zeros((*leading_shape, *extents), columns.dtype)
    for tap_index, tap in enumerate(iterate_taps(windows)):
        padded[get_tap_index(windows, tap, counts)] += blocks[:, :, tap_index]
    return _crop_padding(padded, windows, image_shape.tolist())
