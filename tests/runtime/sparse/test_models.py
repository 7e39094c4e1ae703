"""Sparse inputs, weights and outputs, and sparse matmul on both CPU tiers."""

import itertools

import numpy as np
import pytest
from onnx import helper
from scipy import sparse

import partita
from partita import SparseTensor
from tests.support.models import NUMPY_TIER, index_by_node, make_floats, parse_model

pytestmark = pytest.mark.filterwarnings("error::partita.FallbackWarning")

TIERS = {"compiled": ["CPUExecutionProvider"], "numpy": [NUMPY_TIER]}
ELEMENTS = {"float32": "float", "float64": "double", "int32": "int32", "float16": "float16"}


def make_random_dense(*shape, dtype="float32", density=0.4):
    random = np.random.default_rng(sum(shape))
    return (random.integers(1, 5, shape) * (random.random(shape) < density)).astype(dtype)


def create_matmul_session(dtype="float32", tier="compiled", threads=0, **attributes):
    kind = ELEMENTS[dtype]
    model = parse_model(
        f"(sparse_tensor({kind}[m, k]) a, {kind}[p, q] b) => (y){{ y = com.microsoft.SparseToDenseMatMul(a, b) }}"
    )
    model.graph.node[0].attribute.extend(itertools.starmap(helper.make_attribute, attributes.items()))
    options = partita.SessionOptions(TIERS[tier], intra_op_num_threads=threads)
    return partita.InferenceSession(model, options)


@pytest.fixture
def forbid_densification(monkeypatch):
    monkeypatch.delattr(SparseTensor, "to_dense")


@pytest.mark.usefixtures("forbid_densification")
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", ELEMENTS)
@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_sparse_matmul_in_every_format(tier, dtype, transpose_a, transpose_b):
    session = create_matmul_session(dtype, tier, alpha=2.0, transA=transpose_a, transB=transpose_b)
    for width, density in (0, 0.4), (1, 0.4), (16, 0), (17, 0.4), (70, 0.4):
        a, b = (
            make_random_dense(6, 4, dtype=dtype, density=density),
            make_random_dense(4, width, dtype=dtype),
        )
        stored = SparseTensor.from_dense(a.T if transpose_a else a)
        for form in stored, stored.to_coo(), stored.to_csr(), stored.to_blocksparse((2, 2)):
            [y] = session.run(None, {"a": form, "b": b.T if transpose_b else b})
            np.testing.assert_array_equal(y, 2 * (a @ b), strict=True)
    assert session.placement()[0].tier == (tier if dtype.startswith("float") else "numpy")


def test_threads_share_uneven_rows_and_duplicates_add():
    random = np.random.default_rng(0)
    outer = np.array([0, 0, 150_000, 150_001, 200_000, 200_000], np.int32)
    inner = random.integers(0, 50, 200_000, np.int32)
    a = sparse.csr_array((np.ones(200_000, np.float32), inner, outer), (5, 50))
    b = make_random_dense(50, 64)
    [y] = create_matmul_session(threads=3).run(None, {"a": a, "b": b})
    np.testing.assert_array_equal(y, a @ b)


@pytest.mark.parametrize("tier", TIERS)
def test_bad_operands_name_the_node(tier):
    session, b = create_matmul_session(tier=tier), make_random_dense(2, 2)
    indices, offsets = np.array([0, 1]), np.array([0, 1, 2])
    by_rows = SparseTensor.sparse_csr_from_numpy([2, 2], make_floats(1, 2), indices, offsets)
    by_entries = SparseTensor.sparse_coo_from_numpy([2, 2], make_floats(1, 2), indices)
    with pytest.raises(partita.NodeFailed, match=r"MatMul node.*sparse float32\[2,2\]"):
        session.run(None, {"a": by_rows, "b": make_random_dense(3, 2)})
    indices[1] = 10**9  # After the constructor's check.
    with pytest.raises(partita.NodeFailed, match="column index 1 is 1000000000"):
        session.run(None, {"a": by_rows, "b": b})
    with pytest.raises(partita.NodeFailed, match="index 1 is 1000000000"):
        session.run(None, {"a": by_entries, "b": b})
    indices[1], offsets[1] = 1, 7
    with pytest.raises(partita.NodeFailed, match="row offset 1 is 7"):
        session.run(None, {"a": by_rows, "b": b})


