"""The support table of a provider, including the operators that simplification expands."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import onnx

from partita.errors import InvalidArgument, ProviderError
from partita.operators.decompositions import DECOMPOSITIONS
from partita.operators.inference.element_types import list_allowed_dtypes
from partita.operators.registry import SupportTraits
from partita.provider import OpSupport, Provider, ReferenceProvider, Settings
from partita.provider_registry import create_tiers


def supported_ops(provider: str | type[Provider] = "CPUExecutionProvider") -> list[OpSupport]:
    """Return the operators that each tier of `provider` declares, without requiring its hardware.

    The reference provider supports every standard operator, so it also lists the operators that expand to standard
    ones, under the tier "expanded".
    """
    try:
        tiers = create_tiers(provider, {}, Settings())
    except ProviderError as error:
        raise InvalidArgument(f"provider {provider!r} is invalid: {error}") from error
    rows = []
    for tier in tiers:
        tier_rows = [replace(row, provider=tier.name, tier=tier.tier) for row in tier.supported_ops()]
        rows += tier_rows
        if isinstance(tier, ReferenceProvider):
            rows += [replace(row, provider=tier.name, tier="expanded") for row in _list_expanded_ops(tier_rows)]
    return rows


def _list_expanded_ops(kernels: Iterable[OpSupport]) -> Iterator[OpSupport]:
    """Yield the decompositions, then the ONNX function operators that have neither a kernel nor a decomposition."""
    covered = {(row.domain, row.op_type) for row in kernels}
    for versions in DECOMPOSITIONS:
        newest = versions[0]
        if newest.until is None:
            covered.add((newest.domain, newest.op_type))
        opsets = versions[-1].since, newest.until
        yield _make_row(newest.domain, newest.op_type, opsets, newest.traits)

    first_opsets: dict[tuple[str, str], int] = {}
    schemas: Iterable[Any] = onnx.defs.get_all_schemas_with_history()
    for schema in sorted(schemas, key=lambda schema: schema.since_version):
        has_body = schema.has_function or schema.has_context_dependent_function
        if has_body or schema.name == "Constant":  # A Constant is replaced by its value.
            first_opsets.setdefault((schema.domain, schema.name), schema.since_version)
    for domain, op_type in sorted(first_opsets.keys() - covered):
        yield _make_row(domain, op_type, (first_opsets[domain, op_type], None), SupportTraits())


def _make_row(domain: str, op_type: str, opsets: tuple[int, int | None], traits: SupportTraits) -> OpSupport:
    opset = opsets[1] or onnx.defs.onnx_opset_version()
    names = traits.dtypes or list_allowed_dtypes(domain, op_type, opset)
    return OpSupport(domain, op_type, opsets, tuple(names), traits.limits)
