"""Window pooling, global pooling and MaxUnpool."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from partita.ir.value_info import get_elements
from partita.operators.geometry.windows import Window, get_conv_transpose_windows, get_sliding_windows
from partita_cpu.reference.math import reductions
from partita_cpu.reference.nn.sliding_windows import Ints, get_output_sizes, get_tap_views, iterate_taps
from partita_cpu.reference.precision import cast_array, compute_in_float32, get_lowest_value, widen_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import (
    check_at_least,
    check_broadcasts_to,
    check_range,
    check_shape,
    check_spatial_rank,
)


def _compute_windows(
    x: np.ndarray,
    kernel_shape: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str,
    ceil_mode: int,
) -> list[Window]:
    check_spatial_rank(x)
    attributes: Any = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    return get_sliding_windows(x.shape[2:], kernel_shape=kernel_shape, ceil_mode=ceil_mode, **attributes)


def _reduce_views(combine: np.ufunc, views: Iterator[np.ndarray]) -> np.ndarray:
    result = next(views).copy()
    for view in views:
        combine(result, view, out=result)
    return result


@register_kernel("MaxPool")
def max_pool(
    x: np.ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
    output_count: int = 1,
) -> tuple[np.ndarray, ...]:
    windows = _compute_windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    widened = widen_array(x)
    maxima = _reduce_views(np.maximum, get_tap_views(widened, windows, get_lowest_value(x.dtype)))
    if output_count < 2:
        return (cast_array(maxima, x.dtype),)
    return cast_array(maxima, x.dtype), _find_max_indices(widened, maxima, windows, storage_order)


def _find_max_indices(x: np.ndarray, maxima: np.ndarray, windows: Sequence[Window], column_major: int) -> np.ndarray:
    """Return the flat index in `x` of the first maximum of each window."""
    plane_size = math.prod(x.shape[2:])
    plane_indices = np.arange(plane_size).reshape(x.shape[2:], order="F" if column_major else "C")
    indices = np.full(maxima.shape, -1, np.int64)
    for values, tap_indices in zip(get_tap_views(x, windows), get_tap_views(plane_indices, windows, -1), strict=True):
        np.copyto(indices, tap_indices, where=(indices < 0) & ((values == maxima) | np.isnan(values)))
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(windows))
    return indices + planes * plane_size


def _count_taps(window: Window, with_padding: int) -> np.ndarray:
    """Count the taps that each output averages along one axis. Taps beyond the padding are always excluded."""
    starts = np.arange(int(window.output)) * window.stride - int(window.pad_begin)
    coordinates = starts[:, None] + np.arange(window.kernel_size) * window.dilation
    low, high = (-window.pad_begin, window.size + window.pad_end) if with_padding else (0, window.size)
    return ((coordinates >= int(low)) & (coordinates < int(high))).sum(axis=1)


@register_kernel("AveragePool")
@compute_in_float32
def average_pool(
    x: np.ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> np.ndarray:
    windows = _compute_windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    per_axis = [_count_taps(window, count_include_pad) for window in windows]
    counts = np.maximum(functools.reduce(np.multiply.outer, per_axis), 1)
    return _reduce_views(np.add, get_tap_views(x, windows)) / counts.astype(x.dtype)


def _compute_abs_power(x: np.ndarray, p: int) -> np.ndarray:
    check_at_least("p", p, 1)
    return np.abs(x) ** p


@register_kernel("LpPool", since=2)
@compute_in_float32
def lp_pool(
    x: np.ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    p: int,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
) -> np.ndarray:
    windows = _compute_windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _reduce_views(np.add, get_tap_views(_compute_abs_power(x, p), windows)) ** (1 / p)


def _get_spatial_axes(x: np.ndarray) -> tuple[int, ...]:
    check_spatial_rank(x)
    return tuple(range(2, x.ndim))


@register_kernel("GlobalMaxPool")
@compute_in_float32
def global_max_pool(x: np.ndarray) -> np.ndarray:
    return reductions.reduce_max(x, _get_spatial_axes(x))


@register_kernel("GlobalAveragePool")
@compute_in_float32
def global_average_pool(x: np.ndarray) -> np.ndarray:
    return reductions.reduce_mean(x, _get_spatial_axes(x))


@register_kernel("GlobalLpPool", since=2)
@compute_in_float32
def global_lp_pool(x: np.ndarray, *, p: int) -> np.ndarray:
    return reductions.reduce_sum(_compute_abs_power(x, p), _get_spatial_axes(x)) ** (1 / p)


@register_kernel("MaxUnpool", since=9)
def max_unpool(
    x: np.ndarray,
    indices: np.ndarray,
    output_shape: np.ndarray | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Ints = None,
    pads: Ints = None,
) -> np.ndarray:
    check_spatial_rank(x)
    check_shape("I", indices, *x.shape)
    shape = get_elements(output_shape)
    if not shape:
        weight_shape = (x.shape[1], 1, *kernel_shape)
        windows = get_conv_transpose_windows(x.shape, weight_shape, strides=strides, pads=pads)
        shape = [*x.shape[:2], *get_output_sizes(windows)]
    if len(shape) != x.ndim:
        raise ValueError(f"output_shape is {shape}; expected {x.ndim} sizes")
    result = np.zeros(math.prod(shape), x.dtype)
    check_range("I", indices, 0, result.size - 1, IndexError)
    result[indices] = x
    return result.reshape(shape)


@register_kernel("MaxpoolWithMask", domain="com.microsoft", dtypes=("float32",))
def max_pool_with_mask(
    x: np.ndarray,
    mask: np.ndarray,
    *,
    kernel_shape: Sequence[int],
    storage_order: int = 0,
    strides: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> np.ndarray:
    """Run a MaxPool in which each row of a window ends at its first masked element.

    `mask` broadcasts over batch and channels; onnxruntime misreads a mask that varies along those axes.
    """
    check_spatial_rank(x)
    check_broadcasts_to("the mask", mask, x.shape)
    windows = get_sliding_windows(x.shape[2:], kernel_shape=kernel_shape, strides=strides, pads=pads, auto_pad=auto_pad)
    is_unmasked = np.broadcast_to(mask, x.shape) != 0
    if len(windows) > 1:  # As in onnxruntime, a plane's first element is never masked.
        is_unmasked[(slice(None), slice(None), *[slice(1)] * len(windows))] = True
    lowest = np.finfo(x.dtype).min
    maxima = np.full((*x.shape[:2], *get_output_sizes(windows)), lowest, x.dtype)
    views = get_tap_views(x, windows, lowest), get_tap_views(is_unmasked, windows, True)
    for tap, values, is_tap_unmasked in zip(iterate_taps(windows), *views, strict=True):
        if tap[-1] == 0:
            is_scanning = is_tap_unmasked
        is_scanning = is_scanning & is_tap_unmasked
        np.maximum(maxima, values, out=maxima, where=is_scanning)
    return maxima
