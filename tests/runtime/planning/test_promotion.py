"""Intermediates of float16 and bfloat16 models have the range and precision of float32."""

import numpy as np
import onnx
import pytest

import partita
from partita import ops
from partita.api.offline_planning import create_offline_plan
from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.support.cpu.compiled import assert_all_compiled
from tests.support.fake_providers import make_fake_provider
from tests.support.models import NUMPY_TIER, index_by_node, parse_model

CPU = "CPUExecutionProvider"
X = np.array([300, -1000, 3], FLOAT16)  # The squares of the first two exceed 65504.
ROOT_OF_SQUARE = """(float16[n] x) => (float16[n] y) {
    [square] s = Mul(x, x)
    [root] y = Sqrt(s)
}"""


@pytest.fixture(params=[NUMPY_TIER, CPU], ids=["numpy", "compiled"])
def open_session(request):
    def create_session(text, opset=21, **weights):
        options = partita.SessionOptions(allow_fallback=False)
        return partita.InferenceSession(parse_model(text, opset, **weights), options, [request.param])

    return create_session


def assert_equal(actual, expected, dtype=FLOAT16):
    np.testing.assert_array_equal(actual, np.asarray(expected, dtype), strict=True)


def plan_graph(text, providers=None, **weights):
    return create_offline_plan(parse_model(text, **weights), providers or [CPU], None).graph


def list_result_dtypes(graph, op_type):
    return [node.outputs[0].dtype for node in graph.walk_nodes() if node.op_type == op_type]


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Identity(s)",
        "u = Unsqueeze(s, zero)  v = Transpose(u)  t = Squeeze(v)",
        "u = Concat<axis = 0>(s, x)  n = Shape(s)  t = Slice(u, zero, n)",
        "c = Greater(s, x)  t = Where(c, s, one)",
        "t = Cast<to = 10>(s)",
        "t = CastLike(s, x)",
        "w = Cast<to = 1>(s)  m = Max(w, w)  t = Cast<to = 10>(m)",
        "w = Cast<to = 1>(s)  m = Max(w, w)  h = Cast<to = 10>(m)  v = Cast<to = 1>(h)  k = Min(v)  t = CastLike(k, x)",
        "w = Cast<to = 1>(s)  n = Shape(s)  m, i = TopK<largest = 0>(w, n)  t = Cast<to = 10>(m)",
        "t = Gelu(s)",
        "t = Mish(s)",
        "t = local.Rectify(s)",
        "q = SequenceConstruct(x, s)  t = SequenceAt(q, last)",
        "q = SequenceEmpty<dtype = 10>()  r = SequenceInsert(q, s)  t = ConcatFromSequence<axis = 0>(r)",
        "o = Optional(s)  t = OptionalGetElement(o)",
    ],
)
def test_float32_range_is_preserved(open_session, nodes):
    text = f"""(float16[n] x) => (float16[n] y) <int64[1] zero = {{0}}, int64 last = {{-1}}> {{
        s = Mul(x, x)  {nodes}  y = Sqrt(t)
    }}
    <domain: "local", opset_import: ["": 21]> Rectify (a) => (b) {{ b = Relu(a) }}"""
    x = X[:2]
    assert_equal(open_session(text, one=np.float16(1)).run(None, {"x": x})[0], abs(x))


@pytest.mark.parametrize(("name", "dtype"), [("float16", FLOAT16), ("bfloat16", BFLOAT16)])
def test_float32_precision_is_preserved(open_session, name, dtype):
    text = f"({name}[n] x) => ({name}[n] y) {{ s = Add(x, offset)  y = Sub(s, offset) }}"
    x = np.array([0.25, -1.5], dtype)
    session = open_session(text, offset=np.array(8192, dtype))
    assert_equal(session.run(None, {"x": x})[0], x, dtype)


