"""Operations on whole Python packages, including their subpackages."""

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from partita.utils.locks import defer_fork


def import_submodules(package_name: str) -> None:
    """Import every module below a package, at any depth, so that its operators are registered."""
    search_path = importlib.import_module(package_name).__path__
    for module in pkgutil.iter_modules(search_path, f"{package_name}."):
        importlib.import_module(module.name)
        if module.ispkg:
            import_submodules(module.name)


def hash_packages(*package_names: str) -> str:
    """Return a digest of the path and content of every source file, in any language, of the packages."""
    with defer_fork():
        import hashlib  # Loading OpenSSL would slow down `import partita`.

    digest = hashlib.sha256()
    for package_name in package_names:
        for root in map(Path, importlib.import_module(package_name).__path__):
            for path in _find_source_files(root):
                data = path.read_bytes()
                header = f"{package_name}/{path.relative_to(root).as_posix()} {len(data)}\n"
                digest.update(header.encode() + data)
    return digest.hexdigest()


def _find_source_files(directory: Path) -> Iterator[Path]:
    """Yield files recursively in sorted order, excluding bytecode caches and hidden files."""
    for path in sorted(directory.iterdir()):
        if path.name == "__pycache__" or path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _find_source_files(path)
        else:
            yield path
