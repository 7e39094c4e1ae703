"""A bump allocator for prepacked weights on huge pages, which are faster to fill and to stream."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from partita.utils.signals import suppress_errors
from partita_cpu.runtime.memory import ALIGNMENT, allocate_aligned, map_pages

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 16 * _HUGE_PAGE_BYTES
_MIN_SLAB_ALLOCATION = 1 << 16  # Bytes. A small model should not hold a huge page.
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def _map_huge_pages(byte_count: int) -> np.ndarray:
    return map_pages(byte_count + _HUGE_PAGE_BYTES, use_huge_pages=True)


def _get_aligned_offset(slab: np.ndarray) -> int:
    return -slab.ctypes.data % _HUGE_PAGE_BYTES


def _prefault_slab() -> np.ndarray:
    slab = _map_huge_pages(_SLAB_BYTES)
    slab[_get_aligned_offset(slab) :: mmap.PAGESIZE] = 0
    return slab


class _SlabAllocator(threading.local):
    def __init__(self) -> None:
        # A weak reference, so that a slab is freed with its last weight.
        self._slab: Callable[[], np.ndarray | None] = lambda: None
        self._offset = 0
        self._pending_slabs: list[Callable[[], np.ndarray]] = []

    def allocate_zeros(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        byte_count = math.prod(shape) * dtype.itemsize
        if byte_count < _MIN_SLAB_ALLOCATION or not _HAS_HUGE_PAGES:
            array = allocate_aligned(shape, dtype)
            array.fill(0)
            return array
        return self._allocate_bytes(byte_count).view(dtype).reshape(shape)

    def _allocate_bytes(self, byte_count: int) -> np.ndarray:
        if byte_count > _SLAB_BYTES:
            mapping = _map_huge_pages(byte_count)
            return mapping[_get_aligned_offset(mapping) :][:byte_count]
        if (slab := self._slab()) is None or self._offset + byte_count > len(slab):
            slab = self._pending_slabs.pop(0)() if self._pending_slabs else _map_huge_pages(_SLAB_BYTES)
            self._slab, self._offset = weakref.ref(slab), _get_aligned_offset(slab)
        allocation = slab[self._offset : self._offset + byte_count]
        self._offset += byte_count + -byte_count % ALIGNMENT
        return allocation

    @contextlib.contextmanager
    def prefault_slabs(self, byte_counts: Iterable[int]) -> Iterator[None]:
        """Prefault slabs on another thread during the block, for weights of at least `byte_counts`.

        On a virtual machine, faulting in huge pages can be slower than packing weights into them.
        """
        count = sum(size for size in byte_counts if _MIN_SLAB_ALLOCATION <= size <= _SLAB_BYTES) // _SLAB_BYTES
        if not count or not _HAS_HUGE_PAGES:
            yield
            return

        helper = ThreadPoolExecutor(1, "partita-pages")
        try:
            with suppress_errors(RuntimeError):  # No thread can start.
                self._pending_slabs = [helper.submit(_prefault_slab).result for _ in range(count)]
            yield
        finally:
            self._pending_slabs = []
            helper.shutdown(cancel_futures=True)


_allocator = _SlabAllocator()
allocate_weight, prefault_weight_memory = _allocator.allocate_zeros, _allocator.prefault_slabs
