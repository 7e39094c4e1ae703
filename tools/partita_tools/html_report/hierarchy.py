"""A plan as nested groups of nodes.

Each group has a bounded size and is laid out independently, so that a large model renders quickly.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from partita import NodePlacement
from partita.ir.graph import Node
from partita.planning.plan import Plan
from partita_tools.analysis import placement
from partita_tools.io.console import escape_text

MAX_MEMBERS = 50

Member = int | dict[str, Any]  # A node's index, or a group.


def build_hierarchy(plan: Plan) -> dict[str, Any]:
    """Return JSON data: `nodes` in execution order, and the `members` of the root group."""
    user_nodes = plan.user_nodes
    owners = _find_owners(user_nodes)
    records = _sort_records(plan.get_placements(), owners)
    indices = {record.node: index for index, record in enumerate(records)}
    sources = _find_predecessors(user_nodes, owners, indices)
    nodes = [
        {
            "name": escape_text(record.node),
            "operator": escape_text(record.op_type),
            "location": placement.format_location(record).replace("ExecutionProvider", ""),
            "isExecuted": record.provider is not None,
            "region": record.region,
            "refusals": [
                [provider.replace("ExecutionProvider", ""), escape_text(reason)]
                for provider, reason in record.refusals.items()
            ],
            "sources": sources[index],
            "inputs": [escape_text(v.name) for v in user_nodes[record.node].inputs if v],
            "outputs": [escape_text(v.name) for v in user_nodes[record.node].outputs if v.name],
        }
        for index, record in enumerate(records)
    ]
    return {"nodes": nodes, "members": _limit_group_size(_group_by_region(records, sources))}


def _find_owners(nodes: Mapping[str, Node]) -> dict[str, str]:
    """Map each node of a subgraph or function body to the node that contains or calls it."""
    owners = {
        inner.path: path for path, node in nodes.items() for body in node.subgraphs.values() for inner in body.nodes
    }
    for path in nodes.keys() - owners.keys():
        caller = path
        while caller and (caller == path or caller not in nodes or not nodes[caller].domain):
            caller = caller.rpartition("/")[0]
        if caller:
            owners[path] = caller
    return owners


def _sort_records(records: Sequence[NodePlacement], owners: Mapping[str, str]) -> list[NodePlacement]:
    """Sort so that the nodes of a body directly precede their owner."""
    positions = {record.node: position for position, record in enumerate(records)}

    def get_sort_key(path: str) -> tuple[float, ...]:
        outer = get_sort_key(owners[path])[:-1] if path in owners else ()
        return *outer, positions[path], math.inf

    return sorted(records, key=lambda record: get_sort_key(record.node))


def _find_predecessors(
    nodes: Mapping[str, Node], owners: Mapping[str, str], indices: Mapping[str, int]
) -> list[list[int]]:
    sources: list[set[int]] = [set() for _ in indices]
    for path, node in nodes.items():
        producers = (value.producer for value in node.inputs if value and value.producer)
        paths = {producer.origin or producer.path for producer in producers} - {path}
        sources[indices[path]].update(indices[source] for source in paths if source in indices)
    # The sink nodes of a body get an edge to its owner, which represents their results.
    with_successors = set().union(*sources)
    for path, owner in owners.items():
        if indices[path] not in with_successors:
            sources[indices[owner]].add(indices[path])
    return [sorted(group) for group in sources]


def _group_by_region(records: Sequence[NodePlacement], sources: Sequence[Sequence[int]]) -> list[Member]:
    """Group nodes by region. A node that does not run, such as an Identity, joins its predecessors' region."""
    regions: dict[int, int] = {}
    members = defaultdict(list)
    for index, record in enumerate(records):
        inherited = max((regions.get(source, -1) for source in sources[index]), default=-1)
        regions[index] = inherited if record.region is None else record.region
        members[regions[index]].append(index)
    groups: list[Member] = []
    for region, indices in sorted(members.items()):
        title = f"Region {region}" if region >= 0 else "Not run"
        group = {"title": title, "members": _limit_group_size(indices), "isDetached": region < 0}
        groups.append(group if indices[1:] or region < 0 else indices[0])
    return groups


def _limit_group_size(members: Sequence[Member]) -> list[Member]:
    """Nest consecutive members in groups of equal size, until at most MAX_MEMBERS remain."""
    while len(members) > MAX_MEMBERS:
        count = math.ceil(len(members) / MAX_MEMBERS)
        boundaries = [part * len(members) // count for part in range(count + 1)]
        members = [
            {"title": f"Part {part + 1} of {count}", "members": members[boundaries[part] : boundaries[part + 1]]}
            for part in range(count)
        ]
    return list(members)
