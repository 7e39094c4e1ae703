"""If, Loop, Scan, sequences and optionals, against onnxruntime."""

import numpy as np
import pytest

import partita
from partita.testing.node_cases import assert_close
from tests.support.models import parse_model
from tests.support.nodes import NUMPY_TIER, create_onnxruntime_session, make_ints, make_normal


def assert_matches_onnxruntime(text, opset=21, providers=NUMPY_TIER, **feeds):
    model = parse_model(text, opset).SerializeToString()
    feeds = {name: np.asarray(x) if np.isscalar(x) else x for name, x in feeds.items()}
    actual = partita.InferenceSession(model, providers=providers).run(None, feeds)
    assert_close(actual, create_onnxruntime_session(model).run(None, feeds), 1e-5, 1e-6)


def run_model(text, opset=21, **feeds):
    return partita.InferenceSession(parse_model(text, opset), providers=NUMPY_TIER).run(None, feeds)


LOOP = """(int64 m, bool go, float[3] x, float[3] step) => (float[3] y, float[?, 3] all) {
    y, all = Loop(%s, x) <body = g (int64 i, bool c, float[3] v) => (bool d, float[3] w, float[3] s)
    {
        last = Constant<value_int = 3>()
        d = Less(i, last)
        w = Add(v, step)
        s = Mul(w, x)
    }>
}"""


@pytest.mark.parametrize("header", ["m, go", 'm, ""', '"", go'])
@pytest.mark.parametrize(("m", "go"), [(2, True), (9, True), (0, True), (-1, True), (2, False)])
def test_loop(header, m, go):
    assert_matches_onnxruntime(LOOP % header, m=m, go=go, x=make_normal(3), step=make_normal(3, seed=1))


def test_loop_counter_of_rank_one():
    text = """(int64[1] m) => (int64[?, 1] y) {
        y = Loop(m, "") <body = g (int64[1] i, bool[1] c) => (bool[1] d, int64[1] s)
            { d = Identity(c) s = Identity(i) }>
    }"""
    assert run_model(text, m=make_ints(3))[0].tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("providers", [NUMPY_TIER, None], ids=["numpy", "compiled"])
@pytest.mark.parametrize("m", [0, 4])
def test_nested_bodies_capture_outer_values_and_resize_state(providers, m):
    text = """(int64 m, float[n] x) => (float[?] y) {
        y = Loop(m, "", x) <body = outer (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
            d = Identity(c)
            two = Constant<value_int = 2>()
            early = Less(i, two)
            w = If(early) <
                then_branch = t () => (float[?] a) { e = Tanh(v) a = Concat<axis = 0>(e, x) },
                else_branch = f () => (float[?] b) {
                    b = Loop(i, "", v) <body = inner (int64 j, bool p, float[?] u)
                        => (bool q, float[?] r) { q = Identity(p) h = Sin(u) r = Add(h, v) }>
                }>
        }>
    }"""
    assert_matches_onnxruntime(text, providers=providers, m=m, x=make_normal(3))


SCAN = """(float[2] s, float[?, ?] a, float[?, ?] b) => (float[2] t, float[?, ?] y) {
    t, y = Scan<num_scan_inputs = 2, %s body = g (float[2] v, float[2] p, float[2] q)
        => (float[2] w, float[2] o) { m = Mul(v, p) w = Add(m, q) o = Sub(w, s) }>(s, a, b)
}"""


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("direction", [0, 1])
def test_scan(opset, axis, direction):
    attributes = f"""scan_input_axes = [0, {axis}], scan_input_directions = [{direction}, 1],
        scan_output_axes = [{axis}], scan_output_directions = [{direction}],"""
    b = make_normal(2, 5) if axis else make_normal(5, 2, seed=1)
    assert_matches_onnxruntime(SCAN % attributes, opset, s=make_normal(2), a=make_normal(5, 2), b=b)


def test_empty_scan_returns_initial_state():
    state, stacked = run_model(SCAN % "", s=make_normal(2), a=make_normal(0, 2), b=make_normal(0, 2))
    np.testing.assert_array_equal(state, make_normal(2))
    assert (stacked.shape, stacked.dtype) == ((0, 2), np.float32)


