"""Shape rules of the quantization operators."""

from collections.abc import Sequence
from typing import Any

from partita.ir.dims import Shape, guard_equal
from partita.ir.value_info import ValueInfo
from partita.operators.inference.math.elementwise import copy_input_shape
from partita.operators.inference.registry import register_rule

register_rule("QuantizeLinear", "DequantizeLinear")(copy_input_shape)


@register_rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: ValueInfo) -> list[Shape]:
    return [x.dims, (), ()]


@register_rule("DequantizePacked", since=29)
def dequantize_packed(x: ValueInfo, *, shape: Sequence[int], **_: Any) -> Shape:
    return tuple(shape)


@register_rule("MatMulNBits", domain="com.microsoft", dtypes=[0])
def matmul_n_bits(a: ValueInfo, *_: ValueInfo | None, K: int, N: int, **__: Any) -> Shape:
    if not guard_equal(a.dims[-1], K):
        raise ValueError(f"A has {a.dims[-1]} columns; expected K = {K}")
    return (*a.dims[:-1], N)
