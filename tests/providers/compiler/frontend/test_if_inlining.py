"""If inside compiled regions."""

from collections.abc import Callable

import numpy as np
import onnx
import pytest
from onnx import helper

import partita
from tests.support.cpu.compiled import assert_matches_numpy, create_compiled_session
from tests.support.graphs import GraphBuilder

X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


def make_if(g: GraphBuilder, condition: str, then: Callable[[], str], other: Callable[[], str]) -> str:
    def make_branch(build: Callable[[], str]) -> onnx.GraphProto:
        start = len(g.nodes)
        result = onnx.ValueInfoProto(name=build())
        nodes = g.nodes[start:]
        g.nodes[start:] = [helper.make_node("Constant", [], [f"_{start + k}"], value_int=0) for k in range(len(nodes))]
        return helper.make_graph(nodes, "branch", [], [result])

    return g.If(condition, then_branch=make_branch(then), else_branch=make_branch(other))


def get_tiers(session: partita.InferenceSession) -> dict[str, str | None]:
    return {record.op_type: record.tier for record in session.placement()}


def test_scalar_inputs_select_nested_branches() -> None:
    g = GraphBuilder()
    x, mode, flag = (
        g.add_input("x", ["n", 4]),
        g.add_input("mode", [], np.int64),
        g.add_input("flag", [1], bool),
    )
    y = make_if(
        g,
        g.Greater(mode, 8),
        lambda: g.MatMul(x, g.add_weight(4, 5)),
        lambda: make_if(g, flag, lambda: g.Identity(x), lambda: g.Tanh(x)),
    )
    series = [
        {"x": X[:n], "mode": np.array(mode), "flag": np.array([flag])}
        for n, mode, flag in [(3, 9, True), (2, 8, True), (2, 0, False), (1, 20, False)]
    ]
    model = g.build_model(g.Relu(y))
    assert_matches_numpy(model, series, threads=[1])
    assert {r.region for r in create_compiled_session(model).placement() if r.provider} == {0}


def test_shape_selects_a_branch_that_returns_a_shape() -> None:
    g = GraphBuilder()
    x = g.add_input("x", ["n", 4])
    is_one = g.Equal(g.Gather(g.Shape(x), 0), 1)
    shape = make_if(g, is_one, lambda: g.Shape(x, start=1), lambda: g.Shape(g.Transpose(x)))
    model = g.build_model(g.Reshape(x, shape))
    assert_matches_numpy(model, [{"x": X[:n]} for n in (3, 1, 2)], threads=[1])


def test_data_dependent_condition_keeps_branches_compiled() -> None:
    g = GraphBuilder()
    x = g.add_input("x", ["n", 4])
    is_positive = g.Greater(g.ReduceSum(x, keepdims=0), 0.0)
    session = create_compiled_session(g.build_model(make_if(g, is_positive, lambda: g.Exp(x), lambda: g.Neg(x))))
    np.testing.assert_array_equal(session.run(None, {"x": -abs(X)})[0], abs(X))
    assert (get_tiers(session)["If"], get_tiers(session)["Neg"]) == ("numpy", "compiled")


def test_unsupported_branch_node_prevents_inlining_and_is_named() -> None:
    g = GraphBuilder()
    x, flag = g.add_input("x", [4, 4]), g.add_input("flag", [], bool)
    session = create_compiled_session(g.build_model(make_if(g, flag, lambda: g.Det(x), lambda: g.Neg(x))))
    [record] = [record for record in session.placement() if record.op_type == "If"]
    assert "Det" in record.refusals["CPUExecutionProvider.compiled"]
    assert (get_tiers(session)["Det"], get_tiers(session)["Neg"]) == ("numpy", "compiled")


def test_error_names_the_node_in_the_branch() -> None:
    g = GraphBuilder()
    x, flag = g.add_input("x", ["n", 4]), g.add_input("flag", [], bool)
    session = create_compiled_session(g.build_model(make_if(g, flag, lambda: g.Gather(x, 5), lambda: g.Neg(x))))
    with pytest.raises(partita.PartitaError, match="Gather node"):
        session.run(None, {"x": X, "flag": np.array(True)})
    np.testing.assert_array_equal(session.run(None, {"x": X, "flag": np.array(False)})[0], -X)
