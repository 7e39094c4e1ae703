"""Matmul and convolution of 8-bit values by a constant weight, for back ends with int32-accumulating instructions.

The instructions multiply an int8 weight by an operand of `operand_dtype`. Each operand and its zero point are shifted
to the required dtype, and the zero points are applied after accumulation:

    sum((x - x0) * (w - w0)) = sum(x * w) - x0 * sum(w - w0) - w0 * sum(x)
"""

import numpy as np

from partita.ir.dims import Shape
from partita.ir.dtypes import INT32
from partita.operators.geometry import shape_ops
from partita.operators.geometry.windows import Window
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Scalar, apply_function, make_cast
from partita_compiler.ir.tensors import Indices, Tensor, Weight, compute_tensor, reshape_tensor
from partita_compiler.lowering.common import get_channels_last_order, map_elements
from partita_compiler.lowering.tensor.shape import pad_tensor
from partita_compiler.passes.contractions import INT8_GROUP_SIZE, Factor, make_int8_contraction

_INT8 = np.dtype(np.int8)
_SIGN_BIT = np.uint8(0x80)  # Flipping it adds 128 to an int8, and subtracts 128 from a uint8.


def _shift_to_dtype(x: Tensor, dtype: np.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    if isinstance(x.source, Weight):
        return tensors.make_weight(np.asarray(x.source.array.view(np.uint8) ^ _SIGN_BIT).view(dtype))
    return map_elements(lambda value: apply_function("xor", make_cast(value, dtype), _SIGN_BIT.view(dtype)), x)


def _get_int8_array(weight: Tensor) -> np.ndarray:
    source = _shift_to_dtype(weight, _INT8).source
    assert isinstance(source, Weight)
    return source.array


def _pad_reduction_axis(x: Tensor, w: np.ndarray, x_axis: int, w_axis: int) -> tuple[Tensor, Tensor]:
    """Zero-pad the reduction axis of both operands to a multiple of INT8_GROUP_SIZE."""
    if padding := -w.shape[w_axis] % INT8_GROUP_SIZE:
        x = pad_tensor(x, [(0, padding * (axis == x_axis)) for axis in range(x.rank)], 0)
        w = np.pad(w, [(0, padding * (axis == w_axis)) for axis in range(w.ndim)])
    return x, tensors.make_weight(w)


def _compute_row_sums(shape: Shape, reduction_shape: Shape, load_element: Factor) -> Tensor:
    def sum_row(i: Indices) -> Scalar:
        return tensors.make_reduction("add", reduction_shape, lambda k: make_cast(load_element(i, k), INT32))

    return compute_tensor(shape, sum_row)


def _apply_zero_points(sums: Tensor, x_zero: Tensor, w_zero: np.ndarray, w_sums: np.ndarray, x_sums: Tensor) -> Tensor:
    """Subtract the zero-point terms. `w_sums` is sum(w - w0), and all arguments broadcast to `sums`."""

    def subtract_term(accumulator: Tensor, factor: Tensor, constant: np.ndarray) -> Tensor:
        if not constant.any():
            return accumulator
        weight = tensors.make_weight(constant.astype(INT32))
        return map_elements(lambda t, a, b: t - make_cast(a, INT32) * b, accumulator, factor, weight)

    return subtract_term(subtract_term(sums, x_zero, w_sums), x_sums, w_zero)


def build_int8_matmul(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, operand_dtype: np.dtype) -> Tensor:
    """Multiply `a`, of rank 2 or more, by the constant matrix `b`."""
    shape = shape_ops.get_matmul_shape(a.shape, b.shape)
    matrix, zero = _get_int8_array(b), _get_int8_array(b_zero)
    b_sums = matrix.sum(0, INT32) - len(matrix) * zero.astype(INT32)
    a, b = _pad_reduction_axis(_shift_to_dtype(a, operand_dtype), matrix, a.rank - 1, 0)

    def load_row_element(i: Indices, k: Indices) -> Scalar:
        return a[[*i[:-1], *k]]

    sums = make_int8_contraction(shape, b.shape[:1], load_row_element, lambda i, k: b[[*k, i[-1]]])
    a_sums = _compute_row_sums((*shape[:-1], 1), b.shape[:1], load_row_element)
    return _apply_zero_points(sums, _shift_to_dtype(a_zero, operand_dtype), zero, b_sums, a_sums)


def supports_int8_convolution(w: Tensor, group: int) -> bool:
    """Return whether `build_int8_convolution` supports `w`. It can pad the channels only if `group` is 1."""
    return group == 1 or w.shape[1] % INT8_GROUP_SIZE == 0


def build_int8_convolution(
    x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, operand_dtype: np.dtype, windows: list[Window], group: int
) -> Tensor:
    batch, filters, output_sizes = x.shape[0], w.shape[0], tuple(window.output for window in windows)
    group_filters, x_zero = filters // group, _shift_to_dtype(x_zero, operand_dtype)
    kernel, per_filter = _get_int8_array(w), (group, int(group_filters), *[1] * len(output_sizes))
    zero = np.broadcast_to(_get_int8_array(w_zero).ravel(), len(kernel)).reshape(per_filter)
    w_sums = kernel.reshape(*per_filter, -1).sum(-1, INT32) - kernel[0].size * zero.astype(INT32)

    # The padding value is the zero point, not 0, so the padding must be materialized.
    widths = [(0, 0), (0, 0), *((window.pad_begin, window.pad_end) for window in windows)]
    x = _shift_to_dtype(x, operand_dtype)
    if any(width != (0, 0) for width in widths):
        x = pad_tensor(x, widths, x_zero.load_scalar())
    x, w = _pad_reduction_axis(x, kernel, 1, 1)
    x = tensors.copy_tensor(x, get_channels_last_order(x.rank))
    channels, reduction_shape = w.shape[1], (*w.shape[2:], w.shape[1])

    def load_tap(i: Indices, k: Indices) -> Scalar:
        coordinates = zip(i[3:], k, windows, strict=False)
        spatial_indices = [
            output_index * window.stride + tap_index * window.dilation
            for output_index, tap_index, window in coordinates
        ]
        return x[[i[0], i[1] * channels + k[-1], *spatial_indices]]

    sums = make_int8_contraction(
        (batch, group, group_filters, *output_sizes),
        reduction_shape,
        load_tap,
        lambda i, k: w[[i[1] * group_filters + i[2], k[-1], *k[:-1]]],
    )
    sums.order = get_channels_last_order(sums.rank, channel_axes=2)
    x_sums = _compute_row_sums((batch, group, 1, *output_sizes), reduction_shape, load_tap)
    result = _apply_zero_points(sums, x_zero, zero, w_sums, x_sums)
    return reshape_tensor(result, (batch, filters, *output_sizes))
