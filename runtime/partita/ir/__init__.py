"""The graph IR: nodes, values, dtypes and symbolic shapes. It does not import onnx."""
