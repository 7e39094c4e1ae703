"""The placement records of a model's nodes: the provider of each, and the refusals of the others."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from partita.ir.graph import Node
from partita.provider import Region


@dataclass(frozen=True)
class NodePlacement:
    node: str  # Its name, prefixed by the enclosing subgraphs and function calls.
    op_type: str
    status: str  # "placed", "expanded", "deferred", "folded", "duplicate" or "dead".
    provider: str | None = None
    tier: str | None = None
    region: int | None = None
    # The reason of each higher-priority provider or tier (as PROVIDER.TIER).
    refusals: dict[str, str] = field(default_factory=dict)


def build_placements(
    user_nodes: Mapping[str, Node],
    node_statuses: Mapping[str, str],
    regions: Sequence[Region],
    refusals: Mapping[str, dict[str, str]],
) -> list[NodePlacement]:
    """Return a record per model node. An expanded node reports the part of its expansion with the most refusals."""
    nodes_by_origin: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    for region_index, region in enumerate(regions):
        for node in region.own_nodes:
            nodes_by_origin[node.origin or node.path].append((node, region_index))

    records = []
    for path, original in user_nodes.items():
        if path not in nodes_by_origin:
            records.append(NodePlacement(path, original.op_type, node_statuses.get(path, "dead")))
            continue
        node, region_index = max(
            nodes_by_origin[path],
            key=lambda entry: (not entry[0].is_shape_arithmetic, len(refusals.get(entry[0].path, ()))),
        )
        provider = regions[region_index].provider
        reasons = dict(refusals.get(node.path, {}))
        if node_statuses.get(node.path) == "deferred":  # Its expansion is placed at run time.
            records.append(NodePlacement(path, original.op_type, "deferred", refusals=reasons))
            continue
        status = node_statuses.get(path, "placed")
        records.append(
            NodePlacement(path, original.op_type, status, provider.name, provider.tier, region_index, reasons)
        )
    return records
