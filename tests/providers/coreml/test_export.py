"""`partita export`."""

import json

import numpy as np
import onnx
import pytest

from partita_tools.cli import main
from tests.support.coreml.mil_evaluator import PackageEvaluator
from tests.support.models import CHAIN, make_floats, parse_model


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_export(text, *arguments, output="out.mlpackage"):
        onnx.save(parse_model(text), "model.onnx")
        status = main(["export", "model.onnx", "--to", "coreml", "-o", output, *arguments])
        return status, *capsys.readouterr()

    return run_export


def list_files(directory):
    return sorted(path.name for path in directory.iterdir())


def test_export_saves_package_without_stderr_output(export, tmp_path):
    status, out, err = export(CHAIN, "--dim", "n=2")
    assert (status, err) == (0, "") and "Saved out.mlpackage" in out
    assert PackageEvaluator("out.mlpackage").predict({"x": make_floats(-1, 2)})["y"].tolist() == [0, 4]
    assert list_files(tmp_path) == ["model.onnx", "out.mlpackage"]


def test_unbound_dimension_is_reported(export):
    assert "fixed at 1, for lack of --dim: n" in export(CHAIN)[2]


def test_float16_intermediates_are_exported_as_float32(export):
    text = """(float16[2] x) => (float16[2] y) <float16[2] w = {23552, 23552}> {
        s = Mul(x, w)  y = Sqrt(s)
    }"""  # The bits of 256.
    assert export(text)[0] == 0
    assert PackageEvaluator("out.mlpackage").predict({"x": make_floats(256, 1024)})["y"].tolist() == [256, 512]


def test_existing_package_requires_overwrite_flag(export):
    export(CHAIN, "--dim", "n=2")
    status, _, err = export(CHAIN, "--dim", "n=3")
    assert status == 1 and "--overwrite" in err
    assert PackageEvaluator("out.mlpackage").main.inputs["x"].shape == (2,)
    assert export(CHAIN, "--dim", "n=3", "--overwrite", "--precision", "float16")[0] == 0
    assert PackageEvaluator("out.mlpackage").main.inputs["x"].shape == (3,)


def test_non_package_directory_is_never_replaced(export, tmp_path):
    (tmp_path / "out.mlpackage").mkdir()
    (tmp_path / "out.mlpackage" / "notes.txt").touch()
    assert "directory without a Core ML package" in export(CHAIN, "--overwrite")[2]
    assert list_files(tmp_path / "out.mlpackage") == ["notes.txt"]
    assert "ends in .mlpackage" in export(CHAIN, output="out")[2]


def test_error_lists_every_unsupported_node(export, tmp_path):
    status, _, err = export(
        """(float[4] x, int64[2] shape) => (y) {
            [curve] a = Asinh(x)
            [fine] b = Relu(a)
            [fold] y = Reshape(b, shape)
        }"""
    )
    assert status == 1 and "fine" not in err
    assert "Asinh 'curve': no op builder" in err
    assert "Reshape 'fold': the input 'shape' would have to be a constant" in err
    assert list_files(tmp_path) == ["model.onnx"]


def test_names_are_rewritten_and_reported(export):
    text = """(int64 "0.in", int64[1] state) => (int64[1] "a/b", int64[1] "a:b", int64[1] state) {
        "a/b" = Sub("0.in", state)
        "a:b" = Identity("a/b")
    }"""
    features = json.loads(export(text, "--json")[1])["features"]
    assert [feature["onnx_name"] for feature in features] == ["0.in", "state", "a/b", "a:b", "state"]
    names = [feature["name"] for feature in features]
    feeds = {names[0]: np.int32([5]), names[1]: np.int32([2])}
    results = PackageEvaluator("out.mlpackage").predict(feeds)
    assert [results[name].item() for name in names[2:]] == [3, 3, 2]
