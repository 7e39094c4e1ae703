"""Strided views of the elements under each tap (kernel position) of a convolution or pooling window."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from partita.operators.geometry.windows import Window

Ints = Sequence[int] | None


def get_output_sizes(windows: Sequence[Window]) -> list[int]:
    return [int(window.output) for window in windows]


def iterate_taps(windows: Sequence[Window]) -> Iterator[tuple[int, ...]]:
    """Iterate over the kernel positions in row-major order."""
    return itertools.product(*(range(window.kernel_size) for window in windows))


def get_tap_index(windows: Sequence[Window], tap: Sequence[int], counts: Sequence[int]) -> Any:
    """Return the index of the elements of a padded tensor that `tap` covers in `counts` window positions per axis."""
    slices = [
        slice(offset * window.dilation, offset * window.dilation + count * window.stride, window.stride)
        for window, offset, count in zip(windows, tap, counts, strict=True)
    ]
    return ..., *slices


def get_tap_views(x: np.ndarray, windows: Sequence[Window], fill: Any = 0) -> Iterator[np.ndarray]:
    """Yield, for each tap, the input element that it reads for every output, or `fill` outside the input."""
    widths = [(0, 0)] * (x.ndim - len(windows))
    for window in windows:
        end = (window.output - 1) * window.stride + window.effective_kernel_size - window.pad_begin
        widths.append((int(window.pad_begin), max(int(end - window.size), 0)))
    padded = np.pad(x, widths, constant_values=fill) if any(map(any, widths)) else x
    counts = get_output_sizes(windows)
    return (padded[get_tap_index(windows, tap, counts)] for tap in iterate_taps(windows))
