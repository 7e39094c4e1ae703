"""Providers from other packages: installation, conformance checks, and import failures."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from partita.provider import Declined
from partita.testing import check_provider
from tests.support.fake_providers import make_fake_provider
from tests.support.models import parse_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "scipy_provider"
SCIPY, CPU = "SciPyExecutionProvider", "CPUExecutionProvider"


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Install the example in a directory, next to a plug-in that cannot be imported."""
    directory = tmp_path_factory.mktemp("site")
    # Building leaves files beside the source.
    source = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("build") / "source")
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
    install = sys.executable, "-m", "pip", "install", "-q", *offline, "--target", directory, source
    subprocess.run(install, check=True)
    (directory / "broken.py").write_text("raise OSError('no driver')")
    (record := directory / "broken-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[partita.providers]\nBroken = broken:Provider\n")
    onnx.save(parse_model("(float[2] x) => (y) { a = Erf(x) y = Neg(a) }"), directory / "model.onnx")
    return directory


def run_command(site, line):
    """Return the command's JSON output. The broken plug-in must cause exactly one warning."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))
    process = subprocess.run(
        [sys.executable, "-m", "partita_tools", *line.split(), "--json"],
        cwd=site,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    [warning] = process.stderr.splitlines()
    assert "plug-in for Broken is skipped" in warning and "OSError: no driver" in warning
    return json.loads(process.stdout)


def test_installed_provider_is_listed(site_directory):
    available = {row["name"]: row["available"] for row in run_command(site_directory, "providers")}
    assert (available[SCIPY], available[CPU], available["Broken"]) == (True, True, False)
    listed = [row["op_type"] for row in run_command(site_directory, "ops") if row["provider"] == SCIPY]
    assert listed == ["Erf", "Sigmoid"]


def test_installed_provider_takes_its_nodes_by_priority(site_directory):
    first = run_command(site_directory, "run model.onnx")
    last = run_command(site_directory, "run model.onnx --provider cpu --provider scipy")
    assert first["placement"] == {SCIPY: 1, f"{CPU}.compiled": 1}
    assert last["placement"] == {f"{CPU}.compiled": 2}
    assert first["outputs"][0]["first"] == pytest.approx(last["outputs"][0]["first"])


def test_example_passes_the_check():
    provider = runpy.run_path(EXAMPLE / "partita_scipy.py")["SciPyProvider"]
    report = check_provider(provider, "test_(erf|sigmoid|abs)")
    assert report.ok, report
    assert {"test_erf", "test_sigmoid"} <= set(report.passed)
    assert "test_abs" in report.refused


def make_raising_provider(error):
    def on_run(self, region, arrays):
        raise error

    return make_fake_provider(on_run=on_run)


@pytest.mark.parametrize(
    ("provider", "outcome"),
    [
        (make_fake_provider(compile=lambda self, region: list), "wrong"),
        (make_raising_provider(RuntimeError("oops")), "crashed"),
        (make_raising_provider(Declined("too large")), "refused"),
        (make_fake_provider(supported_paths=set()), "refused"),
    ],
)
def test_check_provider_detects_failure_despite_fallback(provider, outcome):
    report = check_provider(provider, "^test_neg$")
    assert not report.ok
    assert list(getattr(report, outcome)) == ["test_neg"]
    assert f"1 {outcome}" in str(report)
