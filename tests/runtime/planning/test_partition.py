"""Fake providers on random graphs: every assignment of nodes produces the CPU's result."""

import random
import sys

import numpy as np
import onnxruntime
import pytest

import partita
from tests.support.fake_providers import (
    ControlFlowProvider,
    get_transfer_directions,
    make_fake_provider,
)
from tests.support.models import (
    CHAIN,
    NUMPY_TIER,
    index_by_node,
    make_floats,
    make_session,
    parse_model,
)

# Each keeps the shape [n, n]. {o} is the result; {a}, {b} and {c} are earlier values.
NODE_TEMPLATES = [
    "{o} = Neg({a})",
    "{o} = Tanh({a})",
    "{o} = Transpose({a})",
    "{o} = Identity({a})",
    "{o} = Add({a}, {b})",
    "{o} = Sub({a}, {b})",
    "{o} = Mul({a}, half)",
    "{o} = Max({a}, {b}, {c})",
    "{o}s = Shape({b}) {o} = Reshape({a}, {o}s)",
    "{o}c = Concat<axis = 0>({a}, {b}) {o}t, {o} = Split<num_outputs = 2>({o}c)",
]
CONTROL_FLOW = [
    """{o} = If(flag) <
        then_branch = yes () => (float[n, n] {o}y) {{ {o}p = Neg({a}) {o}y = Add({o}p, {b}) }},
        else_branch = no () => (float[n, n] {o}n) {{ {o}n = Identity({c}) }}>""",
    """{o} = Loop(trips, , {a}) <body = body (int64 {o}i, bool {o}go, float[n, n] {o}v)
        => (bool {o}on, float[n, n] {o}w) {{
            {o}on = Identity({o}go) {o}p = Tanh({o}v) {o}w = Sub({o}p, {b})
        }}>""",
]


def generate_model(rng, templates, length):
    values, lines = ["x", "z"], []
    for index in range(length):
        a, b, c = (rng.choice(values[-rng.choice([3, 100]) :]) for _ in range(3))
        lines.append(rng.choice(templates).format(o=f"v{index}", a=a, b=b, c=c))
        values.append(f"v{index}")
    names = dict.fromkeys([values[-1], *rng.choices(values, k=3)])
    outputs = ", ".join(f"float[n, n] {name}" for name in names)
    text = f"(float[n, n] x, float[n, n] z, bool flag) => ({outputs}) {{ {' '.join(lines)} }}"
    return parse_model(text, half=make_floats(0.5), trips=2)


def generate_providers(rng, model):
    """Create two providers with a device and one on the host, each supporting a random set of nodes."""
    paths = [record.node for record in partita.plan_placement(model, [ControlFlowProvider, NUMPY_TIER])]
    providers = []
    for name, memory in ("Alpha", True), ("Beta", True), ("Gamma", False):
        probability, min_size = rng.random(), rng.choice([1, 1, 3])

        def island_refusal(self, nodes, min_size=min_size):
            return "too small" if len(nodes) < min_size else None

        supported_paths = {path for path in paths if rng.random() < probability}
        providers.append(make_fake_provider(name, supported_paths, memory, island_refusal=island_refusal))
    rng.shuffle(providers)
    return providers


