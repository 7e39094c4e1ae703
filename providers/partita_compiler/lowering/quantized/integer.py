"""MatMulInteger and ConvInteger, computed exactly.

Where the int8 kernels do not apply, they use float32 contractions. The reduction axis is then split into spans that are
short enough for exact float32 sums, and the partial sums are added as int32.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim, ceil_divide, guard_equal, multiply_dims
from partita.ir.value_info import ValueInfo
from partita.operators.geometry.windows import get_conv_windows
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import make_cast
from partita_compiler.ir.tensors import Tensor, Weight, cast_tensor, reshape_tensor
from partita_compiler.lowering.common import map_elements
from partita_compiler.lowering.int8 import contractions
from partita_compiler.lowering.math.matmul import build_matmul
from partita_compiler.lowering.nn.convolution import build_convolution
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.tensor.shape import slice_axis

_MAX_MAGNITUDE = 255  # The bound on an 8-bit value minus its zero point.
_MAX_WEIGHT_SUM = 2**24 // _MAX_MAGNITUDE  # Limit on sum(abs(weight)) per span; float32 is exact up to 2**24.
_MAX_SPANS = 64  # Each span compiles to a separate kernel.


def _reshape_zero_point(zero_point: Tensor | None, x: Tensor, trailing_axes: int = 0) -> Tensor:
    """Reshape `zero_point` to broadcast against `x`. A vector gains `trailing_axes` axes of size 1."""
    if x.dtype.itemsize != 1:
        raise ValueError(f"an operand has dtype {x.dtype}; expected int8 or uint8")
    if zero_point is None:
        return tensors.make_weight(np.zeros((), x.dtype))
    shape = zero_point.shape
    shape = () if guard_equal(zero_point.size, 1) else shape + (1,) * trailing_axes * (len(shape) == 1)
    if isinstance(zero_point.source, Weight):
        return tensors.make_weight(zero_point.source.array.reshape(list(map(int, shape))))
    return reshape_tensor(zero_point, shape)


def _subtract_zero_point(x: Tensor, zero_point: Tensor) -> Tensor:
    """Subtract in float32. A constant result is folded to a weight, so that it can be prepacked."""
    if isinstance(x.source, Weight) and isinstance(zero_point.source, Weight):
        result = x.source.array.astype(dtypes.FLOAT32)
        result -= zero_point.source.array
        return tensors.make_weight(result)
    return map_elements(lambda *pair: operator.sub(*(make_cast(v, dtypes.FLOAT32) for v in pair)), x, zero_point)


def _split_reduction_axis(w: Tensor, axis: int, tap_axes: tuple[int, ...] = ()) -> list[tuple[Dim, Dim]]:
    """Return the start and length of each span of `axis`. Every sum also includes all of `tap_axes`."""
    reduction_size = w.shape[axis]
    if guard_equal(reduction_size, 0):
        return [(0, 0)]
    if isinstance(w.source, Weight):
        # Typical weights are far below _MAX_MAGNITUDE, so their actual values allow much longer spans.
        magnitudes = np.abs(w.source.array).sum(tap_axes, np.int64, keepdims=True)

        def is_exact(edges: list[Any]) -> bool:
            return np.add.reduceat(magnitudes, edges[:-1], axis).max() <= _MAX_WEIGHT_SUM
    else:
        max_span_length = _MAX_WEIGHT_SUM // _MAX_MAGNITUDE // int(multiply_dims(w.shape[tap] for tap in tap_axes))

        def is_exact(edges: list[Any]) -> bool:
            return ceil_divide(reduction_size, len(edges) - 1) <= max_span_length

    for count in range(1, _MAX_SPANS + 1):
        edges = [reduction_size * part // count for part in range(count + 1)]
        if is_exact(edges):
            return [(start, end - start) for start, end in itertools.pairwise(edges)]
    raise ValueError(f"reduction size {reduction_size} needs more than {_MAX_SPANS} spans to be exact in float32")


def _sum_as_int32(sums: Iterable[Tensor]) -> Tensor:
    parts = (cast_tensor(part, dtypes.INT32) for part in sums)
    return functools.reduce(functools.partial(map_elements, operator.add), parts)


def _are_constant(*operands: Tensor) -> bool:
    return all(isinstance(x.source, Weight) and x.size != 0 for x in operands)


@lowering("MatMulInteger", since=10, provider_attributes=["int8_operand_dtype"])
def matmul_integer(
    out: ValueInfo,
    a: Tensor,
    b: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    *,
    int8_operand_dtype: np.dtype | None = None,
) -> Tensor:
    a_zero, b_zero = (_reshape_zero_point(a_zero_point, a, trailing_axes=1), _reshape_zero_point(b_zero_point, b))
    if int8_operand_dtype and _are_constant(b, b_zero) and a.rank >= b.rank == 2:
        return contractions.build_int8_matmul(a, b, a_zero, b_zero, int8_operand_dtype)
    a, b = _subtract_zero_point(a, a_zero), _subtract_zero_point(b, b_zero)
    axis = max(b.rank - 2, 0)
    return _sum_as_int32(
        build_matmul(slice_axis(a, a.rank - 1, *span), slice_axis(b, axis, *span))
        for span in _split_reduction_axis(b, axis)
    )


@lowering("ConvInteger", since=10, provider_attributes=["int8_operand_dtype"])
def conv_integer(
    out: ValueInfo,
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    int8_operand_dtype: np.dtype | None = None,
    **attributes: Any,
) -> Tensor:
    windows, group = get_conv_windows(x.shape, w.shape, **attributes), attributes["group"]
    x_zero = _reshape_zero_point(x_zero_point, x)
    if x_zero.rank:
        raise ValueError(f"x_zero_point has shape {list(x_zero.shape)}; expected one element")
    w_zero = _reshape_zero_point(w_zero_point, w, w.rank - 1)
    if int8_operand_dtype and _are_constant(w, w_zero) and contractions.supports_int8_convolution(w, group):
        return contractions.build_int8_convolution(x, w, x_zero, w_zero, int8_operand_dtype, windows, group)
    x, w = _subtract_zero_point(x, x_zero), _subtract_zero_point(w, w_zero)
    spans = _split_reduction_axis(w, 1, tuple(range(2, w.rank)))
    if len(spans) == 1:
        return _sum_as_int32([build_convolution(x, w, windows, group)])
    batch, _, *spatial_shape = x.shape
    groups = reshape_tensor(x, (batch, group, w.shape[1], *spatial_shape))

    def convolve_span(start: Dim, length: Dim) -> Tensor:
        channels = reshape_tensor(slice_axis(groups, 2, start, length), (batch, group * length, *spatial_shape))
        return build_convolution(channels, slice_axis(w, 1, start, length), windows, group)

    return _sum_as_int32(itertools.starmap(convolve_span, spans))
