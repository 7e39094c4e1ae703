"""Loop nests that change a tensor's layout, at sizes around block boundaries."""

import numpy as np
import pytest

from tests.support.cpu.compiled import verify_and_list_kernels
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

SIZES = [(40, 33), (16, 16), (1, 5), (3, 17), (15, 1), (9, 8), (200, 190)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.bool_])
def test_transposing_copy(dtype, lanes):
    g = GraphBuilder()
    model = g.build_model(g.Transpose(g.add_input("x", ["m", 2, "n"], dtype), perm=[2, 1, 0]))
    series = ({"x": np.maximum(make_normal(m, 2, n) * 20, 0).astype(dtype)} for m, n in SIZES)
    assert "TransposeKernel" in verify_and_list_kernels(model, series, lanes)


def test_elementwise_over_mixed_layouts(lanes):
    g = GraphBuilder()
    a, b, c = g.add_input("a", ["m", "n"]), g.add_input("b", ["n", "m"]), g.add_input("c", ["n", 1])
    model = g.build_model(g.Tanh(g.Add(g.Mul(g.Transpose(a), b), c)))
    series = ({"a": make_normal(m, n), "b": make_normal(n, m), "c": make_normal(n, 1)} for m, n in SIZES)
    assert "TransposeKernel" in verify_and_list_kernels(model, series, lanes)


@pytest.mark.parametrize("colours", [2, 3, 5])
def test_padded_planes_are_interleaved(colours, lanes):
    g = GraphBuilder()
    padded = g.Pad(g.add_input("x", [colours, "m", "n"]), [0, 1, 2, 0, 3, 1])
    model = g.build_model(g.Transpose(padded, perm=[1, 2, 0]))
    series = ({"x": make_normal(colours, m, n)} for m, n in SIZES)
    assert "InterleaveKernel" in verify_and_list_kernels(model, series, lanes)


@pytest.mark.parametrize("times", [2, 3, 4])
def test_repeated_elements_are_interleaved(times, lanes):
    g = GraphBuilder()
    scales = np.array([1, 2, times], np.float32)
    model = g.build_model(g.Neg(g.Resize(g.add_input("x", [3, "m", "n"]), None, scales)))
    series = ({"x": make_normal(3, m, n)} for m, n in SIZES)
    assert "InterleaveKernel" in verify_and_list_kernels(model, series, lanes)
