"""Measure behaviour in a long-running server: memory growth, large models, and CPU oversubscription.

python -m partita_tools.benchmarks.endurance CHECK

Run each check in a new process. Memory is read from /proc, so those checks need Linux.
"""

import gc
import json
import mmap
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import typer
from onnx import TensorProto, helper, numpy_helper

import partita

Measurements = dict[str, float]

_WIDTH = 128
_HEADER = '<ir_version: 10, opset_import: ["": 21]> '
_BLOCK = f"""block (float[batch, length, {_WIDTH}] x) => (float[batch, length, {_WIDTH}] y) {{
    query = MatMul(x, w)
    keys = Transpose <perm = [0, 2, 1]> (x)
    scores = MatMul(query, keys)
    weights = Softmax(scores)
    context = MatMul(weights, x)
    hidden = MatMul(context, w)
    y = Tanh(hidden)
}}"""


def _build_attention_block() -> onnx.ModelProto:
    model = onnx.parser.parse_model(_HEADER + _BLOCK)
    weight = np.random.default_rng(0).random((_WIDTH, _WIDTH), np.float32) / _WIDTH
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


def _create_feeds(batch: int, length: int) -> dict[str, np.ndarray]:
    return {"x": np.ones((batch, length, _WIDTH), np.float32)}


def _get_resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def _measure_memory_growth(run_iteration: Callable[[], object], warmup_count: int, count: int) -> Measurements:
    readings = []
    for iteration_count in (warmup_count, count):
        for _ in range(iteration_count):
            run_iteration()
        readings.append(_get_resident_megabytes())
    initial_mb, final_mb = readings
    return {"before_mb": initial_mb, "after_mb": final_mb, "growth_percent": 100 * (final_mb / initial_mb - 1)}


def measure_shape_churn() -> Measurements:
    """Measure memory after the 1,000th and the 10,000th run of random shapes."""
    session, rng = partita.InferenceSession(_build_attention_block()), np.random.default_rng(0)
    return _measure_memory_growth(lambda: session.run(None, _create_feeds(*rng.integers(1, (17, 200)))), 1000, 9000)


def measure_session_churn() -> Measurements:
    """Measure memory over 500 cycles of creating, running and dropping a session."""
    model = _build_attention_block()
    return _measure_memory_growth(lambda: partita.InferenceSession(model).run(None, _create_feeds(2, 50)), 20, 500)


def measure_memory_spike() -> Measurements:
    """Measure memory before one huge input, just after it, and after twenty small ones."""
    session, measurements = partita.InferenceSession(_build_attention_block()), {}
    for name, batch, runs in (("before_mb", 2, 20), ("spike_mb", 10_000, 1), ("after_mb", 2, 20)):
        for _ in range(runs):
            session.run(None, _create_feeds(batch, 50))
        measurements[name] = _get_resident_megabytes()
    return measurements


def _build_model(nodes: list[onnx.NodeProto], weights: list[TensorProto], x: onnx.ValueInfoProto) -> onnx.ModelProto:
    y = onnx.ValueInfoProto(name=nodes[-1].output[0])
    graph = helper.make_graph(nodes, "graph", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _time_first_result(count: int) -> float:
    layer = [("MatMul", "w"), ("Add", "w"), ("Tanh",), ("Mul", "v0"), ("Softmax",)]
    nodes = [
        helper.make_node(op_type, [f"v{index}", *operands], [f"v{index + 1}"])
        for index, (op_type, *operands) in enumerate(layer * (count // len(layer)))
    ]
    square = np.eye(8, dtype=np.float32)
    x = helper.make_tensor_value_info("v0", TensorProto.FLOAT, square.shape)
    data = _build_model(nodes, [numpy_helper.from_array(square, "w")], x).SerializeToString()
    start = time.perf_counter()
    partita.InferenceSession(data).run(None, {"v0": square})
    return time.perf_counter() - start


def measure_node_scaling() -> Measurements:
    """Time the load and first run of 5,000 nodes and of 50,000."""
    _, small, large = map(_time_first_result, (50, 5000, 50_000))  # The first triggers the imports.
    return {"small_seconds": small, "large_seconds": large, "ratio": large / small}


def measure_external_data() -> Measurements:
    """Time a model with 2.4 GB of external data, whose last tensor starts past 2 GiB."""
    count, size = 9, 8192
    shift, weights = np.roll(np.eye(size, dtype=np.float32), 1, axis=1), []
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, "data").open("wb") as file:
            for index in range(count):
                weight = TensorProto(name=f"w{index}", dims=shift.shape, data_type=TensorProto.FLOAT)
                weight.data_location = TensorProto.EXTERNAL
                weight.external_data.add(key="location", value="data")
                weight.external_data.add(key="offset", value=str(file.tell()))
                weights.append(weight)
                file.write((shift * (index + 1)).data)
        chain = [helper.make_node("MatMul", [f"v{i}", f"w{i}"], [f"v{i + 1}"]) for i in range(count)]
        x = np.arange(size, dtype=np.float32)[None]
        declared = helper.make_tensor_value_info("v0", TensorProto.FLOAT, x.shape)
        onnx.save(_build_model(chain, weights, declared), path := Path(directory, "model.onnx"))
        start = time.perf_counter()
        [y] = partita.InferenceSession(path).run(None, {"v0": x})
        seconds = time.perf_counter() - start
    np.testing.assert_allclose(y, np.roll(x, count) * np.prod(range(1, count + 1)), rtol=1e-5)
    return {"gigabytes": count * shift.nbytes / 1e9, "seconds": seconds}


def _count_runs(start: Any, run_count: Any, seconds: float) -> None:
    session, feeds, runs = (partita.InferenceSession(_build_attention_block()), _create_feeds(8, 128), 0)
    session.run(None, feeds)
    start.wait()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        session.run(None, feeds)
        runs += 1
    with run_count.get_lock():
        run_count.value += runs


def _measure_throughput(processes: int, seconds: float = 2) -> float:
    context = multiprocessing.get_context("spawn")
    arguments = context.Barrier(processes), (run_count := context.Value("q")), seconds
    children = [context.Process(target=_count_runs, args=arguments) for _ in range(processes)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return run_count.value / seconds


def measure_oversubscription() -> Measurements:
    """Compare the total throughput of four processes on two cores with that of one."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    one, four = _measure_throughput(1), _measure_throughput(4)
    return {"one_per_second": one, "four_per_second": four, "ratio": four / one}


CHECKS = {
    "shapes": measure_shape_churn,
    "sessions": measure_session_churn,
    "spike": measure_memory_spike,
    "nodes": measure_node_scaling,
    "external": measure_external_data,
    "crowd": measure_oversubscription,
}


def main(check: str) -> None:
    if check not in CHECKS:
        raise typer.BadParameter(f"CHECK is {check!r}; expected one of {', '.join(CHECKS)}")
    print(json.dumps({name: round(value, 2) for name, value in CHECKS[check]().items()}))


if __name__ == "__main__":
    typer.run(main)
