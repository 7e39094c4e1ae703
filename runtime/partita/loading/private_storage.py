"""Anonymous files that hold copies of weights, unaffected by later writes to the model's files."""

import io
import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from partita.errors import InvalidGraph
from partita.utils.paths import make_cache_directory
from partita.utils.signals import call_uninterrupted, reraise_signal_exception, suppress_errors

MIN_MAPPED_BYTES = 1 << 16  # Smaller tensors do not justify whole pages.
_CHUNK_BYTES = 8 << 20
_COPY_THREAD_COUNT = 4
_MIN_SEGMENT_BYTES = 1 << 20

# Writes data to a file, starting at an offset.
Writer = Callable[[io.FileIO, int], None]


class PrivateStorage:
    """One model's weight copies, stored consecutively in a few memory-mapped files.

    A mapping holds a file descriptor for its lifetime. Each file is as large as all earlier ones together, so their
    number is logarithmic in the total size. The unused part of a file is sparse, and never read.
    """

    def __init__(self, expected_bytes: int) -> None:
        self._min_capacity = max(expected_bytes, _MIN_SEGMENT_BYTES)
        self._total_capacity = self._used_bytes = 0
        self._segment: tuple[io.FileIO, mmap.mmap] | None = None
        self._is_closed = False

    def close(self) -> None:
        """Stop mapping: later data stays in memory. Existing mappings live as long as their arrays."""
        self._is_closed = True
        self._close_segment()

    def store_array(self, array: np.ndarray) -> np.ndarray:
        """Return a mapped copy, or `array` itself if it is small or the disk is full."""
        mapped = self._store_bytes(array.nbytes, partial(_write_array, array))
        return array if mapped is None else np.ndarray(array.shape, array.dtype, mapped)

    def snapshot_file(self, path: Path) -> np.ndarray:
        """Return the file's bytes as a mapped copy, or in memory if it is small or the disk is full."""
        try:
            with path.open("rb") as source:
                size = os.fstat(source.fileno()).st_size
                if (mapped := self._store_bytes(size, partial(_copy_file, source, size))) is not None:
                    return mapped
                source.seek(0)
                return np.frombuffer(source.read(), np.uint8)
        except OSError as error:
            reraise_signal_exception(error)
            message = f"cannot read external data file '{path}': {error.strerror}"
            raise InvalidGraph(message) from None

    def _store_bytes(self, size: int, write: Writer) -> np.ndarray | None:
        if self._is_closed or size < MIN_MAPPED_BYTES:
            return None
        try:
            # A file system shares only whole blocks between two files.
            offset = self._used_bytes + -self._used_bytes % mmap.PAGESIZE
            if self._segment is None or offset + size > len(self._segment[1]):
                # `tempfile` and `mkdir` discard an OSError, even a signal handler's.
                call_uninterrupted(partial(self._start_segment, size))
                offset = 0
            assert self._segment is not None
            file, mapping = self._segment
            write(file, offset)
        except (OSError, ValueError) as error:
            reraise_signal_exception(error)
            if self._segment:
                with suppress_errors(OSError):  # Frees the space of the partial write.
                    self._segment[0].truncate(self._used_bytes)
            self.close()
            return None
        self._used_bytes = offset + size
        return np.ndarray((size,), np.uint8, mapping, offset)

    def _start_segment(self, min_bytes: int) -> None:
        self._close_segment()
        capacity = max(min_bytes, self._min_capacity, self._total_capacity)
        file = create_private_file()
        try:
            file.truncate(capacity)
            mapping = mmap.mmap(file.fileno(), capacity, access=mmap.ACCESS_READ)
        except BaseException:
            file.close()
            raise
        self._total_capacity += capacity
        self._segment = file, mapping

    def _close_segment(self) -> None:
        if self._segment:
            self._segment[0].close()
        self._segment, self._used_bytes = None, 0


def create_private_file() -> io.FileIO:
    """Create an unbuffered anonymous file: a write to a full disk fails immediately, and closing writes nothing."""
    try:  # The temporary directory is often backed by memory, so prefer the cache directory.
        return tempfile.TemporaryFile(buffering=0, dir=make_cache_directory())
    except OSError as error:
        reraise_signal_exception(error)
        return tempfile.TemporaryFile(buffering=0)


def _write_array(array: np.ndarray, target: io.FileIO, offset: int) -> None:
    remaining = array.reshape(-1).view(np.uint8).data
    target.seek(offset)
    while remaining:
        remaining = remaining[target.write(remaining) :]


def _copy_file(source: IO[bytes], size: int, target: io.FileIO, offset: int) -> None:
    # `copy_file_range` is not available on every system, or for every pair of files.
    with suppress_errors(AttributeError, OSError, RuntimeError):
        _copy_file_in_kernel(source.fileno(), size, target.fileno(), offset)
        return
    for start in range(0, size, _CHUNK_BYTES):
        length = min(_CHUNK_BYTES, size - start)
        if len(chunk := source.read(length)) < length:
            raise OSError(f"copied fewer than the expected {length} bytes at offset {start}")
        _write_array(np.frombuffer(chunk, np.uint8), target, offset + start)


def _copy_file_in_kernel(source: int, size: int, target: int, offset: int) -> None:
    """Copy with `copy_file_range`, which is faster, and copies no data on a file system that shares blocks."""

    def copy_chunk(start: int) -> None:
        length = min(_CHUNK_BYTES, size - start)
        # Writes to a file are serialized, but page allocation, which can take longer, runs in parallel.
        os.posix_fadvise(target, offset + start, length, os.POSIX_FADV_WILLNEED)
        if os.copy_file_range(source, target, length, start, offset + start) < length:
            raise OSError(f"copied fewer than the expected {length} bytes at offset {start}")

    if size <= _CHUNK_BYTES:
        copy_chunk(0)
        return
    with ThreadPoolExecutor(_COPY_THREAD_COUNT, "partita-copy") as pool:
        list(pool.map(copy_chunk, range(0, size, _CHUNK_BYTES)))
