"""Decide which nodes the host can evaluate from shapes and small integer tensors."""

from partita.ir.graph import Node
from partita.operators.inference import shape_arithmetic


def is_host_conditional(node: Node) -> bool:
    return node.operator == "If" and any(value and value.is_shape_input for value in node.inputs)


def is_host_evaluable(node: Node) -> bool:
    """Return whether the host can compute the node's outputs from the shapes or values of its inputs."""
    if is_host_conditional(node):
        return True
    infos = [value.info if value else None for value in (*node.inputs, *node.outputs)]
    return node.operator in shape_arithmetic.SHAPE_QUERY_OPS or shape_arithmetic.is_symbolic(node, infos)
