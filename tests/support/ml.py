"""Compare ai.onnx.ml and contrib nodes with onnxruntime, on both CPU tiers."""

from typing import Any

import numpy as np

import partita
from tests.support.nodes import (
    NUMPY_TIER,
    assert_outputs_match,
    build_node_model,
    create_onnxruntime_session,
)

ML = {"domain": "ai.onnx.ml", "opset": 1}


def assert_model_matches(model: bytes, feeds: dict[str, Any], tolerance: float = 1e-4) -> None:
    """Compare each output, which is a tensor or ZipMap's list of dicts, including the order of its keys."""
    expected_outputs = create_onnxruntime_session(model).run(None, feeds)
    for providers in NUMPY_TIER, ["CPUExecutionProvider"]:
        actual_outputs = partita.InferenceSession(model, providers=providers).run(None, feeds)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            if isinstance(expected, list):
                assert list(map(list, actual)) == list(map(list, expected))
                actual, expected = (np.array([list(row.values()) for row in maps]) for maps in (actual, expected))
            assert_outputs_match([actual], [expected], tolerance)


def assert_node_matches(op_type: str, *inputs: Any, **node: Any) -> None:
    assert_model_matches(*build_node_model(op_type, *inputs, **node))


def make_strings(*values: str) -> np.ndarray:
    return np.array(values, object)
