"""Compiled code on disk. The cache is disposable: any failure in it costs at most a recompile."""

import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from partita.utils.packages import hash_packages
from partita.utils.paths import make_cache_directory
from partita.utils.signals import reraise_signal_exception, suppress_errors

Entry = TypeVar("Entry")

MAX_BYTES = 256 << 20  # Limit of the kernel cache.
_DIGEST_SIZE = hashlib.sha256().digest_size
_TEMPORARY_PREFIX = "partita-draft-"
_TEMPORARY_MAX_AGE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class DiskCache:
    """An LRU cache of files or directory trees, shared among processes. It leaves other files in `directory` alone."""

    directory: Path
    max_bytes: int
    name_format: str = "{}"  # Formats the SHA-256 digest of a key as the name of its entry.

    def get_path(self, key: str) -> Path:
        return self.directory / self.name_format.format(hashlib.sha256(key.encode()).hexdigest())

    def read_entry(self, key: str, read: Callable[[Path], Entry]) -> Entry | None:
        """Return `read(path)`, or None on a miss. If `read` raises, the entry may be corrupt and is deleted."""
        if (path := self.get_path(key)).exists():
            with suppress_errors(OSError):
                os.utime(path)  # Marks it as recently used.
            try:
                return read(path)
            except Exception as error:
                reraise_signal_exception(error)
                _delete_path(path)
        return None

    def write_entry(self, key: str, write: Callable[[Path], object]) -> Path:
        """Have `write` create a path in a temporary directory, and rename it atomically to the returned path."""
        path = self.get_path(key)
        with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=self.directory) as temporary_directory:
            write(temporary_path := Path(temporary_directory, path.name))
            try:
                os.replace(temporary_path, path)
            except OSError as error:
                reraise_signal_exception(error)
                if not path.is_dir():  # Otherwise another process wrote the entry first.
                    raise
        return path

    def evict_entries(self, newest: Path) -> None:
        """Delete LRU entries beyond `max_bytes`, except `newest`, and temporary directories of killed processes."""
        with suppress_errors(OSError):
            entries = [(path, path.stat()) for path in self.directory.glob(self.name_format.format("[0-9a-f]" * 64))]
            remaining_bytes = self.max_bytes
            for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime):
                is_tree = stat.S_ISDIR(status.st_mode)
                files = [file.stat() for file in path.rglob("*") if file.is_file()] if is_tree else [status]
                remaining_bytes -= sum(file.st_size for file in files)
                if remaining_bytes < 0 and path != newest:
                    _delete_path(path)
            for path in self.directory.glob(f"{_TEMPORARY_PREFIX}*"):
                if time.time() - path.stat().st_mtime > _TEMPORARY_MAX_AGE_SECONDS:
                    _delete_path(path)


def _delete_path(path: Path) -> None:
    with suppress_errors(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


@cache
def compute_source_digest(*backend_packages: str) -> str:
    """Hash the source of the runtime, the compiler and `backend_packages`."""
    return hash_packages("partita", "partita_compiler", *backend_packages)


def load_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the machine code that the kernel cache has for `key`. On a miss, call `build` and store its result."""

    def compute_checksum(path: Path, code: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + code).digest()

    def write_code(path: Path) -> None:
        path.write_bytes(compute_checksum(path, code) + code)
        path.chmod(0o600)

    with suppress_errors(OSError):
        kernel_cache = _open_kernel_cache()
        stored = kernel_cache.read_entry(key, Path.read_bytes) or b""
        if stored[:_DIGEST_SIZE] == compute_checksum(kernel_cache.get_path(key), stored[_DIGEST_SIZE:]):
            return stored[_DIGEST_SIZE:]
    code = build()
    with suppress_errors(OSError):
        kernel_cache = _open_kernel_cache()
        if (path := kernel_cache.write_entry(key, write_code)).name.startswith("00"):
            kernel_cache.evict_entries(path)  # The directory scan is amortized over 256 writes.
    return code


def _open_kernel_cache() -> DiskCache:
    directory = make_cache_directory("kernels")
    status = directory.stat()
    # Entries are executed, so no other user may be able to write them.
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"another user can write to the cache directory {directory}")
    return DiskCache(directory, MAX_BYTES)
