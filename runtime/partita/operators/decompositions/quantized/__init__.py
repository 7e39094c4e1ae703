"""Decompositions of the operators on quantized tensors."""
