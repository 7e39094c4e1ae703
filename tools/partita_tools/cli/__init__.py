"""The `partita` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from partita import PartitaError
from partita_tools.cli.commands import bench, cache, compare, execute, explain, export, ops, profile, providers, run
from partita_tools.io import console

app = typer.Typer(help="Run ONNX models, and see where each node runs.", add_completion=False)
app.command("run")(run.run_model)
app.command("bench")(bench.benchmark_model)
app.command("explain")(explain.explain_model)
app.command("profile")(profile.profile_model)
app.command("compare")(compare.compare_runs)
app.command("export")(export.export_package)
app.command("providers")(providers.list_providers)
app.command("ops")(ops.list_operators)
app.command("cache")(cache.manage_cache)
app.command("exec", context_settings=execute.CONTEXT_SETTINGS)(execute.execute_program)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return the exit status: 1 for a failure, 2 for wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may not represent a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: console.print_diagnostic("warning", message)
        try:
            status = app(arguments, prog_name="partita", standalone_mode=False) or 0
            sys.stdout.flush()
            return status
        except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
            return 1
        except typer.TyperException as error:
            console.print_diagnostic("error", f"{error.format_message().rstrip('.')}. See --help.")
            return error.exit_code
        except (PartitaError, OSError, MemoryError) as error:
            console.print_diagnostic("error", error)
            return 1
