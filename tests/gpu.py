"""Run every check that needs a GPU, and print a summary: `python -m tests.gpu`.

It needs the `cuda` and `dev` extras, PyTorch, transformers, onnxscript and compute-sanitizer.
Arguments are passed to the benchmark.
"""

import os
import re
import subprocess
import sys

from partita_cuda.driver import detection

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TEST_DIRECTORY = "tests/providers/cuda"
# Each kernel template, and both libraries, at sizes that straddle the tiles.
SANITIZED_TESTS = [
    f"{TEST_DIRECTORY}/test_kernels.py",
    f"{TEST_DIRECTORY}/test_models.py",
    "-k",
    "hardware and not random and not precisions",
]


def build_sanitizer_command(tool, *options):
    # Libraries probe for features with calls that are meant to fail.
    quiet = ["--error-exitcode=1", "--report-api-errors=no"]
    return ["compute-sanitizer", f"--tool={tool}", *quiet, *options, *PYTEST, *SANITIZED_TESTS]


def main():
    if reason := detection.get_unavailability_reason(0):
        sys.exit(reason)
    workers = str(max((os.cpu_count() or 1) - 6, 1))
    checks = {
        "node suite": [
            *PYTEST,
            "-n",
            workers,
            f"{TEST_DIRECTORY}/test_node_suite.py",
            "-k",
            "hardware",
        ],
        "provider tests": [
            *PYTEST,
            "--full",
            "-n",
            "3",
            TEST_DIRECTORY,
            "-k",
            "(hardware or interop) and not all_on",
        ],
        "memcheck": build_sanitizer_command("memcheck"),
        "racecheck": build_sanitizer_command("racecheck", "--kernel-name=kne=partita_kernel"),
    }
    processes = {
        name: subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for name, command in checks.items()
    }
    rows = []
    for name, process in processes.items():
        output = process.communicate()[0]
        if process.returncode:
            print(output[-6000:], flush=True)
        summary = "; ".join(re.findall(r"^\d+ \w+.* in [\d.]+s|\w+ SUMMARY.*", output, re.MULTILINE))
        rows.append(f"{name:16}{'FAILED' if process.returncode else 'ok':8}{summary}")
    print("\n".join(rows), flush=True)
    benchmark = subprocess.run([sys.executable, "-m", "partita_tools.benchmarks.cuda", *sys.argv[1:]])
    sys.exit(bool(benchmark.returncode or any(process.returncode for process in processes.values())))


if __name__ == "__main__":
    main()