def test_promoted_nodes_are_compiled():
    session = partita.InferenceSession(parse_model(ROOT_OF_SQUARE), providers=[CPU])
    assert_equal(session.run(None, {"x": X})[0], abs(X))
    assert_all_compiled(session)
    assert index_by_node(session.placement(), "status") == {"square": "placed", "root": "placed"}


def test_requested_intermediate_is_rounded_but_its_readers_are_not_affected(open_session):
    square, root = open_session(ROOT_OF_SQUARE).run(["s", "y"], {"x": X})
    assert_equal(square, [np.inf, np.inf, 9])
    assert_equal(root, abs(X))


@pytest.mark.parametrize("cast", ["Cast<to = 10>(wide)", "CastLike(wide, s)"])
def test_models_own_cast_rounds(open_session, cast):
    text = f"""(float16[n] x) => (float16[n] y, float[n] wide, float16[n] s) {{
        s = Mul(x, x)  wide = Cast<to = 1>(s)  narrow = {cast}  y = Sqrt(narrow)
    }}"""
    y, wide, _ = open_session(text).run(None, {"x": X})
    assert_equal(y, [np.inf, np.inf, 3])
    assert_equal(wide, [90_000, 1_000_000, 9], FLOAT32)


@pytest.mark.parametrize(("operand", "expected"), [("wide", [0, 1]), ("single", [0, 0])])
def test_cast_after_cumsum_rounds_unless_operand_was_widened(open_session, operand, expected):
    text = f"""(float16[2] x, float[2] single) => (float16[2] y) <int64 axis = {{0}}> {{
        wide = Cast<to = 1>(x)  sums = CumSum({operand}, axis)  narrow = Cast<to = 10>(sums)  y = Sub(narrow, offset)
    }}"""
    feeds = {"x": np.float16([2048, 1]), "single": np.float32([2048, 1])}
    assert_equal(open_session(text, offset=np.float16(2048)).run(None, feeds)[0], expected)


def test_bit_cast_reads_the_rounded_value(open_session):
    text = "(float16[n] x) => (uint16[n] y) { s = Mul(x, x)  y = BitCast<to = 4>(s) }"
    expected = np.array([np.inf, np.inf, 9], FLOAT16).view(np.uint16)
    assert_equal(open_session(text, 26).run(None, {"x": X})[0], expected, np.uint16)


def test_constants_are_folded_in_float32(open_session):
    text = "(float16[3] x) => (float16[3] y) { [square] s = Mul(w, w)  y = Div(s, x) }"
    session = open_session(text, w=X)
    assert_equal(session.run(None, {"x": X})[0], X)
    assert index_by_node(session.placement(), "status")["square"] == "folded"


def test_constants_that_round_alike_are_not_merged(open_session):
    text = """(float16[1] x) => (float16[2] y) {
        a = Mul(small, small)  b = Mul(large, large)
        p = Concat<axis = 0>(x, a)  q = Concat<axis = 0>(x, b)  y = Div(q, p)
    }"""
    session = open_session(text, small=np.float16([300]), large=np.float16([600]))
    assert_equal(session.run(None, {"x": X[:1]})[0], [1, 4])


def test_mismatched_dtypes_are_rejected(open_session):
    with pytest.raises(partita.InvalidGraph, match="must be one type"):
        open_session("(float16[n] x, float[n] z) => (float[n] y) { s = Neg(x)  y = Add(s, z) }")


@pytest.mark.parametrize(("condition", "expected"), [(True, [300, 1000, 3]), (False, [2, 2, 2])])
def test_if_results_are_not_rounded(open_session, condition, expected):
    text = """(float16[3] x, bool c) => (float16[3] y) {
        s = If(c) <
            then_branch = first () => (float16[3] a) { a = Mul(x, x) },
            else_branch = second () => (float16[3] b) { b = Identity(four) }
        >
        y = Sqrt(s)
    }"""
    session = open_session(text, four=np.float16([4, 4, 4]))
    assert_equal(session.run(None, {"x": X, "c": np.array(condition)})[0], expected)


