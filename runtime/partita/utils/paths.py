"""The location of Partita's cache."""

import os
from pathlib import Path

from partita.utils.locks import defer_fork
from partita.utils.signals import suppress_errors


def get_cache_root() -> Path | None:
    """Return the cache's path, which may not exist yet, or None for a user with no home directory."""
    if override := os.environ.get("PARTITA_CACHE_DIR"):
        return Path(override)
    with defer_fork():
        import platformdirs

    # Without a home directory, some releases raise and others leave "~" unexpanded.
    with suppress_errors(RuntimeError, KeyError):
        if (root := Path(platformdirs.user_cache_dir("partita"))).is_absolute():
            return root
    return None


def make_cache_directory(*parts: str) -> Path:
    """Create a directory in the cache that is private to the user. Raise OSError on failure."""
    if (directory := get_cache_root()) is None:
        raise FileNotFoundError("the user has no home directory, and PARTITA_CACHE_DIR is not set")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for part in parts:
        directory /= part
        directory.mkdir(mode=0o700, exist_ok=True)
    return directory
