"""LabelEncoder's key search on the compiled tier."""

import numpy as np
import pytest

from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.nodes import build_node_model

LIMITS = [np.iinfo(np.int64).min, np.iinfo(np.int64).max]


def assert_encodes(keys, unknown_keys):
    rng = np.random.default_rng(0)
    x = rng.permutation(np.concatenate([keys, keys + 1, np.array(unknown_keys, keys.dtype)]))
    name = "keys_floats" if keys.dtype.kind == "f" else "keys_int64s"
    node = {name: keys.tolist(), "values_int64s": list(range(len(keys)))}
    model, feeds = build_node_model("LabelEncoder", x, domain="ai.onnx.ml", opset=2, **node)
    assert_matches_numpy(model, [feeds], threads=[1, 2])


@pytest.mark.parametrize("count", [1, 2, 5, 1024, 3000])
@pytest.mark.parametrize("spacing", [1, 10**15])
def test_dense_and_sparse_integer_keys_with_duplicates(count, spacing):
    assert_encodes(np.random.default_rng(count).integers(-count, count, count) * spacing, LIMITS)


@pytest.mark.parametrize("limit", LIMITS)
def test_keys_at_int64_limits(limit):
    assert_encodes(limit - np.sign(limit) * np.arange(4), LIMITS)


@pytest.mark.parametrize("keys", [[np.nan], [2, np.nan, -0.0, np.nan, np.inf], [0.5, -np.inf, 3]])
def test_float_keys(keys):
    assert_encodes(np.array(keys, np.float32), [np.nan, np.inf, -np.inf, 0, 7])
