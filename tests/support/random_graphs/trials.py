"""Run a random graph on every execution path, and compare the results.

The NumPy tier on the unsimplified graph gives the expected outputs. They are compared with the same tier after
simplification, compiled code with and without simplification, and onnxruntime.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import onnx

import partita
from partita.ir.value_info import ValueInfo
from partita.planning import simplify
from partita_cpu.codegen.target import get_host_target
from tests.support.cpu.compiled import ALL_LANES, assert_all_compiled, create_compiled_session
from tests.support.cpu.guard_pages import use_guard_pages
from tests.support.nodes import NUMPY_TIER, Feeds, assert_outputs_match
from tests.support.random_graphs import TOLERANCE, generate_graph
from tests.support.random_graphs.generator import RandomSource
from tests.support.random_graphs.onnxruntime_comparison import compare_with_onnxruntime, compute_intermediates

# Compiled code does not check an index that no result uses, or a node whose result is empty.
_UNCHECKED = re.compile(r"Gather|[\[,]0[\],]|does not fit a size")
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_MULTIPLYING = ("Mul", "MatMul")
_SCALING = ("LayerNormalization", "RMSNormalization")
_NEAR_ZERO = 1e-5  # Rounding may decide whether such a number is 0, and its sign.

Outcome = list[np.ndarray] | partita.NodeFailed


@dataclass(repr=False)
class Trial:
    model: onnx.ModelProto
    series: list[Feeds]  # Valid and finite.
    nonfinite: list[Feeds]  # With a NaN or an infinity.
    resized: list[Feeds]  # With one size changed, which most graphs reject.
    out_of_range: list[Feeds]  # The first of the series, with one index far out of range.
    lanes: int
    threads: int
    guards_simplified: bool  # The other compiled session reuses arena slots, as in production.
    guards_start: bool

    def __repr__(self) -> str:
        shapes = [{name: x.shape for name, x in item.items()} for item in self.series + self.resized]
        text = re.sub(r"\{[^{}=]{80,}\}", "{...}", onnx.printer.to_text(self.model))
        return f"{text}\n{shapes}, {self.lanes} lanes, {self.threads} threads"


def draw_trial(draw_integer: RandomSource) -> Trial:
    model, series = generate_graph(draw_integer)
    rng = np.random.default_rng(draw_integer(1 << 16))
    nonfinite = [{name: _inject_nonfinite(x, rng) for name, x in feeds.items()} for feeds in series]
    return Trial(
        model,
        series,
        [] if any(map(_needs_finite_values, model.graph.node)) else nonfinite,
        [_resize_input(series[0], model, rng) for _ in range(2 * (draw_integer(6) == 5))],
        [_inject_invalid_index(series[0], name, rng) for name in _find_index_inputs(model, series[0])],
        lanes=min(ALL_LANES[draw_integer(3)], get_host_target().lanes),
        threads=(1, 2, 5)[draw_integer(3)],
        guards_simplified=not draw_integer(2),
        guards_start=draw_integer(4) == 3,
    )


def _needs_finite_values(node: onnx.NodeProto) -> bool:
    """Return whether `node` converts to integers, which is undefined for NaN."""
    if node.op_type == "Cast":
        return onnx.helper.tensor_dtype_to_np_dtype(node.attribute[0].i).kind == "i"
    return node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear")


def _has_unique_result(model: onnx.ModelProto, feeds: Feeds, reference: partita.InferenceSession) -> bool:
    """Return False for the cases in docs/limits.md where nonfinite values allow several results."""
    nodes, computed = model.graph.node, compute_intermediates(model, feeds, reference)
    guarded, values = {n.input[0] for n in nodes if n.op_type == "IsNaN"}, feeds | computed
    for node in nodes:
        if node.output[0] in guarded and not np.all(values.get(node.input[0], 0) < np.inf):
            return False
        if node.op_type in _SCALING and np.isinf(values.get(node.input[1], 0)).any():
            return False  # The other factor is internal to the node, and may be near zero.
        if node.op_type in _MULTIPLYING:
            for a, b in itertools.permutations(node.input[:2]):
                is_near_zero = b in computed and np.any(np.abs(computed[b]) < _NEAR_ZERO)
                if is_near_zero and np.isinf(values.get(a, 0)).any():
                    return False
    return True


def _inject_nonfinite(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if array.dtype.kind != "f" or not array.size or rng.random() < 0.3:
        return array
    array = array.copy()
    array.flat[rng.integers(array.size)] = rng.choice((np.nan, np.inf, -np.inf))
    return array


def _resize_input(feeds: Feeds, model: onnx.ModelProto, rng: np.random.Generator) -> Feeds:
    free = [
        (value.name, axis)
        for value in model.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if not dim.HasField("dim_value")
    ]
    if not free:
        return feeds
    name, axis = free[rng.integers(len(free))]
    shape = list(feeds[name].shape)
    shape[axis] = rng.choice((0, 1, shape[axis] + 1, abs(shape[axis] - 1), 2 * shape[axis]))
    return feeds | {name: np.resize(feeds[name], shape)}


def _find_index_inputs(model: onnx.ModelProto, feeds: Feeds) -> list[str]:
    names = (node.input[1] for node in model.graph.node if node.op_type in _INDEXING)
    return [name for name in names if name in feeds and feeds[name].size]


def _inject_invalid_index(feeds: Feeds, name: str, rng: np.random.Generator) -> Feeds:
    indices = feeds[name].copy()
    indices.flat[rng.integers(indices.size)] = rng.choice((10**6, -(10**6), 2**32, -(2**63)))
    return feeds | {name: indices}


@contextlib.contextmanager
def disable_simplification() -> Iterator[None]:
    """Disable constant folding and common subexpression elimination for plans built in this context."""
    infer = simplify.infer_outputs

    def infer_without_values(*arguments: Any) -> list[ValueInfo]:
        return [ValueInfo(item.dtype, item.shape) if item.is_tensor else item for item in infer(*arguments)]

    with mock.patch.multiple(simplify, infer_outputs=infer_without_values, is_deterministic=lambda _: False):
        yield


def run_trial(trial: Trial) -> str:
    """Raise AssertionError on any mismatch. Return the status of the comparison with onnxruntime."""
    model = trial.model.SerializeToString()
    with disable_simplification():
        reference = partita.InferenceSession(model, providers=NUMPY_TIER)
        # A third call with the same shapes takes the fast path.
        valid = [*trial.series, *trial.nonfinite, trial.series[-1]]
        valid = [feeds for feeds in valid if _has_unique_result(trial.model, feeds, reference)]
        expected_outputs = [reference.run(None, feeds) for feeds in valid]
        resized_outcomes = [_get_outcome(reference, feeds) for feeds in trial.resized]

    def check_session(session: partita.InferenceSession, name: str) -> None:
        for feed_index, (feeds, expected) in enumerate(zip(valid, expected_outputs, strict=True)):
            assert_outputs_match(session.run(None, feeds), expected, TOLERANCE, f"{name}, feeds {feed_index}")

    def guard_if(condition: bool) -> Any:
        return use_guard_pages(trial.guards_start) if condition else contextlib.nullcontext()

    check_session(partita.InferenceSession(model, providers=NUMPY_TIER), "NumPy, simplified")
    with guard_if(trial.guards_simplified):
        check_session(session := create_compiled_session(model, trial.threads, trial.lanes), "compiled")
        assert_all_compiled(session)
        for feeds, expected in zip(trial.resized, resized_outcomes, strict=True):
            _assert_same_outcome(_get_outcome(session, feeds), expected)
        for feeds in trial.out_of_range:
            if isinstance(actual := _get_outcome(session, feeds), list):
                expected = reference.run(None, trial.series[0])
                assert_outputs_match(actual, expected, TOLERANCE, "an out-of-range index was used without a check")
    with guard_if(not trial.guards_simplified), disable_simplification():
        check_session(create_compiled_session(model, trial.threads, trial.lanes), "compiled, not simplified")
    return compare_with_onnxruntime(trial.model, trial.series, reference)


def _get_outcome(session: partita.InferenceSession, feeds: Feeds) -> Outcome:
    try:
        return session.run(None, feeds)
    except partita.NodeFailed as error:
        return error


def _assert_same_outcome(actual: Outcome, expected: Outcome) -> None:
    if isinstance(expected, list):
        assert isinstance(actual, list), f"resized feeds are rejected: {actual}"
        assert_outputs_match(actual, expected, TOLERANCE, "resized feeds")
    elif not _UNCHECKED.search(str(expected)):
        assert not isinstance(actual, list), f"resized feeds are accepted; expected the error: {expected}"
