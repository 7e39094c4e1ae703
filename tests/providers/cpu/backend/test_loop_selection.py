"""Long reductions with few results, which are split into two kernels."""

import pytest

from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal


@pytest.mark.parametrize("axes", [[0], [0, 1]])
def test_split_reduction_of_any_length(axes, lanes):
    g = GraphBuilder()
    x = g.add_input("x", ["m", 35])
    centered = g.Sub(x, g.ReduceMean(x, axes))
    model = g.build_model(g.Div(centered, g.ReduceMax(g.Abs(centered), axes)), g.ReduceMin(x, axes))
    assert_matches_numpy(model, ({"x": make_normal(m, 35)} for m in (4001, 2, 31, 32, 33)), lanes)
