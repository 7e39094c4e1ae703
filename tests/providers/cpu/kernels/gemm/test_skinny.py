"""GEMM with small weights, for every value of `k_group`."""

import pytest

from tests.support.cpu.compiled import verify_and_list_kernels
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

# Channels, filters, taps, stride and padding.
CASES = [(3, 24, 3, 2, 1), (24, 12, 2, 1, 1), (10, 24, 3, 2, 1), (8, 3, 1, 1, 0), (9, 70, 1, 1, 0)]
SIZES = [(1, 40, 41), (2, 3, 7), (1, 2, 8), (3, 9, 2), (1, 5, 17)]


@pytest.mark.parametrize(("channels", "filters", "taps", "stride", "pad"), CASES)
def test_convolution(channels, filters, taps, stride, pad, lanes):
    g = GraphBuilder()
    x, w = (g.add_input("x", [None, channels, None, None]), g.add_weight(filters, channels, taps, taps))
    y = g.Conv(x, w, g.add_weight(filters), strides=[stride] * 2, pads=[pad] * 4)
    model = g.build_model(g.Transpose(g.Relu(y), perm=[0, 2, 3, 1]))
    series = ({"x": make_normal(batch, channels, *space)} for batch, *space in SIZES)
    assert "SkinnyGemm" in verify_and_list_kernels(model, series, lanes)


def test_matmul_with_residual(lanes):
    g = GraphBuilder()
    x = g.add_input("x", ["m", 20])
    model = g.build_model(g.Add(g.MatMul(x, g.add_weight(20, 20)), x))
    series = ({"x": make_normal(m, 20)} for m in (3001, 1, 5, 6, 7, 8, 9))
    assert "SkinnyGemm" in verify_and_list_kernels(model, series, lanes)
