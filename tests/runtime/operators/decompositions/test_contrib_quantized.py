import numpy as np
import pytest

import partita
from tests.support.decompositions import (
    build_contrib_model,
    check_node,
    make_quantized,
    run_both_tiers,
    run_node,
)
from tests.support.nodes import assert_outputs_match, create_onnxruntime_session, make_normal

each_dtype = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def make_parameters(scale, offset, dtype):
    """Return a scale, and a zero point near the middle of the range."""
    return np.float32(scale), dtype(np.iinfo(dtype).min + 128 + offset)


def make_tensor(*shape, dtype, seed=0):
    return make_quantized(*shape, dtype=dtype, seed=seed), *make_parameters(0.0213 + 0.0071 * seed, seed - 3, dtype)


def check_quantized(op_type, *inputs, **node):
    """Allow a difference of one quantization step in a few elements, since ties may round either way."""
    model, feeds = build_contrib_model(op_type, *inputs, **node)
    [expected] = create_onnxruntime_session(model).run(None, feeds)
    assert len(np.unique(expected)) > 3
    for [actual] in run_both_tiers(model, feeds).values():
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        differences = abs(actual.astype(int) - expected)
        assert differences.max() <= 1
        assert differences.mean() <= 0.02


@each_dtype
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_binary(op_type, dtype):
    a, b = make_tensor(6, 1, 20, dtype=dtype), make_tensor(5, 20, dtype=dtype, seed=1)
    check_quantized(op_type, *a, *b, *make_parameters(0.037, 5, dtype))


def test_zero_points_may_be_omitted():
    a, b = (make_tensor(90, dtype=np.int8, seed=seed)[:2] for seed in (0, 1))
    scale, zero = np.float32(0.037), np.int8(0)
    expected = run_node("QLinearAdd", *a, zero, *b, zero, scale, zero)
    assert_outputs_match(run_node("QLinearAdd", *a, None, *b, None, scale), expected)


@each_dtype
@pytest.mark.parametrize(
    ("op_type", "result", "node"),
    [
        ("QLinearSigmoid", (1 / 256, -128), {}),
        ("QLinearLeakyRelu", (0.017, -20), {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", (0.007, 0), {}),
        ("QLinearGlobalAveragePool", (0.007, 0), {"channels_last": 1}),
        ("QLinearAveragePool", (0.0171, 2), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        (
            "QLinearAveragePool",
            (0.0171, 2),
            {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1},
        ),
        (
            "QLinearAveragePool",
            (0.0171, 2),
            {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "count_include_pad": 1},
        ),
    ],
)
def test_unary(op_type, result, node, dtype):
    check_quantized(op_type, *make_tensor(8, 7, 5, 9, dtype=dtype), *make_parameters(*result, dtype), **node)


@each_dtype
@pytest.mark.parametrize("opset", [12, 13])
def test_softmax(opset, dtype):
    inputs = *make_tensor(8, 4, 5, dtype=dtype), *make_parameters(1 / 256, -128, dtype)
    check_quantized("QLinearSoftmax", *inputs, axis=1, attributes={"opset": opset})


@each_dtype
def test_concat_and_where(dtype):
    a, b = make_tensor(6, 20, dtype=dtype), make_tensor(6, 20, dtype=dtype, seed=1)
    result = make_parameters(0.0311, 1, dtype)
    check_quantized("QLinearConcat", *result, *a, *b, axis=-1)
    check_quantized("QLinearWhere", make_normal(6, 1) > 0, *a, *b, *result)


def make_weight(*shape, columns, dtype):
    """Use seven bits, because onnxruntime's 8-bit matmul saturates on some processors."""
    scale = (abs(make_normal(*columns)) / 100 + 0.002).astype(np.float32)
    return (
        make_quantized(*shape, dtype=dtype) // 2,
        scale,
        make_quantized(*columns, dtype=dtype) // 4,
    )


@each_dtype
@pytest.mark.parametrize("columns", [(), (9,)])
def test_matmul_integer_to_float(columns, dtype):
    b, b_scale, b_zero = make_weight(40, 9, columns=columns, dtype=dtype)
    a, a_scale, a_zero = make_tensor(2, 3, 40, dtype=np.uint8)
    check_node("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, make_normal(9))
    check_node(
        "DynamicQuantizeMatMul",
        make_normal(2, 3, 40),
        b,
        b_scale,
        b_zero,
        make_normal(9),
        weights=[1, 2, 3],
    )


@pytest.mark.parametrize("a", [np.zeros((2, 40), np.float32), abs(make_normal(2, 40)), -abs(make_normal(2, 40))])
def test_dynamic_ranges_include_zero(a):
    check_node("DynamicQuantizeMatMul", a, *make_weight(40, 9, columns=(), dtype=np.int8)[:2])


@each_dtype
def test_gemm(dtype):
    c = make_quantized(9, dtype=np.int16).astype(np.int32)
    inputs = *make_tensor(40, 12, dtype=dtype), *make_weight(9, 40, columns=(9,), dtype=dtype), c
    node = {"transA": 1, "transB": 1, "alpha": 0.5, "weights": [3, 4, 5, 6]}
    check_node("QGemm", *inputs, **node)
    check_quantized("QGemm", *inputs, *make_parameters(0.11, 3, dtype), **node)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize(("shape", "axis"), [((), None), ((4,), None), ((3,), 0)])
def test_quantize_and_dequantize(shape, axis, dtype):
    parameters = (
        (abs(make_normal(*shape)) / 50).astype(np.float32),
        make_quantized(*shape, dtype=dtype),
    )
    check_node("QuantizeLinear", make_normal(3, 4, 5), *parameters, axis=axis)
    check_node("DequantizeLinear", make_quantized(3, 4, dtype=dtype), *parameters, axis=axis)


def test_invalid_nodes():
    x, scale, zero = make_tensor(3, 4, dtype=np.uint8)
    with pytest.raises(partita.PartitaError, match="single scale"):
        run_node("QLinearSigmoid", x, make_normal(4), zero, scale, zero)
    with pytest.raises(partita.PartitaError, match="alpha"):
        run_node("QLinearSigmoid", x, scale, zero, scale, zero, alpha=1.0)
    with pytest.raises(partita.PartitaError, match="with its scale and zero point"):
        run_node("QLinearConcat", scale, zero, x, scale, axis=0)
