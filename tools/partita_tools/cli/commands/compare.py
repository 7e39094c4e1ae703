"""`partita compare`."""

import importlib.util
import math
from typing import Annotated, Any

import typer

import partita
from partita.loading.model import load_model
from partita.options import PRECISIONS
from partita_tools.analysis import comparison
from partita_tools.analysis.comparison import Comparison, Difference, RunConfiguration
from partita_tools.cli import arguments
from partita_tools.io import console, inputs

_CONFIGURATION_METAVAR = "NAME[:PRECISION]"


def compare_runs(
    model: arguments.Model,
    use: Annotated[
        str, typer.Option(metavar=_CONFIGURATION_METAVAR, help="A provider, auto, numpy or onnxruntime.")
    ] = "auto",
    against: Annotated[str, typer.Option(metavar=_CONFIGURATION_METAVAR, help="The same choices.")] = "numpy",
    input_files: arguments.InputFiles = None,
    dims: arguments.Dims = None,
    custom_ops: arguments.CustomOps = None,
    threads: arguments.Threads = 0,
    tolerance: arguments.Tolerance = None,
    seed: arguments.Seed = 0,
    as_json: arguments.AsJson = False,
) -> None:
    """Run a model in two configurations, and report the first node that diverges."""
    configurations = _parse_configuration(use, "--use"), _parse_configuration(against, "--against")
    with console.show_activity("Loading"):
        loaded = load_model(model)
    feeds, generated = arguments.gather_feeds(loaded.inputs, input_files, dims, seed)
    outputs = list(dict.fromkeys(arg.name for arg in loaded.outputs))
    if tolerance is None:
        tolerance = max(arguments.get_default_tolerance(configuration.precision) for configuration in configurations)
    options = arguments.create_session_options(custom_ops, threads)
    result = comparison.compare_configurations(model, feeds, outputs, configurations, options, tolerance)

    first = next(iter(result.divergences), None)
    if as_json:
        document = {
            "generated": generated,
            "tolerance": tolerance,
            "first_divergence": first and _format_record(first),
            "outputs": list(map(_format_record, result.outputs)),
            "values": list(map(_format_record, result.values)),
        }
        console.print_json(document)
    else:
        inputs.print_generated_shapes(generated)
        rows = ([item.value, item.actual_type, f"{item.error:.1e}"] for item in result.outputs)
        console.print_table(["output", "type", "error"], rows)
        for line in _format_summary(result, first):
            console.print_line(line)
    if first:
        console.print_diagnostic("error", f"{use} and {against} differ by more than {tolerance}")
        raise typer.Exit(1)


def _parse_configuration(text: str, option: str) -> RunConfiguration:
    """Parse `NAME` or `NAME:PRECISION`."""
    name, _, precision = text.lower().partition(":")
    precision = precision or "float32"
    if precision not in PRECISIONS:
        raise arguments.create_usage_error(option, f"precision is one of {', '.join(PRECISIONS)}, not '{precision}'")
    if name == "onnxruntime":
        if precision != "float32":
            raise arguments.create_usage_error(option, f"onnxruntime has no precision setting; got '{text}'")
        if not importlib.util.find_spec("onnxruntime"):
            raise partita.PartitaError("onnxruntime is not installed; run `pip install onnxruntime`")
        return RunConfiguration(text, None)
    if name == "numpy":
        return RunConfiguration(text, comparison.get_numpy_providers(), precision)
    if name == "auto":
        return RunConfiguration(text, partita.get_available_providers(), precision)
    [provider] = arguments.resolve_provider_names([name], option, ["auto", "numpy", "onnxruntime"])
    # Falling back would compare the CPU with itself, and report agreement.
    if reason := partita.provider_status()[provider]:
        raise partita.PartitaError(f"{provider} is unavailable: {reason}")
    return RunConfiguration(text, [provider], precision)


def _format_record(item: Difference) -> dict[str, Any]:
    error = item.error if math.isfinite(item.error) else "inf"
    location = {"value": item.value, "node": item.node, "op_type": item.op_type}
    return location | {"error": error, "got": item.actual_type, "wanted": item.expected_type}


def _format_summary(result: Comparison, first: Difference | None) -> list[str]:
    if first is None:
        worst = max((*result.values, *result.outputs), key=lambda item: item.error, default=None)
        largest = f" The largest error is {worst.error:.1e}, in '{worst.value}'." if worst else ""
        return [f"All {len(result.values)} values agree.{largest}"]
    description = f"is {first.actual_type}, not {first.expected_type}"
    if first.actual_type == first.expected_type:
        description = f"({first.actual_type}) has error {first.error:.1e}"
        if math.isinf(first.error):
            description = f"({first.actual_type}) differs in its strings or in its non-finite elements"
    if first not in result.values:
        return [
            f"Output '{first.value}' {description}.",
            "Every value agrees when all are outputs, so the cause is in how nodes are fused.",
        ]
    return [
        f"First to diverge: {first.op_type} node '{first.node}'. Its output '{first.value}' {description}.",
        f"{len(result.divergences)} of {len(result.values)} values diverge.",
    ]
