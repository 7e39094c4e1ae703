"""The classification losses, compiled."""

import numpy as np
import pytest

from tests.support.lowering import assert_lowered, assert_refused
from tests.support.nodes import make_ints, make_normal

LOSSES = ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]


@pytest.mark.parametrize("op_type", LOSSES)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses(op_type, reduction):
    labels = np.arange(38, dtype=np.int32).reshape(2, 19) % 6 - 1
    assert_lowered(op_type, make_normal(3, 21), make_ints(20, 0, 4), reduction=reduction, symbolic=True)
    assert_lowered(op_type, make_normal(2, 5, 19), labels, np.exp(make_normal(5)), reduction=reduction, ignore_index=-1)


@pytest.mark.parametrize("op_type", LOSSES)
@pytest.mark.parametrize("label", [-1, 5])
def test_out_of_range_label_raises(op_type, label):
    assert_refused(
        op_type, make_normal(2, 5), make_ints(0, label), message=r"target contains -?\d+; expected values in"
    )
