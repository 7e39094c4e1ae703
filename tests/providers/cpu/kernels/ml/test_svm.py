"""Kernels for support vector machines: float64 matmul and exp, and pairwise coupling."""

import numpy as np
import pytest

from tests.support.cpu.compiled import (
    ALL_LANES,
    assert_matches_numpy,
    create_compiled_session,
    verify_and_list_kernels,
)
from tests.support.graphs import GraphBuilder
from tests.support.lowering import create_model_with_weights
from tests.support.ml import ML
from tests.support.nodes import build_node_model, make_normal


@pytest.mark.parametrize("lanes", ALL_LANES)
@pytest.mark.parametrize(("op_type", "function"), [("Exp", np.exp), ("Tanh", np.tanh)])
def test_float64_error_is_within_3_ulp(op_type, function, lanes):
    edges = [np.nan, np.inf, -np.inf, 0, 709.78, 709.79, -745.13, -745.14, 1e300, -1e300, 1e-200]
    x = np.concatenate([edges, np.linspace(-750, 712, 20001), make_normal(999, dtype="f8")])
    model, feeds = build_node_model(op_type, x)
    [actual] = create_compiled_session(model, lanes=lanes).run(None, feeds)
    with np.errstate(over="ignore"):
        expected = function(x)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    np.testing.assert_array_max_ulp(actual[is_finite], expected[is_finite], 3)


@pytest.mark.parametrize(("columns", "tier"), [(37, "compiled"), (20000, "numpy")])
def test_only_small_float64_weight_is_compiled(columns, tier):
    a, b = make_normal(5, 20, dtype="f8"), make_normal(20, columns, dtype="f8")
    model, feeds = create_model_with_weights("MatMul", a, b, constants=[1])
    session = create_compiled_session(model)
    np.testing.assert_allclose(session.run(None, feeds)[0], a @ b, atol=1e-13)
    assert [record.tier for record in session.placement()] == [tier]


@pytest.mark.parametrize("classes", [2, 3, 11])
def test_calibrated_classifier_is_fully_compiled(classes):
    rng, pairs, vectors = np.random.default_rng(0), classes * (classes - 1) // 2, 3 * classes
    sizes = {"coefficients": (classes - 1) * vectors, "support_vectors": 4 * vectors}
    sizes |= dict.fromkeys(["rho", "prob_a", "prob_b"], pairs)
    model, feeds = build_node_model(
        "SVMClassifier",
        rng.standard_normal((300, 4), np.float32),
        outputs=2,
        kernel_type="RBF",
        kernel_params=[0.2, 0.0, 3.0],
        vectors_per_class=[3] * classes,
        classlabels_ints=list(range(classes)),
        **{name: (4 * rng.standard_normal(size)).tolist() for name, size in sizes.items()},
        **ML,
    )
    assert_matches_numpy(model, [feeds])


@pytest.mark.parametrize("lanes", ALL_LANES)
@pytest.mark.parametrize(("columns", "flips"), [(7, 0), (8, 0), (45, 1), (131, 0)])
def test_tiled_float64_matmul(columns, flips, lanes):
    g, w = GraphBuilder(), make_normal(19, columns, dtype="f8")
    x = g.add_input("x", ["n", 19], np.float64)
    sums = g.Gemm(x, w.T.copy() if flips else w, w[0], transB=flips)
    model = g.build_model(g.Sin(g.Sub(sums, g.ReduceSumSquare(x, [1]))))
    series = [{"x": make_normal(rows, 19, dtype="f8")} for rows in (2, 12, 13, 1001)]
    kernels = verify_and_list_kernels(model, series, lanes, tolerance=1e-12)
    assert ("Float64Gemm" in kernels) == (columns >= 8)


def test_batched_float64_weights():
    g = GraphBuilder()
    model = g.build_model(g.MatMul(g.add_input("x", [3, "n", 9], np.float64), make_normal(3, 9, 40, dtype="f8")))
    series = [{"x": make_normal(3, rows, 9, dtype="f8")} for rows in (301, 1)]
    assert "Float64Gemm" in verify_and_list_kernels(model, series, tolerance=1e-12)
