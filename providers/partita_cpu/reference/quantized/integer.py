"""MatMulInteger and ConvInteger, computed exactly with floating-point BLAS."""

from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita.operators.geometry.windows import get_conv_windows
from partita_cpu.reference.math.matmul import matmul
from partita_cpu.reference.nn.convolution import compute_convolution
from partita_cpu.reference.nn.sliding_windows import Ints
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_broadcasts_to, to_scalar

_MAX_EXACT_FLOAT32 = 2**24  # float32 represents every integer up to this magnitude exactly.


def _subtract_zero_point(name: str, x: np.ndarray, zero_point: np.ndarray | None) -> np.ndarray:
    """Subtract the zero point from 8-bit values. The result is float32, so that BLAS can multiply it."""
    result = x.astype(dtypes.FLOAT32)
    if zero_point is not None:
        zero_point = zero_point.reshape(()) if zero_point.size == 1 else zero_point
        check_broadcasts_to(f"the zero point of {name}", zero_point, x.shape)
        result -= zero_point.astype(dtypes.FLOAT32)
    return result


def _get_max_magnitude(x: np.ndarray) -> int:
    return int(max(x.max(initial=1), -x.min(initial=0)))


@register_kernel("MatMulInteger", since=10)
def matmul_integer(
    a: np.ndarray,
    b: np.ndarray,
    a_zero_point: np.ndarray | None = None,
    b_zero_point: np.ndarray | None = None,
) -> np.ndarray:
    shape_ops.get_matmul_shape(a.shape, b.shape)
    if a_zero_point is not None and a_zero_point.ndim == 1:
        a_zero_point = a_zero_point[:, None]  # One for each row.
    a, b = _subtract_zero_point("A", a, a_zero_point), _subtract_zero_point("B", b, b_zero_point)
    max_k = _MAX_EXACT_FLOAT32 // 255**2  # A sum of this many terms is exact.

    def compute_partial_sums(start: int) -> np.ndarray:
        span = slice(start, start + max_k)
        return matmul(a[..., span], b[..., span, :] if b.ndim > 1 else b[span]).astype(np.int32)

    result = compute_partial_sums(0)
    for start in range(max_k, a.shape[-1], max_k):
        result += compute_partial_sums(start)
    return result


@register_kernel("ConvInteger", since=10)
def conv_integer(
    x: np.ndarray,
    w: np.ndarray,
    x_zero_point: np.ndarray | None = None,
    w_zero_point: np.ndarray | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> np.ndarray:
    attributes: Any = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    windows = get_conv_windows(x.shape, w.shape, group=group, kernel_shape=kernel_shape, **attributes)
    if x_zero_point is not None:
        x_zero_point = to_scalar("x_zero_point", x_zero_point)
    if w_zero_point is not None:
        w_zero_point = w_zero_point.reshape(w_zero_point.size, *[1] * (w.ndim - 1))
    x, w = _subtract_zero_point("x", x, x_zero_point), _subtract_zero_point("w", w, w_zero_point)
    largest_sum = _get_max_magnitude(x) * _get_max_magnitude(np.abs(w).sum(tuple(range(1, w.ndim))))
    if largest_sum < _MAX_EXACT_FLOAT32:
        return compute_convolution(x, w, windows, group).astype(np.int32)
    sums = compute_convolution(x.astype(np.float64), w.astype(np.float64), windows, group)
    return sums.astype(np.int64).astype(np.int32)  # Cast through int64, so that overflow wraps.
