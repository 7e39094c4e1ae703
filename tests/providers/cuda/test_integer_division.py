"""An integer divisor of 0 raises from generated CUDA kernels."""

import numpy as np
import pytest

from tests.support.cuda.sessions import assert_all_on_gpu, assert_matches_numpy, create_cuda_session
from tests.support.graphs import GraphBuilder
from tests.support.integer_division import GRAPHS, assert_only_zero_divisors_raise


@pytest.mark.parametrize("graph_name", GRAPHS)
def test_only_zero_divisor_raises(gpu, graph_name):
    assert_all_on_gpu(assert_only_zero_divisors_raise(graph_name, create_cuda_session))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_minimum_integer_divided_by_minus_one_wraps(gpu, dtype):
    g = GraphBuilder()
    a, b = (g.add_input(name, ["n"], dtype) for name in "ab")
    feeds = {"a": np.full(3, np.iinfo(dtype).min, dtype), "b": np.full(3, -1, dtype)}
    assert_all_on_gpu(assert_matches_numpy(g.build_model(g.Div(a, b), g.Mod(a, b)), [feeds]))
