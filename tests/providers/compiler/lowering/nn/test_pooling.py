"""Pooling in planar and channels-last layouts, including separable reduction of large windows."""

import numpy as np
import pytest

from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal


@pytest.mark.parametrize(
    "sliding",
    [
        {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [2, 3], "pads": [1, 0, 0, 2], "strides": [1, 3], "dilations": [2, 1]},
        {"kernel_shape": [3, 2], "auto_pad": "SAME_LOWER", "strides": [2, 2]},
        {"kernel_shape": [5, 7], "pads": [2, 1, 4, 3]},
        {"kernel_shape": [5, 5], "pads": [4] * 4, "dilations": [1, 2]},
        {"kernel_shape": [5, 21], "pads": [0, 20, 3, 0]},
    ],
    ids=str,
)
@pytest.mark.parametrize("channels", [1, 9])
def test_channels_first_and_channels_last(sliding, channels):
    graph = GraphBuilder()
    x = graph.add_input("x", [2, channels, "m", "n"])
    images = x, graph.Conv(x, graph.add_weight(channels, channels, 1, 1))
    model = graph.build_model(*(op(y, **sliding) for y in images for op in (graph.MaxPool, graph.AveragePool)))
    feed_sets = [{"x": make_normal(2, channels, *size)} for size in [(9, 40), (3, 4), (6, 17)]]
    feed_sets[0]["x"][1, 0, 4, 5] = np.nan
    assert_matches_numpy(model, feed_sets, threads=[2])
