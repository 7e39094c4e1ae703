"""QDQ fusion: multiply the 8-bit inputs of two DequantizeLinear nodes, and apply the scales to the int32 result.

This computes the same result with fewer roundings. Each function returns None if the pattern does not match.
"""

import numpy as np

from partita.ir.dtypes import FLOAT32
from partita.operators.geometry.windows import Window
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import make_cast
from partita_compiler.ir.tensors import Quantized, Tensor, Weight
from partita_compiler.lowering.common import map_elements
from partita_compiler.lowering.int8 import contractions

_MAX_REDUCTION_SIZE = 2**31 // 255**2  # A longer reduction could overflow int32.


def fuse_qdq_matmul(a: Tensor, b: Tensor, operand_dtype: np.dtype | None, transposes_b: bool = False) -> Tensor | None:
    if not (
        operand_dtype
        and a.rank >= b.rank == 2
        and (operands := _match_quantized_operands(a, b, 0 if transposes_b else 1))
    ):
        return None
    x, (quantized_values, scale, zero_point) = operands
    matrix = tensors.make_weight(quantized_values.T if transposes_b else quantized_values)
    sums = contractions.build_int8_matmul(
        x.quantized_values, matrix, x.zero_point, tensors.make_weight(zero_point), operand_dtype
    )
    return _apply_scales(sums, x.scale, scale)


def fuse_qdq_convolution(
    image: Tensor, w: Tensor, operand_dtype: np.dtype | None, windows: list[Window], group: int
) -> Tensor | None:
    if not (
        operand_dtype
        and contractions.supports_int8_convolution(w, group)
        and (operands := _match_quantized_operands(image, w, 0))
    ):
        return None
    x, (quantized_values, scale, zero_point) = operands
    sums = contractions.build_int8_convolution(
        x.quantized_values,
        tensors.make_weight(quantized_values),
        x.zero_point,
        tensors.make_weight(zero_point),
        operand_dtype,
        windows,
        group,
    )
    return _apply_scales(sums, x.scale, scale.reshape(-1, *[1] * len(windows)))


def _match_quantized_operands(x: Tensor, w: Tensor, column_axis: int) -> tuple[Quantized, list[np.ndarray]] | None:
    """Match `x` quantized per tensor, and a constant `w` quantized per tensor or along `column_axis`."""
    if not (x.quantized and w.quantized) or x.quantized.axis is not None:
        return None
    parts, axis = ((w.quantized.quantized_values, w.quantized.scale, w.quantized.zero_point), w.quantized.axis)
    arrays = [p.source.array for p in parts if isinstance(p.source, Weight)]
    if len(arrays) < len(parts) or axis not in (None, column_axis) or 0 in w.shape:
        return None
    reduction_size = arrays[0].size // arrays[0].shape[column_axis]
    return (x.quantized, arrays) if reduction_size <= _MAX_REDUCTION_SIZE else None


def _apply_scales(sums: Tensor, x_scale: Tensor, w_scale: np.ndarray) -> Tensor:
    scales = x_scale, tensors.make_weight(w_scale)
    return map_elements(lambda accumulator, a, b: make_cast(accumulator, FLOAT32) * (a * b), sums, *scales)
