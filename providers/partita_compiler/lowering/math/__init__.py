"""Lowerings of arithmetic, reduction and matmul operators."""
