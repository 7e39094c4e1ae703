"""Operators on sparse tensors."""

import math
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita.operators.inference.math.sparse import sparse_to_dense_matmul as infer_matmul_shape
from partita.sparse.layouts import Csr
from partita.sparse.tensor import SparseTensor
from partita.utils.locks import defer_fork
from partita_cpu.reference.math.matmul import apply_scale, matmul
from partita_cpu.reference.precision import cast_array, widen_array
from partita_cpu.reference.registry import register_kernel

_NUMERIC_DTYPES = tuple(map(str, (*dtypes.FLOATS, *dtypes.INTEGERS)))
_ALL_DTYPES = (*_NUMERIC_DTYPES, "bool", "string")


@register_kernel("ToDense", domain="partita", dtypes=_ALL_DTYPES)
def to_dense(x: SparseTensor) -> np.ndarray:
    return x.to_dense()


@register_kernel("ToSparse", domain="partita", dtypes=_ALL_DTYPES)
def to_sparse(x: np.ndarray) -> SparseTensor:
    return SparseTensor.from_dense(x)


@register_kernel("SparseToDenseMatMul", domain="com.microsoft", dtypes=_NUMERIC_DTYPES)
def sparse_to_dense_matmul(
    a: SparseTensor, b: np.ndarray, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> np.ndarray:
    if not isinstance(a, SparseTensor):
        raise ValueError(f"A has type {type(a).__name__}; expected a sparse tensor")
    if a.dtype != b.dtype or a.dtype.name not in _NUMERIC_DTYPES:
        raise ValueError(f"A has dtype {a.dtype} and B has dtype {b.dtype}; expected the same numeric dtype")
    infer_matmul_shape(a, b, transA=transA, transB=transB)
    matrix = _convert_to_scipy(a)
    result = (matrix.T if transA else matrix) @ widen_array(b.T if transB else b)
    return cast_array(apply_scale(result, alpha), b.dtype)


def _convert_to_scipy(a: SparseTensor) -> Any:
    with defer_fork():
        from scipy import sparse

    if isinstance(a.layout, Csr) and a.dtype not in dtypes.FLOATS_16BIT:
        return a.to_scipy(copy=False)
    coordinates, values = a.get_entries()
    return sparse.coo_array((widen_array(values), coordinates), a.shape)


@register_kernel("SparseMatMul", domain="partita", dtypes=_NUMERIC_DTYPES)
def sparse_matmul(a: Any, b: Any) -> np.ndarray:
    """Compute a MatMul with one sparse operand, which is densified unless it has rank 2."""
    shape = [int(size) for size in shape_ops.get_matmul_shape(a.shape, b.shape)]
    if isinstance(b, SparseTensor):
        if b.ndim != 2:
            return matmul(a, b.to_dense())
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return sparse_to_dense_matmul(b, rows, transA=1, transB=1).T.reshape(shape)
    if a.ndim != 2:
        return matmul(a.to_dense(), b)
    right_operand = np.moveaxis(b[:, None] if b.ndim == 1 else b, -2, 0)
    k, *other_sizes = right_operand.shape
    result = sparse_to_dense_matmul(a, right_operand.reshape(k, math.prod(other_sizes)))
    return np.moveaxis(result.reshape(a.shape[0], *other_sizes), 0, -2).reshape(shape)
