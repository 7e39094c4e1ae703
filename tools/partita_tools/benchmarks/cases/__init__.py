"""A one-node model for each standard operator, or the reason for its exclusion."""

from partita.utils.packages import import_submodules
from partita_tools.benchmarks.cases.registry import CASES, SIZES, Case, Size

import_submodules(__name__)

_NOT_IN_ONNXRUNTIME = """
    CausalConvWithState DequantizePacked Expm1 GeGLU GroupedMatMul ImageDecoder LinearAttention
    Log1p LogCumSumExp Pack SwiGLU Unpack
"""
WITHOUT_CASE = {
    "Constant": "it is folded when the model is loaded",
    **dict.fromkeys(_NOT_IN_ONNXRUNTIME.split(), "onnxruntime does not run it"),
}

__all__ = ["CASES", "SIZES", "WITHOUT_CASE", "Case", "Size"]
