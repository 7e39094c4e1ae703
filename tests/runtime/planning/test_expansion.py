"""Operators that expand to function bodies or decompositions, at load time or at run time."""

import numpy as np
import onnx
import pytest

import partita
from partita.operators.decompositions import DECOMPOSITIONS
from partita.planning.plan import Plan
from partita.provider import Declined
from partita.testing.node_cases import assert_close, check_case, load_cases
from tests.support.fake_providers import make_fake_provider
from tests.support.models import NUMPY_TIER, index_by_node, make_floats, parse_model
from tests.support.nodes import assert_outputs_match, make_normal, run_numpy


@pytest.fixture
def register_decomposition(monkeypatch):
    """Return a decorator that registers the decomposition of `local.Op` for one test."""
    monkeypatch.setattr(DECOMPOSITIONS, "_versions", dict(DECOMPOSITIONS._versions))
    return DECOMPOSITIONS.register("Op", domain="local")


def create_test_session(text, *providers):
    return partita.InferenceSession(parse_model(text), providers=[*providers, NUMPY_TIER])


ANY_RANK = "(float[] x) => (float[] y) { [op] t = local.Op(x) y = Neg(t) }"


def test_deferred_node_is_planned_once_for_each_rank(register_decomposition, monkeypatch):
    register_decomposition(lambda g, x: g.Add(x, g.make_like(x.info.rank, x)))
    session = create_test_session(ANY_RANK)
    assert index_by_node(session.placement(), "status")["op"] == "deferred"
    planned, simplify = [], Plan._simplify_graph
    monkeypatch.setattr(Plan, "_simplify_graph", lambda plan: planned.append(plan) or simplify(plan))
    for shape in [(2,), (5,), (2, 3), (4, 1)]:
        [y] = session.run(None, {"x": np.zeros(shape, np.float32)})
        np.testing.assert_array_equal(y, np.full(shape, -len(shape)))
    assert len(planned) == 2


def test_decomposition_is_deferred_until_sizes_are_known(register_decomposition):
    register_decomposition(lambda g, x: g.Add(x, g.make_like(int(x.info.dims[0]), x)))
    session = create_test_session(ANY_RANK)
    assert session.run(None, {"x": make_floats(0)})[0].tolist() == [-1]
    assert session.run(None, {"x": make_floats(0, 0)})[0].tolist() == [-2, -2]


def test_invalid_deferred_node_is_named_when_it_runs(register_decomposition):
    @register_decomposition
    def matrices_only(g, x):
        if len(x.shape) != 2:
            raise ValueError("it needs a matrix")
        return x

    session = create_test_session(ANY_RANK)
    assert session.run(None, {"x": make_floats(1)[None]})[0].tolist() == [[-1]]
    with pytest.raises(partita.InvalidGraph, match=r"'op'.*needs a matrix"):
        session.run(None, {"x": make_floats(1)})


def test_deferred_expansion_runs_on_preferred_provider(register_decomposition):
    register_decomposition(lambda g, x: g.Add(x, g.make_like(x.info.rank, x)))
    device = make_fake_provider(supported_paths={"op/Add#1"}, memory=True)
    assert create_test_session(ANY_RANK, device).run(None, {"x": make_floats(1)})[0].tolist() == [-2]
    assert [node.op_type for region in device.compiled_regions for node in region.nodes] == ["Add"]


@pytest.mark.parametrize(
    "pattern", ["flexattention", "center_crop_pad", "attention_4d_gqa", "nllloss_NCd1", "sce_mean"]
)
@pytest.mark.parametrize("erased", ["shape", "elem_type"])
def test_node_cases_run_without_declared_types(pattern, erased):
    def open_session(data):
        model = onnx.load_from_string(data)
        for info in model.graph.input:
            info.type.tensor_type.ClearField(erased)
        return partita.InferenceSession(model, providers=[NUMPY_TIER])

    names = [n for n in load_cases() if pattern in n and "expanded" not in n and "16" not in n]
    assert names
    for name in names:
        check_case(load_cases()[name], open_session)


def test_function_takes_a_subgraph_and_may_leave_an_omitted_output_undefined():
    text = """(bool c, float[1] x) => (float[1] y) {
        "", y = local.Choose<branch = t () => (float[1] a) { a = Neg(x) }>(c, x)
    }
    <domain: "local", opset_import: ["": 21]> Choose<branch>(c, v) => (unused, out) {
        out = If<then_branch: graph = @branch,
                 else_branch = f () => (float[1] b) { b = Add(v, v) }>(c)
    }"""
    session = create_test_session(text)
    results = [session.run(None, {"c": np.array(c), "x": make_floats(3)})[0] for c in (True, False)]
    assert_close(results, [make_floats(-3), make_floats(6)], 0, 0)


