"""A content-addressed disk cache of compiled models.

Core ML caches its slow device-specific compilation by model path, so the path must be stable.
"""

import functools
import os
import platform
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from partita.utils.packages import hash_packages
from partita.utils.paths import make_cache_directory
from partita.utils.properties import cached_property
from partita.utils.signals import suppress_errors
from partita_compiler.backend.disk_cache import DiskCache
from partita_coreml.runtime.framework import Framework, Predict

MAX_BYTES = 4 << 30


@functools.cache
def _get_toolchain_id() -> str:
    """Identify everything other than the specialization that affects a compiled model."""
    digest = hash_packages("partita", "partita_coreml")
    return f"{metadata.version('coremltools')} {platform.platform()} {digest}"


class ModelCache:
    def __init__(self, framework: Framework, directory: str, compute_units: str) -> None:
        self._framework, self._configured_directory, self._compute_units = framework, directory, compute_units

    def load_model(self, key: str, save_package: Callable[[Path], object]) -> Predict:
        """Load the model cached under `key`. On a miss, build and compile it first."""
        with suppress_errors(OSError):  # The cache directory is missing, read-only or full.
            return self._load_or_compile(self._get_directory(), key, save_package)
        return self._load_or_compile(Path(self._temporary_directory.name), key, save_package)

    @cached_property
    def _temporary_directory(self) -> tempfile.TemporaryDirectory[str]:
        """The fallback directory, which is deleted with this object."""
        return tempfile.TemporaryDirectory(prefix="partita-", ignore_cleanup_errors=True)

    def _load_or_compile(self, directory: Path, key: str, save_package: Callable[[Path], object]) -> Predict:
        def load_compiled(path: Path) -> Predict:
            return self._framework.load_model(path, self._compute_units)

        def compile_package(path: Path) -> None:
            save_package(package := path.with_name("model.mlpackage"))
            self._framework.compile_model(package, path)

        cache, key = DiskCache(directory, MAX_BYTES, "partita-{}.mlmodelc"), f"{_get_toolchain_id()} {key}"
        # A load error that is not caused by a corrupt entry is raised again after recompiling.
        if (predict := cache.read_entry(key, load_compiled)) is not None:
            return predict
        cache.evict_entries(path := cache.write_entry(key, compile_package))
        return load_compiled(path)

    def _get_directory(self) -> Path:
        if not self._configured_directory:
            return make_cache_directory("coreml")
        if (expanded := os.path.expanduser(self._configured_directory)).startswith("~"):
            raise FileNotFoundError(f"there is no home directory for '{expanded}'")
        directory = Path(expanded)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return directory
