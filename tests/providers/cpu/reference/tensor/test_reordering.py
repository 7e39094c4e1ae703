"""ReverseSequence, TensorScatter, CenterCropPad and Unique against onnxruntime."""

import numpy as np
import pytest

import partita
from tests.support.nodes import assert_matches_onnxruntime, make_ints, make_normal, run_numpy

DIGITS = np.random.default_rng(0).integers(0, 2, (7, 2, 6))
STRINGS = np.array(["pear", "fig"], object)[DIGITS]


@pytest.mark.parametrize("x", [make_normal(4, 4, 2), STRINGS[:4, 0, :4]])
@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(x, time_axis):
    node = {"time_axis": time_axis, "batch_axis": 1 - time_axis, "opset": 10}
    assert_matches_onnxruntime("ReverseSequence", x, make_ints(4, 0, 1, 3), **node)


@pytest.mark.parametrize(
    ("starts", "mode"),
    [(None, "linear"), (make_ints(3, 0), "linear"), (make_ints(4, 13), "circular")],
)
@pytest.mark.parametrize(("axis", "shape"), [(1, (2, 2, 5, 5)), (-1, (2, 5, 5, 2))])
def test_tensor_scatter(starts, mode, axis, shape):
    inputs = make_normal(2, 5, 5, 5), make_normal(*shape), starts
    assert_matches_onnxruntime("TensorScatter", *inputs, mode=mode, axis=axis, opset=24)


@pytest.mark.parametrize(("shape", "axes"), [((2, 9, 6), None), ((3, 7), [-1, 0])])
def test_center_crop_pad(shape, axes):
    assert_matches_onnxruntime("CenterCropPad", make_normal(5, 4, 6), make_ints(*shape), axes=axes)


@pytest.mark.parametrize("x", [DIGITS, DIGITS.astype(np.float32) - 1, STRINGS, DIGITS[:, 0, 0]])
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique(x, axis, is_sorted):
    assert_matches_onnxruntime("Unique", x, axis=axis, sorted=is_sorted, outputs=4, opset=11)


def test_unique_of_empty_input():
    actual = run_numpy("Unique", make_normal(0, 3), axis=0, outputs=4)
    assert [part.shape for part in actual] == [(0, 3), (0,), (0,), (0,)]


@pytest.mark.parametrize(
    ("op_type", "inputs", "cause"),
    [
        ("ReverseSequence", [make_normal(2, 2), make_ints(1, 3)], "sequence_lens"),
        (
            "TensorScatter",
            [make_normal(1, 4, 2), make_normal(1, 2, 2), make_ints(3)],
            "write_indices",
        ),
        ("TensorScatter", [make_normal(1, 4, 2), make_normal(1, 2, 1)], "update"),
        ("CenterCropPad", [make_normal(2, 2), make_ints(1)], "shape"),
    ],
)
def test_invalid_nodes(op_type, inputs, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        run_numpy(op_type, *inputs, opset=24)
