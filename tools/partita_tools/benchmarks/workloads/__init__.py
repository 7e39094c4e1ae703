"""Whole models compared with onnxruntime and OpenVINO: `python -m partita_tools.benchmarks.workloads`."""
