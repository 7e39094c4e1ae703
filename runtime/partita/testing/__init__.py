"""Tools for testing a provider."""

from partita.testing.provider_check import ProviderReport, check_provider

__all__ = ["ProviderReport", "check_provider"]
