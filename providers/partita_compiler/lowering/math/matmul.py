"""MatMul and Gemm."""

from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita_compiler.ir.scalars import Scalar
from partita_compiler.ir.tensors import Tensor, reshape_tensor, transpose_tensor
from partita_compiler.lowering.common import map_elements
from partita_compiler.lowering.int8.qdq_fusion import fuse_qdq_matmul
from partita_compiler.lowering.registry import lowering
from partita_compiler.passes.contractions import make_contraction

_MAX_FLOAT64_WEIGHT_SIZE = 1 << 18


def build_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply `a` by `b` with MatMul's broadcasting rules."""
    shape = shape_ops.get_matmul_shape(a.shape, b.shape)
    batch = shape[: max(a.rank, b.rank, 2) - 2]
    a = reshape_tensor(a, (1, *a.shape)) if a.rank == 1 else a
    b = reshape_tensor(b, (*b.shape, 1)) if b.rank == 1 else b
    (rows, reduction_size), columns = a.shape[-2:], b.shape[-1]
    result = make_contraction(
        (*batch, rows, columns),
        (reduction_size,),
        lambda i, k: a.load_broadcast([*i[:-1], *k], (*batch, rows, reduction_size)),
        lambda i, k: b.load_broadcast([*i[:-2], *k, i[-1]], (*batch, reduction_size, columns)),
    )
    return reshape_tensor(result, shape)


def _is_competitive_with_blas(node: Node) -> bool:
    """Return False for float64 unless the right operand is a constant that fits in cache; BLAS is faster then."""
    a, b, *_ = node.reads
    if a.dtype != dtypes.FLOAT64:
        return True
    return b.constant is not None and b.constant.size <= _MAX_FLOAT64_WEIGHT_SIZE


_MATMUL_TRAITS: dict[str, Any] = {
    "predicate": _is_competitive_with_blas,
    "limits": f"in float64, a constant right operand of up to {_MAX_FLOAT64_WEIGHT_SIZE} elements",
    "provider_attributes": ["int8_operand_dtype"],
}


@lowering("MatMul", **_MATMUL_TRAITS)
def matmul(out: ValueInfo, a: Tensor, b: Tensor, *, int8_operand_dtype: np.dtype | None = None) -> Tensor:
    return fuse_qdq_matmul(a, b, int8_operand_dtype) or build_matmul(a, b)


def _swap_last_axes(x: Tensor) -> Tensor:
    axes = range(x.rank)
    return transpose_tensor(x, [*axes[:-2], *reversed(axes[-2:])])


def _scale_value(value: Scalar, factor: float) -> Scalar:
    return value if factor == 1 else value * factor


@lowering("Gemm", since=7, unsupported_dtypes=dtypes.INTEGERS, **_MATMUL_TRAITS)
def gemm(
    out: ValueInfo,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    int8_operand_dtype: np.dtype | None = None,
) -> Tensor:
    a = _swap_last_axes(a) if transA else a
    result = fuse_qdq_matmul(a, b, int8_operand_dtype, transposes_b=bool(transB))
    result = result or build_matmul(a, _swap_last_axes(b) if transB else b)
    if c is None or beta == 0:
        return map_elements(lambda p: _scale_value(p, alpha), result)
    return map_elements(lambda p, addend: _scale_value(p, alpha) + _scale_value(addend, beta), result, c)
