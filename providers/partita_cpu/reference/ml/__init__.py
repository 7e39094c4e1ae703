"""Kernels for ai.onnx.ml: the operators on maps, and the primitives that its decompositions use."""
