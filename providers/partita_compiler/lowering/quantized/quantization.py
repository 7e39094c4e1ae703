"""Linear quantization, with the same rounding as the NumPy tier."""

from collections.abc import Callable

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Shape, ceil_divide, guard_equal, multiply_dims
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Scalar, apply_function, make_branch, make_cast, make_literal, make_select
from partita_compiler.ir.tensors import Indices, Tensor, compute_tensor, make_reduction, make_weight, replace_indices
from partita_compiler.lowering.common import map_elements
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import check_shape
from partita_compiler.passes.layout_assignment import predict_innermost_axes

_UINT8 = np.dtype(np.uint8)


def _broadcast_parameter(
    parameter: Tensor | None, shape: Shape, axis: int, block_size: int
) -> Callable[[Indices], Scalar]:
    """Return a function that loads a per-tensor, per-axis or per-block scale or zero point as float32."""
    if block_size < 0:
        raise ValueError(f"block_size is {block_size}; expected 0 or more")
    if parameter is None:
        return lambda _: make_literal(0, dtypes.FLOAT32)
    if parameter.rank <= 1 and guard_equal(parameter.size, 1):
        return lambda _: make_cast(parameter.load_scalar(), dtypes.FLOAT32)
    axis = shape_ops.normalize_axis(axis, len(shape))
    expected = [shape[axis]]
    if block_size:
        expected = replace_indices(shape, [axis], [ceil_divide(shape[axis], block_size)])
    check_shape("the scale or zero point", parameter, *expected)

    def load_element(i: Indices) -> Scalar:
        indices = replace_indices(i, [axis], [i[axis] // block_size]) if block_size else [i[axis]]
        return make_cast(parameter[indices], dtypes.FLOAT32)

    return load_element


def _reshape_to_scalar(x: Tensor) -> Tensor:
    """Reshape `x` to rank 0. A weight remains a weight."""
    return (
        make_weight(x.source.array.reshape(()))
        if isinstance(x.source, tensors.Weight)
        else tensors.reshape_tensor(x, ())
    )


def quantize_scalar(x: Scalar, scale: Scalar, zero_point: Scalar | float, dtype: np.dtype) -> Scalar:
    rounded, limits = apply_function("round", x / scale) + zero_point, np.iinfo(dtype)
    clamped_low = make_select(rounded > limits.min, rounded, limits.min)  # NaN maps to the minimum.
    return make_cast(make_select(clamped_low < limits.max, clamped_low, limits.max), dtype)


def _has_float32_precision(node: Node) -> bool:
    precision = node.attributes.get("precision")
    if precision:
        return precision == dtypes.to_onnx(dtypes.FLOAT32)
    return node.reads[1].dtype != dtypes.INT32


@lowering("QuantizeLinear", since=10, predicate=_has_float32_precision, limits="float32 precision")
def quantize_linear(
    out: ValueInfo,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    dtype = np.dtype(out.dtype)
    if output_dtype and dtypes.from_onnx(output_dtype) != dtype:
        raise ValueError(f"output_dtype is {dtypes.from_onnx(output_dtype)}; expected the zero point's dtype, {dtype}")
    load_scale, load_zero_point = (_broadcast_parameter(p, x.shape, axis, block_size) for p in (scale, zero_point))
    x = tensors.cast_tensor(x, dtypes.FLOAT32)
    return compute_tensor(x.shape, lambda i: quantize_scalar(x[i], load_scale(i), load_zero_point(i), dtype))


@lowering("DequantizeLinear", since=10)
def dequantize_linear(
    out: ValueInfo,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    load_scale, load_zero_point = (_broadcast_parameter(p, x.shape, axis, block_size) for p in (scale, zero_point))
    result = compute_tensor(x.shape, lambda i: (make_cast(x[i], dtypes.FLOAT32) - load_zero_point(i)) * load_scale(i))
    if x.dtype.itemsize == 1 and not block_size:
        zero_point = zero_point or make_weight(np.zeros((), x.dtype))
        if guard_equal(scale.size, 1) and guard_equal(zero_point.size, 1):
            result.quantized = tensors.Quantized(x, _reshape_to_scalar(scale), _reshape_to_scalar(zero_point), None)
        else:
            result.quantized = tensors.Quantized(x, scale, zero_point, shape_ops.normalize_axis(axis, x.rank))
    return result


def _compute_value_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return min(0, min(x)) and max(0, max(x)), ignoring NaN, with all axes of size 1.

    One kernel computes both per row, so that rows are processed in parallel and memory is read once.
    """
    # An image row includes both the width and the channel axis, so that it is long in either layout.
    reduced_axes = sorted({*predict_innermost_axes(x), *([1, x.rank - 1] if x.rank > 3 else [])})
    sizes = tuple(x.shape[axis] for axis in reduced_axes)
    outer_shape = tuple(replace_indices(x.shape, reduced_axes, [1] * len(reduced_axes)))

    def reduce_row(i: Indices) -> Scalar:
        def load_element(k: Indices) -> Scalar:
            return x[replace_indices(tensors.delinearize_index(i[0], outer_shape), reduced_axes, k)]

        low = make_reduction("min", sizes, lambda k: make_select(load_element(k) < 0, load_element(k), 0))
        high = make_reduction("max", sizes, lambda k: make_select(load_element(k) > 0, load_element(k), 0))
        return make_branch(-i[-1], low, high)

    row_count = multiply_dims(outer_shape)
    pairs = compute_tensor((row_count, 2), reduce_row)
    pairs.order = (0, 1)

    def reduce_rows(function: str, column: int) -> Tensor:
        return compute_tensor(
            (1,) * x.rank, lambda _: make_reduction(function, (row_count,), lambda k: pairs[[*k, column]])
        )

    return reduce_rows("min", 0), reduce_rows("max", 1)


@lowering("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(out: ValueInfo, x: Tensor) -> list[Tensor]:
    low, high = _compute_value_range(x)
    scale = map_elements(lambda a, b: make_select(b > a, (b - a) / 255, 1), low, high)
    zero_point = map_elements(lambda a, step: quantize_scalar(-a, step, 0, _UINT8), low, scale)
    zero = tensors.cast_tensor(zero_point, dtypes.FLOAT32)
    return [map_elements(lambda v, s, z: quantize_scalar(v, s, z, _UINT8), x, scale, zero), scale, zero_point]
