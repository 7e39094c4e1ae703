"""Rows that are scaled by their own reductions, at sizes around block and vector boundaries."""

import numpy as np
import pytest

from partita_cpu.codegen import transcendental
from tests.support.cpu.compiled import create_compiled_session, verify_and_list_kernels
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal

SIZES = [(33, 81), (16, 64), (17, 5), (2, 2049), (7, 300), (150, 197), (1, 17), (5, 1)]


def generate_rows(dtype=np.float32):
    for m, n in SIZES:
        x = make_normal(2, m, n, dtype=dtype)
        x[0, 0, -1], x[1, -1, 0] = np.nan, -np.inf
        yield {"x": x}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_family(op_type, dtype, lanes):
    g = GraphBuilder()
    model = g.build_model(getattr(g, op_type)(g.add_input("x", [2, "m", "n"], dtype)))
    tolerance = 2e-3 if dtype == np.float16 else 1e-5
    assert "RowKernel" in verify_and_list_kernels(model, generate_rows(dtype), lanes, tolerance)


def test_cached_term_feeds_several_reductions_and_output(lanes):
    g = GraphBuilder()
    x = g.add_input("x", [2, "m", "n"])
    y = g.Tanh(g.Transpose(x, perm=[1, 0, 2]))
    model = g.build_model(g.Mul(g.Sub(y, g.ReduceMean(y, [2])), g.ReduceMax(y, [2])))
    assert "RowKernel" in verify_and_list_kernels(model, generate_rows(), lanes)


def test_reduction_shared_by_rows_uses_generic_kernel(lanes):
    g = GraphBuilder()
    x = g.add_input("x", [9, "m", "n"])
    model = g.build_model(g.Mul(g.Sub(x, g.ReduceMax(x, [1, 2])), g.add_input("w", ["m", 1])))
    series = [{"x": make_normal(9, 20, 30), "w": make_normal(20, 1)}]
    assert verify_and_list_kernels(model, series, lanes) == {"LoopNestKernel"}


def test_softmax_emits_exp_once(monkeypatch, tmp_path):
    monkeypatch.setenv("PARTITA_CACHE_DIR", str(tmp_path))
    emitted, exp = [], transcendental.FUNCTIONS["exp"]
    monkeypatch.setitem(transcendental.FUNCTIONS, "exp", lambda x: emitted.append(x) or exp(x))
    g = GraphBuilder()
    session = create_compiled_session(g.build_model(g.Softmax(g.add_input("x", [23, 64]))))
    session.run(None, {"x": make_normal(23, 64)})
    assert len(emitted) == 1
