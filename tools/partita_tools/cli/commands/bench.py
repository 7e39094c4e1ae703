"""`partita bench`."""

import math
from dataclasses import asdict
from typing import Annotated, Any

import typer

from partita.loading.model import load_model
from partita_tools.benchmarks.harness import BenchmarkResult, run_benchmark
from partita_tools.benchmarks.worker import FixedFeedsTask, Job
from partita_tools.cli import arguments
from partita_tools.io import console, inputs


def benchmark_model(
    model: arguments.Model,
    input_files: arguments.InputFiles = None,
    dims: arguments.Dims = None,
    providers: arguments.Providers = None,
    threads: arguments.Threads = 0,
    precision: arguments.Precision = "float32",
    seconds: Annotated[float, typer.Option(min=1e-3, help="Time for each runtime.")] = 2.0,
    tolerance: arguments.Tolerance = None,
    seed: arguments.Seed = 0,
    as_json: arguments.AsJson = False,
) -> None:
    """Benchmark a model against onnxruntime and OpenVINO, where they are installed."""
    feeds, shapes = arguments.gather_feeds(load_model(model).inputs, input_files, dims, seed)
    job = Job(str(model), FixedFeedsTask(feeds), threads, precision, arguments.resolve_provider_names(providers))
    with console.show_activity("Benchmarking", animates=False):
        results = run_benchmark(job, seconds)

    if tolerance is None:
        tolerance = arguments.get_default_tolerance(precision)
    errors = [result.error for result in results if result.error is not None]
    # The baselines have bugs too, so matching one of them is sufficient.
    agrees = min(errors) <= tolerance if errors else None
    if as_json:
        runtimes = list(map(_format_record, results))
        console.print_json({"generated": shapes, "runtimes": runtimes, "outputs_agree": agrees})
    else:
        inputs.print_generated_shapes(shapes)
        headers = ["runtime", "start-up s", "latency ms", "ratio", "error", "note"]
        console.print_table(headers, map(_format_row, results))
        if agrees is None:
            console.print_line("No other runtime ran the model, so the outputs are unchecked.")
    if agrees is False:
        console.print_diagnostic("error", f"the outputs differ from every other runtime's by more than {tolerance}")
        raise typer.Exit(1)


def _format_record(result: BenchmarkResult) -> dict[str, Any]:
    return asdict(result) | ({"error": "inf"} if result.error == math.inf else {})


def _format_row(result: BenchmarkResult) -> list[object]:
    return [
        result.runtime,
        result.startup_seconds and f"{result.startup_seconds:.2f}",
        result.latency_seconds and f"{result.latency_seconds * 1e3:.4g}",
        result.ratio and f"{result.ratio:.2f}",
        result.error and f"{result.error:.1e}",
        result.failure,
    ]
