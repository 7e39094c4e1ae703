"""Kernels for control flow."""
