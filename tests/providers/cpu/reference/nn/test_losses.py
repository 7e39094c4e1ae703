"""The losses, Det and MeanVarianceNormalization against onnxruntime."""

import numpy as np
import pytest

import partita
from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    make_ints,
    make_normal,
    run_numpy,
)


@pytest.mark.parametrize(("op_type", "outputs"), [("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weights", [None, np.abs(make_normal(5))])
@pytest.mark.parametrize("ignore_index", [None, 2, -100])
def test_losses(op_type, outputs, reduction, weights, ignore_index):
    labels = np.random.default_rng(0).integers(0, 5, (3, 4))
    labels[1, 1] = ignore_index or 0
    node = {"reduction": reduction, "ignore_index": ignore_index, "outputs": outputs, "opset": 13}
    assert_matches_onnxruntime(op_type, make_normal(3, 5, 4), labels, weights, **node)


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 4, 4), (0, 2, 2)])
def test_det(shape):
    assert_matches_onnxruntime("Det", make_normal(*shape), opset=11)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("axes", [None, [1, 2], [-1]])
def test_mean_variance_normalization(opset, axes):
    assert_matches_onnxruntime("MeanVarianceNormalization", make_normal(2, 3, 4, 5), axes=axes, opset=opset)


def test_constant_input_normalizes_to_zero():
    x = np.full((2, 2, 2, 2), 300, np.float16)
    assert_outputs_match(run_numpy("MeanVarianceNormalization", x), [np.zeros_like(x)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "cause"),
    [
        (
            "NegativeLogLikelihoodLoss",
            [make_normal(2, 3), make_ints(0, -1)],
            r"target contains -1; expected values in \[0, 2\]",
        ),
        ("SoftmaxCrossEntropyLoss", [make_normal(2, 3), make_ints(0)], "target"),
        ("Det", [make_normal(2, 3)], "square"),
    ],
)
def test_invalid_nodes(op_type, inputs, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        run_numpy(op_type, *inputs)
