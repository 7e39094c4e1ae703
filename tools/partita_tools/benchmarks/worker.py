"""The worker process of one runtime. It exchanges pickles with `harness.BenchmarkWorker` over stdin and stdout.

No runtime is imported before the start-up timer starts.
"""

import importlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from partita_tools.benchmarks.timing import measure_latency
from partita_tools.io.onnxruntime_session import create_onnxruntime_session

_OPENVINO_PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}

Feeds = dict[str, Any]
RunFunction = Callable[[Feeds], list[Any]]


class Task(Protocol):
    """The work that a runtime is timed on. It is pickled and sent to the worker."""

    def prepare_first_run(self) -> Callable[[RunFunction], Any]:
        """Return the call whose completion ends the start-up time."""

    def measure_round(self, run: RunFunction, request: Any) -> Any: ...


class FixedFeedsTask(NamedTuple):
    feeds: Feeds

    def prepare_first_run(self) -> Callable[[RunFunction], Any]:
        return lambda run: run(self.feeds)

    def measure_round(self, run: RunFunction, request: float) -> float:
        """Return the latency, measured over `request` seconds."""
        return measure_latency(partial(run, self.feeds), request)


class Job(NamedTuple):
    model: str
    task: Task
    threads: int
    precision: str
    providers: list[str]  # For Partita; the baselines run on the CPU.


def _load_partita(job: Job) -> RunFunction:
    partita = importlib.import_module("partita")
    options = partita.SessionOptions(intra_op_num_threads=job.threads, precision=job.precision)
    return partial(partita.InferenceSession(job.model, options, job.providers).run, None)


def _load_onnxruntime(job: Job) -> RunFunction:
    return partial(create_onnxruntime_session(job.model, job.threads).run, None)


def _load_openvino(job: Job) -> RunFunction:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    config = {"INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[job.precision], "INFERENCE_NUM_THREADS": job.threads}
    core = importlib.import_module("openvino").Core()
    infer = core.compile_model(job.model, "CPU", config).create_infer_request().infer
    return lambda feeds: list(infer(feeds, share_inputs=True).values())


RUNTIMES = {"partita": _load_partita, "onnxruntime": _load_onnxruntime, "openvino": _load_openvino}


def serve_requests(runtime: str) -> None:
    """Reply to a job with the start-up time and outputs, then serve rounds. The reply to a failure is its message."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Keeps whatever a runtime prints out of the replies.

        def send_reply(message: object) -> None:
            replies.write(pickle.dumps(message))
            replies.flush()

        try:
            job = pickle.load(sys.stdin.buffer)
            first_run = job.task.prepare_first_run()
            started = time.perf_counter()
            run = RUNTIMES[runtime](job)
            outputs = first_run(run)
            send_reply((time.perf_counter() - started, outputs))
            while True:
                send_reply(job.task.measure_round(run, pickle.load(sys.stdin.buffer)))
        except Exception as error:  # The runtimes' exceptions have no common base class.
            send_reply(" ".join(str(error).split()) or type(error).__name__)


if __name__ == "__main__":
    serve_requests(sys.argv[1])
