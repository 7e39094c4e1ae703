"""Published clients, unmodified, match onnxruntime under `partita exec`."""

import numpy as np
import pytest

from tests.clients import harness

# Absolute tolerances. A vocoder amplifies rounding errors.
TOLERANCES = {"scores": 1e-4, "speech": 1e-4, "vectors": 1e-5, "audio": 2e-3}


@pytest.fixture(scope="module")
def client_directory(tmp_path_factory):
    harness.prepare_directory(directory := tmp_path_factory.mktemp("clients"))
    return directory


@pytest.mark.parametrize("client", harness.CLIENTS)
def test_client_matches_onnxruntime(client, client_directory):
    expected_results, actual = (
        harness.run_client(client, runtime, client_directory)["results"] for runtime in harness.LAUNCHERS
    )
    for name, expected in expected_results.items():
        assert expected.size > 1, f"the client found no {name}"
        if name in TOLERANCES:
            np.testing.assert_allclose(actual[name], expected, 0, TOLERANCES[name], strict=True)
        else:
            np.testing.assert_array_equal(actual[name], expected, strict=True)
