"""Time each standard operator alone, on Partita and on onnxruntime, and list the lowest speed-ups first.

    python -m partita_tools.benchmarks.operators [REGEX] [--json]

The speed-up is onnxruntime's time over Partita's. The exit status is 1 if any outputs differ or
Partita fails a case.
"""

import re
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import partita
from partita_tools.benchmarks.cases import CASES, SIZES
from partita_tools.benchmarks.timing import measure_latency
from partita_tools.io.console import print_json, print_table
from partita_tools.io.onnxruntime_session import create_onnxruntime_session

_PROVIDERS = ["CPUExecutionProvider"]
_TOLERANCE = 1e-3  # Relative to an output's largest magnitude.


@dataclass
class Result:
    operator: str
    size: str
    tiers: str = ""
    partita_seconds: float | None = None
    onnxruntime_seconds: float | None = None
    speedup: float | None = None
    problem: str | None = None  # Partita's error message, or a note that the outputs differ.
    skipped: str | None = None  # onnxruntime's error message.


def are_outputs_close(actual: Any, expected: Any, by_value: bool = True) -> bool:
    """Return whether two outputs, or lists or maps of them, are equal up to rounding."""
    are_close = partial(are_outputs_close, by_value=by_value)
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(are_close(actual[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(are_close, actual, expected))
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if not by_value or np.array_equal(actual, expected):
        return True
    if expected.dtype.kind == "f":
        margin = _TOLERANCE * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        return np.allclose(actual, expected, _TOLERANCE, min(margin, _TOLERANCE), equal_nan=True)
    if expected.dtype in (np.uint8, np.int8):  # A quantized value near a tie may round either way.
        differences = np.abs(actual.astype(int) - expected)
        return bool(differences.max() <= 1 and differences.mean() < 0.01)
    return False


def measure_operator(op_type: str, size: str, seconds: float, threads: int) -> Result:
    """Time one case. Only one session is alive at a time, so that its idle threads do not slow the other."""
    case, result = CASES[op_type](SIZES[size]), Result(op_type, size)
    model, feeds = case.build_model(op_type)
    try:
        options = partita.SessionOptions(intra_op_num_threads=threads)
        session: Any = partita.InferenceSession(model, options, _PROVIDERS)
        actual = session.run(None, feeds)
    except partita.PartitaError as error:
        result.problem = str(error)
        return result
    result.partita_seconds = measure_latency(lambda: session.run(None, feeds), seconds)
    result.tiers = "+".join(sorted({record.tier for record in session.placement() if record.tier}))
    try:
        session = create_onnxruntime_session(model, threads)
        expected = session.run(None, feeds)
    except ImportError:
        raise
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        result.skipped = str(error)
        return result
    result.onnxruntime_seconds = measure_latency(lambda: session.run(None, feeds), seconds)
    result.speedup = result.onnxruntime_seconds / result.partita_seconds
    if not are_outputs_close(actual, expected, by_value=not case.is_random):
        result.problem = "the outputs differ"
    return result


def _format_row(result: Result) -> list[object]:
    times = result.partita_seconds, result.onnxruntime_seconds
    return [
        result.operator,
        result.size,
        result.tiers,
        *(seconds and f"{seconds * 1e6:.1f}" for seconds in times),
        result.speedup and f"{result.speedup:.2f}",
        result.problem or (result.skipped and f"onnxruntime: {result.skipped}"),
    ]


app = typer.Typer(add_completion=False)


@app.command(help=__doc__)
def main(
    regex: Annotated[str, typer.Argument(help="Only operators whose name matches.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    seconds: Annotated[float, typer.Option(min=1e-6, help="Time for each measurement.")] = 0.08,
    threads: Annotated[int, typer.Option(min=0, help="0 leaves each runtime its default.")] = 0,
) -> None:
    try:
        selected = sorted(filter(re.compile(regex).search, CASES))
    except re.error as error:
        raise typer.BadParameter(f"{regex!r} is not a regular expression: {error}") from None
    if not selected:
        raise typer.BadParameter(f"no operator matches {regex!r}")
    results = [measure_operator(op_type, size, seconds, threads) for op_type in selected for size in SIZES]
    results.sort(key=lambda result: (not result.problem, result.speedup or np.inf))
    if as_json:
        print_json(list(map(asdict, results)))
    else:
        headers = ["operator", "size", "tier", "partita us", "onnxruntime us", "speed-up", "note"]
        print_table(headers, map(_format_row, results))
    raise typer.Exit(int(any(result.problem for result in results)))


if __name__ == "__main__":
    app()
