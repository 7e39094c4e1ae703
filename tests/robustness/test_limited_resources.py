"""Behavior with limited file descriptors, a full disk, or no home directory."""

import errno
import gc
import io
import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest

import partita
from partita.loading import private_storage
from partita.utils import paths
from tests.support.cpu.compiled import assert_all_compiled
from tests.support.graphs import GraphBuilder
from tests.support.nodes import NUMPY_TIER, assert_outputs_match

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc and POSIX limits")
CPU = ["CPUExecutionProvider"]


def save_sum_model(directory, tensor_count, length, is_external=True):
    """Save a model that adds `tensor_count` weights to its input. Return its path, feeds and expected outputs."""
    g, path = GraphBuilder(), directory / "model.onnx"
    result, x = g.add_input("x", [length]), np.zeros(length, np.float32)
    weights = [g.rng.integers(100, size=length).astype(np.float32) for _ in range(tensor_count)]
    for weight in weights:
        result = g.Add(result, weight)
    onnx.save(g.build_model(result), path, save_as_external_data=is_external, all_tensors_to_one_file=False)
    return path, {"x": x}, [sum(weights)]


@pytest.mark.parametrize("length", [512, 20_001])
def test_external_data_uses_bounded_file_descriptors(length, tmp_path):
    path, feeds, expected = save_sum_model(tmp_path, 200, length)
    gc.collect()
    initial_count = len(os.listdir("/proc/self/fd"))
    session = partita.InferenceSession(path, providers=NUMPY_TIER)
    assert len(os.listdir("/proc/self/fd")) - initial_count <= 6
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert_outputs_match(session.run(None, feeds), expected, 0)


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("free_bytes", [0, 4096, 77_824, 80_004, 159_744, 1 << 20])
def test_weights_stay_in_memory_on_enospc(free_bytes, is_external, tmp_path, monkeypatch):
    class NearlyFullFile(io.FileIO):
        def write(self, data):
            if (remaining_bytes := free_bytes - self.tell()) <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[:remaining_bytes])

    path, feeds, expected = save_sum_model(tmp_path, 3, 20_001, is_external)
    monkeypatch.setattr(private_storage, "create_private_file", lambda: NearlyFullFile(tmp_path / "copy", "w+"))
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    assert_outputs_match(partita.InferenceSession(path, providers=NUMPY_TIER).run(None, feeds), expected, 0)
    assert (tmp_path / "copy").exists()


FULL_DISK_SCRIPT = """
import gc, os, pathlib, subprocess, sys
import numpy as np, partita

directory = pathlib.Path(os.environ["PARTITA_CACHE_DIR"])
subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=1m,mode=700", "none", directory])
options = partita.SessionOptions(allow_fallback=False)
for free_kib in 0, 4, 76, 80, 156, 160, 236:
    gc.collect()
    (directory / "filler").write_bytes(b"")
    status = os.statvfs(directory)
    (directory / "filler").write_bytes(bytes(status.f_bavail * status.f_frsize - free_kib * 1024))
    session = partita.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
    print(session.run(None, {"x": np.zeros(20_001, np.float32)})[0].sum(dtype=np.int64))
    del session
"""


@pytest.mark.parametrize("is_external", [False, True])
def test_session_runs_on_full_file_system(is_external, tmp_path):
    (cache_directory := tmp_path / "cache").mkdir()
    probe = f"unshare -rm mount -t tmpfs none '{cache_directory}'"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("this system allows no private mount")
    path, _, [expected] = save_sum_model(tmp_path, 3, 20_001, is_external)
    output = subprocess.check_output(
        ["unshare", "-rm", sys.executable, "-c", FULL_DISK_SCRIPT, path],
        env={**os.environ, "PARTITA_CACHE_DIR": str(cache_directory)},
    )
    assert list(map(int, output.split())) == [expected.sum(dtype=np.int64)] * 7


@pytest.fixture
def remove_home(monkeypatch, tmp_path):
    def raise_key_error(uid):
        raise KeyError(f"getpwuid(): uid not found: {uid}")

    for name in "HOME", "XDG_CACHE_HOME", "PARTITA_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", raise_key_error)
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_temporary_directory", [False, True])
def test_compilation_works_without_home_directory(has_temporary_directory, remove_home, tmp_path, monkeypatch):
    path, feeds, expected = save_sum_model(tmp_path, 2, 20_003 + has_temporary_directory)
    files = set(tmp_path.iterdir())
    if not has_temporary_directory:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    session = partita.InferenceSession(path, providers=CPU)
    assert_outputs_match(session.run(None, feeds), expected, 0)
    assert_all_compiled(session)
    assert paths.get_cache_root() is None and set(tmp_path.iterdir()) == files


def test_unexpanded_tilde_disables_cache(remove_home, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: f"~/.cache/{name}")
    assert paths.get_cache_root() is None


def test_cache_command_works_without_home_directory(remove_home, capsys):
    from partita_tools.cli.commands.cache import manage_cache

    manage_cache(clear=True)
    assert "There is no cache" in capsys.readouterr().out
    manage_cache(as_json=True)
    assert json.loads(capsys.readouterr().out)["folder"] is None
