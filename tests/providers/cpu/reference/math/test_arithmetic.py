"""Elementwise operators, activations, reductions, matmuls and normalizations."""

import numpy as np
import pytest

from partita import NodeFailed
from partita.ir import dtypes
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
INTEGERS = (X * 9).astype(np.int32)
CHANNELS = [make_normal(3, seed=seed) ** 2 for seed in range(4)]

UNARY = """Abs Acos Asin Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Tan Tanh ThresholdedRelu"""
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


@pytest.mark.parametrize("op_type", UNARY.split())
def test_unary(op_type):
    for x in (X * 3, make_normal(), EMPTY):
        assert_matches_onnxruntime(op_type, x)


@pytest.mark.parametrize("name", REDUCTIONS.split())
def test_reduction(name):
    op_type, x = f"Reduce{name}", np.abs(X)
    assert_matches_onnxruntime(op_type, x, axes=[-1, 0], keepdims=0, opset=11)
    assert_matches_onnxruntime(op_type, x, opset=7)
    assert_matches_onnxruntime(op_type, x, make_ints(-2))
    assert_matches_onnxruntime(op_type, x, make_ints(), noop_with_empty_axes=1)
    assert_matches_onnxruntime(op_type, np.float32(2))
    assert_matches_onnxruntime(op_type, EMPTY, make_ints(2), keepdims=0)
    if not name.startswith("Log"):
        assert_matches_onnxruntime(op_type, INTEGERS, make_ints(1))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
@pytest.mark.parametrize("axis", [None, 0, -2])
def test_softmax_family(op_type, opset, axis):
    assert_matches_onnxruntime(op_type, X * 50, axis=axis, opset=opset)
    assert_outputs_match(run_numpy(op_type, EMPTY, axis=axis, opset=opset), [EMPTY])


