"""Run ONNX's node cases for the operators that a provider supports."""

import re
import warnings
from dataclasses import dataclass, field

from partita import provider_registry
from partita.api.offline_planning import plan_placement
from partita.errors import FallbackWarning, PartitaError
from partita.planning.placement import NodePlacement
from partita.provider import Provider, Settings
from partita.session import InferenceSession
from partita.testing.node_cases import Case, check_case, get_known_failure, load_cases
from partita.utils.signals import reraise_signal_exception


@dataclass
class ProviderReport:
    """Case names by outcome, with the error message of each failure."""

    passed: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)  # Includes cases declined at run time.
    wrong: dict[str, str] = field(default_factory=dict)
    crashed: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether at least one case passed and none failed."""
        return bool(self.passed) and not self.wrong and not self.crashed

    def __str__(self) -> str:
        counts = ", ".join(f"{len(cases)} {outcome}" for outcome, cases in vars(self).items())
        failures = (f"{name}: {reason}" for name, reason in (self.wrong | self.crashed).items())
        return "\n".join([counts, *failures])


def check_provider(provider: provider_registry.ProviderSpec, pattern: str = "") -> ProviderReport:
    """Run each case in which `provider` supports a node, with the CPU running the other nodes.

    `pattern` is a regular expression that selects cases by name.
    """
    tiers = provider_registry.select_tiers([provider], Settings(), allow_fallback=False)
    report = ProviderReport()
    for name, case in sorted(load_cases().items()):
        if not re.search(pattern, name) or get_known_failure(name):
            continue
        try:
            was_used = _run_case(case, provider, tiers[0])
        except AssertionError as error:
            reraise_signal_exception(error)
            report.wrong[name] = " ".join(str(error).split())
        except Exception as error:
            reraise_signal_exception(error)
            report.crashed[name] = f"{type(error).__name__}: {error}"
        else:
            (report.passed if was_used else report.refused).append(name)
    return report


def _run_case(case: Case, spec: provider_registry.ProviderSpec, provider: Provider) -> bool:
    """Return whether `provider` ran a node. Raise if the case fails."""

    def is_used(records: list[NodePlacement]) -> bool:
        return any(record.provider == provider.name for record in records)

    try:
        if not is_used(plan_placement(case.model, [spec])):
            return False
    except PartitaError:  # The runtime itself does not support this model.
        return False
    with warnings.catch_warnings():
        # A crash would otherwise move the node to the CPU, where the case passes.
        warnings.simplefilter("error", FallbackWarning)
        session = InferenceSession(case.model, providers=[spec])
        check_case(case, lambda _: session)
    return is_used(session.placement())
