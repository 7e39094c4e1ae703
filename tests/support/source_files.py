"""The syntax trees of the runtime and the providers, for tests of rules that ruff lacks."""

import ast
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def parse_source_files() -> Iterator[tuple[str, ast.Module]]:
    for directory in "runtime", "providers":
        for path in sorted((_ROOT / directory).rglob("*.py")):
            yield path.relative_to(_ROOT).as_posix(), ast.parse(path.read_text("utf-8"))
