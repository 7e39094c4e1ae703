"""MatMul and Gemm."""

from partita_coreml.builders.interface import builder
from partita_coreml.mil import Mil, Var


@builder("MatMul")
def matmul(mil: Mil, a: Var, b: Var) -> Var:
    if b.val is not None and b.rank == 2 and a.rank in (2, 3):
        return mil.linear(a, weight=b.val.T)  # Core ML has fast paths for `linear`.
    a = mil.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    return mil.matmul(a, mil.reshape(b, (*b.shape, 1)) if b.rank == 1 else b)


@builder("Gemm", since=7)
def gemm(mil: Mil, a: Var, b: Var, c: Var | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Var:
    result = mil.matmul(a, b, transpose_x=bool(transA), transpose_y=bool(transB))
    result = result if alpha == 1 else mil.mul(result, alpha)
    if c is None or beta == 0:
        return result
    return mil.add(result, c if beta == 1 else mil.mul(c, beta))
