"""The private modules of onnxruntime that its clients import."""

from partita.capi import build_and_package_info, onnxruntime_pybind11_state

__all__ = ["build_and_package_info", "onnxruntime_pybind11_state"]
