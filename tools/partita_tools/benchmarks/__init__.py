"""Benchmarks against onnxruntime, each run with `python -m`."""
