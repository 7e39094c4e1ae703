"""Scatter operators and CumSum on the compiled tier."""

import numpy as np
import pytest

import partita
from partita_cpu.backend import profiling
from tests.support.cpu.compiled import assert_matches_numpy, create_compiled_session
from tests.support.graphs import GraphBuilder

RNG = np.random.default_rng(0)


def generate_normal(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_repeated_indices_apply_in_order(reduction: str) -> None:
    graph = GraphBuilder()
    x, u = graph.add_input("x", ["n", 37]), graph.add_input("u", ["m", 37])
    rows, cells = graph.add_input("rows", ["m", 1], np.int64), graph.add_input("cells", ["m", 37], np.int32)
    model = graph.build_model(
        graph.ScatterND(x, rows, graph.Relu(u), reduction=reduction),
        graph.Neg(graph.ScatterElements(graph.Abs(x), cells, u, axis=0, reduction=reduction)),
    )
    feed_sets = [
        {
            "x": generate_normal(n, 37),
            "u": generate_normal(m, 37),
            "rows": RNG.integers(-n, n, (m, 1)),
            "cells": RNG.integers(-n, n, (m, 37), np.int32),
        }
        for n, m in [(5, 9), (1, 3), (4, 0)]
    ]
    assert_matches_numpy(model, feed_sets, threads=[2])


@pytest.mark.parametrize("index", [-4, 3, 2**40])
def test_out_of_range_index_raises(index: int) -> None:
    graph = GraphBuilder()
    y = graph.ScatterND(graph.add_input("x", [3, 2]), graph.add_input("i", [1, 1], np.int64), graph.add_weight(1, 2))
    with pytest.raises(partita.PartitaError, match="out of range"):
        create_compiled_session(graph.build_model(y)).run(None, {"x": generate_normal(3, 2), "i": np.array([[index]])})


def test_slice_assignment_is_one_fused_kernel() -> None:
    graph = GraphBuilder()
    x, u = graph.add_input("x", ["n", 6, 2]), graph.add_input("u", ["m", 2])
    rows = graph.Unsqueeze(graph.Range(1, graph.Add(graph.Gather(graph.Shape(u), 0), 1), 1), [1])
    model = graph.build_model(
        graph.Relu(graph.ScatterND(x, graph.Concat(rows, graph.Expand(4, graph.Shape(rows)), axis=1), u))
    )
    feed_sets = [{"x": generate_normal(n, 6, 2), "u": generate_normal(m, 2)} for n, m in [(5, 3), (9, 8), (2, 1)]]
    assert_matches_numpy(model, feed_sets, threads=[1])
    session = create_compiled_session(model)
    with profiling.record_kernels() as kernels:
        session.run(None, feed_sets[0])
    assert len(kernels) == 1
    with pytest.raises(partita.PartitaError, match="out of range"):
        session.run(None, {"x": generate_normal(3, 6, 2), "u": generate_normal(3, 2)})


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_cumsum_with_dynamic_length(axis: int, exclusive: int, reverse: int) -> None:
    graph = GraphBuilder()
    y = graph.CumSum(graph.Neg(graph.add_input("x", ["n", "m"])), axis, exclusive=exclusive, reverse=reverse)
    feed_sets = [{"x": generate_normal(*shape)} for shape in [(3, 150), (150, 3), (1, 1)]]
    assert_matches_numpy(graph.build_model(y), feed_sets, threads=[2])
