"""The `--full` option, and environment variables that isolate the tests from the user's cache and telemetry."""

import os
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_configure(config):
    # Set before collection, because test modules import onnxruntime and Partita.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    cache = tempfile.TemporaryDirectory(prefix="partita-cache-", ignore_cleanup_errors=True)
    os.environ["PARTITA_CACHE_DIR"] = cache.name
    config.add_cleanup(cache.cleanup)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        for item in items:
            if item.get_closest_marker("full"):
                item.add_marker(pytest.mark.skip(reason="runs only with --full"))
