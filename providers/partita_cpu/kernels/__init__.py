"""Generators of kernels, by operator family."""
