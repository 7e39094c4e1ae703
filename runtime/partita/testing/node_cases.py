"""Load ONNX's node test cases, run one on any runtime, and check its results."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

# ONNX's `TestCase`, whose optional fields the node cases always fill.
Case = Any
# Creates an object with `run(None, feeds)` from a serialized model.
OpenSession = Callable[[bytes], Any]

_BFLOAT16_RTOL = 2**-6  # Two ULPs, the tolerance of ONNX's own test runner.

# Cases that a correct runtime can fail: a pattern for their names, and the reason.
_KNOWN_FAILURES = {
    r"test_bernoulli(_double|_seed)?(_expanded)?": "it expects one particular random stream",
    r"test_logsoftmax_small_log_probability_(?!float16).*_expanded(_ver18)?": (
        "the expansion takes the log of a sum that rounds to 1, but expects LogSoftmax's digits"
    ),
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts cells beyond the padding, which PyTorch and onnxruntime do not"
    ),
}


@functools.cache
def load_cases() -> dict[str, Case]:
    """Return every case by name. They are generated in memory, which takes seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some generators overflow on purpose.
        return {case.name: case for case in load_model_tests(kind="node")}


def get_known_failure(name: str) -> str | None:
    """Return why a correct runtime can fail the case, or None."""
    return next((reason for pattern, reason in _KNOWN_FAILURES.items() if re.fullmatch(pattern, name)), None)


def check_case(case: Case, open_session: OpenSession) -> None:
    """Run `case`, and raise AssertionError for a wrong result. The runtime's own errors propagate."""
    session = open_session(case.model.SerializeToString())
    names = [info.name for info in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        # Unseeded random values would occasionally match by chance, and make a known failure pass.
        with mock.patch("numpy.random.default_rng", _create_seeded_generator):
            results = session.run(None, dict(zip(names, to_python(inputs), strict=False)))
        assert_close(list(results), to_python(outputs), case.rtol, case.atol)


def _create_seeded_generator(seed: int | None = None) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed or 0))


def to_python(value: Any) -> Any:
    """Return a new array, list or None, so that a runtime that modifies it affects no other test."""
    match value:
        case None:
            return None
        case list() | tuple():
            return [to_python(item) for item in value]
        case onnx.TensorProto():
            return to_python(numpy_helper.to_array(value))
        case onnx.SequenceProto():
            return to_python(numpy_helper.to_list(value))
        case onnx.OptionalProto():
            return to_python(numpy_helper.to_optional(value))
    return np.array(value)


def assert_close(actual: Any, expected: Any, rtol: float, atol: float, label: str = "outputs") -> None:
    """Compare tensors, sequences and empty optionals in structure, dtype, shape and values."""
    if expected is None:
        _assert_condition(actual is None, f"{label} should be an empty optional")
    elif isinstance(expected, list):
        _assert_condition(isinstance(actual, list), f"{label} should be a sequence")
        _assert_condition(len(actual) == len(expected), f"{label} has {len(actual)} items; expected {len(expected)}")
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, rtol, atol, f"{label}[{index}]")
    else:
        _assert_condition(isinstance(actual, np.ndarray), f"{label} should be a tensor")
        _assert_condition(
            actual.shape == expected.shape, f"{label} has shape {actual.shape}; expected {expected.shape}"
        )
        _assert_elements_close(actual, expected, rtol, atol, label)


def _assert_elements_close(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float, label: str) -> None:
    if expected.dtype.kind in "OSU":
        expected_strings = [text.decode() if isinstance(text, bytes) else text for text in expected.flat]
        _assert_condition(
            list(actual.flat) == expected_strings, f"{label} holds {list(actual.flat)}; expected {expected_strings}"
        )
        return
    _assert_condition(actual.dtype == expected.dtype, f"{label} has dtype {actual.dtype}; expected {expected.dtype}")
    if expected.dtype.name == "bfloat16":
        rtol = max(rtol, _BFLOAT16_RTOL)
    if expected.dtype.type.__module__.startswith("ml_dtypes"):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=label)


def _assert_condition(condition: bool, message: str) -> None:
    """Raise AssertionError unless `condition` holds, even under `python -O`."""
    if not condition:
        raise AssertionError(message)
