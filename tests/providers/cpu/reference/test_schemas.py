"""The kernels cover what ONNX's schemas allow: every attribute, and every dtype."""

import inspect

import numpy as np
import onnx
import pytest

from partita.ir import dtypes
from partita.operators.schemas import get_schema
from partita_cpu.reference import KERNELS
from tests.support.nodes import assert_outputs_match, make_floats, make_ints, run_numpy

LATEST_OPSET = onnx.defs.onnx_opset_version()


def test_kernels_accept_attributes_of_every_opset():
    missing = set()
    for versions in KERNELS:
        end = LATEST_OPSET
        for entry in versions:
            parameters = inspect.signature(entry.function).parameters
            has_var_keyword = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
            for opset in range(max(entry.since, 7), (entry.until or end) + 1):
                if not has_var_keyword and (schema := get_schema(entry.domain, entry.op_type, opset)):
                    unknown = schema.attributes.keys() - parameters.keys()
                    missing |= {(entry.op_type, schema.since_version, name) for name in unknown}
            end = entry.since - 1
    assert not missing


# The float32 operands are cast to each dtype; their values and results are exact in all of them.
DATA = make_floats(1, 0, 2, 1).reshape(2, 2)
BITS = DATA.clip(0, 1)  # For operators that take int2.
ONES = np.ones_like(DATA)
CASES = [
    *((name, [DATA], {}) for name in ("Abs", "Sign", "Relu", "Neg", "IsNaN", "IsInf", "NonZero")),
    *((name, [DATA], {}) for name in ("ArgMax", "Trilu", "EyeLike", "Hardmax")),
    *((f"Reduce{name}", [DATA], {}) for name in ("Max", "Min", "Mean", "Prod", "Sum", "L1")),
    *((name, [DATA, ONES], {}) for name in ("Add", "Mul", "Div", "Mod", "Pow", "Max", "Min")),
    *((name, [DATA, ONES], {}) for name in ("Less", "MatMul", "Gemm", "PRelu")),
    ("Equal", [DATA, DATA.T], {}),
    ("Clip", [DATA, None, make_floats(1)], {}),
    ("Shrink", [DATA], {"bias": 1.0}),
    ("CumSum", [DATA, make_ints(0)], {"exclusive": 1}),
    ("CumProd", [DATA, make_ints(0)], {"exclusive": 1}),
    ("TopK", [DATA, make_ints(1)], {"outputs": 2}),
    ("Transpose", [BITS], {}),
    ("Pad", [BITS, make_ints(1, 0, 0, 1), make_floats(1)], {}),
    ("Pad", [BITS, make_ints(1, 0, 0, 1)], {"mode": "reflect"}),
    ("Concat", [DATA, ONES], {"axis": 0}),
    ("Gather", [DATA, make_ints(1)], {}),
    ("ScatterND", [DATA, make_ints(1), ONES[0]], {}),
    ("Range", [*make_floats(0, 2, 1)], {}),
    ("Resize", [DATA, None, None, make_ints(4, 2)], {}),
    ("MaxPool", [DATA[None]], {"kernel_shape": [2], "pads": [1, 1], "outputs": 2}),
    ("AveragePool", [DATA[None]], {"kernel_shape": [2]}),
    ("ConvTranspose", [DATA[None], ONES[:, None]], {}),
]


def get_numeric_dtypes(op_type):
    schema = get_schema("", op_type, LATEST_OPSET)
    constraints = {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints}
    names = [text[len("tensor(") : -1] for text in constraints[schema.inputs[0].type_str]]
    # Strings are not numeric, and float8e8m0 cannot represent zero.
    return [dtypes.from_onnx(name) for name in names if name not in ("string", "float8e8m0")]


@pytest.mark.parametrize(("op_type", "inputs", "node"), CASES, ids=[case[0] for case in CASES])
def test_every_dtype_agrees_with_float32(op_type, inputs, node):
    def cast_floats(arrays, dtype):
        return [x if x is None or x.dtype != np.float32 else x.astype(dtype) for x in arrays]

    expected = run_numpy(op_type, *inputs, opset=LATEST_OPSET, **node)
    for dtype in get_numeric_dtypes(op_type):
        actual = run_numpy(op_type, *cast_floats(inputs, dtype), opset=LATEST_OPSET, **node)
        assert_outputs_match(actual, cast_floats(expected, dtype), tolerance=0, note=str(dtype))
