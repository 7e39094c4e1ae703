"""Values that an ML Program cannot represent directly."""

import numpy as np
import pytest

import partita
from tests.support.coreml.sessions import COREML, assert_matches_reference, create_coreml_session, get_region_providers
from tests.support.models import parse_model
from tests.support.nodes import make_floats, make_ints, make_normal

SQUARE = parse_model("(int64[n] x) => (int64[n] y) { y = Mul(x, x) }")
GATHER = parse_model("(int64[n] x) => (float[n, 2] y) { y = Gather(table, x) }", table=make_normal(3, 2))


def test_scalars_bools_float16_and_invalid_identifiers(framework):
    model = parse_model(
        """(bool "0.in", int64 "/a/b:0", float16[2] state) => (int64 y, bool z, float16[2] h) {
            y = Where("0.in", "/a/b:0", "/a/b:0")
            z = Not("0.in")
            h = Neg(state)
        }"""
    )
    feeds = {"0.in": np.array(True), "/a/b:0": np.array(-(2**31)), "state": np.float16([1, 2])}
    assert_matches_reference(model, feeds, framework)


def test_strided_and_read_only_feeds(framework):
    x = np.arange(8)[::-2]
    x.flags.writeable = False
    assert_matches_reference(SQUARE, {"x": x}, framework)


@pytest.mark.parametrize("large", [2**31, -(2**31) - 1, 46341], ids=["high", "low", "result"])
def test_int32_overflow_falls_back_to_cpu(framework, large):
    session = assert_matches_reference(SQUARE, {"x": make_ints(1, 46340)}, framework, allow_fallback=True)
    assert get_region_providers(session.placement()) == [COREML]
    assert session.run(None, {"x": make_ints(1, large)})[0].tolist() == [1, large * large]
    assert "does not fit in int32" in session.placement()[0].refusals[COREML]
    with pytest.raises(partita.UnsupportedNode, match="does not fit in int32"):
        create_coreml_session(SQUARE, framework, allow_fallback=False).run(None, {"x": make_ints(1, large)})


@pytest.mark.parametrize("body", ["y = CumSum(x, zero)", "y = ReduceSum(x)", "n = Neg(x) y = Sub(x, n)"])
def test_intermediate_overflow_falls_back(framework, body):
    model = parse_model(f"(int64[2] x) => (y) {{ {body} }}", zero=np.array(0))
    assert_matches_reference(model, {"x": make_ints(2**30, 2**30)}, framework, allow_fallback=True)
    assert not framework.feeds


def test_out_of_bounds_index_raises_without_fallback(framework):
    session = assert_matches_reference(GATHER, {"x": make_ints(-3, 2)}, framework, allow_fallback=True)
    with pytest.raises(partita.NodeFailed, match="Gather"):
        session.run(None, {"x": make_ints(0, 3)})
    assert len(framework.feeds) == 1
    assert get_region_providers(session.placement()) == [COREML]


def test_empty_tensors_never_reach_core_ml(framework):
    assert_matches_reference(GATHER, {"x": make_ints()}, framework)
    sum_model = parse_model("(float[n] x) => (float[1] y) { y = ReduceSum(x) }")
    assert_matches_reference(sum_model, {"x": make_floats()}, framework)
    assert framework.compile_count == 0


def test_unsupported_runtime_rank_falls_back(framework):
    model = parse_model("(float[] x) => (float[] y) { y = Relu(x) }")
    session = assert_matches_reference(model, {"x": make_normal(1, 2, 1, 2, 1, 2)}, framework, allow_fallback=True)
    assert "has rank 6" in session.placement()[0].refusals[COREML]


def test_shape_arithmetic_is_folded(framework):
    model = parse_model(
        """(float[a, b] x) => (float[n] y, int64[2] shape) {
            shape = Shape(x)
            count = Size(x)
            positions = Range(zero, count, one)
            ramp = Cast<to = 1>(positions)
            grid = Reshape(ramp, shape)
            ones = ConstantOfShape<value = float[1] {1}>(shape)
            y = Sum(x, grid, ones)
        }""",
        zero=np.array(0),
        one=np.array(1),
    )
    assert_matches_reference(model, {"x": make_normal(2, 3)}, framework)
    assert framework.packages[0].op_types == ["add", "add", "identity"]


def test_shape_input_selects_specialization(framework):
    model = parse_model("(float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    session = create_coreml_session(model, framework, allow_fallback=False)
    for shape in (2, 3), (3, 2), (2, 3):
        assert session.run(None, {"x": make_normal(6), "shape": make_ints(*shape)})[0].shape == shape
    assert framework.compile_count == 2
    with pytest.raises(partita.NodeFailed, match="cannot reshape"):
        session.run(None, {"x": make_normal(6), "shape": make_ints(4, 4)})
