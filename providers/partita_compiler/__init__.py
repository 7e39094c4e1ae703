"""A device-independent compiler from a region of ONNX nodes to a list of fused kernel ops."""
