"""TopK selects the same elements as the NumPy tier."""

import numpy as np
import pytest

from partita.ir.dtypes import BFLOAT16
from tests.support.cpu.compiled import assert_matches_numpy, verify_and_list_kernels
from tests.support.lowering import assert_lowered, assert_refused, create_model_with_weights
from tests.support.models import parse_model
from tests.support.nodes import make_ints, make_normal

FLOATS = [np.float32, np.float64, np.float16, BFLOAT16]


def generate_tied_values(dtype, *shape):
    """Return an array with many ties, including the extremes of `dtype`."""
    if dtype in FLOATS:
        values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, *np.arange(-9, 9) / 4]
    else:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, *range(20)]
    return np.array(values, dtype)[np.random.default_rng(shape).integers(len(values), size=shape)]


@pytest.mark.parametrize("largest", [0, 1])
def test_lengths_around_each_level_of_the_tree(lanes, largest):
    node = {"largest": largest, "outputs": 2, "symbolic": True}
    model, _ = create_model_with_weights("TopK", make_normal(3, 4), make_ints(1), **node)
    series = [
        {"x0": generate_tied_values(np.float32, 11, size), "x1": make_ints(k)}
        for size in (1, 2, 15, 16, 17, 255, 256, 257, 4096, 4097)
        for k in (0, 1, size // 3, size)
    ]
    assert_matches_numpy(model, series, lanes, threads=[1, 3], tolerance=0)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint8, np.int16, np.int32, np.uint32])
def test_dtypes(dtype, largest):
    node = {"largest": largest, "outputs": 2, "opset": 24, "constants": [1]}
    assert_lowered("TopK", generate_tied_values(dtype, 3, 70), make_ints(70), tolerance=0, **node)


@pytest.mark.parametrize(("axis", "k"), [(0, 2), (1, 1), (2, 19), (-1, 1)])
def test_axes(axis, k):
    assert_lowered("TopK", make_normal(5, 1, 21, 3), k=k, axis=axis, outputs=2, opset=9, tolerance=0)


def test_top_k_joins_surrounding_region():
    model = parse_model("""(float[n, 40] x) => (float[n, 3] y) <int64[1] k = {3}> {
        transposed = Transpose(x)
        doubled = Add(transposed, transposed)
        best, indices = TopK<axis = 0>(doubled, k)
        rows = Transpose(indices)
        y = GatherElements<axis = 1>(x, rows)
    }""")
    assert "TopKKernel" in verify_and_list_kernels(model, [{"x": make_normal(n, 40)} for n in (2, 33)])


@pytest.mark.parametrize("k", [-1, 5])
def test_out_of_range_k_raises(k):
    assert_refused("TopK", make_normal(2, 4), make_ints(k), outputs=2, message=f"k is {k}")
