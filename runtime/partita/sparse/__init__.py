"""Sparse tensors: their index layouts, the public class, and exchange with SciPy and ONNX."""
