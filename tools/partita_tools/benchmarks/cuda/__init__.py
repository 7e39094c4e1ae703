"""GPU latency compared with PyTorch: `python -m partita_tools.benchmarks.cuda`."""
