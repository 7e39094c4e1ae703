"""Pass promoted values into and out of the bodies of If, Loop, Scan and SequenceMap unrounded."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from partita.ir.dtypes import FLOATS_16BIT
from partita.ir.graph import Graph, Node, Value
from partita.planning.promotion import Promoter

# Replaces the node's subgraphs by simplified ones, in which the given inputs are float32.
SimplifySubgraphs = Callable[[Node, Collection[Value]], None]


class _LoopSignature(NamedTuple):
    """The index of the first carried value in each list. Scanned values follow the carried ones."""

    first_operand: int  # In the node's inputs.
    first_parameter: int  # In the body's inputs.
    first_result: int  # In the body's outputs.
    carried_count: int


class SubgraphPromoter:
    def __init__(self, promoter: Promoter, simplify_subgraphs: SimplifySubgraphs) -> None:
        self._promoter, self._simplify_subgraphs = promoter, simplify_subgraphs
        # Cached by node path, so that simplifying an outer body again does not repeat an inner fixed-point search.
        self._promoted_operands: dict[str, set[int]] = defaultdict(set)

    def add_node(self, node: Node) -> list[Value]:
        """Append a node that has subgraphs. Results have declared dtypes."""
        if signature := _find_loop_signature(node):
            return self._add_loop(node, signature)
        self._simplify_subgraphs(node, ())
        branches = list(node.subgraphs.values())
        if node.operator == "If" and all(len(b.outputs) == len(node.outputs) for b in branches):
            return self._add_if(node, branches)
        return self._promoter.append_node(node)

    def _add_if(self, node: Node, branches: list[Graph]) -> list[Value]:
        """Append an If with an extra output for the source of each inexact one. Unused outputs are removed later."""
        promoter, output_count = self._promoter, len(node.outputs)
        indices = [
            index
            for index in range(output_count)
            if any(branch.outputs[index] in promoter.sources for branch in branches)
        ]
        for branch in branches:
            branch.outputs += [promoter.promote_value(branch.outputs[index], node.path, branch) for index in indices]
        outputs = [*node.outputs, *(Value(node.outputs[index].name) for index in indices)]
        results = promoter.append_node(node.with_values(node.inputs, outputs))
        for index, source in zip(indices, results[output_count:], strict=True):
            promoter.sources[results[index]] = source
        return results[:output_count]

    def _add_loop(self, node: Node, signature: _LoopSignature) -> list[Value]:
        promoter = self._promoter
        loop, promoted = self._simplify_loop(node, signature)
        operands = node.inputs[signature.first_operand :]
        declared = {}
        for index, operand in enumerate(operands):
            if operand and index in promoted:
                loop.inputs[signature.first_operand + index] = promoter.promote_value(operand, node.path)
                if index < signature.carried_count:
                    declared[index] = operand.info
        body = loop.subgraphs["body"]
        for index, result in enumerate(body.outputs[signature.first_result :]):
            if index in declared or (index >= signature.carried_count and result in promoter.sources):
                declared.setdefault(index, result.info)
                source = promoter.promote_value(result, node.path, body)
                body.outputs[signature.first_result + index] = source
        return [
            promoter.demote_value(result, declared[index], node.path) if index in declared else result
            for index, result in enumerate(promoter.append_node(loop))
        ]

    def _simplify_loop(self, node: Node, signature: _LoopSignature) -> tuple[Node, set[int]]:
        """Return a copy with a simplified body, and the indices of the operands that are float32 in that body.

        A carried value is promoted if it is inexact initially or after an iteration. So a weight or a cache to which
        the body applies only data movement keeps its declared dtype.
        """
        sources, operands = self._promoter.sources, node.inputs[signature.first_operand :]
        parameters = node.subgraphs["body"].inputs[signature.first_parameter :]
        narrow_indices = {index for index, value in enumerate(operands) if value and value.dtype in FLOATS_16BIT}
        promoted = self._promoted_operands[node.path]
        promoted.update(index for index in narrow_indices if operands[index] in sources)
        promoted &= narrow_indices
        while True:
            loop = node.with_values(list(node.inputs), node.outputs)
            self._simplify_subgraphs(loop, [parameters[index] for index in promoted])
            results = loop.subgraphs["body"].outputs[signature.first_result :]
            carried = enumerate(results[: signature.carried_count])
            inexact = narrow_indices & {index for index, result in carried if result in sources}
            if inexact <= promoted:
                return loop, promoted
            promoted |= inexact


def _find_loop_signature(node: Node) -> _LoopSignature | None:
    """Return the signature, or None for another operator or a body whose input count does not match the node's."""
    if (body := node.subgraphs.get("body")) is None:
        return None
    match node.operator:
        case "Loop":
            signature = _LoopSignature(2, 2, 1, len(body.inputs) - 2)
        case "Scan":
            carried_count = len(body.inputs) - node.attributes.get("num_scan_inputs", 0)
            signature = _LoopSignature(int(node.opset < 9), 0, 0, carried_count)
        case "SequenceMap":
            signature = _LoopSignature(0, 0, 0, 0)
        case _:
            return None
    operand_count = len(node.inputs[signature.first_operand :])
    return signature if operand_count == len(body.inputs) - signature.first_parameter else None
