"""Single operators, on sizes that straddle the kernels' tiles."""

import numpy as np
import pytest

from tests.support.cpu.error_contract import draw_case
from tests.support.cuda.sessions import assert_all_on_gpu, assert_matches_numpy, create_cuda_session
from tests.support.models import parse_model
from tests.support.nodes import build_node_model
from tests.support.random_graphs import TOLERANCE, generate_portable_graph

pytestmark = pytest.mark.usefixtures("gpu")


def create_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check_model(text, feed_sequence, tolerance=1e-4, **weights):
    assert_all_on_gpu(assert_matches_numpy(parse_model(text, **weights), feed_sequence, tolerance))


@pytest.mark.parametrize(("k", "columns"), [(7, 65), (200, 33)])
def test_matmul_with_weight(gemm_backend, k, columns):
    text = f"""(float[m, {k}] x) => (float[m, {columns}] y) {{
        p = MatMul(x, w)  q = Add(p, b)  y = Relu(q) }}"""
    feed_sequence = [{"x": create_normal(rows, k)} for rows in (1, 3, 32, 33, 64, 65, 130)]
    check_model(text, feed_sequence, w=create_normal(k, columns), b=create_normal(columns))


@pytest.mark.parametrize("perm", ["0, 1, 2", "0, 2, 1"])
def test_matmul_with_computed_operands(gemm_backend, perm):
    text = f"""(float[b, m, k] x, float[b, i, j] z) => (float[b, m, n] y) {{
        a = Neg(x)  r = Relu(z)  t = Transpose<perm = [{perm}]>(r)  y = MatMul(a, t) }}"""
    sizes = [(1, 5, 6, 7), (3, 65, 50, 66), (2, 9, 131, 2)]
    step = 1 if perm == "0, 1, 2" else -1
    check_model(
        text,
        [{"x": create_normal(b, m, k), "z": create_normal(b, *(k, n)[::step])} for b, m, k, n in sizes],
    )


@pytest.mark.parametrize(
    ("channels", "filters", "attributes"),
    [
        (3, (20, 3, 5, 5), "strides = [2, 2], pads = [2, 2, 2, 2]"),
        (12, (130, 12, 3, 3), "pads = [1, 0, 2, 1], dilations = [1, 2]"),
        (16, (10, 8, 3, 1), "group = 2, pads = [1, 0, 1, 0]"),
        (9, (9, 1, 3, 3), "group = 9, pads = [1, 1, 1, 1]"),
    ],
)
def test_convolution(gemm_backend, channels, filters, attributes):
    text = f"""(float[n, {channels}, h, v] x) => (float[n, c, i, j] y) {{
        y = Conv<{attributes}>(x, w, b) }}"""
    feed_sequence = [{"x": create_normal(n, channels, h, w)} for n, h, w in [(1, 5, 7), (3, 27, 26)]]
    check_model(text, feed_sequence, w=create_normal(*filters) / 4, b=create_normal(filters[0]))


@pytest.mark.parametrize(("head_size", "value_size"), [(24, 24), (64, 40)])
def test_attention(head_size, value_size):
    text = f"""(float[h, i, {head_size}] q, float[h, {head_size}, j] k, float[h, j, {value_size}] v,
            float[i, j] mask) => (float[h, i, {value_size}] y) {{
        s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)  y = MatMul(p, v) }}"""

    def create_feeds(heads, queries, keys):
        mask = np.where(create_normal(queries, keys) > 1, -np.inf, 0).astype(np.float32)
        mask[0] = -np.inf  # This row's result is NaN.
        operands = create_normal(heads, queries, head_size), create_normal(heads, head_size, keys) / 4
        return dict(zip("qkv", [*operands, create_normal(heads, keys, value_size)], strict=True), mask=mask)

    check_model(text, [create_feeds(2, 3, 5), create_feeds(2, 2, 70), create_feeds(8, 65, 129)])


@pytest.mark.parametrize("queries", [2, 65])
def test_zeroed_masked_row_propagates_nan_value(queries):
    text = """(float[i, 16] q, float[16, j] k, float[j, 8] v, float[i, j] mask) => (float[i, 8] y) {
        s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)
        n = IsNaN(p)  w = Where(n, zero, p)  y = MatMul(w, v) }"""
    q, k, v, mask = (
        create_normal(queries, 16),
        create_normal(16, 40),
        create_normal(40, 8),
        create_normal(queries, 40),
    )
    mask[1], v[30, 3] = -np.inf, np.nan
    check_model(text, [{"q": q, "k": k, "v": v, "mask": mask}], zero=np.float32(0))


def test_attention_with_static_single_query():
    text = """(float[h, 1, 16] q, float[h, 16, j] k, float[h, j, 8] v) => (float[h, 1, 8] y) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
    check_model(
        text,
        [
            {
                "q": create_normal(3, 1, 16),
                "k": create_normal(3, 16, 40),
                "v": create_normal(3, 40, 8),
            }
        ],
    )


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("op_type", ["Softmax", "ArgMax", "LpNormalization"])
def test_reduction(op_type, axis):
    model, feeds = build_node_model(op_type, create_normal(35, 3, 130), axis=axis)
    assert_all_on_gpu(assert_matches_numpy(model, [feeds]))


def check_random_graph(seed):
    assert_matches_numpy(*generate_portable_graph(seed), TOLERANCE)


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(5, 20))])
def test_random_graph(gemm_backend, seed):
    check_random_graph(seed)


@pytest.mark.full
@pytest.mark.parametrize("first", range(20, 220, 20))
def test_more_random_graphs(first):
    for seed in range(first, first + 20):
        print("seed", seed)  # Shown if it fails.
        check_random_graph(seed)


@pytest.mark.parametrize(
    "tail",
    [
        "y = CumSum<exclusive = 1, reverse = 1>(p, one)",
        "v, i = TopK(p, three)  y = Cast<to = 1>(i)",
        "y, i = TopK<largest = 0, axis = 0>(p, three)",
        "u = Unsqueeze(p, last)  y = DFT<onesided = 1>(u)",
    ],
)
def test_sorts_scans_and_transforms_stay_on_the_gpu(tail):
    text = f"(float[m, 8] x) => (float[] y) {{ q = MatMul(x, w)  p = Round(q)  {tail} }}"
    numbers = {"one": np.array(1), "three": np.array([3]), "last": np.array([2])}
    check_model(text, [{"x": create_normal(5, 8)}], w=create_normal(8, 50), **numbers)


@pytest.mark.parametrize(("op_type", "seed"), [("MatMul", 1), ("Conv", 1)])
def test_error_contract(gemm_backend, op_type, seed):
    case = draw_case(op_type, seed)
    session = create_cuda_session(case.build_model())
    assert case.compute_error_ratio(session) <= 1
    assert_all_on_gpu(session)
