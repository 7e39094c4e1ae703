"""Kernels for tree ensembles and support vector machines."""