def assert_same_results(session, reference_session, seed, flag=True):
    x, z = np.random.default_rng(seed).standard_normal((2, 3, 3), np.float32)
    feeds = {"x": x, "z": z, "flag": np.array(flag)}
    expected = reference_session.run(None, feeds)
    for actual, expected_result in zip(session.run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, expected_result, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.filterwarnings("error")  # A crashing fake provider would otherwise fall back unnoticed.
@pytest.mark.parametrize("seed", range(120))
def test_random_assignment_matches_reference(seed):
    rng = random.Random(seed)
    model = generate_model(rng, NODE_TEMPLATES, rng.randrange(1, 40))
    fake_providers = generate_providers(rng, model)
    providers = list(fake_providers)
    providers.insert(rng.choice([1, 2, 3, 3, 3]), NUMPY_TIER)
    session = partita.InferenceSession(model, providers=providers)
    assert_same_results(session, partita.InferenceSession(model, providers=[NUMPY_TIER]), seed)

    # Every edge goes forwards in the order of regions, so they form no cycle.
    records = session.placement()
    assigned = [(n, r) for n, r in zip(model.graph.node, records, strict=True) if r.provider]
    sources = {name: record.region for node, record in assigned for name in node.output}
    names = session.get_providers()
    claims = {provider.name: provider.supported_paths for provider in fake_providers}
    for node, record in assigned:
        assert all(sources.get(name, -1) <= record.region for name in node.input)
        assert record.node in claims.get(record.provider, [record.node])
        asked = {label.partition(".")[0] for label in record.refusals}
        assert asked >= set(names[: names.index(record.provider)])

    for provider in fake_providers:
        moved = [id(source) for _, source, _ in provider.transfers]
        copies = {id(copy) for _, _, copy in provider.transfers}
        assert len(set(moved)) == len(moved), "a value crossed twice"
        assert copies.isdisjoint(moved), "a value went back where it came from"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_random_assignment_in_control_flow_matches_onnxruntime(seed):
    rng = random.Random(seed)
    model = generate_model(rng, NODE_TEMPLATES + CONTROL_FLOW * 2, 15)
    providers = [*generate_providers(rng, model), ControlFlowProvider, NUMPY_TIER]
    session = partita.InferenceSession(model, providers=providers)
    reference_session = onnxruntime.InferenceSession(model.SerializeToString())
    for flag in True, False:
        assert_same_results(session, reference_session, seed, flag)


def test_subgraph_is_assigned_independently_of_its_node():
    step = CONTROL_FLOW[0].format(o="y", a="x", b="x", c="x")
    session = make_session(
        f"(float[n, n] x, bool flag) => (float[n, n] y) {{ {step} }}",
        [make_fake_provider(), ControlFlowProvider],
    )
    providers = index_by_node(session.placement(), "provider")
    assert (providers["If#0"], providers["If#0/then_branch/Neg#0"]) == ("ControlFlow", "Fake")


def test_path_through_another_provider_splits_a_region():
    device = make_fake_provider(supported_paths={"first", "third"}, memory=True)
    session = make_session(CHAIN, [device])
    assert index_by_node(session.placement(), "region") == {"first": 0, "second": 1, "third": 2}
    assert session.run(None, {"x": make_floats(2)})[0] == 4
    assert get_transfer_directions(device) == [
        "up",
        "down",
        "up",
        "down",
    ]  # x is uploaded once for two regions.


def test_side_branches_do_not_split_a_region():
    text = """(float[n] x) => (float[n] y) {
        [a] a = Neg(x) p = Exp(x) [b] b = Add(a, p) q = Tanh(x) [y] y = Add(b, q)
    }"""
    provider = make_fake_provider(supported_paths={"a", "b", "y"})
    make_session(text, [provider])
    assert [[node.path for node in region.nodes] for region in provider.compiled_regions] == [["a", "b", "y"]]


def test_island_is_reassigned_only_if_another_provider_supports_it():
    selective = make_fake_provider("Selective", {"second"}, island_refusal=lambda self, nodes: "too small")
    records = make_session(CHAIN, [selective, NUMPY_TIER]).placement()
    assert {record.region for record in records} == {0}
    assert records[1].refusals["Selective"] == "too small"
    rest = make_fake_provider("Rest", {"first", "third"})
    assert make_session(CHAIN, [selective, rest], allow_fallback=False).placement()[1].provider == "Selective"


def test_shape_arithmetic_runs_on_consumer_provider():
    text = """(float[n, m] x) => (float[?] y) {
        [shape] s = Shape(x) [count] c = ReduceProd(s) [reshape] y = Reshape(x, c)
    }"""
    records = make_session(text, [make_fake_provider(supported_paths={"shape", "count"}), NUMPY_TIER]).placement()
    assert {record.region for record in records} == {0}
    assert "runs on the provider of its consumers" in records[0].refusals["Fake"]


def count_executed_lines(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("operand", ["v0", "v{previous}", "v{half}"])
def test_loading_and_partitioning_are_linear_in_the_number_of_nodes(operand):
    def count_lines(length):
        lines = [
            f"[n{i}] v{i} = Add(v{i - 1}, {operand.format(previous=i - 1, half=i // 2)})" for i in range(1, length + 1)
        ]
        model = parse_model(f"(float[n] v0) => (float[n] v{length}) {{ {' '.join(lines)} }}")
        every_other = make_fake_provider(supported_paths={f"n{i}" for i in range(0, length, 2)}, memory=True)
        providers = [every_other, NUMPY_TIER]
        return count_executed_lines(lambda: partita.InferenceSession(model, providers=providers))

    count_lines(10)  # Fills the caches.
    assert count_lines(800) < 8.2 * count_lines(100)
