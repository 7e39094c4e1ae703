"""Linear quantization and dequantization."""

import ml_dtypes
import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita_cpu.reference.precision import cast_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.tensor.cast import convert_dtype
from partita_cpu.reference.validation import check_at_least, check_shape

_UINT8 = np.dtype(np.uint8)


def _expand_parameter(
    name: str, parameter: np.ndarray, shape: tuple[int, ...], axis: int, block_size: int
) -> np.ndarray:
    """Expand a per-tensor, per-axis or per-block scale or zero point so that it broadcasts to `shape`."""
    check_at_least("block_size", block_size, 0)
    if parameter.size == 1 and parameter.ndim <= 1:
        return parameter.reshape(())
    axis = shape_ops.normalize_axis(axis, len(shape))
    size = shape[axis]
    blocked_shape = (*shape[:axis], -(-size // max(block_size, 1)), *shape[axis + 1 :])
    check_shape(f"the {name}", parameter, *(blocked_shape if block_size else (size,)))
    if not block_size:
        return parameter.reshape(size, *[1] * (len(shape) - axis - 1))
    return parameter.repeat(np.diff(np.arange(0, size, block_size), append=size), axis)


@register_kernel("QuantizeLinear", since=10)
def quantize_linear(
    x: np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> np.ndarray:
    dtype = _UINT8 if zero_point is None else zero_point.dtype
    if output_dtype:
        dtype = dtypes.from_onnx(output_dtype)
        if zero_point is not None and zero_point.dtype != dtype:
            raise ValueError(f"output_dtype is {dtype}; expected the zero point's dtype, {zero_point.dtype}")

    compute_dtype = dtypes.FLOAT64 if scale.dtype == dtypes.INT32 else dtypes.FLOAT32
    compute_dtype = dtypes.from_onnx(precision) if precision else compute_dtype
    divisor = _expand_parameter("scale", convert_dtype(scale, compute_dtype), x.shape, axis, block_size)
    scaled = cast_array(convert_dtype(x, compute_dtype) / divisor, np.promote_types(compute_dtype, dtypes.FLOAT32))

    is_integer = "int" in dtype.name
    if is_integer:
        np.rint(scaled, out=scaled)
    if zero_point is not None:
        offset = convert_dtype(zero_point, scaled.dtype)
        # Subtracting the negated offset preserves the sign of a zero, which adding 0 would lose.
        scaled -= _expand_parameter("zero point", np.asarray(0 - offset), x.shape, axis, block_size)
    if not is_integer:
        return convert_dtype(scaled, dtype, saturate=saturate)
    limits = ml_dtypes.iinfo(dtype)
    np.fmax(scaled, limits.min, out=scaled)  # NaN becomes the lowest value, as in onnxruntime.
    return convert_dtype(np.minimum(scaled, limits.max, out=scaled), dtype)


@register_kernel("DequantizeLinear", since=10)
def dequantize_linear(
    x: np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> np.ndarray:
    result = x.astype(dtypes.FLOAT32)
    if zero_point is not None:
        offset = _expand_parameter("zero point", zero_point.astype(result.dtype), x.shape, axis, block_size)
        result -= offset
    result *= _expand_parameter("scale", scale.astype(result.dtype), x.shape, axis, block_size)
    return cast_array(result, dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype)


@register_kernel("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    low, high = np.fmin.reduce(x, None, initial=0), np.fmax.reduce(x, None, initial=0)
    scale = np.asarray((high - low) / 255 if high > low else 1, dtypes.FLOAT32)
    zero_point = quantize_linear(np.asarray(-low), scale)
    return quantize_linear(x, scale, zero_point), scale, zero_point
