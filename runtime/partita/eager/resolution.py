"""Find an operator by name, among those that providers declare and those that users register."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx

from partita import provider_registry
from partita.api.operator_support import supported_ops
from partita.custom_ops.definition import get_definitions
from partita.errors import InvalidArgument
from partita.loading.reader import normalize_domain
from partita.options import SessionOptions
from partita.provider import OpSupport


@dataclass(frozen=True)
class ResolvedOperator:
    domain: str
    name: str
    opset: int
    providers: Sequence[provider_registry.ProviderSpec]  # For arrays on the host.
    custom_target: Any = None  # The user's function or class.

    def __str__(self) -> str:
        return f"{self.domain}.{self.name} at opset {self.opset}".lstrip(".")


_get_supported_ops = cache(supported_ops)


def list_builtin_names() -> set[str]:
    return {row.op_type for row in _get_supported_ops(provider_registry.get_reference_type().name)}


def suggest_name(name: str, known: Iterable[str]) -> str:
    by_lower = {item.lower(): item for item in known}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f"; did you mean {by_lower[matches[0]]!r}?" if matches else ""


def resolve_operator(name: str, domain: str | None, opset: int | None, options: SessionOptions) -> ResolvedOperator:
    """Find an operator. `domain` defaults to the standard one if it has `name`, and `opset` to the latest."""
    if opset is not None and (isinstance(opset, bool) or not hasattr(opset, "__index__")):
        raise InvalidArgument(f"opset is {opset!r}; expected an integer or None")
    default_provider = provider_registry.get_reference_type().name
    providers = list(provider_registry.normalize_specs(options.providers) or [default_provider])
    custom = {
        OpSupport(item.domain, item.name, (item.since, item.until), ()): target
        for target in options.custom_ops
        for item in get_definitions(target)
    }
    known = [*custom, *_get_supported_ops(default_provider)]
    rows = _filter_rows(known, name, domain)
    if not rows:  # Other providers are imported only when needed.
        for spec in (options.providers and providers) or provider_registry.get_available_providers():
            known += _get_supported_ops(provider_registry.parse_spec(spec)[0])
            if rows := _filter_rows(known, name, domain):
                providers = providers if options.providers else [spec]
                break
        else:
            domain_text = "" if domain is None else f" in the domain {domain!r}"
            suggestion = suggest_name(name, (row.op_type for row in known if row.op_type != name))
            raise InvalidArgument(f"there is no operator {name!r}{domain_text}{suggestion}")

    domains = sorted({row.domain for row in rows})
    if domains[0] and domains[1:]:
        raise InvalidArgument(f"{name} exists in the domains {domains}; select one with domain=")
    rows = [row for row in rows if row.domain == domains[0]]
    opset_ranges = [row.opsets for row in rows]
    if opset is None:
        opset = max(last or max(first, get_latest_opset(domains[0])) for first, last in opset_ranges)
    matching_rows = [row for row in rows if row.opsets[0] <= opset <= (row.opsets[1] or opset)]
    if not matching_rows:
        range_texts = sorted({f"{first}-{last}" if last else f"{first}+" for first, last in opset_ranges})
        raise InvalidArgument(f"opset is {opset}; expected {', '.join(range_texts)} for {name}")
    targets = [custom[row] for row in sorted(matching_rows, key=lambda r: -r.opsets[0]) if row in custom]
    return ResolvedOperator(domains[0], name, min(int(opset), 2**31 - 1), providers, *targets[:1])


def _filter_rows(rows: Iterable[OpSupport], name: str, domain: str | None) -> list[OpSupport]:
    return [r for r in rows if r.op_type == name and (domain is None or r.domain == normalize_domain(domain))]


def get_latest_opset(domain: str) -> int:
    return onnx.defs.C.schema_version_map().get(domain, (1, 1))[1]
