"""The `onnx.backend` adapter."""

import pytest
from onnx import helper

import partita
from partita import backend
from tests.support.models import CHAIN, make_floats, parse_model


@pytest.mark.parametrize("inputs", [make_floats(-1, 2), [make_floats(-1, 2)], {"x": make_floats(-1, 2)}])
def test_inputs_accept_array_list_or_dict(inputs):
    [y] = backend.run_model(parse_model(CHAIN), inputs)
    assert y.tolist() == [0, 4]


def test_run_node_honours_the_opset():
    node = helper.make_node("Softmax", ["x"], ["y"], axis=0)
    x = make_floats(0, 0, 0, 0).reshape(2, 2)
    assert backend.run_node(node, [x])[0][0, 0] == 0.5
    assert backend.run_node(node, [x], opset_version=11)[0][0, 0] == 0.25


def test_wrong_devices_and_input_counts_are_rejected():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    with pytest.raises(partita.InvalidArgument, match="TPU"):
        backend.prepare(parse_model(CHAIN), "TPU")
    with pytest.raises(partita.InvalidArgument, match="has 0 values; expected 1"):
        backend.run_model(parse_model(CHAIN), [])
