"""Index arithmetic and attribute parsing, shared by shape rules, lowerings and NumPy kernels."""
