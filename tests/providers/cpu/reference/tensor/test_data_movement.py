"""The shape, gather, scatter and selection operators."""

import numpy as np
import pytest

from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    make_floats,
    make_ints,
    make_normal,
    run_numpy,
)

X = make_normal(2, 3, 4)
EMPTY = make_normal(2, 0, 4)
SCALAR = make_normal()
STRINGS = np.array([["a", "bc"], ["", "d"]], object)
TIES = make_floats(1, 3, 3, 0, 1, 3)


@pytest.mark.parametrize("seed", range(100))
def test_slice(seed):
    rng = np.random.default_rng(seed)
    x = make_normal(*rng.integers(0, 7, 3).tolist())
    count = rng.integers(1, 4)
    axes = rng.permutation(3)[:count] - 3 * rng.integers(0, 2, count)
    starts, ends = rng.choice([*range(-8, 9), -(2**63), 2**62], (2, count))
    assert_matches_onnxruntime("Slice", x, starts, ends, axes, rng.choice([-3, -1, 1, 2], count))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode, seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 4)
    axes = rng.permutation(3)[:count] - 3 * rng.integers(0, 2, count)
    pads = rng.integers(-1, 3, 2 * count)
    assert_matches_onnxruntime("Pad", make_normal(5, 6, 5), pads, np.float32(7), axes, mode=mode)


CASES = [
    ("Slice", [X], {"starts": [1, -3], "ends": [9, -1], "axes": [0, 2], "opset": 9}),
    ("Pad", [X], {"pads": [0, 1, 2, 1, 0, -1], "value": 2.5, "opset": 7}),
    ("Pad", [EMPTY, make_ints(0, 1, 0, 0, 1, 0)], {}),
    ("Split", [X], {"split": [1, 3], "axis": -1, "outputs": 2, "opset": 11}),
    ("Split", [X, make_ints(0, 3)], {"axis": 1, "outputs": 2}),
    ("Split", [X], {"axis": -2, "num_outputs": 2, "outputs": 2}),
    ("Squeeze", [make_normal(1, 3, 1)], {"axes": [-1], "opset": 11}),
    ("Squeeze", [make_normal(1, 1)], {}),
    ("Unsqueeze", [SCALAR], {"axes": [1, 0], "opset": 7}),
    ("Unsqueeze", [STRINGS, make_ints(-1, 0)], {}),
    ("Reshape", [EMPTY, make_ints(0, -1)], {}),
    ("Reshape", [make_normal(1), make_ints()], {}),
    ("Flatten", [EMPTY], {"axis": -1}),
    ("Flatten", [SCALAR], {"axis": 0}),
    ("Transpose", [EMPTY], {}),
    ("Concat", [X, EMPTY, X], {"axis": -2}),
    ("Concat", [STRINGS, STRINGS], {"axis": 1}),
    ("Expand", [make_normal(3, 1), make_ints(2, 1, 0)], {}),
    ("Tile", [STRINGS, make_ints(2, 3)], {}),
    ("Tile", [X, make_ints(1, 0, 2)], {}),
    ("Shape", [X], {"start": -9, "end": -1}),
    ("Size", [EMPTY], {}),
    ("DepthToSpace", [make_normal(2, 18, 2, 4)], {"blocksize": 3, "opset": 7}),
    ("DepthToSpace", [make_normal(2, 18, 2, 4)], {"blocksize": 3, "mode": "CRD"}),
    ("SpaceToDepth", [make_normal(2, 2, 6, 9)], {"blocksize": 3}),
    ("Trilu", [X, np.int64(-1)], {"upper": 0}),
    ("ConstantOfShape", [make_ints()], {}),
    ("EyeLike", [X[0]], {"k": -1, "dtype": 7}),
    ("Range", [*make_floats(0, 1, 0.25)], {}),
    ("Range", [*make_ints(5, 9, -1)], {}),
    ("Range", [*make_ints(2**60, 2**60 - 4096, -1024)], {}),
    ("Gather", [X, np.int32(-1)], {"axis": -2}),
    ("Gather", [X, np.array([[0, -1], [1, 1]])], {"axis": 1}),
    ("Gather", [STRINGS[0], np.int64(1)], {}),
    ("Gather", [X, make_ints()], {"axis": 2}),
    ("GatherElements", [X, np.array([[[-1, 0], [2, 1]]])], {"axis": -1}),
    ("GatherND", [X, np.array([[[-1], [0]], [[1], [1]]])], {"batch_dims": 1}),
    ("GatherND", [X, make_ints(1, -1, 2)], {}),
    ("Scatter", [X[0], np.array([[2, 0]]), make_normal(1, 2)], {"opset": 9}),
    ("ScatterElements", [TIES, make_ints(1, -5, 0), make_floats(2, 3, 4)], {"reduction": "mul"}),
    ("ScatterND", [X, np.array([[0, -1], [0, 2]]), make_normal(2, 4)], {"reduction": "add"}),
    ("NonZero", [X > 0], {}),
    ("NonZero", [EMPTY], {}),
    ("Compress", [X, np.array([False, True])], {"axis": -1}),
    ("Compress", [X, np.array([True, False, True])], {"opset": 9}),
    ("OneHot", [np.array([[0, -1], [5, -4]]), np.int64(3), make_floats(2, 7)], {"axis": -2}),
    ("TopK", [X], {"k": 2, "axis": 1, "outputs": 2, "opset": 9}),
    ("TopK", [TIES, make_ints(4)], {"outputs": 2}),
    ("TopK", [TIES, make_ints(4)], {"largest": 0, "outputs": 2}),
    ("TopK", [make_ints(-(2**63), 2**63 - 1, 0), make_ints(2)], {"outputs": 2}),
    ("TopK", [X, make_ints(0)], {"outputs": 2}),
]


@pytest.mark.parametrize(("op_type", "inputs", "node"), CASES, ids=[case[0] for case in CASES])
def test_matches_onnxruntime(op_type, inputs, node):
    assert_matches_onnxruntime(op_type, *inputs, **node)


def test_pad_uses_empty_string():
    assert_outputs_match(run_numpy("Pad", STRINGS[0], make_ints(1, 0)), [np.array(["", "a", "bc"], object)])


def test_pad_may_crop_more_than_the_input():
    assert_outputs_match(run_numpy("Pad", make_floats(1, 2), make_ints(-3, 4)), [make_floats(0, 0, 0)])
    assert_outputs_match(run_numpy("Pad", make_floats(1, 2), make_ints(4, -3)), [make_floats(0, 0, 0)])


def test_scatter_mean_rounds_down_without_overflow():
    x, updates = np.array([100, -2, 5], np.int8), np.array([120, 120, -1], np.int8)
    actual = run_numpy("ScatterElements", x, make_ints(0, 0, 1), updates, reduction="mean", opset=29)
    assert_outputs_match(actual, [np.array([113, -2, 5], np.int8)])
