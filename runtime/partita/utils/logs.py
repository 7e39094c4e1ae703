"""onnxruntime's log severity levels, and placement logging."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from partita.errors import InvalidArgument

VERBOSE, INFO, WARNING, ERROR, FATAL = range(5)

_default_severity = WARNING


def set_default_logger_severity(severity: int) -> None:
    """Set the severity for later sessions whose `log_severity_level` is -1."""
    global _default_severity
    _default_severity = _validate_severity(severity)


def resolve_severity(level: int) -> int:
    return _default_severity if level == -1 else _validate_severity(level)


def _validate_severity(level: Any) -> int:
    if level not in range(FATAL + 1):
        raise InvalidArgument(f"the log severity is {level!r}; expected 0 (verbose) to 4 (fatal)")
    return int(level)


def log_placement(records: Iterable[Any], severity: int, logid: str) -> None:
    """Write each tier's node count to standard error and, at VERBOSE, each node's tier."""
    locations = [(r, ".".join(filter(None, (r.provider, r.tier))) or r.status) for r in records]
    lines = [f"{location}: {count} nodes" for location, count in Counter(p for _, p in locations).items()]
    if severity == VERBOSE:
        lines += (f"{record.op_type} '{record.node}': {location}" for record, location in locations)
    sys.stderr.writelines(f"[{logid or 'partita'}] {line}\n" for line in lines)
