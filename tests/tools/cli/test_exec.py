"""`partita exec`."""

import subprocess
import sys

from partita_tools.cli import main

PROGRAM = """
import subprocess, sys
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
print(__name__, sys.argv[1:], NoSuchFile.__module__, flush=True)
subprocess.run([sys.executable, "-c", "import onnxruntime as o; print(o.OrtValue.__module__)"])
sys.exit(7)
"""


def test_program_and_subprocesses_import_partita(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    partita = [sys.executable, "-c", "from partita_tools.cli import main; exit(main())"]
    command = [*partita, "exec", script, "--help", "--", "-x"]
    process = subprocess.run(command, capture_output=True, text=True)
    expected = ["__main__ ['--help', '--', '-x'] partita.errors", "partita.api.ort_value"]
    assert (process.stdout.splitlines(), process.returncode) == (expected, 7), process.stderr


def test_missing_script_error_names_script(capsys):
    assert main(["exec", "absent.py"]) == 1
    assert "'absent.py' is neither a file" in capsys.readouterr().err
