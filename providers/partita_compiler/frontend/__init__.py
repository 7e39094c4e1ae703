"""Trace a region of ONNX nodes into a tensor graph, under guards on its input sizes."""
