"""The `partita` command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from partita_tools.cli import main
from tests.support.models import CHAIN, make_floats, parse_model

TWO_INPUTS = "(float[n] x, float[n] z) => (float[n] file) { file = Sub(x, z) }"


def test_run_prints_outputs_and_placement(cli):
    text = cli("run model.onnx --dim n=7 --provider cpu --threads 1")
    assert "float32[7]" in text
    assert "Nodes: 3 CPUExecutionProvider" in text


def test_run_returns_intermediate_values_by_name(cli):
    np.save("x.npy", make_floats(3, -4))
    summaries = cli("run model.onnx -i x.npy --value a --value b --json")["outputs"]
    assert [(s["name"], s["first"]) for s in summaries] == [("a", [-3, 4]), ("b", [3, 4])]


def test_run_reads_and_saves_files(cli):
    np.save("x.npy", make_floats(5, 7))
    np.savez("z.npz", z=make_floats(1, 2))
    cli("run model.onnx -i x=x.npy -i z.npz -o out.npz", TWO_INPUTS)
    with np.load("out.npz") as saved:
        assert saved["file"].tolist() == [4, 5]
    assert cli("run model.onnx -i x.npy --json")["outputs"][0]["first"] == [10, 14]
    assert cli("run model.onnx -i x=x.npy --json", TWO_INPUTS)["generated"] == {"z": [2]}


def test_output_never_overwrites_input(cli):
    np.savez("feeds.npz", x=make_floats(1))
    Path("alias.npz").symlink_to("feeds.npz")
    original_bytes = Path("feeds.npz").read_bytes()
    for target in "feeds.npz", "./alias.npz", "model.onnx":
        assert "also an input" in cli(f"run model.onnx -i feeds.npz -o {target}", fails=True)
    assert Path("feeds.npz").read_bytes() == original_bytes


def test_json_is_valid_with_nan_and_with_no_elements(cli):
    np.save("x.npy", make_floats(np.nan, np.inf, 1))
    [summary] = cli("run model.onnx -i x.npy --json")["outputs"]
    assert (summary["first"], summary["non_finite"], summary["max"]) == (["nan", "inf", 2], 2, 2)
    assert cli("run model.onnx --dim n=0 --json")["outputs"][0]["shape"] == [0]


@pytest.mark.parametrize("kind", ["bool", "string", "bfloat16", "float16", "int4", "uint64", "complex64"])
def test_each_dtype_is_generated_summarized_and_saved(cli, kind):
    model = f"({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}"
    [summary] = cli("run model.onnx -o out.npz --json", model)["outputs"]
    with np.load("out.npz") as saved:
        assert (summary["dtype"], saved["y"].shape) == (kind, (2,))
        assert saved["y"].dtype.kind != "V"


def test_generated_integers_are_valid_for_language_model(cli):
    names = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]
    declared = ", ".join(f"int64[batch, length] {name}" for name in names)
    cli("run model.onnx --dim length=9 -o out.npz", f"({declared}) => ({declared}) {{}}")
    with np.load("out.npz") as saved:
        ids, *others = (saved[name].tolist() for name in names)
    assert set(ids[0]) <= {0, 1}
    assert others == [[[1] * 9], [[0] * 9], [list(range(9))]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "does not exist"),
        ("explain junk.npy", "not an ONNX model"),
        ("run model.onnx -i absent.npy", "absent.npy"),
        ("run model.onnx -i junk.npy", "not a complete .npy or .npz"),
        ("run model.onnx -i pickled.npy", "without pickled objects"),
        ("run model.onnx -i doubles.npy", "specify which of ['x', 'z']"),
        ("run model.onnx -i x=doubles.npy", "expects float32[n] but got float64[2]"),
        ("run model.onnx -i x=doubles.npy -i x=doubles.npy", "given twice"),
        ("run model.onnx --dim m=3", "no dimension 'm'; its dimensions: ['n']"),
        ("run model.onnx --dim n=-1", "not NAME=SIZE"),
        ("run model.onnx --dim n=99999999999999999999999", "cannot generate 'x'"),
        ("run model.onnx -o out.txt", "must end in .npz"),
        ("run model.onnx -o absent/out.npz", "absent/out.npz"),
        ("run model.onnx --threads -1", "--threads"),
        ("ops --provider abacus", "choose from"),
        ("run model.onnx --value nothing", "no value 'nothing'"),
        ("run hf://org/model.onnx", "hf://ORG/REPO"),
        ("run hf://org/repo/../model.onnx", "hf://ORG/REPO"),
        ("explain model.onnx --html model.onnx", "also an input"),
        ("explain model.onnx --html notes.txt", "must end in .html"),
        ("profile model.onnx --trace x.npy", "must end in .json"),
        ("profile model.onnx --runs 0", "--runs"),
        ("compare model.onnx --use abacus", "numpy, onnxruntime"),
        ("compare model.onnx --use cpu:int3", "precision is one of"),
        ("compare model.onnx --against onnxruntime:float16", "no precision"),
        ("ops --model junk.npy", "not an ONNX model"),
        ("dance", "No such command"),
    ],
)
def test_error_is_one_line(cli, line, message):
    Path("junk.npy").write_text("junk")
    np.save("doubles.npy", np.zeros(2))
    np.save("pickled.npy", np.array([{}]))
    assert message in cli(line, TWO_INPUTS, fails=True)


def test_names_from_model_are_escaped(cli):
    name, escaped = "[bold]:smile:[/x]\x1b[2J\n", r"[bold]:smile:[/x]\x1b[2J\n"
    model = parse_model(CHAIN)
    model.graph.node[2].name = model.graph.node[2].output[0] = model.graph.output[0].name = name
    assert escaped in cli("run model.onnx", model)
    assert escaped in cli("explain model.onnx", model)
    assert escaped in cli("profile model.onnx --runs 1", model)
    assert escaped in cli("compare model.onnx", model)
    model.graph.node[2].op_type = "Mystery"
    assert escaped in cli("run model.onnx", model, fails=True)


@pytest.mark.usefixtures("unavailable_provider")
def test_providers_reports_unavailability_reason(cli):
    rows = cli("providers --json")
    assert {"name": "FakeExecutionProvider", "available": False, "reason": "no card"} in rows
    assert {"name": "CPUExecutionProvider", "available": True, "reason": None} in rows
    assert "no card" in cli("providers")


@pytest.mark.usefixtures("unavailable_provider")
def test_ops_and_explain_need_no_hardware(cli):
    assert [row["op_type"] for row in cli("ops --provider fake --json")] == ["Neg"]
    assert "MatMul" in cli("ops")
    plan = cli("explain model.onnx --provider fake --json")
    assert [region["nodes"] for region in plan["regions"]] == [1, 2]
    assert plan["nodes"][1]["refusals"]["FakeExecutionProvider"] == "not on its list"
    assert "FakeExecutionProvider: not on its list" in cli("explain model.onnx --provider fake")


def test_explain_accepts_dim_sizes(cli):
    model = "(float[n] x) => (int64[1] y) { y = Shape(x) }"
    assert cli("explain model.onnx --json", model)["nodes"][0]["status"] == "placed"
    assert cli("explain model.onnx --dim n=3 --json", model)["nodes"][0]["status"] == "folded"


def test_python_m_runs_command(tmp_path):
    command = [sys.executable, "-m", "partita_tools", "run", tmp_path / "absent.onnx"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr.startswith("partita: error: model file")


def test_bench_times_baselines_and_checks_outputs(cli):
    report = cli("bench model.onnx --dim n=7 --provider cpu --threads 1 --seconds 0.01 --json")
    partita_result, onnxruntime, *_ = report["runtimes"]
    assert (partita_result["runtime"], onnxruntime["runtime"]) == ("partita", "onnxruntime")
    assert min(partita_result["startup_seconds"], partita_result["latency_seconds"], onnxruntime["ratio"]) > 0
    assert report["outputs_agree"] is True


def test_bench_fails_if_the_outputs_differ(cli, capsys):
    onnx.save(parse_model("(float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"), "noise.onnx")
    assert main(["bench", "noise.onnx", "--seconds", "0.01"]) == 1
    out, err = capsys.readouterr()
    assert "onnxruntime" in out and "the outputs differ" in err


def test_bench_reports_a_wrong_input_in_one_line(cli):
    np.save("x.npy", np.zeros((2, 2), np.int8))
    assert "expects float32" in cli("bench model.onnx -i x.npy", fails=True)
