"""Aligned allocation, and the workspace that holds a call's scratch and arena."""

import math
import mmap
from collections.abc import Sequence

import numpy as np

from partita.utils.signals import reraise_signal_exception, suppress_errors

ALIGNMENT = 128  # No vector straddles a cache line, and no two threads share a pair of lines.
_MAX_RETAINED_BYTES = 32 << 20
_MIN_HUGE_PAGE_BYTES = 6 << 20  # A smaller workspace is mostly scratch, of which little is touched.
_MAX_UNDERUSED_CALLS = 16  # Consecutive calls below `shrink_threshold` after which a workspace is freed.


def allocate_aligned(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    byte_count = math.prod(shape) * dtype.itemsize
    raw = np.empty(byte_count + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + byte_count].view(dtype).reshape(shape)


def map_pages(byte_count: int, use_huge_pages: bool) -> np.ndarray:
    """Map anonymous memory, which unlike heap memory is always returned to the system when freed."""
    try:
        pages = mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        reraise_signal_exception(error)
        raise MemoryError(f"cannot allocate {byte_count:,} bytes") from None
    if use_huge_pages:
        with suppress_errors(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class Workspace:
    """The memory of one running call. It is reused, because page faults on fresh memory are slow."""

    __slots__ = ("_array", "_underused_call_count", "address", "capacity_bytes", "shrink_threshold")

    def __init__(self, byte_count: int) -> None:
        self.capacity_bytes = byte_count + byte_count // 4  # 25% extra, so that a growing sequence rarely reallocates.
        self._array = map_pages(self.capacity_bytes, use_huge_pages=self.capacity_bytes >= _MIN_HUGE_PAGE_BYTES)
        self.address = self._array.ctypes.data
        self.shrink_threshold = 0 if self.capacity_bytes <= _MAX_RETAINED_BYTES else self.capacity_bytes // 4
        self._underused_call_count = 0

    def fit_to_size(self, byte_count: int) -> "Workspace":
        """Return this workspace, or a new one if it is too small or has been underused for too many calls."""
        self._underused_call_count = self._underused_call_count + 1 if byte_count < self.shrink_threshold else 0
        is_reusable = byte_count <= self.capacity_bytes and self._underused_call_count < _MAX_UNDERUSED_CALLS
        return self if is_reusable else Workspace(byte_count)
