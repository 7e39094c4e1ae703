"""Summaries of placement records."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from partita import NodePlacement


def format_location(record: NodePlacement) -> str:
    """Return the provider and tier, or the status of a node that has no provider."""
    if record.provider is None:
        return record.status
    return f"{record.provider}.{record.tier}" if record.tier else record.provider


def format_tier(provider: str, tier: str | None) -> str:
    """Return a short label, such as "CPU numpy"."""
    return f"{provider.removesuffix('ExecutionProvider')} {tier or ''}".strip()


def count_nodes(records: Sequence[NodePlacement]) -> dict[str, int]:
    return dict(Counter(map(format_location, records)).most_common())


def list_regions(records: Sequence[NodePlacement]) -> list[dict[str, Any]]:
    members = defaultdict(list)
    for record in records:
        if record.region is not None:
            members[record.region].append(record)
    return [
        {
            "region": region,
            "provider": format_location(nodes[0]),
            "nodes": len(nodes),
            "operators": dict(Counter(node.op_type for node in nodes).most_common()),
        }
        for region, nodes in sorted(members.items())
    ]


def format_summary(records: Sequence[NodePlacement]) -> str:
    counts = ", ".join(f"{count} {location}" for location, count in count_nodes(records).items())
    return f"Nodes: {counts or 'none'}. Regions: {len(list_regions(records))}."
