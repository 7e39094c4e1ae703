"""Time Partita and the installed baseline runtimes on one model, in alternating rounds, and compare their outputs."""

import contextlib
import importlib.util
import operator
import pickle
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

from partita import PartitaError
from partita_tools.analysis.metrics import compute_relative_error
from partita_tools.benchmarks import worker
from partita_tools.benchmarks.worker import RUNTIMES, Job

_ROUND_COUNT = 5
_PAUSE_FRACTION = 0.3  # Relative to a round's duration, up to 0.1 s. The pause lets idle threads stop spinning.


@dataclass
class BenchmarkResult:
    runtime: str
    startup_seconds: float | None = None  # From import to first result.
    latency_seconds: float | None = None
    ratio: float | None = None  # This runtime's latency divided by Partita's.
    error: float | None = None  # The relative error of Partita's outputs against this runtime's.
    failure: str | None = None


class BenchmarkWorker:
    def __init__(self, runtime: str, job: Job, stack: contextlib.ExitStack) -> None:
        command = [sys.executable, "-P", "-m", worker.__name__, runtime]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(contextlib.suppress(BrokenPipeError))
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self.result = BenchmarkResult(runtime)
        self.latencies: list[float] = []
        self.outputs: Any
        self.result.startup_seconds, self.outputs = self.send_request(job) or (None, None)

    def send_request(self, message: object) -> Any:
        """Return the worker's reply, or None once the worker has failed."""
        assert self._process.stdin and self._process.stdout
        if self.result.failure:
            return None
        try:
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            reply = f"the worker process exited with status {self._process.wait()}"
        if isinstance(reply, str):
            self.result.failure = reply
        return None if self.result.failure else reply


def run_benchmark(job: Job, seconds: float) -> list[BenchmarkResult]:
    """Return Partita's result, then that of each installed baseline. Each is timed for about `seconds`."""
    own_runtime, *other_runtimes = RUNTIMES
    round_seconds = seconds / _ROUND_COUNT
    with contextlib.ExitStack() as stack:
        partita_worker = BenchmarkWorker(own_runtime, job, stack)
        installed = [] if partita_worker.result.failure else filter(importlib.util.find_spec, other_runtimes)
        baselines = [BenchmarkWorker(name, job, stack) for name in installed]
        for current in [partita_worker, *baselines] * _ROUND_COUNT:
            time.sleep(min(round_seconds * _PAUSE_FRACTION, 0.1))
            current.latencies.append(current.send_request(round_seconds))
            if partita_worker.result.failure:
                raise PartitaError(partita_worker.result.failure)
    for current in (partita_worker, *baselines):
        if not current.result.failure:
            current.result.latency_seconds = statistics.median(current.latencies)
    for baseline in baselines:
        if not baseline.result.failure:
            # Per-round ratios cancel changes in the machine's load.
            ratios = map(operator.truediv, baseline.latencies, partita_worker.latencies)
            baseline.result.ratio = statistics.median(ratios)
            baseline.result.error = compute_relative_error(partita_worker.outputs, baseline.outputs)
    return [current.result for current in (partita_worker, *baselines)]
