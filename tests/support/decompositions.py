"""Compare one decomposed operator with onnxruntime, on each CPU tier."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

import partita
from tests.support.nodes import (
    NUMPY_TIER,
    Feeds,
    assert_outputs_match,
    build_node_model,
    create_onnxruntime_session,
)

MICROSOFT = {"domain": "com.microsoft", "opset": 1}


def build_contrib_model(
    op_type: str,
    *inputs: Any,
    weights: Collection[int] = (),
    unranked: bool = False,
    attributes: Mapping[str, Any] | None = None,
    **node: Any,
) -> tuple[bytes, Feeds]:
    """Build a one-node model in which the inputs at the indices `weights` are initializers.

    `unranked` clears the first input's shape. `attributes` is for names that collide with these parameters.
    """
    data, feeds = build_node_model(op_type, *inputs, **{**MICROSOFT, **node})
    model = onnx.load_from_string(data)
    for name, setting in (attributes or {}).items():
        model.graph.node[0].attribute.append(onnx.helper.make_attribute(name, setting))
    if unranked:
        model.graph.input[0].type.tensor_type.ClearField("shape")
    for declared in list(model.graph.input):
        if int(declared.name[1:]) in weights:
            array = feeds.pop(declared.name)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
            model.graph.input.remove(declared)
    return model.SerializeToString(), feeds


def run_both_tiers(model: bytes, feeds: Feeds) -> dict[str, list[Any]]:
    """Return the outputs by tier, asserting that the compiled tier runs every node in one region."""
    session = partita.InferenceSession(model, providers=["CPUExecutionProvider"])
    results = {
        "numpy": partita.InferenceSession(model, providers=NUMPY_TIER).run(None, feeds),
        "compiled": session.run(None, feeds),
    }
    records = [record for record in session.placement() if record.provider]
    assert {(record.tier, record.region) for record in records} == {("compiled", 0)}, records
    return results


def check_node(op_type: str, *inputs: Any, tolerance: float = 2e-5, **node: Any) -> None:
    """Assert that both tiers match onnxruntime."""
    model, feeds = build_contrib_model(op_type, *inputs, **node)
    expected = create_onnxruntime_session(model).run(None, feeds)
    for tier, actual in run_both_tiers(model, feeds).items():
        assert_outputs_match(actual, expected, tolerance, f"on the {tier} tier")


def run_node(op_type: str, *inputs: Any, **node: Any) -> list[Any]:
    model, feeds = build_contrib_model(op_type, *inputs, **node)
    return partita.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)


def make_quantized(*shape: int, dtype: Any = np.uint8, seed: int = 0) -> np.ndarray:
    """Return random integers over the whole range of `dtype`."""
    limits, generator = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def make_int32s(*values: Any) -> np.ndarray:
    return np.array(values, np.int32)
