"""Console output. Names come from models, so markup and terminal control sequences in them are escaped."""

import contextlib
import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column, Table
from rich.text import Text


def escape_text(value: object) -> str:
    """Return `value` as one line of text, with control characters escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def print_line(text: object) -> None:
    print(escape_text(text))


def print_note(text: object) -> None:
    """Print to stderr a message that is not part of the result."""
    print(escape_text(text), file=sys.stderr)


def print_diagnostic(kind: str, message: object) -> None:
    print_note(f"partita: {kind}: {message}")


def _create_progress(*columns: ProgressColumn, animates: bool) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        *columns,
        console=Console(stderr=True),
        auto_refresh=animates,
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )


@contextlib.contextmanager
def show_activity(activity: str, animates: bool = True) -> Iterator[None]:
    """Show `activity` on a terminal. Animation runs on a thread, which disturbs timings."""
    columns = (SpinnerColumn(), TimeElapsedColumn()) if animates else ()
    with _create_progress(*columns, animates=animates) as progress:
        progress.add_task(escape_text(activity), total=None)
        yield


def track_iterations(activity: str, count: int) -> Iterator[int]:
    """Yield `range(count)`, with a progress bar on a terminal that is redrawn only between iterations."""
    with _create_progress(BarColumn(), MofNCompleteColumn(), animates=False) as progress:
        task = progress.add_task(activity, total=count)
        last_refresh = time.monotonic()
        for index in range(count):
            yield index
            if time.monotonic() - last_refresh > 0.2:
                progress.update(task, completed=index + 1, refresh=True)
                last_refresh = time.monotonic()


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("" if cell is None else escape_text(cell)) for cell in row))
    # Rows are not wrapped in a pipe, so that grep matches whole rows.
    console = Console(width=None if sys.stdout.isatty() else 1 << 16)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
