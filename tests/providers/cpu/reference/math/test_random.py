"""The random operators: their distributions and seeding."""

import numpy as np
import pytest
from onnx import TensorProto

import partita
from partita.ir import dtypes
from tests.support.nodes import (
    NUMPY_TIER,
    build_node_model,
    create_onnxruntime_session,
    make_floats,
    run_numpy,
)

SAMPLE_COUNT = 20_000
PROBABILITIES = np.full((2, 40), 0.5, np.float32)
NODES = [
    ("RandomNormal", [], {"shape": [80]}),
    ("RandomUniform", [], {"shape": [80]}),
    ("RandomNormalLike", [PROBABILITIES], {}),
    ("RandomUniformLike", [PROBABILITIES], {"dtype": TensorProto.DOUBLE}),
    ("Bernoulli", [PROBABILITIES], {"dtype": TensorProto.BOOL}),
    ("Multinomial", [PROBABILITIES], {"sample_size": 20}),
]


@pytest.mark.parametrize(("op_type", "inputs", "node"), NODES, ids=[node[0] for node in NODES])
def test_seed_determines_stream_per_session(op_type, inputs, node):
    def run_twice(create_session, seed):
        model, feeds = build_node_model(op_type, *inputs, seed=seed, **node)
        session = create_session(model)
        return np.stack([session.run(None, feeds)[0] for _ in range(2)])

    actual, onnxruntime_outputs = (
        run_twice(partita.InferenceSession, 1.5),
        run_twice(create_onnxruntime_session, 1.5),
    )
    assert (actual.dtype, actual.shape) == (onnxruntime_outputs.dtype, onnxruntime_outputs.shape)
    assert not np.array_equal(*actual)
    assert np.array_equal(actual, run_twice(partita.InferenceSession, 1.5))
    assert not np.array_equal(actual, run_twice(partita.InferenceSession, 2.5))
    assert not np.array_equal(*(run_twice(partita.InferenceSession, None) for _ in range(2)))


def test_new_plan_continues_stream():
    model, feeds = build_node_model("RandomUniformLike", PROBABILITIES, seed=1.0)
    session = partita.InferenceSession(model, providers=NUMPY_TIER)
    assert not np.array_equal(session.run(None, feeds)[0], session.run(["y0", "x0"], feeds)[0])


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_distributions(dtype):
    like = np.full(SAMPLE_COUNT, 0.2, dtype)
    [normal] = run_numpy("RandomNormalLike", like, mean=3.0, scale=2.0, seed=0.0, opset=22)
    [uniform] = run_numpy("RandomUniformLike", like, low=-1.0, high=3.0, seed=0.0, opset=22)
    [bernoulli] = run_numpy("Bernoulli", like, seed=0.0, opset=22)
    assert normal.dtype == uniform.dtype == bernoulli.dtype == dtype
    normal, uniform, bernoulli = (x.astype(np.float64) for x in (normal, uniform, bernoulli))
    np.testing.assert_allclose([normal.mean(), normal.std(), uniform.mean()], [3, 2, 1], atol=0.05)
    assert -1 <= uniform.min() < uniform.max() < 3
    assert bernoulli.mean() == pytest.approx(0.2, abs=0.02)


def test_multinomial_matches_each_row_distribution():
    logits = make_floats(-np.inf, 100, 100 + np.log(3), 0, -np.inf, 0).reshape(2, 3)
    [samples] = run_numpy("Multinomial", logits, sample_size=SAMPLE_COUNT, seed=0.0)
    frequencies = (samples[..., None] == np.arange(3)).mean(axis=1)
    np.testing.assert_allclose(frequencies, [[0, 0.25, 0.75], [0.5, 0, 0.5]], rtol=0.05)


def test_multinomial_linear_and_binary_search_agree():
    logits = make_floats(-np.inf, 0, np.nan, 1, 0.5, np.inf)
    [single_row] = run_numpy("Multinomial", logits[None], sample_size=200, seed=1.0)
    [many_rows] = run_numpy("Multinomial", np.tile(logits, (100, 1)), sample_size=2, seed=1.0)
    np.testing.assert_array_equal(many_rows.reshape(1, -1), single_row)
    assert set(single_row.flat) == {1, 3, 4}


def test_non_float_dtype_is_rejected():
    with pytest.raises(partita.NodeFailed, match="dtype is int64; expected a float type"):
        run_numpy("RandomNormalLike", np.arange(3))


def test_seeded_dropout_draws_a_new_mask_on_each_run():
    inputs = np.ones(200, np.float32), np.array(0.5, np.float32), np.array(True)
    model, feeds = build_node_model("Dropout", *inputs, seed=3)
    sessions = [partita.InferenceSession(model) for _ in range(2)]
    first, second = ([session.run(None, feeds)[0] for _ in range(2)] for session in sessions)
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(*first)
