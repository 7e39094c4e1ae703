"""Inline the branch that an If takes into the enclosing region."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from partita.ir.dims import guard_equal
from partita.ir.graph import Node, Value
from partita.ir.value_info import ValueInfo
from partita.provider import Declined


def get_inlining_refusal(node: Node) -> str | None:
    """Return why the If `node` cannot be inlined, or None. The partitioner checks the nodes of its branches."""
    branches = node.subgraphs
    if len(node.inputs) != 1 or branches.keys() != {"then_branch", "else_branch"}:
        return "it needs a condition and two branches"
    if any(b.inputs or len(b.outputs) != len(node.outputs) for b in branches.values()):
        return "its branches have inputs, or a different number of outputs"
    return None if node.reads[0].is_shape_input else "its condition depends on data"


def inline_branches(nodes: Iterable[Node], get_value_info: Callable[[Value], ValueInfo]) -> Iterator[Node]:
    """Yield `nodes`, with each If replaced by the branch that it takes, which adds a guard.

    `get_value_info` must know the outputs of each node before the next one is requested.
    """
    for node in nodes:
        if node.operator != "If":
            yield node
            continue
        condition = get_value_info(node.reads[0]).known_value
        if condition is None or condition.size != 1:
            raise Declined("its condition is not a single value computed from shapes", [node])
        branch = node.subgraphs["else_branch" if guard_equal(condition.item() + 0, 0) else "then_branch"]
        yield from inline_branches(branch.nodes, get_value_info)
        for result, output in zip(branch.outputs, node.outputs, strict=True):
            yield replace(node, op_type="Identity", inputs=[result], outputs=[output], attributes={})
