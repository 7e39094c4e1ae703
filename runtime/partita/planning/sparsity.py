"""Keep values sparse for the operators that support sparse inputs, and convert them to dense for the others."""

from collections.abc import Callable

from partita.ir.graph import Node, Value
from partita.ir.value_info import ValueInfo
from partita.operators.decompositions import Builder

AddNode = Callable[[Node], list[Value]]

# The input indices at which each operator accepts a sparse tensor.
_SPARSE_INPUTS = {
    "Shape": (0,),
    "Size": (0,),
    "com.microsoft.SparseToDenseMatMul": (0,),
    "partita.SparseMatMul": (0, 1),
    "partita.ToDense": (0,),
}
# Above this fraction of stored elements, a dense matmul by the weight is faster.
_MAX_DENSITY = 1 / 16


def convert_format(value: Value, to_sparse: bool, path: str, add_node: AddNode) -> Value:
    """Return `value` in sparse or dense format. A constant is converted once, at load time."""
    if value.info.is_sparse == to_sparse:
        return value
    op_type = "ToSparse" if to_sparse else "ToDense"
    node = Node(op_type, "partita", 1, [value], [Value(value.name)], {}, f"{path}/{op_type}")
    [result] = add_node(node)
    if to_sparse:
        result.info = ValueInfo(value.dtype, value.shape, is_tensor=False, is_sparse=True)
    return result


def densify_inputs(node: Node, add_node: AddNode, excluded: tuple[int, ...] = ()) -> None:
    for index, value in enumerate(node.inputs):
        if value and index not in excluded:
            node.inputs[index] = convert_format(value, False, f"{node.path}/{index}", add_node)


def rewrite_sparse_node(node: Node, add_node: AddNode) -> list[Value] | None:
    """Return the replacement outputs of a node with a sparse input, or None after converting its inputs in place."""
    sparse_index = _find_sparse_operand(node)
    densify_inputs(node, add_node, _SPARSE_INPUTS.get(node.operator, () if sparse_index is None else (sparse_index,)))
    if sparse_index is None:
        return None
    builder, (a, b, *rest) = Builder(node, add_node), node.reads
    if node.op_type == "Gemm":
        return [_build_gemm(builder, a, b, rest[0] if rest else None, node)]
    if len(a.shape or ()) == len(b.shape or ()) == 2:
        return [_build_matmul(builder, a, b)]
    return [builder.SparseMatMul(a, b, domain="partita", opset=1)]


def _find_sparse_operand(node: Node) -> int | None:
    """Return the index of the MatMul or Gemm operand that should stay sparse, if any."""
    is_matmul = node.operator == "MatMul" or (node.operator == "Gemm" and node.opset >= 7)
    if not is_matmul or len(node.inputs) < 2 or None in node.inputs or len(node.outputs) != 1:
        return None
    for index, value in enumerate(node.reads[:2]):
        weight = value.info.sparse_constant
        is_dense = weight is not None and weight.values().size > weight.size * _MAX_DENSITY
        if value.info.is_sparse and not is_dense:
            return index
    return None


def _build_matmul(
    builder: Builder, a: Value, b: Value, transpose_a: int = 0, transpose_b: int = 0, alpha: float = 1.0
) -> Value:
    if b.info.is_sparse:  # A B is the transpose of B' A'.
        return builder.Transpose(_build_matmul(builder, b, a, int(not transpose_b), int(not transpose_a), alpha))
    return builder.SparseToDenseMatMul(
        a, b, domain="com.microsoft", opset=1, alpha=alpha, transA=transpose_a, transB=transpose_b
    )


def _build_gemm(builder: Builder, a: Value, b: Value, c: Value | None, node: Node) -> Value:
    attributes = node.attributes
    result = _build_matmul(builder, a, b, attributes["transA"], attributes["transB"], attributes["alpha"])
    if c is None or (beta := attributes["beta"]) == 0:
        return result
    return builder.Add(result, c if beta == 1 else builder.Mul(c, builder.make_like(beta, c)))
