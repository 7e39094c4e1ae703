"""Benchmark whole models against onnxruntime and OpenVINO, and check the outputs.

Each runtime runs in its own process, in alternating rounds. A speed-up is the median, over the passes, of the
baseline's time divided by Partita's. The exit status is 1 if an error exceeds its tolerance or a speed-up is below
its target.
"""

import argparse
import contextlib
import json
import math
import re
import secrets
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from partita_tools.analysis.metrics import compute_relative_error
from partita_tools.benchmarks.harness import BenchmarkWorker
from partita_tools.benchmarks.worker import Job
from partita_tools.benchmarks.workloads import catalog
from partita_tools.benchmarks.workloads.chart import render_chart
from partita_tools.benchmarks.workloads.task import WorkloadTask

_ROUND_COUNT, _PASSES_PER_ROUND = 4, 3
_PAUSE_SECONDS = 0.15  # Lets the previous runtime's threads stop spinning.


def measure_workload(name: str, workload: catalog.Workload, args: argparse.Namespace) -> dict[str, Any]:
    task = WorkloadTask(name, secrets.randbits(32))
    job = Job(str(workload.get_model_path()), task, args.threads, args.precision, ["CPUExecutionProvider"])
    runtimes = ["partita", "onnxruntime", *["openvino"] * args.openvino]
    rounds: dict[str, list[Any]] = {runtime: [] for runtime in runtimes}
    with contextlib.ExitStack() as stack:
        workers = {runtime: BenchmarkWorker(runtime, job, stack) for runtime in runtimes}
        for _ in range(_ROUND_COUNT):
            seeds = [secrets.randbits(32) for _ in range(_PASSES_PER_ROUND)]
            for runtime, worker in workers.items():
                time.sleep(_PAUSE_SECONDS)
                rounds[runtime].append(worker.send_request(seeds))

    record: dict[str, Any] = {"workload": name, "goal": args.floor or workload.target_speedup}
    for runtime, worker in workers.items():
        if worker.result.failure:
            if runtime != "openvino":  # OpenVINO rejects some of the models.
                sys.exit(f"{name} failed on {runtime}: {worker.result.failure}")
            continue
        partita_seconds, seconds = ([s for result in rounds[r] for s in result.seconds] for r in ("partita", runtime))
        pairs = zip(rounds[runtime], rounds["onnxruntime"], strict=False)
        record[runtime] = {
            "milliseconds": 1e3 * statistics.median(seconds),
            "ratio": float(np.median(np.divide(seconds, partita_seconds))),
            "error": max(compute_relative_error(a.outputs, b.outputs) for a, b in pairs if b),
            "startup_seconds": worker.result.startup_seconds,
            "peak_megabytes": rounds[runtime][-1].peak_megabytes,
        }
    return record


def report_workload(record: dict[str, Any], tolerance: float) -> bool:
    """Print a row, and return whether the workload meets its tolerance and target."""
    result, baseline = record["partita"], record["onnxruntime"]
    openvino_ratio = record.get("openvino", {}).get("ratio", math.nan)
    is_correct = result["error"] <= tolerance
    is_fast = baseline["ratio"] >= record["goal"] and not openvino_ratio < 1
    print(
        f"{record['workload']:18}{result['milliseconds']:9.2f}{baseline['milliseconds']:9.2f}"
        f"{baseline['ratio']:7.2f}{record['goal']:6.2f}{openvino_ratio:8.2f}{result['error']:8.0e}"
        f"{result['startup_seconds']:7.2f}/{baseline['startup_seconds']:<5.2f}"
        f"{result['peak_megabytes']:6.0f}/{baseline['peak_megabytes']:<5.0f}",
        "WRONG" if not is_correct else "" if is_fast else "SLOW",
        flush=True,
    )
    return is_correct and is_fast


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="workloads whose name matches")
    parser.add_argument("--others", action="store_true", help="models outside the primary set")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--floor", type=float, help="speed-up that replaces each workload's target")
    parser.add_argument("--openvino", action="store_true", help="also benchmark OpenVINO")
    parser.add_argument("--json", type=Path, help="file to write all measurements to")
    parser.add_argument("--chart", type=Path, help="SVG file to draw the speed-ups in")
    args = parser.parse_args()
    workloads = catalog.OTHER_WORKLOADS if args.others else catalog.PRIMARY_WORKLOADS
    if not (names := [name for name in workloads if re.search(args.pattern, name)]):
        parser.error(f"no workload matches {args.pattern!r}; choose from {', '.join(workloads)}")

    print(f"{'':18}  ours ms   ORT ms  x ORT target x VINO   error  start-up s     peak MB")
    records, passed = [], []
    for name in names:
        records.append(measure_workload(name, workloads[name], args))
        min_tolerance = 0 if args.precision == "float32" else 5e-2
        passed.append(report_workload(records[-1], max(workloads[name].tolerance, min_tolerance)))
    ratios = {record["workload"]: record["onnxruntime"]["ratio"] for record in records}
    trained = [ratio for name, ratio in ratios.items() if name not in catalog.NOT_TRAINED_NETWORKS]
    for label, values in (("all", list(ratios.values())), ("trained networks", trained)):
        if values:
            print(f"geometric mean, {label}: {statistics.geometric_mean(values):.2f}x")
    if args.json:
        args.json.write_text(json.dumps(records, indent=1))
    if args.chart:
        args.chart.write_text(render_chart(records))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
