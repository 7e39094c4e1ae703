"""`partita run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

import partita
from partita_tools.analysis import placement
from partita_tools.cli import arguments
from partita_tools.io import console, inputs, outputs


def run_model(
    model: arguments.Model,
    input_files: arguments.InputFiles = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the outputs to this .npz file.")] = None,
    value_names: Annotated[
        list[str] | None,
        typer.Option("--value", metavar="NAME", help="Any value, in place of the outputs. Repeatable."),
    ] = None,
    dims: arguments.Dims = None,
    providers: arguments.Providers = None,
    custom_ops: arguments.CustomOps = None,
    threads: arguments.Threads = 0,
    seed: arguments.Seed = 0,
    as_json: arguments.AsJson = False,
) -> None:
    """Run a model once. Inputs that are not given are generated."""
    if output:
        arguments.validate_output_path(output, "--output", ".npz", [model, *inputs.get_input_paths(input_files)])
    options = arguments.create_session_options(custom_ops, threads)
    started = time.perf_counter()
    with console.show_activity("Loading"):
        session = partita.InferenceSession(model, options, arguments.resolve_provider_names(providers))
    load_seconds = time.perf_counter() - started

    feeds, generated = arguments.gather_feeds(session.get_inputs(), input_files, dims, seed)
    names = value_names or [arg.name for arg in session.get_outputs()]
    started = time.perf_counter()
    with console.show_activity("Compiling and running"):
        values = session.run(names, feeds)
    run_seconds = time.perf_counter() - started

    results = dict(zip(names, values, strict=True))
    if output:
        outputs.save_outputs(output, results)
    summaries = [outputs.summarize_value(name, value) for name, value in results.items()]
    records = session.placement()
    if as_json:
        document = {
            "generated": generated,
            "outputs": summaries,
            "placement": placement.count_nodes(records),
            "load_seconds": load_seconds,
            "first_run_seconds": run_seconds,
        }
        console.print_json(document)
        return
    inputs.print_generated_shapes(generated)
    headers = ["output", "type", "min", "mean", "max", "non-finite", "first"]
    console.print_table(headers, map(_format_row, summaries))
    console.print_line(placement.format_summary(records))
    console.print_line(f"Load {load_seconds * 1e3:.0f} ms, first run {run_seconds * 1e3:.1f} ms.")
    if output:
        console.print_note(f"Saved to {output}")


def _format_row(summary: dict[str, Any]) -> list[Any]:
    def format_element(element: object) -> object:
        return f"{element:.4g}" if isinstance(element, float) else element

    return [
        summary["name"],
        f"{summary['dtype']}{summary['shape']}",
        *(format_element(summary.get(key)) for key in ("min", "mean", "max", "non_finite")),
        " ".join(str(format_element(element)) for element in summary["first"]),
    ]