CASES = [
    ("Div", [INTEGERS, np.array([-7, -2, 3, 5], np.int32)], {}),
    ("Mod", [INTEGERS, np.array([-7, -2, 3, 5], np.int32)], {}),
    ("Mod", [INTEGERS, np.array([-7, -2, 3, 5], np.int32)], {"fmod": 1}),
    ("Pow", [make_ints(2, -3, 1, -1, -1), make_ints(-1, 3, -4, -3, -2)], {}),
    ("Pow", [make_ints(2, 9), make_floats(0.5)], {}),
    ("Pow", [X[0], np.full((1, 1, 1), 3)], {}),
    ("Mean", [X, X[0], make_normal()], {"opset": 8}),
    ("Max", [X, X[0], make_normal()], {"opset": 8}),
    ("Equal", [np.array(["a", "b"], object), np.array("b", object)], {}),
    ("Where", [X > 0, X[0], make_normal()], {}),
    ("Clip", [X], {"min": -0.5, "opset": 7}),
    ("Clip", [INTEGERS, np.int32(3), np.int32(-3)], {}),
    ("Clip", [X, None, np.float32(0)], {}),
    ("PRelu", [X, make_normal(3, 1)], {"opset": 7}),
    ("Dropout", [X], {"ratio": 0.3, "opset": 7}),
    ("ArgMax", [INTEGERS // 9], {"axis": -1, "select_last_index": 1, "keepdims": 0}),
    ("ArgMin", [X[0, 0]], {"keepdims": 0, "opset": 7}),
    ("CumSum", [INTEGERS, np.int64(-2)], {"exclusive": 1, "reverse": 1}),
    ("CumSum", [EMPTY, np.int64(1)], {"exclusive": 1}),
    ("MatMul", [make_normal(4), make_normal(4)], {}),
    ("MatMul", [make_normal(3), X], {}),
    ("MatMul", [make_normal(5, 1, 2, 3), X], {}),
    ("MatMul", [make_normal(2, 3, 0), make_normal(0, 5)], {}),
    ("MatMul", [INTEGERS, INTEGERS[0].T], {}),
    ("Gemm", [X[0], X[1], make_normal(4, 1)], {"transA": 1, "alpha": 2.0, "beta": 0.5, "opset": 7}),
    ("BatchNormalization", [X, *CHANNELS], {"opset": 9}),
    ("BatchNormalization", [X, *CHANNELS], {"training_mode": 1, "outputs": 3}),
    ("BatchNormalization", [X, *np.abs(make_normal(4, 3, 4))], {"spatial": 0, "opset": 7}),
    ("LayerNormalization", [X, make_normal(3, 4)], {"axis": -2, "outputs": 3}),
    ("InstanceNormalization", [X, *CHANNELS[:2]], {"opset": 7}),
    ("GroupNormalization", [make_normal(2, 6, 3), *make_normal(2, 6)], {"num_groups": 2}),
    ("LpNormalization", [X], {"p": 1, "axis": -2}),
    ("LRN", [make_normal(2, 6, 2, 3)], {"size": 3, "alpha": 0.5}),
]


@pytest.mark.parametrize(("op_type", "inputs", "node"), CASES, ids=[case[0] for case in CASES])
def test_matches_onnxruntime(op_type, inputs, node):
    assert_matches_onnxruntime(op_type, *inputs, **node)


@pytest.mark.parametrize("dtype", dtypes.FLOATS_16BIT, ids=str)
@pytest.mark.parametrize(
    ("op_type", "shapes"),
    [
        ("Gelu", [(50,)]),
        ("Sum", [(50,), (1,), (2, 1)]),
        ("Softmax", [(3, 500)]),
        ("ReduceMean", [(5000,)]),
        ("Gemm", [(3, 200), (200, 4), (4,)]),
        ("Conv", [(1, 8, 9), (2, 8, 3), (2,)]),
        ("LayerNormalization", [(3, 500), (500,)]),
    ],
)
def test_16_bit_floats_are_rounded_once(op_type, shapes, dtype):
    inputs = [make_normal(*shape, dtype=dtype) for shape in shapes]
    [exact] = run_numpy(op_type, *(x.astype(np.float32) for x in inputs), opset=22)
    assert_outputs_match(run_numpy(op_type, *inputs, opset=22), [exact.astype(dtype)], tolerance=0)


@pytest.mark.parametrize("dtype", dtypes.INTEGERS, ids=str)
@pytest.mark.parametrize(("op_type", "fmod"), [("Div", None), ("Mod", 0), ("Mod", 1)])
def test_integer_division_by_zero_raises(op_type, fmod, dtype):
    with pytest.raises(NodeFailed, match="integer division by zero"):
        run_numpy(op_type, np.array([0, 7], dtype), np.array([1, 0], dtype), fmod=fmod)


def test_int64_arithmetic_is_exact():
    large = 2**62 + 3
    assert_outputs_match(run_numpy("Div", make_ints(-large), make_ints(3)), [make_ints(-(large // 3))])
    assert_outputs_match(run_numpy("Pow", make_ints(3), make_ints(39)), [make_ints(3**39)])
    assert_outputs_match(run_numpy("ReduceMean", make_ints(large - 2, 0)), [make_ints(2**61)])


@pytest.mark.parametrize(
    ("op_type", "other_inputs"),
    [
        ("Max", make_floats(1)),
        ("Min", make_floats(1)),
        ("Clip", make_floats(0, 1)),
        ("Relu", []),
        ("ReduceMax", []),
    ],
)
def test_nan_propagates(op_type, other_inputs):
    assert np.isnan(run_numpy(op_type, make_floats(2, np.nan), *other_inputs)[0][-1])


def test_log_softmax_is_accurate_near_zero():
    [actual] = run_numpy("LogSoftmax", make_floats(0, -30))
    assert actual[0] == pytest.approx(-np.exp(-30), rel=1e-5, abs=0)


def test_strided_sum_does_not_accumulate_error():
    actual = run_numpy("ReduceMean", np.full((200_000, 2), 0.1, np.float32), make_ints(0), keepdims=0)
    assert_outputs_match(actual, [make_floats(0.1, 0.1)], tolerance=1e-7)


def test_group_normalization_18_scales_whole_groups():
    x, parameters = make_normal(2, 6, 3), make_normal(2, 2)
    assert_outputs_match(
        run_numpy("GroupNormalization", x, *parameters, num_groups=2, opset=18),
        run_numpy("GroupNormalization", x, *parameters.repeat(3, axis=1), num_groups=2),
    )
