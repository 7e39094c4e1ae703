"""Differential testing of all execution paths on random graphs."""

import sys
from unittest import mock

import hypothesis
import pytest

import partita
from partita_compiler.passes import fusion
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.models import make_floats, parse_model
from tests.support.nodes import NUMPY_TIER, assert_outputs_match
from tests.support.random_graphs import float16
from tests.support.random_graphs.__main__ import count_failures
from tests.support.random_graphs.shrinking import SETTINGS, draw_trials, generate_trial, shrink_trial
from tests.support.random_graphs.trials import disable_simplification, run_trial

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the child process needs Linux")


@hypothesis.settings(SETTINGS, max_examples=120, derandomize=True)
@hypothesis.given(draw_trials())
def test_random_graphs(trial):
    run_trial(trial)


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(n, marks=pytest.mark.full) for n in range(30, 200))])
def test_float16_graphs_with_large_activations(seed):
    model, runs = float16.draw_float16_trial(seed)
    compiled = create_compiled_session(model)
    for session in (partita.InferenceSession(model, providers=NUMPY_TIER), compiled):
        for feeds, expected in runs:
            assert_outputs_match(session.run(None, feeds), expected, float16.TOLERANCE)
    assert_all_compiled(compiled)


@needs_linux
@pytest.mark.full
@pytest.mark.parametrize("first", range(0, 3000, 500))
def test_five_hundred_seeds(first):
    assert count_failures(range(first, first + 500)) == 0


@needs_linux
def test_incorrect_fusion_is_detected(capsys):
    with mock.patch.object(fusion, "_is_elementwise_consumer", lambda *_: True):
        assert count_failures(range(10)) > 0
    assert "matched, including onnxruntime" in capsys.readouterr().out


def test_shrinking_reduces_nodes_and_elements():
    def has_matmul(trial):
        return any(node.op_type == "MatMul" for node in trial.model.graph.node)

    def count_nodes(trial):
        return len(trial.model.graph.node)

    def count_elements(trial):
        return sum(array.size for array in trial.series[0].values())

    large = (n for n in range(200) if has_matmul(t := generate_trial(n)) and count_nodes(t) > 12)
    seed = next(n for n in large if count_elements(generate_trial(n)) > 500)
    small = shrink_trial(seed, has_matmul)
    assert has_matmul(small) and count_nodes(small) < count_nodes(generate_trial(seed)) and count_elements(small) < 100


def test_simplification_can_be_disabled():
    model = parse_model(
        """(float[n] x) => (float[n] y) <float c = {2}> {
            k = Neg(c)  a = Mul(x, k)  b = Mul(x, k)  y = Add(a, b)
        }"""
    )

    def count_executed_nodes():
        session = partita.InferenceSession(model, providers=NUMPY_TIER)
        assert session.run(None, {"x": make_floats(1)}) == [-4]
        return sum(bool(record.provider) for record in session.placement())

    with disable_simplification():
        assert count_executed_nodes() == 4
    assert count_executed_nodes() == 2
