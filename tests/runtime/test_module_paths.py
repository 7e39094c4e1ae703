"""Module paths that are held in strings resolve, so that moving a module cannot break them silently."""

import importlib
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import partita
from partita.api import onnxruntime_alias

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
ENTRY_POINTS = [path for group in (PROJECT["scripts"], *PROJECT["entry-points"].values()) for path in group.values()]


@pytest.mark.parametrize("name", partita._LAZY_EXPORTS)
def test_lazy_export_resolves(name):
    assert name in partita.__all__
    assert partita.__getattr__(name).__name__.rpartition(".")[2] == name


def test_every_export_exists():
    assert [name for name in partita.__all__ if not hasattr(partita, name)] == []


@pytest.mark.parametrize("module_name", onnxruntime_alias._TARGET_MODULES.values())
def test_alias_target_resolves(module_name):
    assert importlib.import_module(module_name).__name__ == module_name


def test_every_capi_module_has_an_alias():
    assert {f"onnxruntime.capi.{name}" for name in partita.capi.__all__} <= onnxruntime_alias._TARGET_MODULES.keys()


@pytest.mark.parametrize("path", ENTRY_POINTS)
def test_entry_point_resolves(path):
    assert callable(pkgutil.resolve_name(path))


def test_import_does_not_load_lazy_modules():
    code = "import partita, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {f"partita.{path}" for path in partita._LAZY_EXPORTS.values()}.isdisjoint(loaded)
