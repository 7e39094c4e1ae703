"""Options that several commands share, and their parsing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

import partita
from partita_tools.io import hub, inputs

Model = Annotated[
    Path, typer.Argument(metavar="MODEL", parser=hub.resolve_model_path, help="An .onnx file, or hf://ORG/REPO/FILE.")
]
Precision = Literal["float32", "bfloat16", "float16"]
Tolerance = Annotated[float | None, typer.Option(min=0, help="By default 1e-3, or 5e-2 below float32.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
InputFiles = Annotated[
    list[str] | None, typer.Option("--input", "-i", metavar="[NAME=]FILE", help=".npy or .npz. Repeatable.")
]
Threads = Annotated[int, typer.Option(min=0, help="0: all that the process may use.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed for generated inputs.")]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="The size of a named dimension. Repeatable.")
]
Providers = Annotated[
    list[str] | None, typer.Option("--provider", metavar="NAME", help="Such as cpu. Repeat it, in priority order.")
]
CustomOps = Annotated[
    list[Path] | None, typer.Option("--custom-ops", metavar="FILE", help="Run a .py file of operators. Repeatable.")
]


def create_session_options(custom_ops: Sequence[Path] | None, threads: int = 0) -> partita.SessionOptions:
    options = partita.SessionOptions(intra_op_num_threads=threads)
    for path in custom_ops or ():
        options.register_custom_ops_library(path)
    return options


def create_usage_error(option: str, message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint=option)


def get_default_tolerance(precision: str) -> float:
    return 1e-3 if precision == "float32" else 5e-2


def validate_output_path(target: Path, option: str, suffix: str, input_files: Sequence[Path]) -> None:
    """Reject, before any work is done, an output path that is likely a typo and could overwrite another file."""
    if target.exists() and any(path.exists() and target.samefile(path) for path in input_files):
        raise create_usage_error(option, f"'{target}' is also an input")
    if target.suffix != suffix:
        raise create_usage_error(option, f"'{target}' must end in {suffix}")
    if not target.parent.is_dir():
        raise create_usage_error(option, f"the directory of '{target}' does not exist")


def resolve_provider_names(
    names: Sequence[str] | None, option: str = "--provider", other_choices: Sequence[str] = ()
) -> list[str]:
    """Return the providers' full names. Case and the suffix `ExecutionProvider` are ignored."""

    def normalize_name(name: str) -> str:
        return name.lower().removesuffix("executionprovider")

    known = {normalize_name(name): name for name in partita.get_all_providers()} if names else {}
    try:
        return [known[normalize_name(name)] for name in names or ()]
    except KeyError as error:
        choices = ", ".join([*known.values(), *other_choices])
        raise create_usage_error(option, f"no provider {error} is installed; choose from {choices}") from None


def parse_dim_sizes(assignments: Sequence[str] | None, declared: Sequence[partita.NodeArg]) -> dict[str, int]:
    known = sorted({dim for arg in declared for dim in arg.shape if isinstance(dim, str)})
    sizes = {}
    for item in assignments or ():
        name, _, size = item.rpartition("=")
        if not name or not size.isdecimal():
            raise create_usage_error("--dim", f"'{item}' is not NAME=SIZE")
        if name not in known:
            raise create_usage_error("--dim", f"the model has no dimension '{name}'; its dimensions: {known}")
        sizes[name] = int(size)
    return sizes


def gather_feeds(
    declared: Sequence[partita.NodeArg], input_files: Sequence[str] | None, dims: Sequence[str] | None, seed: int
) -> tuple[dict[str, np.ndarray], dict[str, list[int]]]:
    """Return the feeds that a command's options describe, and the shapes of those that were generated."""
    loaded = inputs.read_feeds(input_files or (), declared)
    generated = inputs.generate_feeds(declared, loaded, parse_dim_sizes(dims, declared), seed)
    return loaded | generated, {name: list(array.shape) for name, array in generated.items()}
