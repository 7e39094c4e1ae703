"""Loop and Scan inside compiled regions."""

import numpy as np
import onnx
import pytest

import partita
from tests.support.cpu.compiled import assert_matches_numpy, create_compiled_session

RNG = np.random.default_rng(0)


def parse_graph_model(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> main {text}')


def make_random_array(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32) / 4


def test_scan_with_matmul_captures_and_reversed_axes() -> None:
    scan = parse_graph_model("""(float[n,8] start, float[n,t,8] xs, float[8,8] w)
        => (float[?,?] h, float[?,?,?] ys) {
        v = Tanh(w)
        last, zs = Scan<
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[?] a, float[?] x) => (float[?] b, float[?] y) {
                p = MatMul(a, v)
                b = Add(p, x)
                y = Sub(b, a)
            }>(start, xs)
        h = Add(last, start)
        ys = Neg(zs)
    }""")
    sizes = [(3, 5), (1, 1), (700, 4)]
    series = [
        {
            "start": make_random_array(n, 8),
            "xs": make_random_array(n, t, 8),
            "w": make_random_array(8, 8),
        }
        for n, t in sizes
    ]
    assert_matches_numpy(scan, series, threads=[1, 3])


def test_loop_with_data_dependent_exit_swaps_carried_values() -> None:
    loop = parse_graph_model("""(int64 most, bool go, float x, float y) => (float p, float q) {
        p, q = Loop<body = step (int64 i, bool on, float a, float b)
            => (bool more, float b, float c) {
            c = Add(a, b)
            limit = Constant<value_float = 100.0>()
            more = Less(c, limit)
        }>(most, go, x, y)
    }""")
    ones = {"x": np.array(1, np.float32), "y": np.array(2, np.float32)}
    cases = [(3, True), (99, True), (0, True), (-1, True), (5, False)]
    series = [{"most": np.array(max_trip_count), "go": np.array(go), **ones} for max_trip_count, go in cases]
    assert_matches_numpy(loop, series, threads=[1])


NESTED = parse_graph_model("""(int64 count, float[n,4] table) => (float[?] total, float[?,?] rows) {
    zero = Constant<value_floats = [0.0, 0.0, 0.0, 0.0]>()
    total, rows = Loop<body = outer (int64 i, bool on, float[?] a)
        => (bool on, float[?] b, float[?] r) {
        r = Gather(table, i)
        b = Loop<body = inner (int64 j, bool go, float[?] c) => (bool go, float[?] d) {
            d = Add(c, r)
        }>(i, on, a)
    }>(count, "", zero)
}""")


def test_nested_loops_with_a_scan_output() -> None:
    series = [{"count": np.array(count), "table": make_random_array(6, 4)} for count in (4, 1, 6)]
    assert_matches_numpy(NESTED, series, threads=[1])


def test_out_of_range_index_in_body_raises() -> None:
    with pytest.raises(partita.PartitaError, match="Gather node"):
        create_compiled_session(NESTED).run(None, {"count": np.array(7), "table": make_random_array(6, 4)})


def test_growing_carried_value_keeps_only_the_body_compiled() -> None:
    session = create_compiled_session(
        parse_graph_model("""(int64 count, float[n] x) => (float[?] y) {
            y = Loop<body = step (int64 i, bool on, float[?] a) => (bool on, float[?] b) {
                b = Concat<axis = 0>(a, x)
            }>(count, "", x)
        }""")
    )
    x = make_random_array(3)
    np.testing.assert_array_equal(session.run(None, {"count": np.array(2), "x": x})[0], [*x] * 3)
    assert {r.op_type: r.tier for r in session.placement()} == {
        "Loop": "numpy",
        "Concat": "compiled",
    }
