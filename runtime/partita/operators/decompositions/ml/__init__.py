"""The operators of ai.onnx.ml that work on tensors."""
