"""`partita profile`."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import partita
from partita.execution.profiler import MAX_EVENTS, Activity, Event, find_main_node
from partita_tools.analysis.placement import format_tier
from partita_tools.cli import arguments
from partita_tools.io import console, inputs

_MAX_SHOWN_OPERATORS = 5


def profile_model(
    model: arguments.Model,
    input_files: arguments.InputFiles = None,
    dims: arguments.Dims = None,
    providers: arguments.Providers = None,
    custom_ops: arguments.CustomOps = None,
    threads: arguments.Threads = 0,
    precision: arguments.Precision = "float32",
    runs: Annotated[int, typer.Option(min=1, help="Timed runs, after one that compiles.")] = 10,
    top: Annotated[int, typer.Option(min=0, help="Rows in the table; 0 for all.")] = 25,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Save a Chrome trace to this .json file.")] = None,
    seed: arguments.Seed = 0,
    as_json: arguments.AsJson = False,
) -> None:
    """Time each fused step, NumPy-tier node and transfer, under the model's node names."""
    if trace:
        arguments.validate_output_path(trace, "--trace", ".json", [model, *inputs.get_input_paths(input_files)])
    options = arguments.create_session_options(custom_ops, threads)
    options.precision, options.enable_profiling = precision, True
    with console.show_activity("Loading and compiling"):
        session = partita.InferenceSession(model, options, arguments.resolve_provider_names(providers))
        feeds, generated = arguments.gather_feeds(session.get_inputs(), input_files, dims, seed)
        session.run(None, feeds)
    profiler = session.profiler
    assert profiler is not None
    profiler.events.clear()
    for _ in console.track_iterations("Timing", runs):
        session.run(None, feeds)
    if len(profiler.events) >= MAX_EVENTS:
        raise partita.PartitaError(f"--runs {runs} exceeds the limit of {MAX_EVENTS} events; use fewer runs")

    activities = _aggregate_activities(profiler.events)
    run_seconds = statistics.median(e.seconds for e in profiler.events if e.activity.kind == "Session")
    if trace:
        trace.write_text(profiler.format_chrome_trace(), encoding="utf-8")
    if as_json:
        records = [_format_record(activity, *measured) for activity, measured in activities.items()]
        console.print_json({"generated": generated, "run_seconds": run_seconds, "steps": records})
        return
    inputs.print_generated_shapes(generated)
    _print_tables(activities, top)
    console.print_line(f"A run takes {run_seconds * 1e3:.4g} ms, including profiling overhead.")
    if trace:
        console.print_note(f"Saved to {trace}")


def _aggregate_activities(events: Sequence[Event]) -> dict[Activity, tuple[float, float]]:
    """Return each activity's call count and seconds in a typical run, in execution order."""
    samples: dict[Activity, list[float]] = defaultdict(list)
    calls: dict[Activity, int] = defaultdict(int)
    this_run: dict[Activity, float] = defaultdict(float)
    runs = 0
    for event in events:  # An event follows the events nested in it.
        if event.activity.kind == "Session":
            for activity, seconds in this_run.items():
                samples[activity].append(seconds)
            this_run.clear()
            runs += 1
        elif event.activity.kind != "Region":
            this_run[event.activity] += event.self_seconds
            calls[event.activity] += 1
    return {
        activity: (calls[activity] / runs, statistics.median(times) * len(times) / runs)
        for activity, times in samples.items()
    }


def _format_location(activity: Activity) -> str:
    return format_tier(activity.provider, activity.tier) or "transfer"


def _compute_gflops(flops: float, seconds: float) -> float | None:
    return flops / seconds / 1e9 if flops and seconds else None


def _format_record(activity: Activity, calls: float, seconds: float) -> dict[str, Any]:
    return {
        "nodes": activity.nodes,
        "operators": activity.operators,
        "where": _format_location(activity),
        "detail": activity.detail,
        "calls": calls,
        "seconds": seconds,
        "gflops": _compute_gflops(activity.flops * calls, seconds),
        "bytes": activity.byte_count,
    }


def _print_tables(activities: dict[Activity, tuple[float, float]], top: int) -> None:
    total_seconds = sum(seconds for _, seconds in activities.values()) or 1

    def format_totals(group: Sequence[Activity]) -> list[object]:
        calls, seconds = (sum(activities[activity][column] for activity in group) for column in (0, 1))
        rate = _compute_gflops(sum(activity.flops * activities[activity][0] for activity in group), seconds)
        return [f"{seconds * 1e3:.3f}", f"{seconds / total_seconds:.1%}", f"{calls:g}", rate and f"{rate:.1f}"]

    def format_row(activity: Activity) -> list[object]:
        name = activity.nodes[find_main_node(activity)] if activity.nodes else ""
        others = f" +{len(activity.nodes) - 1}" if activity.nodes[1:] else ""
        kinds = list(dict.fromkeys(activity.operators))
        operators = " ".join(kinds[:_MAX_SHOWN_OPERATORS]) + (" ..." * (len(kinds) > _MAX_SHOWN_OPERATORS))
        size = f", {activity.byte_count} bytes" if activity.kind == "Transfer" else ""
        return [
            *format_totals([activity]),
            _format_location(activity),
            name + others,
            operators,
            activity.detail + size,
        ]

    headers = ["ms", "share", "calls", "GFLOP/s", "where"]
    slowest = sorted(activities, key=lambda activity: -activities[activity][1])
    shown = slowest[: top or None]
    console.print_table([*headers, "node", "operators", "detail"], map(format_row, shown))
    if hidden := len(slowest) - len(shown):
        console.print_line(f"{hidden} faster steps are omitted; --top 0 shows all.")
    by_location = defaultdict(list)
    for activity in slowest:
        by_location[_format_location(activity)].append(activity)
    console.print_line("")
    console.print_table(headers, ([*format_totals(group), location] for location, group in by_location.items()))
