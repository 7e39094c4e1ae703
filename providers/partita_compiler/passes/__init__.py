"""Transformations of the tensor graph and of the kernel IR."""
