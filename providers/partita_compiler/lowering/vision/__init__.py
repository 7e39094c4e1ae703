"""Lowerings of image resampling operators."""
