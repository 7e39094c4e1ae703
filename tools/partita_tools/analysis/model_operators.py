"""The operators that a model uses, compared with those that providers declare.

Only the file is read, so this also works for a model that no provider can run.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from partita import OpSupport
from partita.loading.files import read_proto
from partita.loading.reader import normalize_domain, read_opsets
from partita_tools.analysis.placement import format_tier


def format_opsets(row: OpSupport) -> str:
    first, last = row.opsets
    return f"{first}-{last}" if last else f"{first}+"


def count_operators(model: Path) -> Counter[tuple[str, str, int]]:
    """Count nodes by domain, operator and opset. A function's body is counted once, however often it is called."""
    proto = read_proto(model)[0]
    functions = {(normalize_domain(item.domain), item.name, item.overload): item for item in proto.functions}
    counts: Counter[tuple[str, str, int]] = Counter()
    pending: list[tuple[Iterable[onnx.NodeProto], Mapping[str, int]]] = [
        (proto.graph.node, read_opsets(proto.opset_import) or {"": 1})
    ]
    called = set()
    for nodes, opsets in pending:
        for node in nodes:
            pending += [(item.g.node, opsets) for item in node.attribute if item.HasField("g")]
            domain = normalize_domain(node.domain)
            if (key := (domain, node.op_type, node.overload)) not in functions:
                counts[domain, node.op_type, opsets.get(domain, 1)] += 1
            elif key not in called:
                called.add(key)
                body = functions[key]
                pending.append((body.node, {**opsets, **read_opsets(body.opset_import)}))
    return counts


def build_support_table(model: Path, declared: Sequence[OpSupport]) -> list[dict[str, Any]]:
    """Build a row per operator, whose `support` maps each tier to its limits: "" if none, None if unsupported."""
    by_operator = defaultdict(list)
    for row in declared:
        by_operator[row.domain, row.op_type].append(row)
    unsupported = dict.fromkeys(format_tier(row.provider, row.tier) for row in declared)
    return [
        {
            "domain": domain,
            "op_type": op_type,
            "opset": opset,
            "nodes": count,
            "support": unsupported
            | {
                format_tier(row.provider, row.tier): row.limits
                for row in by_operator[domain, op_type]
                if row.opsets[0] <= opset <= (row.opsets[1] or opset)
            },
        }
        for (domain, op_type, opset), count in sorted(count_operators(model).items())
    ]
