"""Measure each workload's GFLOP/s: `python -m partita_tools.benchmarks.workloads.rates`.

This divides the nominal FLOPs of the model's matmuls, convolutions and attention by the time of the whole pass.
"""

import argparse
import re

import numpy as np

import partita
from partita_cpu.backend import profiling
from partita_tools.benchmarks.timing import measure_latency
from partita_tools.benchmarks.workloads.catalog import PRIMARY_WORKLOADS, Workload


def measure_gflops(workload: Workload, threads: int, lanes: int) -> float:
    options = partita.SessionOptions(intra_op_num_threads=threads)
    providers = [("CPUExecutionProvider", {"lanes": lanes})]
    session = partita.InferenceSession(workload.get_model_path(), options, providers)
    run_pass = workload.prepare_pass(np.random.default_rng(0))

    def run_once() -> None:
        run_pass(lambda feeds: session.run(None, feeds))

    with profiling.record_kernels() as timings:
        run_once()
    return sum(timing.flops for timing in timings) / measure_latency(run_once, 1) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="workloads whose name matches")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--lanes", type=int, default=0, help="8 limits the kernels to AVX2")
    args = parser.parse_args()
    for name, workload in PRIMARY_WORKLOADS.items():
        if re.search(args.pattern, name):
            print(f"{name:18}{measure_gflops(workload, args.threads, args.lanes):7.0f} GFLOP/s", flush=True)


if __name__ == "__main__":
    main()