@pytest.mark.parametrize("lengths", ['""', "n"])
@pytest.mark.parametrize("direction", [0, 1])
def test_scan_8_with_batch_axis(lengths, direction):
    text = f"""(int64[2] n, float[2, 3] s, float[2, 4, 3] x) => (float[2, 3] t, float[2, 4, 3] y) {{
        t, y = Scan<num_scan_inputs = 1, directions = [{direction}],
            body = g (float[3] v, float[3] p) => (float[3] w, float[3] o)
            {{ w = Sub(p, v) o = Neg(w) }}>({lengths}, s, x)
    }}"""
    assert_matches_onnxruntime(text, 8, n=make_ints(4, 2), s=make_normal(2, 3), x=make_normal(2, 4, 3))


SEQUENCE_EDITS = """(seq(float[?]) s, float[?] x, int64 p)
    => (seq(float[?]) more, seq(float[?]) fewer, float[?] item, float[?] joined, int64 n) {
    more = SequenceInsert(s, x, p)
    fewer = SequenceErase(more, p)
    item = SequenceAt(more, p)
    joined = ConcatFromSequence<axis = -1>(more)
    n = SequenceLength(s)
}"""


@pytest.mark.parametrize("position", [-2, -1, 0, 1, 2])
def test_sequence_edits(position):
    assert_matches_onnxruntime(SEQUENCE_EDITS, s=[make_normal(1), make_normal(2)], x=make_normal(3), p=position)


@pytest.mark.parametrize("split", [None, np.array(2), np.array(7), make_ints(1, 0, 4)])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_split_to_sequence(split, keepdims):
    declared = "" if split is None else f", int64{'[?]' * split.ndim} n"
    text = f"""(float[2, 5] x{declared}) => (seq(float[]) y) {{
        y = SplitToSequence<axis = -1, keepdims = {keepdims if split is None else 1}>
            (x{", n" * bool(declared)})
    }}"""
    assert_matches_onnxruntime(text, x=make_normal(2, 5), **({"n": split} if declared else {}))


@pytest.mark.parametrize("length", [0, 3])
def test_sequence_map(length):
    text = """(seq(float[?]) s, float[1] k, float[1] outer) => (seq(float[?]) y) {
        y = SequenceMap<body = g (float[?] a, float[1] b, float[?] c) => (float[?] o)
            { o = Sum(a, b, c, outer) }>(s, k, s)
    }"""
    assert_matches_onnxruntime(
        text,
        s=[make_normal(n + 1) for n in range(length)],
        k=make_normal(1),
        outer=make_normal(1, seed=1),
    )


OPTIONAL = """(optional(float[2]) o, float[2] x) => (float[2] y) {
    has = OptionalHasElement(o)
    y = If(%s) <then_branch = t () => (float[2] a) { a = OptionalGetElement(o) },
                else_branch = f () => (float[2] b) { b = Neg(x) }>
}"""


@pytest.mark.parametrize("element", [None, make_normal(2, seed=1)])
def test_optional(element):
    assert_matches_onnxruntime(OPTIONAL % "has", o=element, x=make_normal(2))


VARYING_SCAN_OUTPUT = """(int64 m, float[?] x) => (float[?, ?] y) {
    z, y = Loop(m, "", x) <body = g (int64 i, bool c, float[?] v)
        => (bool d, float[?] w, float[?] s)
        { d = Identity(c) w = Concat<axis = 0>(v, v) s = Neg(w) }>
}"""
OPTIONAL_GET_ELEMENT = "(optional(float[2]) o) => (float[2] y) { y = OptionalGetElement(o) }"


@pytest.mark.parametrize(
    ("text", "feeds", "message"),
    [
        (
            SEQUENCE_EDITS,
            {"s": [make_normal(1)], "x": make_normal(1), "p": 2},
            "SequenceInsert.*position 2",
        ),
        (
            SCAN % "",
            {"s": make_normal(2), "a": make_normal(3, 2), "b": make_normal(4, 2)},
            "differ in length",
        ),
        (
            SCAN % "",
            {"s": make_normal(2), "a": make_normal(3, 5), "b": make_normal(3, 2)},
            "^Mul node 'Scan#0/",
        ),
        (VARYING_SCAN_OUTPUT, {"m": 2, "x": make_normal(1)}, "changes shape"),
        (OPTIONAL_GET_ELEMENT, {"o": None}, "the optional is empty"),
    ],
)
def test_errors_name_the_cause(text, feeds, message):
    with pytest.raises(partita.NodeFailed, match=message):
        run_model(text, **feeds)
