"""Single-node models: build one from arrays, run it on Partita or onnxruntime, and compare the outputs.

The functions take the operator, its inputs by position and its attributes by keyword; None omits either. `opset`,
`outputs` and `domain` describe the node.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

import partita

NUMPY_TIER = [("CPUExecutionProvider", {"compile": False})]
DEFAULT_OPSET = 21

Feeds = dict[str, np.ndarray]


def build_node_model(
    op_type: str,
    *inputs: Any,
    opset: int = DEFAULT_OPSET,
    outputs: int = 1,
    domain: str = "",
    **attributes: Any,
) -> tuple[bytes, Feeds]:
    """Return the serialized model and its feeds."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    while names and not names[-1]:
        names.pop()
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    imports = [helper.make_opsetid(*item) for item in {"": DEFAULT_OPSET, domain: opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString(), feeds


def run_numpy(op_type: str, *inputs: Any, **node: Any) -> list[Any]:
    model, feeds = build_node_model(op_type, *inputs, **node)
    return partita.InferenceSession(model, providers=NUMPY_TIER).run(None, feeds)


def create_onnxruntime_session(model: bytes) -> Any:
    """Create a single-threaded onnxruntime session without logging or graph optimization."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_onnxruntime(op_type: str, *inputs: Any, **node: Any) -> list[Any]:
    model, feeds = build_node_model(op_type, *inputs, **node)
    return create_onnxruntime_session(model).run(None, feeds)


def assert_outputs_match(
    actual_outputs: Sequence[np.ndarray],
    expected_outputs: Sequence[np.ndarray],
    tolerance: float = 1e-5,
    note: str = "",
) -> None:
    """Assert equal shapes, dtypes and values. For floats, `tolerance` is both relative and absolute."""
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"{actual.dtype}{actual.shape} instead of {expected.dtype}{expected.shape} {note}"
        )
        if "float" in expected.dtype.name:
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=note)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=note)


def assert_matches_onnxruntime(op_type: str, *inputs: Any, tolerance: float = 1e-5, **node: Any) -> None:
    expected_outputs = run_onnxruntime(op_type, *inputs, **node)
    input_summaries = [np.asarray(x).tolist() if np.size(x) <= 8 else np.shape(x) for x in inputs]
    assert_outputs_match(
        run_numpy(op_type, *inputs, **node), expected_outputs, tolerance, f"{op_type} {input_summaries} {node}"
    )


def make_normal(*shape: int, dtype: Any = np.float32, seed: int = 0) -> np.ndarray:
    """Draw standard normal values that depend only on the arguments."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def make_ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def make_floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)
