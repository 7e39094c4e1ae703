"""Copies between host and device, through a ring buffer of pinned memory."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from partita.utils.locks import create_lock

_RING_BYTES = 32 << 20
_CHUNK_BYTES = 8 << 20  # The host copies one chunk while the device copies another.
_BYTES_PER_THREAD = 2 << 20  # One thread copies at a fraction of the bus's bandwidth.

_copy_pool = ThreadPoolExecutor(_CHUNK_BYTES // _BYTES_PER_THREAD - 1, "partita-copy")


def _copy_in_parallel(target: np.ndarray, source: np.ndarray) -> None:
    starts = range(_BYTES_PER_THREAD, source.size, _BYTES_PER_THREAD)
    spans = (slice(start, start + _BYTES_PER_THREAD) for start in starts)
    futures = [_copy_pool.submit(np.copyto, target[span], source[span]) for span in spans]
    try:
        target[:_BYTES_PER_THREAD] = source[:_BYTES_PER_THREAD]
    finally:
        for future in futures:
            future.result()


class StagingBuffer:
    """The ring buffer of one device, which must be the current device during each copy."""

    def __init__(self) -> None:
        self._ring = cupyx.empty_pinned(_RING_BYTES, np.uint8)
        self._address = self._ring.ctypes.data
        self._used_bytes = 0
        self._pending_streams: dict[int, Any] = {}  # Streams whose copies from the ring may be incomplete.
        self._lock = create_lock()

    def _reserve_bytes(self, size: int) -> int:
        if self._used_bytes + size > _RING_BYTES:
            for stream in self._pending_streams.values():
                stream.synchronize()
            self._pending_streams.clear()
            self._used_bytes = 0
        start = self._used_bytes
        self._used_bytes += -(-size // 256) * 256
        return start

    def copy_to_device(self, address: int, data: np.ndarray) -> None:
        source, stream = data.reshape(-1).view(np.uint8), cupy.cuda.get_current_stream()
        with self._lock:
            for offset in range(0, source.size, _CHUNK_BYTES):
                chunk = source[offset : offset + _CHUNK_BYTES]
                start = self._reserve_bytes(chunk.size)
                _copy_in_parallel(self._ring[start : start + chunk.size], chunk)
                self._pending_streams[stream.ptr] = stream
                kind = runtime.memcpyHostToDevice
                runtime.memcpyAsync(address + offset, self._address + start, chunk.size, kind, stream.ptr)

    def copy_to_host(self, address: int, data: np.ndarray) -> None:
        target, stream = data.reshape(-1).view(np.uint8), cupy.cuda.get_current_stream()
        with self._lock:
            for offset in range(0, target.size, _CHUNK_BYTES):
                chunk = target[offset : offset + _CHUNK_BYTES]
                start, kind = self._reserve_bytes(chunk.size), runtime.memcpyDeviceToHost
                runtime.memcpyAsync(self._address + start, address + offset, chunk.size, kind, stream.ptr)
                stream.synchronize()
                _copy_in_parallel(chunk, self._ring[start : start + chunk.size])
