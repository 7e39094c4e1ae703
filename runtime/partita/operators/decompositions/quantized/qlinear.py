"""QLinearMatMul and QLinearConv: an exact integer matmul or convolution, then one requantization."""

from typing import Any

import numpy as np
from onnx import TensorProto

from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder, decomposition


def _to_float(g: Builder, x: Value) -> Value:
    return g.Cast(x, to=TensorProto.FLOAT)


def _align_parameter(g: Builder, parameter: Value, trailing_axes: int) -> Value:
    """Reshape a scalar or vector `parameter` to broadcast along the axis before the last `trailing_axes`."""
    if parameter.shape in ((), (1,)):
        return g.to_scalar(parameter)
    if parameter.info.rank > 1:
        return parameter
    return g.Reshape(parameter, [-1] + [1] * trailing_axes)


def _requantize_sums(
    g: Builder, sums: Value, a_scale: Value, b_scale: Value, y_scale: Value, y_zero_point: Value
) -> Value:
    # The scales are combined first, as in onnxruntime; another order rounds some ties differently.
    factor = g.Div(g.Mul(_to_float(g, a_scale), _to_float(g, b_scale)), _to_float(g, y_scale))
    return g.QuantizeLinear(g.Mul(_to_float(g, sums), factor), np.float32(1), y_zero_point)


@decomposition("QLinearMatMul", since=10)
def qlinear_matmul(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    if any(x.dtype is not None and x.dtype.name.startswith("float8") for x in (a, b)):
        sums = g.MatMul(
            g.Sub(_to_float(g, a), _to_float(g, _align_parameter(g, a_zero_point, 1))),
            g.Sub(_to_float(g, b), _to_float(g, _align_parameter(g, b_zero_point, 0))),
        )
    else:
        sums = g.MatMulInteger(a, b, a_zero_point, b_zero_point)
    scales = _align_parameter(g, a_scale, 1), _align_parameter(g, b_scale, 0), _align_parameter(g, y_scale, 0)
    return _requantize_sums(g, sums, *scales, y_zero_point)


@decomposition("QLinearConv", since=10)
def qlinear_conv(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    spatial_axes = (x if w.shape is None else w).info.rank - 2
    sums = g.ConvInteger(x, w, x_zero_point, w_zero_point, **attributes)
    if bias is not None:
        sums = g.Add(sums, _align_parameter(g, bias, spatial_axes))
    x_scale, w_scale, y_scale = (_align_parameter(g, scale, spatial_axes) for scale in (x_scale, w_scale, y_scale))
    return _requantize_sums(g, sums, x_scale, w_scale, y_scale, y_zero_point)