def test_provider_may_decline_in_a_later_iteration_of_a_nested_body():
    def on_run(self, region, arrays):
        if arrays[0].size > 2:
            raise Declined("too long")

    text = """(int64 m, float[1] x) => (float[?] y) {
        [outer] y = Loop(m, "", x) <body = g (int64 i, bool c, float[?] v) => (bool c, float[?] w) {
            [choice] w = If(c) <
                then_branch = t () => (float[?] a) { [grow] a = Concat<axis = 0>(v, v) },
                else_branch = f () => (float[?] b) { b = Neg(v) }>
        }>
    }"""
    path = "outer/body/choice/then_branch/grow"
    session = create_test_session(text, make_fake_provider(supported_paths={path}, memory=True, on_run=on_run))
    assert session.run(None, {"m": np.array(4), "x": make_floats(1)})[0].tolist() == [1] * 16
    assert index_by_node(session.placement(), "refusals")[path]["Fake"] == "too long"


def test_declines_at_load_replan_once(monkeypatch):
    def on_compile(self, region):
        raise Declined("declined by test")

    steps = " ".join(f"[n{i}] v{i + 1} = Neg(v{i})" for i in range(20))
    device = make_fake_provider(supported_paths={f"n{i}" for i in range(0, 20, 2)}, on_compile=on_compile)
    plans, partition = [], Plan._partition_graph
    monkeypatch.setattr(Plan, "_partition_graph", lambda plan: plans.append(plan) or partition(plan))
    session = create_test_session(f"(float[1] v0) => (float[1] v20) {{ {steps} }}", device)
    assert session.run(None, {"v0": make_floats(3)})[0].tolist() == [3]
    assert len(plans) == 2


X, CHANNELS = make_normal(2, 3, 4, 4), make_normal(3)
BROADCAST_CHANNELS = CHANNELS[:, None, None]


@pytest.mark.parametrize(
    ("op_type", "inputs", "node", "expected"),
    [
        ("Sub", [X, CHANNELS], {"broadcast": 1, "axis": 1}, X - BROADCAST_CHANNELS),
        ("Less", [X, X[0]], {"broadcast": 1}, np.less(X, X[0])),
        ("Clip", [X], {"min": 0.0, "consumed_inputs": [0]}, X.clip(0)),
        ("PRelu", [X, CHANNELS], {}, np.where(X < 0, X * BROADCAST_CHANNELS, X)),
        ("Gemm", [X[0, 0], X[0, 1], X[0, 0, 0]], {"broadcast": 1}, X[0, 0] @ X[0, 1] + X[0, 0, 0]),
        ("Reshape", [X], {"shape": [0, -1]}, X.reshape(2, -1)),
        ("Concat", [X, X], {}, np.concatenate([X, X], 1)),
        ("Split", [X], {"split": [2]}, X),
        ("Tile", [X, np.float32(2), np.float32(1)], {}, np.concatenate([X, X], 1)),
        ("GlobalLpPool", [X], {"p": 1.0}, np.abs(X).sum((2, 3), keepdims=True)),
        ("Dropout", [X], {"is_test": 1}, X),
        ("Pad", [CHANNELS], {"paddings": [1, 2]}, np.pad(CHANNELS, (1, 2))),
        ("Upsample", [X], {"height_scale": 2.0, "width_scale": 1.0}, X.repeat(2, axis=2)),
        (
            "BatchNormalization",
            [X, CHANNELS, CHANNELS, CHANNELS, make_floats(1, 1, 1)],
            {"is_test": 1, "epsilon": 0.0},
            (X - BROADCAST_CHANNELS) * BROADCAST_CHANNELS + BROADCAST_CHANNELS,
        ),
    ],
)
def test_forms_from_before_opset_7(op_type, inputs, node, expected):
    assert_outputs_match(run_numpy(op_type, *inputs, opset=1, **node), [expected])


def test_recurrent_layer_from_before_opset_7():
    inputs = make_normal(3, 2, 4), make_normal(1, 6, 4), make_normal(1, 6, 2)
    expected = run_numpy("GRU", *inputs, hidden_size=2, outputs=2)
    actual = run_numpy("GRU", *inputs, hidden_size=2, outputs=2, opset=3, output_sequence=1)
    assert_outputs_match(actual, expected)


def test_future_opset_and_ir_version_run():
    model = parse_model("(float[2] x) => (float[2] y) { y = Mish(x) }", opset=999)
    model.ir_version = 99
    [y] = partita.InferenceSession(model, providers=[NUMPY_TIER]).run(None, {"x": make_floats(0, 50)})
    assert y.tolist() == [0, 50]


def test_feed_overrides_an_initializer_that_picks_a_branch_or_is_captured():
    text = """(float[1] x, bool c, float[1] w) => (float[1] y) {
        y = If(c) <then_branch = t () => (float[1] a) { a = Add(x, w) },
                   else_branch = f () => (float[1] b) { n = Neg(w) b = Mul(x, n) }>
    }"""
    session = partita.InferenceSession(parse_model(text, c=True, w=make_floats(2)), providers=[NUMPY_TIER])
    off, five = np.array(False), make_floats(5)
    for extra, expected in [({}, 5), ({"w": five}, 8), ({"c": off}, -6), ({"c": off, "w": five}, -15)]:
        assert session.run(None, {"x": make_floats(3), **extra})[0].tolist() == [expected]
