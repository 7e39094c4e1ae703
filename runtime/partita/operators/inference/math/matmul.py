"""Shape rules of matrix multiplication and Det."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita.operators.inference.registry import register_rule


@register_rule("MatMul", "MatMulInteger")
def matmul(a: ValueInfo, b: ValueInfo, *_: ValueInfo | None) -> Shape:
    return shape_ops.get_matmul_shape(a.dims, b.dims)


@register_rule("Gemm")
def gemm(a: ValueInfo, b: ValueInfo, c: ValueInfo | None = None, *, transA: int, transB: int, **_: Any) -> Shape:
    if b.rank != 2:
        raise ValueError(f"B must be a matrix, but is {b}")
    left = (*a.dims[:-2], *a.dims[-2:][::-1]) if transA else a.dims
    return shape_ops.get_matmul_shape(left, b.dims[:: -1 if transB else 1])


@register_rule("Det", since=11)
def det(x: ValueInfo) -> Shape:
    return x.dims[:-2]
