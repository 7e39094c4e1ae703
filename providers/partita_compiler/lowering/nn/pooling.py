"""Pooling."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from partita.ir.dims import Dim, ceil_divide, proves_nonnegative
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import windows as geometry
from partita.operators.geometry.windows import Window
from partita_compiler.ir import scalars, tensors
from partita_compiler.ir.scalars import Index, Scalar, apply_function, make_cast
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor, reduce_tensor
from partita_compiler.lowering.common import convert_dim_to_scalar, map_elements
from partita_compiler.lowering.math.reductions import reduce_mean
from partita_compiler.lowering.registry import lowering

_MAX_PLANAR_CHANNELS = 4
_MAX_COPY_MARGIN = 16


def load_window_element(
    x: Tensor, leading_indices: Indices, output_indices: Indices, taps: Indices, windows: Sequence[Window], fill: Any
) -> Scalar:
    """Load the element of `x` at kernel position `taps` of the window for `output_indices`, or `fill` in padding."""
    spatial_indices = [
        o * w.stride + t * w.dilation - w.pad_begin for o, t, w in zip(output_indices, taps, windows, strict=True)
    ]
    bounds = [
        (index, size)
        for index, size, window in zip(spatial_indices, x.shape[2:], windows, strict=True)
        if not _is_in_bounds(window)
    ]
    return scalars.make_bounds_check(bounds, x[[*leading_indices, *spatial_indices]], fill)


def _is_in_bounds(window: Window) -> bool:
    unpadded_output = (window.size - window.effective_kernel_size) // window.stride + 1
    return window.pad_begin == 0 and window.output == unpadded_output


def _build_pooling(function: str, x: Tensor, windows: list[Window]) -> Tensor:
    identity_value = scalars.get_identity_value(function, x.dtype)
    # With channels last, all vector lanes share the bounds checks. In a planar layout each lane needs its own.
    is_planar = isinstance(x.source, tensors.Input) or proves_nonnegative(_MAX_PLANAR_CHANNELS - x.shape[1])
    if is_planar and not all(map(_is_in_bounds, windows)) and all(map(_has_small_margins, windows)):
        x, windows = _copy_padded_planes(x, windows, identity_value)
    taps = [window.kernel_size for window in windows]
    if math.prod(taps) <= 2 * sum(taps) or any(window.stride > 1 for window in windows):
        return _reduce_windows(function, x, windows, identity_value)
    for axis, window in enumerate(windows):  # Reduce large overlapping windows separably, one axis at a time.
        unit_windows = [Window(size, 1, 1, 1, 0, 0, size) for size in x.shape[2:]]
        x = _reduce_windows(function, x, [*unit_windows[:axis], window, *unit_windows[axis + 1 :]], identity_value)
    return x


def _reduce_windows(function: str, x: Tensor, windows: list[Window], identity_value: Scalar) -> Tensor:
    taps = tuple(window.kernel_size for window in windows)
    return compute_tensor(
        (*x.shape[:2], *(window.output for window in windows)),
        lambda i: tensors.make_reduction(
            function, taps, lambda k: load_window_element(x, i[:2], i[2:], k, windows, identity_value)
        ),
    )


def _has_small_margins(window: Window) -> bool:
    """Return whether a padded copy is only slightly larger than the input."""
    margins = window.pad_begin, window.pad_end, window.stride
    return all(proves_nonnegative(_MAX_COPY_MARGIN - margin) for margin in margins)


def _copy_padded_planes(x: Tensor, windows: list[Window], fill: Scalar) -> tuple[Tensor, list[Window]]:
    """Copy the range that `windows` cover, including padding. Return the copy and unpadded windows over it."""
    sizes = [(window.output - 1) * window.stride + window.effective_kernel_size for window in windows]
    shifts = [w._replace(kernel_size=1, stride=1, output=n) for w, n in zip(windows, sizes, strict=True)]
    copy = compute_tensor(
        (*x.shape[:2], *sizes), lambda i: load_window_element(x, i[:2], i[2:], [0] * len(sizes), shifts, fill)
    )
    unpadded_windows = [w._replace(size=n, pad_begin=0, pad_end=0) for w, n in zip(windows, sizes, strict=True)]
    return tensors.materialize_tensor(copy, range(x.rank)), unpadded_windows


@lowering("MaxPool", predicate=lambda node: len(node.outputs) == 1, limits="no Indices output")
def max_pool(out: ValueInfo, x: Tensor, *, storage_order: int = 0, **attributes: Any) -> Tensor:
    return _build_pooling("max", x, geometry.get_sliding_windows(x.shape[2:], **attributes))


def _count_valid_taps(output_index: Dim, window: Window, with_padding: bool) -> Scalar:
    start = output_index * window.stride - (0 if with_padding else window.pad_begin)
    size = window.size + (window.pad_begin + window.pad_end if with_padding else 0)
    first, end = (Index(ceil_divide(edge - start, window.dilation)) for edge in (0, size))
    # At least 1, so that a window entirely in the padding averages to 0.
    return apply_function("max", apply_function("min", end, window.kernel_size) - apply_function("max", first, 0), 1)


@lowering("AveragePool")
def average_pool(out: ValueInfo, x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    windows = geometry.get_sliding_windows(x.shape[2:], **attributes)
    sums = _build_pooling("add", x, windows)
    is_padded = any(window.pad_begin != 0 or window.pad_end != 0 for window in windows)

    def compute_element(i: Indices) -> Scalar:
        if not attributes.get("ceil_mode") and (count_include_pad or not is_padded):
            return sums[i] / convert_dim_to_scalar(math.prod(window.kernel_size for window in windows), x.dtype)
        counts = (_count_valid_taps(o, w, bool(count_include_pad)) for o, w in zip(i[2:], windows, strict=True))
        return sums[i] / make_cast(math.prod(counts), x.dtype)  # type: ignore[arg-type]

    return compute_tensor(sums.shape, compute_element)


def _compute_lp_norm(x: Tensor, p: float, sum_elements: Any) -> Tensor:
    if p == 2:
        return map_elements("sqrt", sum_elements(map_elements(operator.mul, x, x)))
    powers = map_elements(lambda value: apply_function("pow", apply_function("abs", value), p), x)
    return map_elements(lambda value: apply_function("pow", value, 1 / p), sum_elements(powers))


@lowering("LpPool", since=2)
def lp_pool(out: ValueInfo, x: Tensor, *, p: int, **attributes: Any) -> Tensor:
    windows = geometry.get_sliding_windows(x.shape[2:], **attributes)
    return _compute_lp_norm(x, p, lambda powers: _build_pooling("add", powers, windows))


@lowering("GlobalLpPool", since=2)
def global_lp_pool(out: ValueInfo, x: Tensor, *, p: int) -> Tensor:
    return _compute_lp_norm(x, p, lambda powers: reduce_tensor("add", powers, range(2, x.rank)))


@lowering("GlobalAveragePool")
def global_average_pool(out: ValueInfo, x: Tensor) -> Tensor:
    return reduce_mean(x, range(2, x.rank))


@lowering("GlobalMaxPool")
def global_max_pool(out: ValueInfo, x: Tensor) -> Tensor:
    return reduce_tensor("max", x, range(2, x.rank))
