"""Rewrites that happen before any provider sees the graph."""

import numpy as np
import pytest

import partita
from tests.support.fake_providers import make_fake_provider
from tests.support.models import NUMPY_TIER, index_by_node, make_floats, make_session, parse_model


def get_statuses(session):
    return index_by_node(session.placement(), "status")


def test_constant_dead_and_duplicate_nodes_are_removed():
    session = make_session(
        """(float[n] x) => (float[n] y) {
            [constant] c = Neg(w)
            [original] a = Mul(x, c)
            [again] b = Mul(x, c)
            [unused] d = Exp(x)
            [same] i = Identity(b)
            [sum] y = Add(a, i)
        }""",
        w=make_floats(2),
    )
    assert get_statuses(session) == {
        "constant": "folded",
        "original": "placed",
        "again": "duplicate",
        "unused": "dead",
        "same": "folded",
        "sum": "placed",
    }
    for record in session.placement():
        assert (record.provider is None) == (record.status != "placed")
    assert session.run(None, {"x": make_floats(3)})[0] == -12
    assert [r.item() for r in session.run(["b", "c", "d"], {"x": make_floats(0)})] == [0, -2, 1]


@pytest.mark.parametrize(
    "nodes",
    [
        "a = LeakyRelu<alpha = 0.1>(x) b = LeakyRelu<alpha = 0.2>(x)",
        "a = Div(x, zero) b = Div(x, minus_zero)",
        "a = Sub(x, zero) b = Sub(zero, x)",
    ],
)
def test_similar_nodes_are_not_merged(nodes):
    text = f"(float[n] x) => (float[n] a, float[n] b) {{ {nodes} }}"
    a, b = make_session(text, zero=make_floats(0.0), minus_zero=make_floats(-0.0)).run(None, {"x": make_floats(-1)})
    assert a != b


def test_random_nodes_are_neither_folded_nor_merged():
    text = """() => (float[2] a, float[2] b) {
        a = RandomNormal<shape = [2]>()
        b = RandomNormal<shape = [2]>()
    }"""
    assert [r.status for r in partita.plan_placement(parse_model(text), [make_fake_provider()])] == ["placed"] * 2


def test_folding_does_not_build_a_huge_constant():
    text = "() => (float[?] y) { [fill] y = ConstantOfShape(size) }"
    assert get_statuses(make_session(text, size=[10]))["fill"] == "folded"
    assert get_statuses(make_session(text, size=[10**7]))["fill"] == "placed"


def test_fixed_part_of_a_shape_folds():
    session = make_session(
        """(float[n, 3] x) => (int64 rows, int64 columns) {
            s = Shape(x)
            [rows] rows = Gather(s, zero)
            [columns] columns = Gather(s, one)
        }""",
        zero=0,
        one=1,
    )
    assert (get_statuses(session)["rows"], get_statuses(session)["columns"]) == ("placed", "folded")
    assert session.run(None, {"x": np.zeros((5, 3), np.float32)}) == [5, 3]


def test_constant_condition_leaves_one_branch():
    session = make_session(
        """(float[n] x) => (float[n] y) {
            [if] y = If(flag) <
                then_branch = yes () => (float[n] a) { [neg] a = Neg(x) },
                else_branch = no () => (float[n] b) { [unknown] b = local.Unknown(x) }>
        }""",
        flag=True,
    )
    assert get_statuses(session) == {
        "if": "folded",
        "if/then_branch/neg": "placed",
        "if/else_branch/unknown": "dead",
    }
    assert session.run(None, {"x": make_floats(1)})[0] == -1


def test_schema_function_is_inlined_only_for_unsupported_node():
    text = "(float[n] x) => (float[n] y) { [act] y = Softsign(x) }"
    selective = make_fake_provider(refusal=lambda self, node: "unsupported" if node.op_type == "Softsign" else None)
    feeds = {"x": make_floats(1, -3)}
    for providers, status in ([selective], "expanded"), ([selective, NUMPY_TIER], "placed"):
        session = make_session(text, providers, allow_fallback=False)
        assert get_statuses(session) == {"act": status}
        assert session.run(None, feeds)[0].tolist() == [0.5, -0.75]


def test_declared_shapes_of_intermediates_are_ignored():
    session = make_session("(float[n] x) => (int64[1] y) <float[7] a> { a = Neg(x) y = Shape(a) }")
    assert session.run(None, {"x": make_floats(1, 2)})[0] == 2
