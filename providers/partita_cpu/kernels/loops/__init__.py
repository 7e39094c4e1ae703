"""Kernels for loop nests and scatters."""
