"""Providers that decline late, or crash."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import partita
from partita.provider import Declined
from tests.support.fake_providers import ControlFlowProvider, make_fake_provider
from tests.support.models import CHAIN, index_by_node, make_floats, make_session

CPU = "CPUExecutionProvider"
pytestmark = pytest.mark.filterwarnings("error")


def run_session(session, *values):
    return session.run(None, {"x": make_floats(*values)})[0].tolist()


def make_raising_hook(error):
    def hook(self, *arguments):
        raise error

    return hook


def decline_long_inputs(self, region, arrays):
    if arrays[0].size > 1:
        raise Declined("too long")


@pytest.mark.parametrize("hook", ["on_compile", "on_run"])
def test_declined_region_goes_to_the_next_provider(hook):
    first = make_fake_provider("First", memory=True, **{hook: make_raising_hook(Declined("declined by test"))})
    session = make_session(CHAIN, [first, make_fake_provider("Second")])
    assert run_session(session, 2) == [4]
    for record in session.placement():
        assert (record.provider, record.refusals) == ("Second", {"First": "declined by test"})


@pytest.mark.parametrize("hook", ["on_compile", "on_run"])
def test_only_declined_nodes_are_reassigned(hook):
    def decline_abs(self, region, *arrays):
        if nodes := [node for node in region.nodes if node.op_type == "Abs"]:
            raise Declined("no Abs", nodes)

    session = make_session(CHAIN, [make_fake_provider(memory=True, **{hook: decline_abs})])
    assert run_session(session, 2) == [4]
    assert [record.provider for record in session.placement()] == ["Fake", CPU, "Fake"]


def test_naming_nodes_outside_the_region_declines_the_region():
    def decline_neighbour(self, region):
        raise Declined("node outside the region", [region.inputs[0].producer])

    session = make_session(CHAIN, [make_fake_provider(supported_paths={"second"}, on_compile=decline_neighbour)])
    assert run_session(session, 2) == [4]
    assert session.placement()[1].refusals["Fake"] == "node outside the region"


def test_unchanged_regions_are_not_recompiled():
    stable = make_fake_provider("Stable", {"first"})
    session = make_session(CHAIN, [stable, make_fake_provider(on_run=decline_long_inputs)])
    assert (run_session(session, 1), run_session(session, 1, 2), run_session(session, 1)) == (
        [2],
        [2, 4],
        [2],
    )
    assert session.placement()[2].provider == CPU
    assert len(stable.compiled_regions) == 1


@pytest.mark.parametrize("hook", ["on_compile", "on_run"])
def test_crash_warns_once_and_falls_back(hook):
    broken = make_fake_provider(**{hook: make_raising_hook(RuntimeError("driver crashed"))})
    with pytest.warns(partita.FallbackWarning, match="Fake failed on.*driver crashed") as caught:
        session = make_session(CHAIN, [broken])
        assert run_session(session, 2) == run_session(session, 2) == [4]
    assert len(caught) == 1
    with pytest.raises(partita.ProviderError, match="driver crashed"):
        run_session(make_session(CHAIN, [broken, CPU], allow_fallback=False), 2)


def test_failing_node_does_not_change_the_plan():
    text = "(float[n] x) => (float[3] y) { [sum] y = Add(x, w) }"
    session = make_session(text, [make_fake_provider()], w=make_floats(1, 2, 3))
    with pytest.raises(partita.NodeFailed):
        run_session(session, 1, 2)
    assert session.placement()[0].provider == "Fake"


def test_decline_without_fallback_leaves_session_usable():
    session = make_session(CHAIN, [make_fake_provider(on_run=decline_long_inputs)], allow_fallback=False)
    for _ in range(2):
        with pytest.raises(partita.UnsupportedNode, match="Fake: too long"):
            run_session(session, 1, 2)
        assert run_session(session, 3) == [6]


def test_decline_inside_a_body():
    text = """(float[n] x, bool flag) => (float[n] y) {
        [if] y = If(flag) <
            then_branch = yes () => (float[n] a) { [neg] a = Neg(x) },
            else_branch = no () => (float[n] b) { [abs] b = Abs(x) }>
    }"""
    session = make_session(text, [make_fake_provider(memory=True, on_run=decline_long_inputs), ControlFlowProvider])
    assert session.run(None, {"x": make_floats(1, 2), "flag": True})[0].tolist() == [-1, -2]
    providers = index_by_node(session.placement(), "provider")
    assert (providers["if/then_branch/neg"], providers["if/else_branch/abs"]) == (CPU, "Fake")


def test_several_threads_are_declined_at_once():
    count = 6
    all_inside = threading.Barrier(count, timeout=30)

    def decline_together(self, region, arrays):
        all_inside.wait()
        raise Declined("busy")

    second = make_fake_provider("Second")
    session = make_session(CHAIN, [make_fake_provider(memory=True, on_run=decline_together), second])
    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(lambda i: run_session(session, i), range(count)))
    assert results == [[2 * i] for i in range(count)]
    assert len(second.compiled_regions) == 1
