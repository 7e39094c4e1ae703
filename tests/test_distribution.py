"""The distributed package: installation from a wheel or from git, and the examples in the docs."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import onnx
import pytest

import partita
from tests.support.models import CHAIN, make_floats, parse_model

ROOT = Path(__file__).parents[1]


def run_command(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def read_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.full
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_package_runs_outside_checkout(route, tmp_path):
    if route == "wheel":
        # Building leaves metadata beside the source, which would shadow the installed package's.
        source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*"))
        run_command(sys.executable, "-m", "build", "--outdir", tmp_path, source, cwd=tmp_path)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    venv_directory = tmp_path / "venv"
    venv.create(venv_directory, with_pip=True)
    scripts = Path(sysconfig.get_path("scripts", "venv", {"base": venv_directory}))
    run_command(scripts / "pip", "install", "--no-compile", package, cwd=tmp_path)

    onnx.save(parse_model(CHAIN), tmp_path / "model.onnx")
    command = scripts / "partita", "run", "model.onnx", "--dim", "n=5", "--json"
    report = json.loads(run_command(*command, cwd=tmp_path))
    assert report["outputs"][0]["shape"] == [5]
    assert report["placement"] == {"CPUExecutionProvider.compiled": 3}
    run_command(scripts / "partita", "explain", "model.onnx", "--html", "page.html", cwd=tmp_path)
    assert "dagre.layout" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_quickstart_runs(tmp_path):
    text = run_command(sys.executable, ROOT / "examples" / "quickstart.py", cwd=tmp_path)
    assert float(re.search(r"unseen digits: ([\d.]+)%", text)[1]) > 95
    assert text.count("CPUExecutionProvider") == 4


@pytest.mark.full
def test_readme_runs_minilm(tmp_path):
    *_, code = read_python_blocks("README.md")
    assert run_command(sys.executable, "-c", code, cwd=tmp_path).startswith("(1, 4, 384)\n")


@pytest.mark.full
def test_embeddings_example_ranks_related_sentence_first(tmp_path):
    text = run_command(sys.executable, ROOT / "examples" / "embeddings.py", cwd=tmp_path)
    assert "speeds up inference" in text.splitlines()[1]


@pytest.mark.filterwarnings("ignore::partita.FallbackWarning")
def test_readme_usage_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse_model(CHAIN), "model.onnx")
    names = {"x": make_floats(2)}
    exec("\n".join(read_python_blocks("README.md")[:-1]), names)
    assert names["outputs"] == [4]
    assert "CoreMLExecutionProvider ['Abs'" in capsys.readouterr().out


def test_api_page_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse_model(CHAIN), "model.onnx")
    names = {"partita": partita, "x": make_floats(2)}
    for code in read_python_blocks("docs/api.md"):
        exec(code, names)
    assert names["outputs"] == [names["y"]] == [4]


@pytest.mark.parametrize("page", ["docs/extending.md", "docs/sparse.md"])
def test_doc_examples_pass_their_assertions(page):
    code = "\n".join(read_python_blocks(page))
    assert "\nassert " in code
    exec(code, {})


def test_docs_match_example_provider_source():
    source = (ROOT / "examples" / "scipy_provider" / "partita_scipy.py").read_text()
    assert source in read_python_blocks("docs/extending.md")
