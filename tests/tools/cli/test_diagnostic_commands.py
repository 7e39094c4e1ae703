"""`partita profile`, `compare`, `ops --model` and `cache`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from partita_compiler.backend.disk_cache import load_or_build
from partita_tools.cli import main
from tests.support.fake_providers import FakeProvider, make_fake_provider
from tests.support.graphs import GraphBuilder
from tests.support.models import CHAIN, parse_model


def build_dense_layer():
    g = GraphBuilder()
    return g.build_model(g.Relu(g.MatMul(g.add_input("x", ["n", 64]), g.add_weight(64, 80))))


def test_profile_reports_gflops_and_writes_trace(cli):
    line = "profile model.onnx --provider cpu --dim n=30 --runs 3"
    [step] = cli(f"{line} --trace trace.json --json", build_dense_layer())["steps"]
    assert (step["nodes"], step["calls"]) == (["MatMul_0", "Relu_1"], 1)
    assert step["gflops"] * step["seconds"] * 1e9 == pytest.approx(2 * 30 * 64 * 80)
    events = json.loads(Path("trace.json").read_text())
    assert [event["cat"] for event in events] == 3 * ["Session", "Region", "Node"]
    assert "MatMul_0 +1" in cli(line, build_dense_layer())


def test_profile_lists_numpy_nodes_and_transfers(cli, install_provider):
    install_provider(make_fake_provider("FakeExecutionProvider", {"second"}, memory=True))
    model = """(float[5] x) => (string[5] y) {
        [first] a = Neg(x)  [second] b = Abs(a)  [third] y = Cast<to=8>(b)
    }"""
    steps = cli("profile model.onnx --provider fake --json", model)["steps"]
    assert [(step["where"], step["nodes"], step["bytes"]) for step in steps] == [
        ("CPU compiled", ["first"], 0),
        ("transfer", [], 20),
        ("Fake", ["second"], 0),
        ("transfer", [], 20),
        ("CPU numpy", ["third"], 0),
    ]
    assert "3 faster steps" in cli("profile model.onnx --provider fake --top 2", model)


def test_profile_counts_loop_iterations(cli):
    model = """(float[5] x) => (float[5] y) {
        [loop] y = Loop(turns, "", x) <body = turn (int64 i, bool go, float[5] a) => (bool go, b) {
            [grow] b = Exp(a)
        }>
    }"""
    steps = cli("profile model.onnx --provider cpu --json", parse_model(model, turns=np.array(3)))["steps"]
    assert [step["calls"] for step in steps if "loop/body/grow" in step["nodes"]] == [3]


@pytest.mark.parametrize("options", ["", "--against onnxruntime", "--use cpu:bfloat16 --against cpu", "--use numpy"])
def test_compare_reports_no_divergence(cli, options):
    report = cli(f"compare model.onnx --dim n=30 {options} --json", build_dense_layer())
    assert report["first_divergence"] is None
    assert [item["node"] for item in report["values"]] == ["MatMul_0", "Relu_1"]


def create_faulty_provider(is_wrong, supported_paths):
    """Create a provider that adds one to the results of some of its regions."""

    def compile(self, region):
        run = FakeProvider.compile(self, region)
        return lambda inputs: [result + is_wrong(region) for result in run(inputs)]

    return make_fake_provider("FakeExecutionProvider", supported_paths, compile=compile)


@pytest.mark.parametrize("against", ["numpy", "onnxruntime"])
def test_compare_names_the_first_node_that_diverges(against, install_provider, tmp_path, capsys):
    install_provider(create_faulty_provider(lambda region: True, {"second"}))
    onnx.save(parse_model(CHAIN), model := tmp_path / "model.onnx")
    assert main(["compare", str(model), "--use", "fake", "--against", against]) == 1
    out, err = capsys.readouterr()
    assert "First to diverge: Abs node 'second'" in out and "2 of 3 values" in out
    assert err.splitlines()[-1].startswith(f"partita: error: fake and {against} differ")


def test_compare_detects_fusion_only_divergence(install_provider, tmp_path, capsys):
    install_provider(create_faulty_provider(lambda region: len(region.outputs) < len(region.nodes), None))
    onnx.save(parse_model(CHAIN), model := tmp_path / "model.onnx")
    assert main(["compare", str(model), "--use", "fake"]) == 1
    assert "how nodes are fused" in capsys.readouterr().out


def test_compare_passes_external_data_to_onnxruntime(cli):
    Path("elsewhere").mkdir()
    onnx.save(build_dense_layer(), "elsewhere/big.onnx", save_as_external_data=True, location="data")
    assert "All 2 values agree" in cli("compare elsewhere/big.onnx --against onnxruntime")


@pytest.mark.usefixtures("unavailable_provider")
def test_compare_rejects_unavailable_provider(cli):
    assert "unavailable: no card" in cli("compare model.onnx --use fake", fails=True)


@pytest.mark.usefixtures("unavailable_provider")
def test_ops_lists_operators_of_unsupported_model(cli):
    model = """(float[n] x) => (float[n] y) { a = local.Twice(x)  b = Neg(a)  y = local.Odd(b) }
    <domain: "local", opset_import: ["": 21]> Twice (x) => (y) { a = Neg(x)  y = Sub(x, a) }"""
    rows = cli("ops --model model.onnx --json", model)
    assert [(r["op_type"], r["nodes"], r["support"]["Fake"], r["support"]["CPU numpy"]) for r in rows] == [
        ("Neg", 2, "", ""),
        ("Sub", 1, None, ""),
        ("Odd", 1, None, None),
    ]
    assert "None of these providers has: local.Odd" in cli("ops --model model.onnx", model)


def test_cache_clear_preserves_unrelated_files(cli, monkeypatch):
    monkeypatch.setenv("PARTITA_CACHE_DIR", "cache")
    assert "compiled kernels" in cli("cache") and not Path("cache").exists()
    load_or_build("key", lambda: bytes(1000))
    model = Path("cache", "coreml", f"partita-{'a' * 64}.mlmodelc")
    model.mkdir(parents=True)
    unrelated_files = {Path("cache", "notes.txt"), Path("cache", "kernels", "mine.cu")}
    for path in (model / "weights", *unrelated_files):
        path.write_text("text")
    for line in "cache --json", "cache --clear --json":
        sizes = [(part["entries"], part["bytes"]) for part in cli(line)["parts"]]
        assert sizes == [(1, 1032), (1, 4)]
    assert {path for path in Path("cache").rglob("*") if path.is_file()} == unrelated_files
