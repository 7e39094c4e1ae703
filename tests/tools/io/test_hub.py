"""Models named by `hf://`."""

import shutil
from pathlib import Path

import huggingface_hub
import onnx
import pytest

from tests.support.graphs import GraphBuilder


@pytest.fixture
def requests(monkeypatch, tmp_path):
    """Replace the hub with a directory, and return the list of downloads."""
    g = GraphBuilder()
    model = g.build_model(g.MatMul(g.add_input("x", [1, 64]), g.add_weight(64, 80)))
    (tmp_path / "hub" / "onnx").mkdir(parents=True)
    onnx.save(model, tmp_path / "hub/onnx/m.onnx", save_as_external_data=True, location="m.data")
    downloads = []

    def download_file(repo, name, revision):
        downloads.append((repo, name, revision))
        target = tmp_path / "downloads" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(Path(tmp_path, "hub", name), target)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return downloads


def test_external_data_is_downloaded_with_model(cli, requests):
    assert cli("run hf://org/repo@v2/onnx/m.onnx --json")["outputs"][0]["shape"] == [1, 80]
    assert requests == [("org/repo", "onnx/m.onnx", "v2"), ("org/repo", "onnx/m.data", "v2")]
    assert "MatMul" in cli("ops --model hf://org/repo/onnx/m.onnx")


@pytest.mark.usefixtures("requests")
def test_download_error_is_one_line(cli):
    message = cli("explain hf://org/repo/absent.onnx", fails=True)
    assert "cannot download 'absent.onnx' from org/repo" in message


@pytest.mark.full
def test_minilm_from_the_hub_agrees_with_onnxruntime(cli):
    model = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    report = cli(f"compare {model} --dim sequence_length=16 --against onnxruntime --json")
    assert report["first_divergence"] is None and len(report["values"]) > 400
