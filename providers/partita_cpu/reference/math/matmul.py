"""MatMul, Gemm and Det."""

import math

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita_cpu.reference.precision import compute_in_float32
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import check_broadcasts_to, check_rank


@register_kernel("MatMul")
@compute_in_float32
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shape = [int(size) for size in shape_ops.get_matmul_shape(a.shape, b.shape)]
    if b.ndim == 2:  # A single GEMM is faster than one per batch element.
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    return np.matmul(a, b).reshape(shape)


def apply_scale(x: np.ndarray, factor: float) -> np.ndarray:
    if factor == 1:
        return x
    if x.dtype in dtypes.INTEGERS and float(factor).is_integer():  # A float factor would lose precision.
        return x * np.array(int(factor)).astype(x.dtype)
    return x * factor


@register_kernel("Gemm", since=7)
@compute_in_float32
def gemm(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> np.ndarray:
    check_rank("B", b, 2)
    a = a.mT if transA and a.ndim > 1 else a
    result = apply_scale(matmul(a, b.T if transB else b), alpha)
    if c is None:
        return result
    check_broadcasts_to("C", c, result.shape)
    return result + apply_scale(c, beta) if beta else result  # As in BLAS, beta 0 ignores a NaN in C.


@register_kernel("Det", since=11)
@compute_in_float32
def det(x: np.ndarray) -> np.ndarray:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"X has shape {list(x.shape)}; expected square matrices")
    return np.linalg.det(x)
