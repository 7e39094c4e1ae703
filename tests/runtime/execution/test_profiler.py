"""Profiles of a session, as `end_profiling` writes them."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import partita
from partita.execution import profiler
from tests.support.fake_providers import make_fake_provider
from tests.support.graphs import GraphBuilder
from tests.support.models import CHAIN, NUMPY_TIER, make_floats, parse_model
from tests.support.nodes import make_normal

CPU = "CPUExecutionProvider"


@pytest.fixture
def create_profiled_session(tmp_path):
    def create_session(model, providers=(CPU,), prefix=tmp_path / "run"):
        options = partita.SessionOptions(enable_profiling=True, profile_file_prefix=str(prefix))
        return partita.InferenceSession(model, options, list(providers))

    return create_session


def get_events(session, kind):
    events = json.loads(Path(session.end_profiling()).read_text())
    return [event for event in events if event["cat"] == kind]


def test_fused_kernels_report_model_node_names(create_profiled_session):
    g = GraphBuilder()
    hidden = g.Relu(g.Add(g.MatMul(g.add_input("x", ["n", 64]), g.add_weight(64, 80)), g.add_weight(80)))
    session = create_profiled_session(g.build_model(g.Tanh(g.MatMul(hidden, g.add_weight(80, 64)))))
    for _ in range(4):  # Without profiling, repeated shapes would use the fast path.
        session.run(None, {"x": make_normal(30, 64)})
    steps = [event["args"] for event in get_events(session, "Node")]
    assert [step["nodes"] for step in steps] == 4 * [
        ["MatMul_0", "Add_1", "Relu_2"],
        ["MatMul_3", "Tanh_4"],
    ]
    assert {(s["provider"], s["op_name"], s["flops"]) for s in steps} == {(CPU, "MatMul", 2 * 30 * 64 * 80)}


def test_node_names_survive_concat_elimination(create_profiled_session):
    g = GraphBuilder()
    x = g.add_input("x", [1, 16, 12, 12])
    parts = [g.Conv(x, g.add_weight(channels, 16, 1, 1)) for channels in (16, 32)]
    session = create_profiled_session(g.build_model(g.Conv(g.Concat(*parts, axis=1), g.add_weight(64, 48, 1, 1))))
    session.run(None, {"x": make_normal(1, 16, 12, 12)})
    flops = {e["name"]: e["args"]["flops"] for e in get_events(session, "Node") if e["args"]["flops"]}
    assert flops == {
        f"{name}_kernel_time": 2 * 144 * size
        for name, size in [("Conv_0", 16 * 16), ("Conv_1", 32 * 16), ("Conv_3", 64 * 48)]
    }


def test_attention_kernel_lists_fused_nodes(create_profiled_session):
    g = GraphBuilder()
    q, k, v = (g.add_input(name, [2, "n", 16]) for name in "qkv")
    session = create_profiled_session(
        g.build_model(g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))), v))
    )
    session.run(None, {name: make_normal(2, 40, 16) for name in "qkv"})
    last = get_events(session, "Node")[-1]
    assert last["name"] == "MatMul_3_kernel_time"
    assert last["args"]["nodes"] == ["Transpose_0", "MatMul_1", "Softmax_2", "MatMul_3"]


@pytest.mark.parametrize("provider", [CPU, NUMPY_TIER])
def test_expansion_is_reported_under_original_node(create_profiled_session, provider):
    text = "(float[n, 4] x) => (float[n, 4] y) { [norm] y = RMSNormalization(x, w) }"
    session = create_profiled_session(parse_model(text, opset=23, w=make_floats(1, 2, 3, 4)), [provider])
    session.run(None, {"x": make_normal(3, 4)})
    names = {(e["name"], e["args"]["op_name"]) for e in get_events(session, "Node")}
    assert names == {("norm_kernel_time", "RMSNormalization")}


def test_transfers_and_other_providers_are_timed(create_profiled_session):
    session = create_profiled_session(
        parse_model(CHAIN), [make_fake_provider(supported_paths={"second"}, memory=True), NUMPY_TIER]
    )
    session.run(None, {"x": make_floats(1, 2, 3)})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [
        (e["name"], e["args"].get("provider") or e["args"].get("bytes")) for e in events if e["cat"] != "Region"
    ] == [
        ("model_run", None),
        ("first_kernel_time", CPU),
        ("a: cpu to fake", 12),
        ("second_kernel_time", "Fake"),
        ("b: fake to cpu", 12),
        ("third_kernel_time", CPU),
    ]


def test_concurrent_sessions_record_separate_events(create_profiled_session):
    def count_steps(runs):
        session = create_profiled_session(parse_model(CHAIN))
        for _ in range(runs):
            session.run(None, {"x": make_floats(1, 2)})
        return len(get_events(session, "Node"))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count_steps, [200, 300, 400])) == [200, 300, 400]


def test_end_profiling_writes_new_file_once(create_profiled_session, tmp_path, monkeypatch):
    monkeypatch.setattr(profiler.time, "strftime", lambda _: "now")
    (tmp_path / "run_now.json").write_text("mine")
    session = create_profiled_session(parse_model(CHAIN))
    assert session.end_profiling() == str(tmp_path / "run_now_2.json")
    assert (tmp_path / "run_now.json").read_text() == "mine"
    assert session.run(None, {"x": make_floats(2)}) == [4]
    assert (session.end_profiling(), session.profiler.events) == ("", [])
    assert partita.InferenceSession(parse_model(CHAIN)).end_profiling() == ""


def test_events_survive_write_failure(create_profiled_session, tmp_path):
    session = create_profiled_session(parse_model(CHAIN), prefix=tmp_path / "later" / "run")
    session.run(None, {"x": make_floats(2)})
    with pytest.raises(partita.InvalidArgument, match="cannot write the profile"):
        session.end_profiling()
    (tmp_path / "later").mkdir()
    assert len(get_events(session, "Session")) == 1
