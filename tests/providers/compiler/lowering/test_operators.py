"""Activations, Gemm, cumulative and data movement operators against the NumPy tier."""

import numpy as np
import pytest

from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.lowering import assert_lowered, assert_refused, choose_option
from tests.support.nodes import build_node_model, make_floats, make_ints, make_normal, run_numpy


def assert_relatively_close(op_type, *inputs, tolerance, **node):
    """Compare without an absolute tolerance, so that tiny results must be accurate too."""
    model, feeds = build_node_model(op_type, *inputs, **node)
    session = create_compiled_session(model)
    expected = run_numpy(op_type, *inputs, **node)[0]
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, tolerance)
    assert_all_compiled(session)


@pytest.mark.parametrize("op_type", ["Expm1", "Log1p", "Softplus"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accurate_near_zero(op_type, dtype):
    sizes = np.geomspace(1e-30, 80, 500)
    x = np.array([*sizes, *-sizes, 0, -1, np.inf, -np.inf, np.nan], dtype)
    assert_relatively_close(op_type, x, opset=29, tolerance=16 * np.finfo(dtype).eps)


def test_log_softmax_keeps_tiny_log_probabilities():
    x = np.array([[0, -18, -18], [3, 3, -30], [-40, 0, -np.inf], [1, 2, 3]], np.float32)
    assert_relatively_close("LogSoftmax", x, tolerance=1e-5)


def test_geglu_is_accurate_for_negative_inputs():
    x = np.linspace(-12, 12, 481, dtype=np.float32)
    assert_relatively_close("GeGLU", x, make_normal(481), opset=29, tolerance=3e-4)


@pytest.mark.parametrize(("op_type", "attributes"), [("SwiGLU", {"alpha": 1.7}), ("GeGLU", {"approximate": "tanh"})])
def test_gated_activations(op_type, attributes):
    assert_lowered(op_type, make_normal(3, 37) * 3, make_normal(3, 37, seed=1), opset=29, **attributes)
    assert_refused(
        op_type, make_normal(3, 4), make_normal(4), opset=29, message="the second input has shape .*; expected"
    )


@pytest.mark.parametrize("seed", range(8))
def test_gemm_of_any_rank(seed):
    rng = np.random.default_rng(seed)
    leading_shape, transposes_a, transposes_b = (
        ((), (5,), (2, 5), (3, 2, 5))[seed % 4],
        seed // 4,
        choose_option(rng, 0, 1),
    )
    a, b = make_normal(*leading_shape, 7), make_normal(7, 19)
    assert_lowered(
        "Gemm",
        a.mT.copy() if transposes_a and leading_shape else a,
        b.T.copy() if transposes_b else b,
        choose_option(rng, None, make_normal(19), make_normal(*leading_shape, 1)),
        constants=choose_option(rng, (), (1,)),
        opset=29,
        transA=transposes_a,
        transB=transposes_b,
        alpha=0.5,
        beta=2.0,
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    indices = np.array([[0, 4, -1], [-5, 5, -6]], (np.int64, np.float32, np.int32)[axis])
    assert_lowered("OneHot", indices, make_ints(5), make_floats(-1, 3), axis=axis, extra_feeds=[{"x1": make_ints(19)}])


@pytest.mark.parametrize("op_type", ["CumSum", "CumProd"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_cumulative_operators(op_type, exclusive, reverse):
    x, axis = make_normal(5, 19), np.array(-exclusive)
    x[2, 7] = np.inf  # It must not affect earlier outputs.
    assert_lowered(op_type, x, axis, constants=[1], opset=26, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_with_cropping(mode):
    extra_feeds = [{"x1": make_ints(2, -3, -1, 9)}, {"x1": make_ints(-1, -1, -1, -1)}]
    assert_lowered("Pad", make_normal(5, 8), make_ints(-2, 3, 4, -4), mode=mode, extra_feeds=extra_feeds)


def test_dropout_in_inference():
    x = make_normal(3, 4)
    assert_lowered("Dropout", x, np.float32(0.5), np.False_, constants=[2], outputs=2)
    assert_lowered("Dropout", x, opset=7, outputs=2)
