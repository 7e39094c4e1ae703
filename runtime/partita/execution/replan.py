"""The exception that a run raises to make the planner reassign nodes."""

from collections.abc import Mapping, Sequence

from partita.ir.graph import Node
from partita.provider import Declined, Region


class ReplanRequest(Exception):
    """Reports that a provider declined `region` at compile time or run time."""

    def __init__(self, region: Region, declined: Declined) -> None:
        self.region, self.declined = region, declined

    def get_declined_nodes(self, refusals: Mapping[str, Mapping[str, str]]) -> list[Node]:
        """Return the declined nodes, except those for which `refusals` already lists the provider."""
        named = set(self.declined.nodes)
        nodes = [node for node in self.region.own_nodes if node in named] or self.region.nodes
        return [node for node in nodes if self.region.provider.label not in refusals[node.path]]

    def describe_failure(self, nodes: Sequence[Node]) -> str:
        others = f" and {len(nodes) - 1} more" if nodes[1:] else ""
        return f"{self.region.provider.label} failed on {nodes[0].describe()}{others}"
