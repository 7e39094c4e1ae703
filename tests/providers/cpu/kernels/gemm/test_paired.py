"""Paired sums are as accurate as direct sums, which replace them wherever they would not be."""

import numpy as np
import pytest

import partita
from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from partita_cpu.backend import profiling
from partita_cpu.kernels.gemm import planning
from tests.support.cpu.compiled import create_compiled_session, verify_and_list_kernels
from tests.support.cpu.error_contract import force_paired_gemm
from tests.support.graphs import GraphBuilder
from tests.support.nodes import NUMPY_TIER, make_normal


@pytest.fixture(autouse=True)
def _force_paired_gemm():
    with force_paired_gemm():
        yield


def build_matmul_model(weight):
    g = GraphBuilder()
    return g.build_model(g.MatMul(g.add_input("x", ["m", len(weight)]), weight.astype(FLOAT32)))


def run_matmul(x, weight, threads=1):
    """Return the result and the name of the kernel that computed it."""
    session = create_compiled_session(build_matmul_model(weight), threads)
    with profiling.record_kernels() as timings:
        [result] = session.run(None, {"x": x.astype(FLOAT32)})
    return result, timings[-1].kernel


@pytest.mark.parametrize(
    ("k_size", "columns", "dtype"),
    [(128, 128, FLOAT32), (131, 250, BFLOAT16), (769, 192, FLOAT16), (1541, 128, FLOAT32)],
)
def test_sizes_around_tile_and_block_boundaries(k_size, columns, dtype):
    g = GraphBuilder()
    weight = (make_normal(k_size, columns) / k_size**0.5).astype(dtype).astype(FLOAT32)
    matmul = g.MatMul(g.add_input("x", ["m", k_size]), weight)
    y = g.Add(g.Relu(g.Add(matmul, g.add_weight(columns))), g.add_input("row", ["m", 1]))
    series = [{"x": make_normal(m, k_size), "row": make_normal(m, 1)} for m in (2, 25, 26, 39, 44, 200, 403)]
    for feeds in series[2::2]:
        feeds["x"][::3, 5] = 300  # These rows fail the check and use direct sums.
    assert "PairedGemm" in verify_and_list_kernels(g.build_model(y), series)


def test_padded_convolution():
    g = GraphBuilder()
    x = g.add_input("x", ["n", 20, "h", 13])
    y = g.Conv(g.Relu(x), g.add_weight(128, 20, 3, 3, scale=0.1), pads=[1] * 4, strides=[2, 2])
    series = [{"x": make_normal(n, 20, h, 13)} for n, h in ((2, 11), (3, 16))]
    assert "PairedGemm" in verify_and_list_kernels(g.build_model(y), series)


def _draw_scales(*shape):
    return 10 ** np.random.default_rng(0).uniform(-12, 6, shape)


X, W = make_normal(64, 384).astype(np.float64), make_normal(384, 128, seed=1).astype(np.float64)
OPERANDS = {
    "normal": (X, W),
    "of one sign": (abs(X) + 3, abs(W) + 3),
    "rows of one sign": (abs(X) + 3, W),
    "rows and columns of any size": (X * _draw_scales(64, 1), W * _draw_scales(128)),
    "heavy tails": (X**5, W),
    "one huge feature": (X * np.where(np.arange(384) == 7, 1e6, 1), W),
    "huge features with small weights": (
        X * np.where(np.arange(384) % 4, 1, 1e5),
        W * np.where(np.arange(384) % 4, 1, 1e-5)[:, None],
    ),
}


@pytest.mark.parametrize("case", OPERANDS)
def test_error_is_comparable_to_direct_sum(case, monkeypatch):
    x, weight = (operand.astype(FLOAT32).astype(np.float64) for operand in OPERANDS[case])
    paired, kernel = run_matmul(x, weight)
    monkeypatch.setattr(planning, "can_pair", lambda *_: False)
    direct, _ = run_matmul(x, weight)
    assert kernel == "PairedGemm"
    paired_error, direct_error = (abs(y - x @ weight) / (abs(x) @ abs(weight)) for y in (paired, direct))
    assert paired_error.mean() < 1.6 * direct_error.mean() and paired_error.max() < 2.5 * direct_error.max()


UNPAIRABLE_WEIGHTS = {
    "integers": np.rint(W * 40),
    "sixteenths": np.rint(abs(W) * 4 + 1) / 16,
    "one column of integers": np.where(np.arange(128) == 70, np.rint(W * 3000), W),
    "equal magnitudes": np.sign(W) * 0.3,
    "an infinity": np.where(W.max() == W, np.inf, W),
}


@pytest.mark.parametrize("case", UNPAIRABLE_WEIGHTS)
def test_unpairable_weights_use_direct_gemm(case):
    assert run_matmul(X, UNPAIRABLE_WEIGHTS[case])[1] == "Gemm"


def test_special_values_stay_in_their_rows_and_columns():
    x, weight = X.astype(FLOAT32), W.copy()
    x[1, 3], x[2, 4], x[3, 9], x[4], x[5], x[6] = np.nan, np.inf, -3e38, 0, 1e-30, np.eye(384)[8]
    weight[:, 2] = 0
    actual, _ = run_matmul(x, weight / 8)
    reference = partita.InferenceSession(build_matmul_model(weight / 8), providers=NUMPY_TIER)
    [expected] = reference.run(None, {"x": x})
    np.testing.assert_array_equal(actual[[1, 2, 4, 6]], expected[[1, 2, 4, 6]])
    np.testing.assert_allclose(actual[[3, 5]], expected[[3, 5]], rtol=1e-3)
    assert actual[7:, 2].tobytes() == bytes(4 * 57)
    np.testing.assert_array_equal(actual[7:], run_matmul(X, weight / 8)[0][7:])


@pytest.mark.parametrize("row_count", [3, 64])
def test_tiny_inputs_do_not_underflow(row_count):
    x, weight = (X[:row_count] * 1e-37).astype(FLOAT32).astype(float), (W * 1e6).astype(FLOAT32).astype(float)
    actual, kernel = run_matmul(x, weight)
    assert kernel == "PairedGemm"
    assert (abs(actual - x @ weight) <= 64 * 2.0**-24 * (abs(x) @ abs(weight))).all()


def test_result_is_independent_of_thread_count():
    x = make_normal(700, 384) ** 5
    single_threaded, *others = (run_matmul(x, W, threads=count)[0] for count in (1, 2, 5))
    assert all(np.array_equal(single_threaded, other) for other in others)
