"""The task that runs a workload in a worker process."""

import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from partita_tools.benchmarks.worker import RunFunction
from partita_tools.benchmarks.workloads.catalog import OTHER_WORKLOADS, PRIMARY_WORKLOADS, Pass


class RoundResult(NamedTuple):
    seconds: list[float]  # The duration of each pass.
    outputs: Any  # The outputs of the last pass.
    peak_megabytes: float


class WorkloadTask(NamedTuple):
    """Every pass has fresh values and, where the model allows, fresh shapes."""

    name: str
    seed: int

    def prepare_first_run(self) -> Pass:
        return self._prepare_pass(self.seed)

    def measure_round(self, run: RunFunction, request: list[int]) -> RoundResult:
        """Time a pass for each seed in `request`."""
        passes, seconds = list(map(self._prepare_pass, request)), []
        self.prepare_first_run()(run)
        for run_pass in passes:
            outputs = None  # Frees the last pass's arrays outside the timed section.
            started = time.perf_counter()
            outputs = run_pass(run)
            seconds.append(time.perf_counter() - started)
        return RoundResult(seconds, outputs, _get_peak_megabytes())

    def _prepare_pass(self, seed: int) -> Pass:
        return (PRIMARY_WORKLOADS | OTHER_WORKLOADS)[self.name].prepare_pass(np.random.default_rng(seed))


def _get_peak_megabytes() -> float:
    """Return the peak resident memory, or NaN if the system does not report it."""
    status = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
    return int(match[1]) / 1024 if match else np.nan