SUM_OF_SQUARES = """(float16[3] x, int64 trips) => (float16[3] y, float16[?, 3] roots) {
    total, previous, kept, totals = Loop(trips, , zeros, zeros, x) <body = step (
        int64 i, bool go, float16[3] sum, float16[3] last, float16[3] term
    ) => (bool on, float16[3] new, float16[3] old, float16[3] same, float16[3] row) {
        on = Identity(go)  square = Mul(term, term)  new = Add(sum, square)
        old = Identity(sum)  same = Identity(term)  row = Identity(new)
    }>
    y = Sqrt(previous)  roots = Sqrt(totals)
}"""


@pytest.mark.parametrize("trip_count", [0, 5])
def test_loop_carried_values_are_not_rounded(open_session, trip_count):
    session = open_session(SUM_OF_SQUARES, zeros=np.zeros(3, FLOAT16))
    y, roots = session.run(None, {"x": X, "trips": np.array(trip_count)})
    assert_equal(y, abs(X) * (2 if trip_count else 0))
    assert_equal(roots, np.sqrt(np.arange(1, trip_count + 1))[:, None] * abs(X))


def test_carried_value_that_is_only_moved_keeps_its_dtype():
    graph = plan_graph(SUM_OF_SQUARES, zeros=np.zeros(3, FLOAT16))
    [loop] = (node for node in graph.nodes if node.op_type == "Loop")
    assert [value.dtype for value in loop.inputs[2:]] == [FLOAT32, FLOAT32, FLOAT16]


def test_scanned_values_are_not_rounded(open_session):
    text = """(float16[2, 1] x) => (float16[1] y, float16[2, 1] roots) {
        s = Mul(x, x)
        total, roots = Scan(zero, s) <num_scan_inputs = 1, body = step (
            float16[1] sum, float16[1] item
        ) => (float16[1] new, float16[1] root) { new = Add(sum, item)  root = Sqrt(item) }>
        y = Sqrt(total)
    }"""
    x = np.float16([[300], [400]])
    y, roots = open_session(text, zero=np.float16([0])).run(None, {"x": x})
    assert_equal(y, [500])
    assert_equal(roots, x)


def test_sequence_outputs_are_rounded(open_session):
    text = """(seq(float16[n]) xs) => (seq(float16[n]) ys) {
        squares = SequenceMap(xs) <body = f (float16[n] a) => (float16[n] b) { b = Mul(a, a) }>
        ys = SequenceMap(squares) <body = g (float16[n] c) => (float16[n] d) { d = Sqrt(c) }>
    }"""
    [[y]] = open_session(text).run(None, {"xs": [X]})
    assert_equal(y, abs(X))


def test_sparse_matmul_is_not_rounded(open_session):
    text = """(sparse_tensor(float16[3, 3]) a, float16[3, 1] x) => (float16[3, 1] y) {
        s = MatMul(a, x)  y = Sqrt(s)
    }"""
    feeds = {"a": partita.SparseTensor.from_dense(np.diag(X)), "x": X[:, None]}
    assert_equal(open_session(text).run(None, feeds)[0], abs(X)[:, None])


@pytest.mark.parametrize("provider", [NUMPY_TIER, CPU], ids=["numpy", "compiled"])
def test_decompositions_do_not_round(provider):
    """The sum is 120000, and the default epsilon is 0 in float16."""
    text = """(float16[1, 2, 2] x) => (float16[1, 2, 2] y) {
        y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gamma)
    }"""
    model = parse_model(text, gamma=np.float16([1, 1]))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    x = np.float16([[[60_000, -60_000], [0, 0]]])
    session = partita.InferenceSession(model, providers=[provider])
    assert_equal(session.run(None, {"x": x})[0], np.sign(x))


