"""Lowerings of quantization and quantized operators."""
