"""Output to terminals and to pipes."""

import os
import subprocess
import sys

import onnx

from partita_tools.cli import main
from tests.support.models import CHAIN, parse_model


def test_progress_goes_only_to_terminal_stderr(tmp_path, capsys, monkeypatch):
    onnx.save(parse_model(CHAIN), model := tmp_path / "model.onnx")
    assert main(["profile", str(model)]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("ms ") and err == "Generated x: [1]\n"

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["profile", str(model)]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("ms ") and "\x1b" not in out
    assert "Loading and compiling" in err and "Timing" in err


def test_broken_pipe_exits_silently():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "partita_tools", "cache"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (1, b"")
