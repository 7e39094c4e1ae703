"""onnxruntime's operators on 8-bit tensors, in terms of the standard conversions and MatMulInteger."""

from collections.abc import Callable
from typing import Any

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.operators.decompositions.builder import MICROSOFT, Builder, decomposition
from partita.operators.decompositions.validation import check_paired_inputs

FloatFunction = Callable[..., Value]


def _to_scalar(g: Builder, parameter: Value) -> Value:
    """Validate a per-tensor scale or zero point, and reshape it to a scalar."""
    if parameter.info.is_small and parameter.shape not in ((), (1,)):
        raise ValueError(f"expected a single scale or zero point, not {parameter.info}")
    return g.to_scalar(parameter)


def dequantize_tensor(g: Builder, x: Value, scale: Value, zero_point: Value | None) -> Value:
    return g.DequantizeLinear(x, _to_scalar(g, scale), zero_point and _to_scalar(g, zero_point))


def _quantize_tensor(g: Builder, x: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    zero_point = _to_scalar(g, zero_point) if zero_point else g.make_like(0, like)
    return g.QuantizeLinear(x, _to_scalar(g, scale), zero_point)


@decomposition("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(g: Builder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return g.QuantizeLinear(x, scale, zero_point, axis=axis)


@decomposition("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(g: Builder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return g.DequantizeLinear(x, scale, zero_point, axis=axis)


def _register_binary(op_type: str) -> None:
    @decomposition(f"QLinear{op_type}", domain=MICROSOFT)
    def apply_binary(
        g: Builder,
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        operands = dequantize_tensor(g, a, a_scale, a_zero), dequantize_tensor(g, b, b_scale, b_zero)
        return _quantize_tensor(g, getattr(g, op_type)(*operands), y_scale, y_zero, a)


_register_binary("Add")
_register_binary("Mul")


def _register_unary(op_type: str) -> Callable[[FloatFunction], FloatFunction]:
    """Register a function of one float tensor as an operator on a quantized tensor."""

    def register_function(function: FloatFunction) -> FloatFunction:
        @decomposition(op_type, domain=MICROSOFT)
        def apply_unary(
            g: Builder,
            x: Value,
            x_scale: Value,
            x_zero: Value | None,
            y_scale: Value,
            y_zero: Value | None = None,
            **attributes: Any,
        ) -> Value:
            result = function(g, dequantize_tensor(g, x, x_scale, x_zero), **attributes)
            return _quantize_tensor(g, result, y_scale, y_zero, x)

        return function

    return register_function


@_register_unary("QLinearSigmoid")
def sigmoid(g: Builder, x: Value) -> Value:
    return g.Sigmoid(x)


@_register_unary("QLinearLeakyRelu")
def leaky_relu(g: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return g.LeakyRelu(x, alpha=alpha)


@_register_unary("QLinearSoftmax")
def softmax(g: Builder, x: Value, *, opset: int, axis: int = -1) -> Value:
    return g.Softmax(x, axis=axis, opset=opset)


def _apply_pool(g: Builder, pool: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    if not channels_last:
        return pool(x)
    rank = x.info.rank
    result = pool(g.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]))
    return g.Transpose(result, perm=[0, *range(2, rank), 1])


@_register_unary("QLinearGlobalAveragePool")
def global_average_pool(g: Builder, x: Value, *, channels_last: int = 0) -> Value:
    return _apply_pool(g, g.GlobalAveragePool, x, channels_last)


@_register_unary("QLinearAveragePool")
def average_pool(g: Builder, x: Value, *, channels_last: int = 0, **window: Any) -> Value:
    known_names = {"auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides"}
    if unknown_names := window.keys() - known_names:
        raise ValueError(f"unknown attribute {min(unknown_names)!r}; expected one of {sorted(known_names)}")
    return _apply_pool(g, lambda planes: g.AveragePool(planes, **window), x, channels_last)


@decomposition("QLinearConcat", domain=MICROSOFT)
def concat(g: Builder, y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    if not operands or len(operands) % 3:
        raise ValueError(f"there are {len(operands)} operands; expected each tensor with its scale and zero point")
    parts = [dequantize_tensor(g, *operands[i : i + 3]) for i in range(0, len(operands), 3)]
    return _quantize_tensor(g, g.Concat(*parts, axis=axis), y_scale, y_zero, operands[0])


@decomposition("QLinearWhere", domain=MICROSOFT)
def where(
    g: Builder,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    choices = dequantize_tensor(g, a, a_scale, a_zero), dequantize_tensor(g, b, b_scale, b_zero)
    return _quantize_tensor(g, g.Where(condition, *choices), y_scale, y_zero, a)


@decomposition("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    g: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = g.cast_to(g.MatMulInteger(a, b, a_zero and _to_scalar(g, a_zero), b_zero), dtypes.FLOAT32)
    factor = g.Mul(g.widen_float(a_scale), g.widen_float(b_scale))
    return g.cast_like(g.add_optional(g.Mul(sums, factor), bias and g.widen_float(bias)), b_scale)


@decomposition("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    g: Builder, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    quantized, scale, a_zero = g.DynamicQuantizeLinear(a, outputs=3)
    return matmul_integer_to_float(g, quantized, b, scale, b_scale, a_zero, b_zero, bias)


@decomposition("QGemm", domain=MICROSOFT)
def gemm(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Add `c` to the int32 accumulators, then rescale. Without `y_scale` the result is float32."""
    check_paired_inputs(y_scale=y_scale, y_zero_point=y_zero)
    a, b = g.check_shape("A", a, None, None), g.check_shape("B", b, None, None)
    a, b = g.Transpose(a) if transA else a, g.Transpose(b) if transB else b
    sums = g.add_optional(g.MatMulInteger(a, b, _to_scalar(g, a_zero), b_zero), c)
    factor = g.Mul(g.scale_by(_to_scalar(g, a_scale), alpha), b_scale)
    result = g.Mul(g.cast_to(sums, dtypes.FLOAT32), factor)
    return result if y_scale is None else _quantize_tensor(g, result, y_scale, y_zero, a)
