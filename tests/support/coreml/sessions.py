"""Core ML sessions in which the package evaluator replaces the macOS framework."""

import shutil
import warnings

import partita
from partita_coreml.provider import CoreMLProvider
from partita_coreml.runtime.framework import Framework
from tests.support.coreml.mil_evaluator import PackageEvaluator
from tests.support.nodes import NUMPY_TIER, assert_outputs_match

COREML = CoreMLProvider.name


class FakeFramework(Framework):
    """Records its calls. A compiled model is a directory that contains the package."""

    def __init__(self):
        self.compile_count, self.packages, self.feeds, self.compute_units = 0, [], [], None

    def get_unavailability_reason(self):
        return None

    def compile_model(self, package, destination):
        self.compile_count += 1
        shutil.copytree(package, destination / "model.mlpackage")

    def load_model(self, compiled, compute_units):
        package = PackageEvaluator(compiled / "model.mlpackage")
        self.packages.append(package)
        self.compute_units = compute_units
        return lambda feeds: self.predict(package, feeds)

    def predict(self, package, feeds):
        self.feeds.append(feeds)
        return package.predict(feeds)


def create_coreml_session(model, framework, provider_options=None, **options):
    """Create a session. With `allow_fallback=False`, Core ML is its only provider."""
    provider = type("Provider", (CoreMLProvider,), {"framework": framework})
    providers = [(provider, provider_options)]
    if options.get("allow_fallback", True):
        providers += NUMPY_TIER
    return partita.InferenceSession(model, partita.SessionOptions(**options), providers)


def run_reference(model, feeds):
    return partita.InferenceSession(model, providers=NUMPY_TIER).run(None, feeds)


def assert_matches_reference(model, feeds, framework, tolerance=1e-5, **options):
    """Compare with the NumPy tier and return the session. A FallbackWarning fails the test."""
    session = create_coreml_session(model, framework, **{"allow_fallback": False, **options})
    with warnings.catch_warnings():
        warnings.simplefilter("error", partita.FallbackWarning)
        assert_outputs_match(session.run(None, feeds), run_reference(model, feeds), tolerance)
    return session


def get_region_providers(records):
    """Return the provider of each region, in order."""
    region_providers = {record.region: record.provider for record in records if record.provider}
    return [region_providers[region_index] for region_index in sorted(region_providers)]
