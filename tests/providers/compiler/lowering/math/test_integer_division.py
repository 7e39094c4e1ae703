"""An integer divisor of 0 raises NodeFailed, wherever the division is evaluated."""

from functools import partial

import numpy as np
import pytest

import partita
from partita_compiler.ir import kernel_ops, scalars
from tests.support.cpu.compiled import ALL_LANES, assert_all_compiled, create_compiled_session
from tests.support.integer_division import GRAPHS, assert_only_zero_divisors_raise
from tests.support.models import parse_model
from tests.support.nodes import NUMPY_TIER, make_ints


@pytest.fixture(params=["compiled", "numpy"])
def create_session(request):
    numpy_session = partial(partita.InferenceSession, providers=NUMPY_TIER)
    return create_compiled_session if request.param == "compiled" else numpy_session


def assert_raises_in_divide(session, feeds):
    with pytest.raises(partita.NodeFailed, match=r"divide.*integer division by zero"):
        session.run(None, feeds)


@pytest.mark.parametrize("lanes", ALL_LANES)
@pytest.mark.parametrize("graph_name", GRAPHS)
def test_only_zero_divisor_raises(graph_name, lanes):
    create_session = partial(create_compiled_session, lanes=lanes)
    assert_all_compiled(assert_only_zero_divisors_raise(graph_name, create_session))


@pytest.mark.parametrize("divisor", [0, [1, 0]])
@pytest.mark.parametrize("operands", ["x, divisor", "divisor, divisor", "size, divisor"])
@pytest.mark.parametrize("op_type", ["Div", "Mod"])
@pytest.mark.parametrize("condition_shape", ["[1]", "[k]"])
def test_constant_zero_raises_only_in_taken_branch(create_session, condition_shape, op_type, operands, divisor):
    text = f"""(bool{condition_shape} flag, int64[n] x) => (int64[] y) {{
        size = Shape(x)
        y = If(flag) <
            then_branch = a () => (int64[] q) {{ [divide] q = {op_type}({operands}) }},
            else_branch = b () => (int64[] r) {{ r = Neg(x) }}>
    }}"""
    session = create_session(parse_model(text, divisor=divisor))
    feeds = {"flag": np.array([False]), "x": make_ints(7, 8)}
    assert session.run(None, feeds)[0].tolist() == [-7, -8]
    assert_raises_in_divide(session, feeds | {"flag": np.array([True])})


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_shape_arithmetic_raises_for_zero_divisor(create_session, op_type):
    text = f"""(float[n] x) => (int64[1] y) {{
        size = Shape(x)  divisor = Sub(size, two)  [divide] y = {op_type}(size, divisor)
    }}"""
    session = create_session(parse_model(text, two=2))
    [result] = session.run(None, {"x": np.zeros(5, np.float32)})
    assert result.tolist() == [{"Div": 1, "Mod": 2}[op_type]]
    assert_raises_in_divide(session, {"x": np.zeros(2, np.float32)})


def test_loop_raises_only_if_iteration_divides_by_zero(create_session):
    text = """(int64 count, int64[2] x) => (int64[2] y) {
        y = Loop(count, "", x) <body = b (int64 i, bool c, int64[2] v) => (bool d, int64[2] w) {
            d = Identity(c)  divisor = Sub(two, i)  [divide] w = Div(v, divisor)
        }>
    }"""
    session = create_session(parse_model(text, two=2))
    assert session.run(None, {"count": np.array(2), "x": make_ints(8, 6)})[0].tolist() == [4, 3]
    assert_raises_in_divide(session, {"count": np.array(3), "x": make_ints(8, 6)})


def test_divisor_guarded_by_where_does_not_raise(create_session):
    text = """(int64[n] a, int64[n] b) => (int64[n] y) {
        is_zero = Equal(b, zero)  divisor = Where(is_zero, one, b)  y = Div(a, divisor)
    }"""
    session = create_session(parse_model(text, zero=0, one=1))
    assert session.run(None, {"a": make_ints(7, 7), "b": make_ints(0, 2)})[0].tolist() == [7, 3]


@pytest.mark.parametrize(("divisor", "has_check"), [("scalar", 0), ("vector", 0), ("x", 1)])
def test_nonzero_constant_divisor_is_not_checked(programs, divisor, has_check):
    text = f"(int64[2] x) => (int64[2] y) {{ y = Div(x, {divisor}) }}"
    create_compiled_session(parse_model(text, scalar=3, vector=[3, -2])).run(None, {"x": make_ints(7, 8)})
    indices = kernel_ops.collect_indices(tuple(programs[-1].ops))
    assert len(scalars.find_indirect_indices(*indices)) == has_check


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_eager_call_raises(op_type):
    operator = partita.create_op(op_type)
    for _ in range(3):
        operator(make_ints(7, 7), make_ints(1, 2))
    with pytest.raises(partita.NodeFailed, match=f"{op_type}.*integer division by zero"):
        operator(make_ints(7, 7), make_ints(0, 2))
