"""Assign each node to a provider, and group the nodes into regions."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from partita.errors import UnsupportedNode
from partita.ir.graph import Graph, Node, Value
from partita.provider import Provider, ReferenceProvider, Region

Refusals = defaultdict[str, dict[str, str]]  # Refusal reasons, by node path and provider label.


@dataclass
class Partitioner:
    providers: Sequence[Provider]  # In priority order.
    reference: ReferenceProvider
    declined: Refusals = field(default_factory=lambda: defaultdict(dict))  # Persists across replanning.
    refusals: Refusals = field(default_factory=lambda: defaultdict(dict))
    expander: Provider | None = None  # Runs deferred nodes. It ranks after every provider.

    def _get_provider(self, rank: int) -> Provider:
        is_expander = rank == len(self.providers)
        return self.expander if is_expander and self.expander else self.providers[rank]

    def get_refusal(self, provider: Provider, node: Node) -> str | None:
        if node.is_custom != provider.runs_custom_ops:
            return "it is a custom operator" if node.is_custom else "it is not a custom operator"
        if node.has_half_constants and not provider.widens_constants:
            return "it computes in float32 with constants that are stored as 16-bit floats"
        declined = self.declined.get(node.path)
        if reason := (declined and declined.get(provider.label)) or provider.refusal(node):
            return reason
        for body in node.subgraphs.values() if provider.inlines_bodies else ():
            for inner in body.nodes:
                if reason := self.get_refusal(provider, inner):
                    return f"its body has '{inner.path}': {reason}"
        return None

    def find_provider(self, node: Node) -> Provider | None:
        """Return the first provider that supports `node`, without recording refusals."""
        return next((p for p in self.providers if not self.get_refusal(p, node)), None)

    def partition_graph(self, graph: Graph) -> list[Region]:
        """Return regions in execution order. Subgraphs are partitioned separately."""
        owners = {node: self._assign_owner(node, 0) for node in graph.nodes}
        self._move_shape_arithmetic(graph, owners)
        groups = self._build_groups(graph, owners)
        for _ in self.providers:  # An island can be reassigned once per provider.
            if len(groups) < 2 or not self._reassign_islands(groups, owners):
                break
            groups = self._build_groups(graph, owners)
        return self._build_regions(graph, groups, owners)

    def _build_groups(self, graph: Graph, owners: dict[Node, int]) -> list[list[Node]]:
        """Group nodes by owner. Isolated nodes rank just after their owner's other nodes, to minimize splits."""
        isolated = {node for node in graph.nodes if self._get_provider(owners[node]).needs_own_region(node)}
        runs = _group_by_owner(graph.nodes, {node: 2 * owners[node] + (node in isolated) for node in owners})
        return [part for run in runs for part in ([[n] for n in run] if run[0] in isolated else [run])]

    def _find_owner(self, node: Node, first_rank: int) -> int | None:
        for rank in range(first_rank, len(self.providers)):
            provider = self.providers[rank]
            if not (reason := self.get_refusal(provider, node)):
                return rank
            self._record_refusal(node, provider, reason)
        return None

    def _record_refusal(self, node: Node, provider: Provider, reason: str) -> None:
        if node.is_custom or not provider.runs_custom_ops:
            self.refusals[node.path][provider.label] = reason

    def _assign_owner(self, node: Node, first_rank: int) -> int:
        if (rank := self._find_owner(node, first_rank)) is None:
            if self.expander and not self.expander.refusal(node):
                return len(self.providers)
            reasons = "; ".join(f"{label}: {reason}" for label, reason in self.refusals[node.path].items())
            raise UnsupportedNode(f"no provider supports {node.describe()}. {reasons}")
        return rank

    def _move_shape_arithmetic(self, graph: Graph, owners: dict[Node, int]) -> None:
        """Assign shape arithmetic to the provider of its consumers, so that it needs no region of its own."""
        for node in [node for node in reversed(graph.nodes) if node.is_shape_arithmetic]:
            consumers = (consumer for value in node.outputs for consumer in value.consumers)
            consumer_rank = min((owners[consumer] for consumer in consumers if consumer in owners), default=0)
            if consumer_rank <= owners[node]:
                continue
            current, target = self._get_provider(owners[node]), self._get_provider(consumer_rank)
            # Querying the shape on another device would transfer the whole tensor.
            if current.device != target.device and node.op_type in ("Shape", "Size"):
                continue
            if not self.get_refusal(target, node):
                for skipped in self.providers[owners[node] : consumer_rank]:
                    reason = "shape arithmetic runs on the provider of its consumers"
                    self._record_refusal(node, skipped, self.get_refusal(skipped, node) or reason)
                owners[node] = consumer_rank

    def _reassign_islands(self, groups: list[list[Node]], owners: dict[Node, int]) -> bool:
        moved = False
        for nodes in groups:
            rank = owners[nodes[0]]
            if not (reason := self._get_provider(rank).island_refusal(nodes)):
                continue
            fallback_ranks = [self._find_owner(node, rank + 1) for node in nodes]
            if None not in fallback_ranks:
                moved = True
                for node, fallback_rank in zip(nodes, fallback_ranks, strict=True):
                    self.refusals[node.path][self.providers[rank].label] = reason
                    owners[node] = fallback_rank or 0
        return moved

    def _build_regions(self, graph: Graph, groups: list[list[Node]], owners: dict[Node, int]) -> list[Region]:
        regions = []
        needed: set[Value] = set(graph.outputs)
        for nodes in reversed(groups):
            produced = dict.fromkeys(value for node in nodes for value in node.outputs)
            reads = dict.fromkeys(value for node in nodes for value in node.reads)
            inputs = [value for value in reads if value not in produced and value.constant is None]
            outputs = [value for value in produced if value in needed and value.constant is None]
            needed.update(inputs)
            provider = self._get_provider(owners[nodes[0]])
            regions.append(Region(nodes, inputs, outputs, provider, self.reference))
        return regions[::-1]


def _group_by_owner(nodes: list[Node], owners: dict[Node, int]) -> list[list[Node]]:
    """Split a topological order into groups with one owner each, so that regions cannot form a cycle.

    Each group includes every node of its owner that becomes ready. The lowest-priority owner is scheduled first, which
    maximizes the groups of the higher-priority ones.
    """
    indices = {node: index for index, node in enumerate(nodes)}
    successors: dict[Node, list[Node]] = defaultdict(list)
    in_degrees: dict[Node, int] = {}
    ready: dict[int, list[int]] = defaultdict(list)
    for node in nodes:
        producers = {value.producer for value in node.reads if value.producer in indices}
        in_degrees[node] = len(producers)
        for producer in filter(None, producers):
            successors[producer].append(node)
        if not producers:
            ready[owners[node]].append(indices[node])

    groups = []
    while active := [rank for rank, queue in ready.items() if queue]:
        queue, group = ready[max(active)], []
        while queue:
            group.append(nodes[heapq.heappop(queue)])
            for successor in successors[group[-1]]:
                in_degrees[successor] -= 1
                if not in_degrees[successor]:
                    heapq.heappush(ready[owners[successor]], indices[successor])
        groups.append(group)
    return groups