def test_invalid_sparse_inputs_raise():
    session, x = create_matmul_session(), make_random_dense(2, 2)
    matrix = sparse.csr_array(x)
    for feeds, message in [
        ({"a": x, "b": x}, "expects sparse float32.*pass a SparseTensor"),
        ({"a": matrix, "b": matrix}, "convert it to a dense array"),
        ({"a": matrix.astype(np.float64), "b": x}, "convert it to float32"),
    ]:
        with pytest.raises(partita.InvalidArgument, match=message):
            session.run(None, feeds)
    assert (session.get_inputs()[0].type, session.get_inputs()[0].shape) == (
        "sparse_tensor(float)",
        ["m", "k"],
    )


@pytest.mark.usefixtures("forbid_densification")
@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize(
    ("expression", "shape", "expected"),
    [
        ("MatMul(s, x)", (20, 3), lambda s, x: s @ x),
        ("MatMul(s, x)", (20,), lambda s, x: s @ x),
        ("MatMul(s, x)", (2, 20, 3), lambda s, x: s @ x),
        ("MatMul(x, s)", (3, 10), lambda s, x: x @ s),
        ("MatMul(x, s)", (2, 3, 10), lambda s, x: x @ s),
        ("Gemm<transB=1, alpha=2.0>(x, s)", (3, 20), lambda s, x: 2 * x @ s.T),
        ("Gemm<transA=1, beta=3.0>(s, x, c)", (10, 3), lambda s, x: s.T @ x + 3),
        ("Shape(s)", (1,), lambda s, x: s.shape),
        ("Size(s)", (1,), lambda s, x: s.size),
    ],
)
def test_operators_that_keep_a_tensor_sparse(is_weight, expression, shape, expected):
    s, x = make_random_dense(10, 20, density=0.03), make_random_dense(*shape)
    feeds, stored = {"x": x}, SparseTensor.from_dense(s)
    declared = "" if is_weight else ", sparse_tensor(float[m, n]) s"
    text = f"(float{list(shape)} x{declared}) => (y) {{ p = {expression} y = Abs(p) }}"
    model = parse_model(text, c=make_floats(1))
    if is_weight:
        model.graph.sparse_initializer.append(stored.to_proto("s"))
    else:
        feeds["s"] = stored
    [y] = partita.InferenceSession(model).run(None, feeds)
    np.testing.assert_array_equal(y, expected(s, x))


def test_other_operators_compile_with_densified_input():
    model = parse_model("""(sparse_tensor(float[2, 2]) s) => (float[2, 2] y, float[2, 2] dense,
            sparse_tensor(float[2, 2]) same, sparse_tensor(float[2, 2]) negated) {
        [add] y = Add(s, s)
        dense = Identity(s)
        same = Identity(s)
        [neg] negated = Neg(s)
    }""")
    session, x = partita.InferenceSession(model), make_random_dense(2, 2, density=0.8)
    matrix = sparse.csr_array(x)
    y, dense, unchanged, negated = session.run(None, {"s": matrix})
    np.testing.assert_array_equal([y, dense, unchanged.to_dense(), negated.to_dense()], [2 * x, x, x, -x])
    assert unchanged.format() == partita.OrtSparseFormat.ORT_SPARSE_CSRC
    assert not np.shares_memory(unchanged.values(), matrix.data)
    assert index_by_node(session.placement(), "tier")["add"] == "compiled"
    wrapped = partita.OrtValue.ort_value_from_sparse_tensor(unchanged)
    results = session.run_with_ort_values(None, {"s": wrapped})
    assert [value.is_sparse_tensor() for value in results] == [False, False, True, True]


def test_huge_constant_stays_sparse_also_in_a_branch():
    model = parse_model("""(float[n, 1] x, bool flag) => (y, sparse_tensor(float[n, n]) w) {
        y = If(flag) <
            then_branch = a () => (float[n, 1] t) { t = MatMul(w, x) },
            else_branch = b () => (float[n, 1] e) { e = Neg(x) }>
    }""")
    weight = SparseTensor.sparse_coo_from_numpy([10**6] * 2, make_floats(3), [[5, 7]])
    constant = helper.make_node("Constant", [], ["w"], sparse_value=weight.to_proto())
    model.graph.node.insert(0, constant)
    x = np.arange(10**6, dtype=np.float32)[:, None]
    y, w = partita.InferenceSession(model).run(None, {"x": x, "flag": np.array(True)})
    assert y.sum() == y[5] == 21
    assert w.as_coo_view().indices().tolist() == [5 * 10**6 + 7]


def test_bad_initializer_fails_at_load():
    model = parse_model("(float[1] x) => (y) { y = Add(x, w) }")
    model.graph.sparse_initializer.append(SparseTensor.from_dense(make_floats(0, 0, 1)).to_proto("w"))
    model.graph.sparse_initializer[0].dims[0] = 2
    with pytest.raises(partita.InvalidGraph, match="'w' is invalid: index 0 is 2"):
        partita.InferenceSession(model)
