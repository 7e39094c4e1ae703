"""Shape rules of the operators on sparse tensors."""

from typing import Any

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import shape_ops
from partita.operators.inference.registry import register_rule


@register_rule("ToDense", domain="partita", dtypes=(0,))
def to_dense(x: ValueInfo) -> Shape:
    return x.dims


@register_rule("SparseMatMul", domain="partita", dtypes=(0,))
def sparse_matmul(a: ValueInfo, b: ValueInfo) -> Shape:
    return shape_ops.get_matmul_shape(a.dims, b.dims)


@register_rule("SparseToDenseMatMul", domain="com.microsoft", dtypes=(0,))
def sparse_to_dense_matmul(a: Any, b: Any, *, transA: int = 0, transB: int = 0, **_: Any) -> Shape:
    """Accept runtime operands as well as `ValueInfo`, so that kernels validate with the same rule."""
    left, right = (x.dims if isinstance(x, ValueInfo) else x.shape for x in (a, b))
    if len(left) != 2 or len(right) != 2:
        raise ValueError(f"A and B must be matrices, but have shapes {list(left)} and {list(right)}")
    return shape_ops.get_matmul_shape(left[:: -1 if transA else 1], right[:: -1 if transB else 1])
