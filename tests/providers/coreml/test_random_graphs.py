"""Random graphs with mixed Core ML and CPU regions, against the NumPy tier."""

import pytest

from tests.support.coreml.sessions import assert_matches_reference
from tests.support.random_graphs import TOLERANCE, generate_portable_graph


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 250), marks=pytest.mark.full)], ids=str)
def test_random_graphs(framework, seeds):
    for seed in seeds:
        print("seed", seed)  # Shown if it fails.
        model, feed_sets = generate_portable_graph(seed)
        for feeds in feed_sets[:2]:
            assert_matches_reference(model, feeds, framework, TOLERANCE, allow_fallback=True)
        framework.packages.clear()
    assert len(framework.feeds) > len(seeds) // 2
