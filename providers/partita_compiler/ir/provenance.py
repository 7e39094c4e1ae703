"""Map tensors and kernel ops back to ONNX nodes.

Origin ids increase in creation order, so lowering records only the first id of each node. The rest is computed on
demand.
"""

import bisect
from collections.abc import Iterable, Sequence

from partita.ir.graph import Node
from partita_compiler.ir.tensors import allocate_origin_id


class Provenance:
    def __init__(self) -> None:
        self._first_origin_ids: list[int] = [-1]
        self._nodes: list[Node | None] = [None]

    def begin_node(self, node: Node | None) -> None:
        """Attribute the tensors that are created from now on to `node`."""
        self._first_origin_ids.append(allocate_origin_id())
        self._nodes.append(node)

    def find_source_nodes(self, origin_ids_per_op: Sequence[Iterable[int]]) -> list[list[Node]]:
        """Return each op's nodes in trace order, given the origin ids of the tensors that it computes.

        A node without a tensor, such as a view or the softmax in attention, is attributed to the ops that use its
        result.
        """
        positions = {node: position for position, node in enumerate(self._nodes) if node}
        nodes_per_op = [
            {node for origin_id in origin_ids if (node := self.find_node(origin_id))}
            for origin_ids in origin_ids_per_op
        ]
        unattributed = set(positions).difference(*nodes_per_op)
        for nodes in nodes_per_op:
            stack = list(nodes)
            while stack:
                sources = (value.producer for value in stack.pop().reads if value.producer)
                producers = unattributed.intersection(sources) - nodes
                nodes |= producers
                stack += producers
        return [sorted(nodes, key=positions.__getitem__) for nodes in nodes_per_op]

    def find_node(self, origin_id: int) -> Node | None:
        return self._nodes[bisect.bisect(self._first_origin_ids, origin_id) - 1]
