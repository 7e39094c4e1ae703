"""Pooling. Padding is always explicit, so MIL's padding rules do not apply."""

import math
from collections.abc import Sequence
from typing import Any

from partita.ir.graph import Node
from partita.operators.geometry.windows import Window, get_sliding_windows
from partita_coreml.builders.convolution import get_window_arguments, is_dilated
from partita_coreml.builders.interface import builder
from partita_coreml.builders.reductions import reduce_axes
from partita_coreml.mil import Mil, Var


def _compute_padding(windows: Sequence[Window]) -> list[tuple[int, int]]:
    """Return the padding that the windows cover, which with `ceil_mode` can exceed the declared padding."""
    pairs = []
    for window in windows:
        end = (window.output - 1) * window.stride + window.effective_kernel_size - window.pad_begin
        pairs.append((int(window.pad_begin), max(int(end - window.size), 0)))
    return pairs


def _check_pool(node: Node) -> str | None:
    if is_dilated(node):
        return "Core ML has no dilated pooling"
    kernel, pads = tuple(node.attributes["kernel_shape"]), node.attributes.get("pads") or ()
    if any(width >= kernel_size for width, kernel_size in zip(pads, kernel * 2, strict=False)):
        return f"pads {list(pads)} are not all below kernel_shape {list(kernel)}, so a window covers only padding"
    return None


def _average_windows(mil: Mil, x: Var, windows: Sequence[Window], counted_padding: Sequence[tuple[int, int]]) -> Var:
    """Average each window. Only `counted_padding` counts toward the divisor."""
    pairs = zip(_compute_padding(windows), counted_padding, strict=True)
    return mil.avg_pool(
        mil.pad(x, counted_padding),
        kernel_sizes=[window.kernel_size for window in windows],
        exclude_padding_from_average=True,
        **get_window_arguments(windows, [(needed[0] - part[0], needed[1] - part[1]) for needed, part in pairs]),
    )


@builder("MaxPool", check=_check_pool, limits="no dilation or indices")
def max_pool(mil: Mil, x: Var, *, storage_order: int = 0, **attributes: Any) -> Var:
    windows = get_sliding_windows(x.shape[2:], **attributes)
    kernel_sizes = [window.kernel_size for window in windows]
    return mil.max_pool(x, kernel_sizes=kernel_sizes, **get_window_arguments(windows, _compute_padding(windows)))


@builder("AveragePool", check=_check_pool, limits="no dilation")
def average_pool(mil: Mil, x: Var, *, count_include_pad: int = 0, **attributes: Any) -> Var:
    windows = get_sliding_windows(x.shape[2:], **attributes)
    counted_padding = [
        (begin, min(pad_end, int(window.pad_end))) if count_include_pad else (0, 0)
        for window, (begin, pad_end) in zip(windows, _compute_padding(windows), strict=True)
    ]
    return _average_windows(mil, x, windows, counted_padding)


@builder("LpPool", since=2, check=_check_pool, limits="no dilation")
def lp_pool(mil: Mil, x: Var, *, p: int, **attributes: Any) -> Var:
    windows = get_sliding_windows(x.shape[2:], **attributes)
    mean = _average_windows(mil, mil.power(mil.abs(x), p), windows, _compute_padding(windows))
    return mil.power(mil.mul(mean, math.prod(window.kernel_size for window in windows)), 1 / p)


@builder("GlobalAveragePool")
def global_average_pool(mil: Mil, x: Var) -> Var:
    return reduce_axes(mil, "mean", x, range(2, x.rank))


@builder("GlobalMaxPool")
def global_max_pool(mil: Mil, x: Var) -> Var:
    return reduce_axes(mil, "max", x, range(2, x.rank))


@builder("GlobalLpPool", since=2)
def global_lp_pool(mil: Mil, x: Var, *, p: int) -> Var:
    return mil.power(reduce_axes(mil, "sum", mil.power(mil.abs(x), p), range(2, x.rank)), 1 / p)
