"""Model files, input and output arrays, onnxruntime sessions, and the console."""
