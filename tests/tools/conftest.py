"""Fixtures for tests of the `partita` command."""

import json

import onnx
import pytest

from partita import provider_registry
from partita_tools.cli import main
from tests.support.fake_providers import make_fake_provider
from tests.support.models import CHAIN, parse_model


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """A function that runs a command line in a directory that holds `model.onnx`, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, model=CHAIN, fails=False):
        onnx.save(parse_model(model) if isinstance(model, str) else model, "model.onnx")
        status = main(line.split())
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        if fails:
            assert (out, err.count("\n")) == ("", 1)
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out

    return run_command


@pytest.fixture
def install_provider(monkeypatch):
    """A function that registers a provider class as an entry point would."""

    def register_provider(provider):
        names, load = provider_registry._list_registered_names(), provider_registry._load_tiers
        monkeypatch.setattr(provider_registry, "_list_registered_names", lambda: [*names, provider.name])
        monkeypatch.setattr(
            provider_registry, "_load_tiers", lambda n: ([provider], None) if n == provider.name else load(n)
        )

    return register_provider


@pytest.fixture
def unavailable_provider(install_provider):
    install_provider(make_fake_provider("FakeExecutionProvider", {"first"}, absence=lambda self: "no card"))
