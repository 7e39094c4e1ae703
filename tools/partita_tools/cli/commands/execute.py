"""`partita exec`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from partita import NoSuchFile

# All arguments after the script are passed to it, including `--help`.
CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}

_SHIM_DIRECTORY = Path(__file__).parents[1] / "shim"


def execute_program(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT [ARGS]",
            help="A Python file, `-m MODULE`, `-c CODE` or an installed command, with arguments.",
        ),
    ],
) -> int:
    """Run a Python program unchanged, with Partita in place of onnxruntime."""
    first = command[0]
    if first.startswith("-") or Path(first).exists():
        command = [sys.executable, *command]
    elif installed := shutil.which(first):
        command = [installed, *command[1:]]
    else:
        raise NoSuchFile(f"'{first}' is neither a file nor an installed command")
    # PYTHONPATH also applies the shim to the program's subprocesses.
    search_path = filter(None, [str(_SHIM_DIRECTORY), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
    if os.name == "posix":  # Signals and the exit status are then the program's own.
        os.execve(command[0], command, environment)
    return subprocess.call(command, env=environment)
