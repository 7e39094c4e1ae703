"""`InferenceSession`: model metadata, output selection, and ownership of results."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import partita
from tests.support.fake_providers import make_fake_provider
from tests.support.models import (
    CHAIN,
    NUMPY_TIER,
    index_by_node,
    make_floats,
    make_session,
    parse_model,
)


def test_inputs_outputs_and_metadata():
    model = parse_model("(float[batch, 3, ?] x) => (int64[3] y) { y = Shape(x) }")
    model.producer_name, model.model_version = "maker", 4
    model.metadata_props.add(key="labels", value="a,b")
    session = partita.InferenceSession(model)
    described = [(a.name, a.type, a.shape) for a in session.get_inputs() + session.get_outputs()]
    assert described == [("x", "tensor(float)", ["batch", 3, None]), ("y", "tensor(int64)", [3])]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version) == ("maker", "graph", 4)
    assert meta.custom_metadata_map == {"labels": "a,b"}


def test_any_values_in_any_order():
    session = make_session(CHAIN)
    expected = {"x": 2, "a": -2, "b": 2, "y": 4}
    for names in itertools.product(expected, repeat=2):  # More plans than a session caches.
        assert session.run(names, {"x": make_floats(2)}) == [expected[name] for name in names]
    assert session.run([], {"x": make_floats(2)}) == [4]


def test_initializer_that_is_also_an_input_may_be_overridden():
    text = "(float[1] x, float[1] w) => (float[1] y) { n = Neg(w) y = Add(x, n) }"
    session = make_session(text, w=make_floats(1))
    assert [arg.name for arg in session.get_inputs()] == ["x"]
    assert [arg.name for arg in session.get_overridable_initializers()] == ["w"]
    assert session.run(None, {"x": make_floats(5), "w": make_floats(3)}) == [2]
    assert session.run(None, {"x": make_floats(5)}) == [4]


@pytest.mark.parametrize(
    "provider",
    ["CPUExecutionProvider", NUMPY_TIER, make_fake_provider(), make_fake_provider(memory=True)],
)
@pytest.mark.parametrize(
    "nodes",
    [
        "a = Identity(x) b = Identity(x)",
        "a = Identity(w) b = Transpose(w)",
        "a = Transpose(x) b = Flatten(x)",
        "a = Neg(x) b = Neg(x)",
        "a = Neg(x) b = Flatten(a)",
        "a = Neg(x) b = Exp(x)",
        "n = Neg(x) a, b = Split<num_outputs = 2>(n)",
        "a = Shape(x) b = Size(x)",
        "s = Shape(free) a, b = Split<num_outputs = 2>(s)",
        "s = Shape(free) a = Reshape(w, s) b = Expand(w, s)",
        "a = Constant<value_floats = [1.0]>() b = Constant<value = float[1] {2}>()",
    ],
)
def test_results_do_not_alias(nodes, provider):
    text = f"(float[2, 2] x, float[n, 2] free) => (a, b) {{ {nodes} }}"
    x = make_floats([1, 2], [3, 4])
    session = make_session(text, [provider], w=x * 10)
    feeds = {"x": x, "free": x}
    original = [result.copy() for result in session.run(None, feeds)]
    retained = [x]
    for names in None, None, ["a", "b", "a"], ["a", "b", "x", "w"]:
        results = session.run(names, feeds)
        np.testing.assert_equal(results[:2], original)
        for result in results:
            assert not any(np.shares_memory(result, other) for other in retained)
            result[...] = 99
            retained.append(result)
    assert x.tolist() == [[1, 2], [3, 4]]


def test_sequence_result_does_not_alias_input():
    session = make_session("(seq(float[n]) x) => (seq(float[n]) y) { y = Identity(x) }")
    feed = [make_floats(1)]
    [result] = session.run(None, {"x": feed})
    assert result == feed
    assert not np.shares_memory(result[0], feed[0])


def test_threads_share_a_session():
    session = make_session(CHAIN)

    def check(i):
        x = np.full(i % 17, i, np.float32)
        name, expected = [("y", 2 * x), ("a", -x), ("b", x)][i % 3]
        return np.array_equal(session.run([name], {"x": x})[0], expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(300)))


def test_failing_node_is_named_with_its_inputs():
    session = make_session("(float[n] x, float[m] z) => (float[n] y) { [sum] y = Add(x, z) }")
    with pytest.raises(partita.NodeFailed) as caught:
        session.run(None, {"x": make_floats(1, 2), "z": make_floats(1, 2, 3)})
    assert "Add node 'sum' (opset 21; float32[2], float32[3])" in str(caught.value)
    assert session.run(None, {"x": make_floats(1), "z": make_floats(2)}) == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("local.Mystery", r"local\.Mystery node 'odd' \(opset 1; float32\[n\]\).*no kernel"),
        ("Neg<colour = 1>", "Neg node 'odd'.*unknown attribute 'colour'"),
    ],
)
def test_unsupported_node_is_named_at_load(call, message):
    with pytest.raises(partita.UnsupportedNode, match=message):
        make_session(f"(float[n] x) => (float[n] y) {{ [odd] y = {call}(x) }}")


def test_plan_placement_neither_requires_hardware_nor_compiles():
    absent = make_fake_provider(supported_paths={"first"}, absence=lambda self: "no device")
    records = partita.plan_placement(parse_model(CHAIN), [absent, NUMPY_TIER])
    assert index_by_node(records, "tier") == {"first": None, "second": "numpy", "third": "numpy"}
    assert records[0].provider == "Fake"
    assert list(records[1].refusals) == ["Fake", "CPUExecutionProvider.compiled"]
    assert not absent.compiled_regions


def test_planning_with_fixed_shapes():
    def fixed_only(self, node):
        return None if isinstance(node.inputs[0].shape[0], int) else "free size"

    providers = [make_fake_provider(refusal=fixed_only)]
    assert partita.plan_placement(parse_model(CHAIN), providers)[2].refusals["Fake"] == "free size"
    assert partita.plan_placement(parse_model(CHAIN), providers, {"x": [4]})[2].provider == "Fake"
    with pytest.raises(partita.InvalidArgument, match="no input 'a'"):
        partita.plan_placement(parse_model(CHAIN), providers, {"a": [4]})
