"""Benchmark the CUDA provider against PyTorch, and check its outputs against the NumPy tier's.

Each runtime runs in its own process. They start up concurrently, and are then timed in alternating rounds.
The exit status is 1 if an error exceeds its tolerance or a speed-up is below its target.
"""

import argparse
import contextlib
import math
import multiprocessing
import re
import statistics
import sys
from pathlib import Path
from typing import Any

from partita.utils.paths import make_cache_directory
from partita_tools.benchmarks.cuda import models, runners
from partita_tools.benchmarks.cuda.runners import Workload

# The target speed-ups over eager PyTorch and over torch.compile. A target of 0 skips that baseline.
WORKLOADS = {
    Workload("minilm", 1, 16): (2, 1),
    Workload("minilm", 1, 128): (2, 1),
    Workload("resnet50", 1, 224): (2, 1),
    Workload("llm", 1, 128): (2, 1),
    Workload("whisper", 1, 3000): (1, 0),
    Workload("minilm", 64, 128): (1, 0),
    Workload("resnet50", 64, 224): (1, 0),
    Workload("llm", 64, 128): (1, 0),
}
_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 1e-1}
_ROUND_COUNT = 3


def _receive_reply(pipe: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return RuntimeError("a worker process exited without replying")


def report_workload(workload: Workload, pipes: dict[str, Any], startup_replies: dict[str, Any], precision: str) -> bool:
    """Time one workload, print its row, and return whether it meets its tolerance and targets."""
    seconds: dict[str, list[float]] = {runtime: [] for runtime in pipes}
    failures = [reply for reply in startup_replies.values() if isinstance(reply, Exception)]
    running = [runtime for runtime in pipes if not isinstance(startup_replies[runtime], Exception)]
    for runtime in running * _ROUND_COUNT:
        pipes[runtime].send(True)
        if isinstance(reply := _receive_reply(pipes[runtime]), Exception):
            failures.append(reply)
            break
        seconds[runtime] += reply
    partita_ms, *baseline_ms = (
        1e3 * statistics.median(seconds.get(runtime) or [math.nan]) for runtime in ("partita", "eager", "compile")
    )
    error = startup_replies["partita"] if "partita" in running else math.nan
    is_correct = error <= _TOLERANCES[precision]
    is_slow = any(
        baseline / partita_ms < target for baseline, target in zip(baseline_ms, WORKLOADS[workload], strict=True)
    )
    columns = "".join(f"{baseline:10.2f}{baseline / partita_ms:7.2f}" for baseline in baseline_ms)
    status = "WRONG" if not is_correct else "SLOW" if is_slow else ""
    print("{:9}{:6}{:7}".format(*workload) + f"{partita_ms:9.2f}{columns}{error:9.0e}", status, flush=True)
    for failure in failures:
        print(f"  FAILED {failure}")
    return is_correct and not is_slow and not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="matches MODEL-BATCH-LENGTH")
    parser.add_argument("--precision", choices=list(_TOLERANCES), default="float32")
    parser.add_argument("--peers", nargs="*", choices=["eager", "compile"], default=["eager", "compile"])
    parser.add_argument("--models", type=Path, help="directory for the exported ONNX files")
    parser.add_argument("--check-batch", type=int, default=16, help="largest batch to check")
    args = parser.parse_args()
    args.models = args.models or make_cache_directory("benchmark-models")
    selected = [w for w in WORKLOADS if re.search(args.pattern, "-".join(map(str, w)))]

    context = multiprocessing.get_context("spawn")
    locks = {name: context.Lock() for name in models.ARCHITECTURES}
    pipes: dict[Workload, dict[str, Any]] = {workload: {} for workload in selected}
    with contextlib.ExitStack() as stack:
        for workload in selected:
            targets = zip(("eager", "compile"), WORKLOADS[workload], strict=True)
            for runtime in (
                "partita",
                *(baseline for baseline, target in targets if target and baseline in args.peers),
            ):
                pipes[workload][runtime], child_pipe = context.Pipe()
                job = child_pipe, runtime, workload, args, locks[workload.model]
                process = context.Process(target=runners.serve_requests, args=job)
                process.start()
                child_pipe.close()
                stack.callback(process.kill)
        startup_replies = {w: {runtime: _receive_reply(pipe) for runtime, pipe in pipes[w].items()} for w in selected}
        print(f"{args.precision:9} batch length  ours ms  eager ms      x  graph ms      x    error")
        passed = [
            report_workload(workload, pipes[workload], startup_replies[workload], args.precision)
            for workload in selected
        ]
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
