"""Kernels for recurrent networks."""
