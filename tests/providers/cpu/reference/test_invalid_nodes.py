"""An invalid node raises an error that names it and the cause."""

import numpy as np
import pytest

import partita
from tests.support.nodes import make_floats, make_ints, make_normal, run_numpy

X = make_normal(2, 3, 4)

CASES = [
    ("Add", [X, make_normal(5)], {}, "broadcast"),
    ("BitShift", [np.uint8(1), np.uint8(1)], {"direction": "UP"}, "'UP' is not one of"),
    ("Clip", [X, make_normal(4)], {}, r"min has shape \[4\]; expected a single element"),
    ("PRelu", [X[0], X], {}, "slope .* does not broadcast"),
    ("Softmax", [X], {"axis": 3}, "axis 3 is out of range"),
    ("Softmax", [X], {"axis": 3, "opset": 11}, "axis 3 is out of range"),
    ("Dropout", [X, np.float32(1), np.True_], {}, r"ratio is 1.0; expected a value in \[0, 1\)"),
    ("Cast", [np.array(["one"], object)], {"to": 1}, "'one'"),
    ("BitCast", [X], {"to": 7, "opset": 26}, "differ in bit width"),
    ("Reshape", [X, make_ints(5, -1)], {}, "cannot reshape"),
    ("Squeeze", [X, make_ints(1)], {}, "cannot squeeze"),
    ("Transpose", [X], {"perm": [0, 0, 1]}, "twice"),
    ("Slice", [X, make_ints(0), make_ints(1), make_ints(0), make_ints(0)], {}, "step is zero"),
    ("Split", [X, make_ints(1, 2)], {"outputs": 2}, "cannot split"),
    ("Expand", [X, make_ints(2, 4)], {}, "do not broadcast"),
    ("Tile", [X, make_ints(2)], {}, "expected 3 non-negative counts"),
    ("Concat", [X, X[:, :2]], {"axis": 0}, "must match"),
    ("Pad", [X, make_ints(1, 1)], {}, "2 pads do not fit 3 axes"),
    ("Pad", [make_floats(), make_ints(1, 1)], {"mode": "edge"}, "no elements to repeat"),
    ("DepthToSpace", [X[None]], {"blocksize": 2}, "has 2 channels; expected a multiple"),
    ("ConstantOfShape", [make_ints(2, -1)], {}, "negative"),
    ("Range", [*make_ints(0, 5, 0)], {}, "delta is zero"),
    ("Gather", [X, make_ints(3)], {"axis": 1}, "index 3 is out of range for axis 1 of size 3"),
    ("GatherElements", [X, make_ints(0)], {}, r"indices has shape \[1\]; expected at most"),
    ("GatherND", [X, make_ints(0, -4)], {}, "index -4 is out of range"),
    ("ScatterND", [X, make_ints(0), make_normal(4)], {}, r"updates has shape \[4\]; expected \[3, 4\]"),
    ("Compress", [X, np.ones(3, bool)], {"axis": 0}, "out of range"),
    ("TopK", [X, make_ints(5)], {"outputs": 2}, "k is 5"),
    ("ReduceSum", [X, make_ints(-4)], {}, "axis -4 is out of range"),
    ("MatMul", [X, X], {}, "cannot multiply"),
    ("Gemm", [X[0], X[0].T, make_normal(2, 3, 3)], {}, "C .* does not broadcast"),
    ("Conv", [X, make_normal(1, 4, 1)], {}, "3 channels but the weight expects 4"),
    ("Conv", [X, make_normal(2, 3, 1), make_normal(1)], {}, "bias .* expected one value per channel"),
    ("MaxPool", [X], {"kernel_shape": [6]}, "does not fit a size of 4"),
    ("AveragePool", [X], {"kernel_shape": [2], "strides": [0]}, "must be positive"),
    ("BatchNormalization", [X, *make_normal(4, 1)], {}, "scale .* expected one value per channel"),
    ("GroupNormalization", [X, *make_normal(2, 3)], {"num_groups": 2}, "num_groups is 2; expected a divisor"),
    ("Resize", [X, None, make_floats(2)], {}, "each of 3 axes"),
    ("Resize", [X, None, make_floats(1, 1, 2)], {"mode": "area"}, "'area' is not one of"),
]


@pytest.mark.parametrize(("op_type", "inputs", "node", "cause"), CASES, ids=[case[0] for case in CASES])
def test_error_names_node_and_cause(op_type, inputs, node, cause):
    with pytest.raises(partita.PartitaError, match=f"{op_type}.*{cause}"):
        run_numpy(op_type, *inputs, **node)
