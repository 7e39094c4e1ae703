"""Find providers by name. They are registered as entry points, and imported on first use."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from typing import Any, TypeAlias

from partita.errors import FallbackWarning, InvalidArgument, ProviderError
from partita.provider import Provider, ReferenceProvider, Settings
from partita.utils.locks import defer_fork
from partita.utils.signals import call_uninterrupted, reraise_signal_exception

# A name or a provider class, alone or with its options.
ProviderSpec: TypeAlias = str | type[Provider] | tuple[str | type[Provider], Mapping[str, Any]]


@cache
def _find_entry_points() -> metadata.EntryPoints:
    with defer_fork():
        # It discards any exception while it scans a directory.
        entry_points = call_uninterrupted(metadata.entry_points)
    groups = ("partita.providers", "partita.reference")
    return metadata.EntryPoints(point for group in groups for point in entry_points.select(group=group))


def _import_provider(point: metadata.EntryPoint) -> Any:
    """Import a provider. A built-in one must not be interrupted, because it registers operators only once.

    A plug-in is imported on the calling thread, which may hold an import lock that the plug-in needs.
    """
    references = _find_entry_points().select(group="partita.reference")
    is_built_in = any(point.dist is reference.dist for reference in references)
    with defer_fork():
        return call_uninterrupted(point.load) if is_built_in else point.load()


@cache
def get_reference_type() -> type[ReferenceProvider]:
    for point in _find_entry_points().select(group="partita.reference"):
        return _import_provider(point)
    raise ProviderError("Partita's entry points are missing; install it with pip")


def _list_registered_names() -> list[str]:
    points = _find_entry_points().select(group="partita.providers")
    return sorted({point.name.partition(".")[0] for point in points})


@cache
def _load_tiers(name: str) -> tuple[list[type[Provider]], str | None]:
    """Return the provider's importable tiers, and the error message of a tier that failed to import."""
    points = _find_entry_points().select(group="partita.providers")
    matching = {point.value: point for point in points if point.name.partition(".")[0] == name}
    tiers, failure = [], None
    for point in matching.values():
        try:
            if not issubclass(tier := _import_provider(point), Provider):
                raise TypeError(f"{tier.__name__} is not a subclass of Provider")
            tiers.append(tier)
        except (Exception, SystemExit) as error:
            reraise_signal_exception(error)
            failure = f"importing {point.value} failed: {type(error).__name__}: {error}"
    return sorted(tiers, key=lambda tier: tier.rank), failure


def _require_tiers(name: str) -> list[type[Provider]]:
    tiers, failure = _load_tiers(name)
    if not tiers:
        known = ", ".join(_list_registered_names())
        raise ProviderError(failure or f"no installed provider has that name; choose from {known}")
    return tiers


@cache
def _warn_once(name: str, failure: str) -> None:
    message = f"a plug-in for {name} is skipped: {failure}. Repair or uninstall its package."
    warnings.warn(message, FallbackWarning, stacklevel=2)


def provider_status() -> dict[str, str | None]:
    """Map each installed provider, in default order, to why it is unavailable, or to None if it is available."""
    rows: list[tuple[int, str, str | None]] = []
    for name in _list_registered_names():
        tiers, failure = _load_tiers(name)
        try:
            with defer_fork():
                absences = [tier().absence() for tier in tiers] or [failure]
        except Exception as error:
            reraise_signal_exception(error)
            failure = f"starting it failed: {type(error).__name__}: {error}"
            absences = [failure]
        if failure:
            _warn_once(name, failure)
        rows.append((tiers[0].rank if tiers else 0, name, absences[0] if all(absences) else None))
    return {name: absence for _, name, absence in sorted(rows, key=lambda row: row[:2])}


def get_all_providers() -> list[str]:
    """Return the providers that can be imported, whether or not their hardware is present."""
    return [name for name in provider_status() if _load_tiers(name)[0]]


def get_available_providers() -> list[str]:
    """Return the providers that can run on this machine, in default order."""
    return [name for name, absence in provider_status().items() if absence is None]


def create_tiers(provider: str | type[Provider], options: Mapping[str, Any], settings: Settings) -> list[Provider]:
    tiers = _require_tiers(provider) if isinstance(provider, str) else [provider]
    return [tier(options, settings) for tier in tiers]


def parse_spec(spec: Any) -> tuple[Any, Mapping[str, Any]]:
    match spec:
        case str() | type():
            return spec, {}
        case (str() | type() as provider, Mapping() | None as options):
            return provider, options or {}
    raise InvalidArgument(f"providers contains {spec!r}; expected a name, a class or a (name, options) pair")


def normalize_specs(specs: Sequence[ProviderSpec] | None) -> Sequence[ProviderSpec]:
    return [specs] if isinstance(specs, str) else specs or ()


def attach_options(
    specs: Sequence[ProviderSpec] | None, options: Sequence[Mapping[str, Any]] | None
) -> Sequence[ProviderSpec]:
    """Join the arguments `providers` and `provider_options`."""
    normalized: list[Any] = list(normalize_specs(specs))
    if not options:
        return normalized
    if len(normalized) != len(options):
        raise InvalidArgument(f"provider_options has {len(options)} entries; expected {len(normalized)}")
    return list(zip(normalized, options, strict=True))


def select_tiers(
    specs: Sequence[ProviderSpec] | None, settings: Settings, allow_fallback: bool, needs_hardware: bool = True
) -> list[Provider]:
    """Instantiate the tiers in priority order. With `allow_fallback`, append the reference provider."""

    def warn_or_raise(message: str) -> None:
        if not allow_fallback:
            raise ProviderError(message)
        if settings.warns:
            warnings.warn(f"{message}. It is skipped.", FallbackWarning, stacklevel=5)

    requested: dict[Any, Mapping[str, Any]] = {}
    for provider, options in map(parse_spec, normalize_specs(specs) or get_available_providers()):
        requested.setdefault(provider, options)
    if allow_fallback:
        requested.setdefault(get_reference_type().name, {})

    selected = []
    for provider, options in requested.items():
        try:
            tiers = create_tiers(provider, options, settings)
        except ProviderError as error:
            warn_or_raise(f"{provider} is unavailable: {error}")
            continue
        for tier in tiers:
            if needs_hardware and (absence := tier.absence()):
                warn_or_raise(f"{tier.label} is unavailable: {absence}")
            else:
                selected.append(tier)
    return selected
