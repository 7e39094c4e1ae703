"""The element type table must agree with the installed onnx package."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from partita.ir import dtypes


@pytest.mark.parametrize("name", TensorProto.DataType.keys()[1:])
def test_element_type_matches_onnx(name):
    code = TensorProto.DataType.Value(name)
    expected = helper.tensor_dtype_to_np_dtype(code)
    assert dtypes.from_onnx(code) == dtypes.from_onnx(name) == expected
    assert dtypes.to_onnx(expected) == code
    assert dtypes.get_onnx_name(code) == name.lower()


def test_unicode_dtype_maps_to_string():
    assert dtypes.to_onnx(np.dtype("U3")) == TensorProto.STRING


@pytest.mark.parametrize("element_type", [0, -1, 1000, "UNDEFINED", "REAL"])
def test_unknown_element_type_is_rejected(element_type):
    with pytest.raises(ValueError, match="is not an ONNX element type"):
        dtypes.from_onnx(element_type)


def test_dtype_without_element_type_is_rejected():
    with pytest.raises(ValueError, match="has no ONNX element type"):
        dtypes.to_onnx(np.dtype("M8[s]"))
