"""Concat inputs that are written directly into the result."""

import pytest

from tests.support.cpu.compiled import ALL_LANES, verify_and_list_kernels
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

SERIES = [{"x": make_normal(n, 9, h, w)} for n, h, w in [(1, 20, 21), (2, 3, 5), (1, 1, 1)]]


def add_convolution(g, x, channels, filters, kernel_size=1):
    w = g.add_weight(filters, channels, kernel_size, kernel_size, scale=0.1)
    return g.Relu(g.Conv(x, w, pads=[kernel_size // 2] * 4))


@pytest.mark.parametrize("lanes", ALL_LANES)
def test_inputs_with_other_consumers_need_no_copy(lanes):
    g = GraphBuilder()
    first = add_convolution(g, g.add_input("x", [None, 9, None, None]), 9, 35)
    parts = (
        first,
        add_convolution(g, first, 35, 17, 3),
        g.MaxPool(first, kernel_shape=[3, 3], pads=[1] * 4),
    )
    y = add_convolution(g, g.Concat(*parts, axis=1), 87, 12)
    assert "LoopNestKernel" not in verify_and_list_kernels(g.build_model(y), SERIES, lanes)


def test_inputs_of_several_concats():
    g = GraphBuilder()
    a = add_convolution(g, g.add_input("x", [None, 9, None, None]), 9, 16)
    b, c = add_convolution(g, a, 16, 8), g.Tanh(g.Add(a, g.GlobalAveragePool(a)))
    pair = g.Concat(a, b, axis=1)
    concats = [(pair, 24), (g.Concat(b, c, axis=1), 24), (g.Concat(a, a, axis=1), 32)]
    concats.append((g.Concat(pair, add_convolution(g, pair, 24, 10), axis=1), 34))
    verify_and_list_kernels(g.build_model(*(add_convolution(g, x, n, 5) for x, n in concats), c), SERIES)
