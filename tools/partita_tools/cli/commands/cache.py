"""`partita cache`."""

import re
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from partita.utils.paths import get_cache_root
from partita_tools.cli import arguments
from partita_tools.io import console

_SUBDIRECTORIES = {"kernels": "compiled kernels", "coreml": "compiled Core ML models"}
# The cache may have been moved into a directory with unrelated files, which must not be deleted.
_ENTRY_PATTERN = re.compile(r"[0-9a-f]{64}|partita-[0-9a-f]{64}\.mlmodelc")


def manage_cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the compiled code.")] = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Show where compiled code is cached and how much there is, or clear it."""
    root = get_cache_root()
    parts: list[dict[str, Any]] = []
    for name in _SUBDIRECTORIES:
        paths = (root / name).glob("*") if root else ()
        entries = [path for path in paths if _ENTRY_PATTERN.fullmatch(path.name)]
        parts.append({"name": name, "entries": len(entries), "bytes": sum(map(_get_entry_size, entries))})
        for path in entries if clear else ():
            _delete_entry(path)
    if as_json:
        console.print_json({"folder": root and str(root), "parts": parts, "cleared": clear})
        return
    if root is None:
        console.print_line("There is no cache without a home directory; set PARTITA_CACHE_DIR.")
        return
    console.print_line(f"{'Cleared from' if clear else 'The cache is'} {root}")
    rows = (
        [description, part["entries"], f"{part['bytes'] / 1e6:.1f}"]
        for description, part in zip(_SUBDIRECTORIES.values(), parts, strict=True)
    )
    console.print_table(["content", "entries", "MB"], rows)


def _get_entry_size(entry: Path) -> int:
    try:
        return sum(path.lstat().st_size for path in (entry, *entry.rglob("*")) if path.is_file())
    except FileNotFoundError:  # A running session has just evicted it.
        return 0


def _delete_entry(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)
