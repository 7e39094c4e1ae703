"""Every entry point rejects masked elements, and accepts a masked array that has none."""

import queue

import numpy as np
import onnx
import pytest

import partita
from partita import InvalidArgument, OrtValue, backend, ops
from partita.ray import Predictor
from tests.support.models import make_floats, make_session
from tests.support.models import parse_model as parse_model

DATA = make_floats(1, 2, 3)
VECTOR = "(float[n] x) => (float[n] y) { y = Neg(x) }"
MATRIX = "(float[m, n] x) => (float[m, n] y) { y = Neg(x) }"


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def run_model(x, text=VECTOR):
    return make_session(text).run(None, {"x": x})[0]


def run_repeatedly(x):
    session = make_session(VECTOR)
    return [session.run(None, {"x": feed}) for feed in (DATA, DATA, DATA, x)][-1][0]


def run_sequence(x):
    text = "(seq(float[n]) x) => (float[n] y) { c = ConcatFromSequence<axis = 0>(x)  y = Neg(c) }"
    return run_model([x], text)


def run_binding(x):
    session = make_session(VECTOR)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def run_updated_value(x):
    value = OrtValue.ortvalue_from_numpy(np.zeros_like(DATA))
    value.update_inplace(x)
    return run_model(value)


def run_direct_call(x):
    return [ops.Neg(operand) for operand in (DATA, DATA, x)][-1]


def make_object_column(row):
    column = np.empty(1, object)
    column[0] = row
    return column


# Each entry point negates its argument. The text is how its error names that argument.
ENTRY_POINTS = {
    "run": ("input 'x'", run_model),
    "repeated run": ("input 'x'", run_repeatedly),
    "list of rows": ("input 'x'", lambda x: run_model([x], MATRIX)),
    "list of elements": ("input 'x'", lambda x: run_model([list(x)], MATRIX)),
    "array protocol": ("input 'x'", lambda x: run_model(ArrayLike(x))),
    "sequence": ("input 'x'", run_sequence),
    "binding": ("input 'x'", run_binding),
    "OrtValue": ("input 'x'", lambda x: run_model(OrtValue(x))),
    "from numpy": ("numpy_obj", lambda x: run_model(OrtValue.ortvalue_from_numpy(x))),
    "with type": ("data", lambda x: run_model(OrtValue.ortvalue_from_numpy_with_onnx_type(x, 1))),
    "from dlpack": ("data", lambda x: run_model(OrtValue.from_dlpack(x))),
    "update in place": ("np_arr", run_updated_value),
    "direct call": ("input 0", run_direct_call),
    "direct call with a list": ("input 0", lambda x: ops.Neg(list(x))),
    "backend": (
        "input 'x'",
        lambda x: backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x])[0],
    ),
    "predictor": ("input 'x'", lambda x: Predictor(parse_model(VECTOR))({"x": x})["y"]),
    "predictor rows": (
        "column 'x'",
        lambda x: Predictor(parse_model(MATRIX))({"x": make_object_column(x)})["y"],
    ),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_masked_elements_are_rejected(entry_point):
    description, negate = ENTRY_POINTS[entry_point]
    with pytest.raises(InvalidArgument, match=f"^{description} has masked elements"):
        negate(np.ma.array(DATA, mask=[False, True, False]))


@pytest.mark.parametrize("mask", [np.ma.nomask, [False] * 3])
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_empty_mask_is_accepted(entry_point, mask):
    result = ENTRY_POINTS[entry_point][1](np.ma.array(DATA, mask=mask))
    assert type(result) is np.ndarray and result.ravel().tolist() == [-1, -2, -3]


def test_run_async_reports_masked_elements():
    errors = queue.Queue()
    feeds = {"x": np.ma.masked_equal(DATA, 2)}
    make_session(VECTOR).run_async(None, feeds, lambda _, __, error: errors.put(error), None)
    assert "input 'x' has masked elements" in errors.get(timeout=60)


def test_masked_sparse_values_are_rejected():
    with pytest.raises(InvalidArgument, match="values has masked elements"):
        partita.SparseTensor.sparse_coo_from_numpy([5], np.ma.masked_equal(DATA, 2), [0, 1, 2])


def test_masked_attribute_is_rejected():
    with pytest.raises(InvalidArgument, match="attribute 'value' has masked elements"):
        ops.Constant(value=np.ma.masked_equal(DATA, 2))
