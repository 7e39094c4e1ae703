"""The `partita` command and the benchmarks."""