def test_custom_operator_gets_the_declared_dtype():
    operands = []

    @partita.custom_op("local", "Record")
    def record_operand(x):
        operands.append(x)
        return x

    options = partita.SessionOptions()
    options.register_custom_op(record_operand)
    text = "(float16[n] x) => (float16[n] y) { s = Mul(x, x)  t = Sqrt(s)  y = local.Record(t) }"
    partita.InferenceSession(parse_model(text), options).run(None, {"x": X})
    [operand] = operands
    assert_equal(operand, abs(X))


def test_eager_calls_round_their_result():
    assert_equal(ops.Mul(X, X), [np.inf, np.inf, 9])


def test_weights_stay_in_float16(open_session):
    text = """(int64[n] ids) => (float16[n, 8] y) {
        rows = Gather(w, ids)  flipped = Transpose(w)  p = MatMul(rows, flipped)  y = Sqrt(p)
    }"""
    w = np.eye(8, dtype=FLOAT16) * np.float16(300)
    assert_equal(open_session(text, w=w).run(None, {"ids": np.arange(8)})[0], w)
    graph = plan_graph(text, w=w)
    constants = [v for node in graph.nodes for v in node.reads if v.constant is not None]
    assert [value.dtype for value in constants] == [FLOAT16, FLOAT16]
    assert list_result_dtypes(graph, "Gather") == [FLOAT16]


@pytest.mark.parametrize(
    "nodes",
    [
        "present = Concat<axis = 0>(past, new)",
        """present = If(c) <
            then_branch = first () => (float16[m] a) { a = Concat<axis = 0>(past, new) },
            else_branch = second () => (float16[m] b) { b = Identity(new) }
        >""",
    ],
    ids=["plain", "in a branch"],
)
def test_cache_is_concatenated_without_conversion(nodes):
    graph = plan_graph(f"""(float16[n] past, float16[1] x, bool c) => (float16[m] present) {{
        new = Exp(x)  {nodes}
    }}""")
    assert list_result_dtypes(graph, "Concat") == [FLOAT16]
    assert "past" not in [node.reads[0].name for node in graph.walk_nodes() if node.op_type == "Cast"]


@pytest.mark.parametrize("path", ["square", "root"])
def test_values_cross_regions_in_float32(path):
    provider = make_fake_provider(supported_paths={path}, memory=True)
    session = partita.InferenceSession(parse_model(ROOT_OF_SQUARE), providers=[provider])
    assert_equal(session.run(None, {"x": X})[0], abs(X))
    expected = {"square": CPU, "root": CPU, path: "Fake"}
    assert index_by_node(session.placement(), "provider") == expected


def test_plugin_gets_operands_of_one_dtype():
    provider = make_fake_provider(supported_paths={"product"})
    text = "(float16[3] x) => (float16[3] y) { [product] s = Mul(x, w)  y = Sqrt(s) }"
    session = partita.InferenceSession(parse_model(text, w=X), providers=[provider])
    assert_equal(session.run(None, {"x": X})[0], abs(X))
    [[node]] = (region.nodes for region in provider.compiled_regions)
    assert [value.dtype for value in node.inputs] == [FLOAT32, FLOAT32]


def test_plugin_that_takes_only_float16_keeps_its_nodes():
    def refuse_other_nodes(self, node):
        is_supported = node.op_type == "Mul" and node.reads[0].dtype == FLOAT16
        return None if is_supported else "only Mul of float16"

    provider = make_fake_provider(refusal=refuse_other_nodes)
    session = partita.InferenceSession(parse_model(ROOT_OF_SQUARE), providers=[provider])
    assert_equal(session.run(None, {"x": X})[0], [np.inf, np.inf, 3])
    assert index_by_node(session.placement(), "provider") == {"square": "Fake", "root": CPU}


def test_plugin_without_cast_runs_a_model_with_no_fallback():
    options = partita.SessionOptions(allow_fallback=False)
    provider = make_fake_provider(supported_paths={"square", "root"})
    session = partita.InferenceSession(parse_model(ROOT_OF_SQUARE), options, [provider])
    assert_equal(session.run(None, {"x": X[2:]})[0], [3])
