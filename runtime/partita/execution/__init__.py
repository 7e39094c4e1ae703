"""Run-time support that providers may import: executor, transfers, cancellation and profiling."""
