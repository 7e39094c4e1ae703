"""`partita export`."""

from dataclasses import asdict, astuple
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from partita import InvalidArgument
from partita.api.offline_planning import simplify_model
from partita.loading.model import load_model
from partita_tools.cli import arguments
from partita_tools.io import console, inputs


class Format(StrEnum):
    COREML = "coreml"


class Precision(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"


def export_package(
    model: arguments.Model,
    to: Annotated[Format, typer.Option("--to", help="The format.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The .mlpackage to write.")],
    dims: arguments.Dims = None,
    precision: Annotated[Precision, typer.Option(help="Precision of the arithmetic.")] = Precision.FLOAT32,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Save a whole model, with fixed shapes, in another format. Works on any system."""
    from partita_coreml.export import export_model

    loaded = load_model(model)
    for value in loaded.graph.inputs:
        if value.shape is None:
            raise InvalidArgument(f"the input '{value.name}' declares no tensor shape")
    sizes = arguments.parse_dim_sizes(dims, loaded.inputs)
    shapes = {arg.name: inputs.resolve_shape(arg, sizes) for arg in loaded.inputs}
    features = export_model(
        simplify_model(loaded, shapes), [arg.name for arg in loaded.outputs], output, precision.value, overwrite
    )
    declared = (dim for arg in loaded.inputs for dim in arg.shape)
    if free := {dim or "(unnamed)" for dim in declared if not isinstance(dim, int)} - sizes.keys():
        console.print_diagnostic("warning", f"fixed at 1, for lack of --dim: {', '.join(sorted(free))}")
    if as_json:
        console.print_json({"package": str(output), "features": list(map(asdict, features))})
        return
    headers = ["role", "ONNX name", "Core ML name", "dtype", "shape"]
    console.print_table(headers, map(astuple, features))
    console.print_line(f"Saved {output}")
