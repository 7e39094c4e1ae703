"""Quantization, integer matmuls and integer convolutions match onnxruntime bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import partita
from tests.support.nodes import (
    assert_matches_onnxruntime,
    assert_outputs_match,
    build_node_model,
    make_floats,
    make_normal,
    run_numpy,
)


def make_quantized(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    generator = np.random.default_rng([seed, *shape])
    return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def make_scales(*shape, seed=0):
    return np.asarray(np.abs(make_normal(*shape, seed=seed)) / 50 + 0.01, np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ((), {}),
        ((1,), {}),
        ((7,), {}),
        ((5,), {"axis": -1}),
        ((3, 3, 5), {"block_size": 3}),
        ((3, 7, 2), {"block_size": 4, "axis": -1}),
    ],
)
def test_granularities(dtype, shape, node):
    parameters = make_scales(*shape), make_quantized(dtype, *shape)
    assert_matches_onnxruntime("QuantizeLinear", make_normal(3, 7, 5), *parameters, **node)
    quantized = make_quantized(dtype, 3, 7, 5)
    assert_matches_onnxruntime("DequantizeLinear", quantized, *parameters, tolerance=0, **node)


@pytest.mark.parametrize("opset", [10, 13, 19])
@pytest.mark.parametrize("x", [make_floats(0.5, 1.5, -2.5, 1e20, -np.inf, np.inf), make_floats()])
def test_ties_and_saturation(x, opset):
    assert_matches_onnxruntime("QuantizeLinear", x, np.float32(1), np.int8(3), opset=opset)
    assert_matches_onnxruntime("QuantizeLinear", x, np.float32(1), opset=opset)


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_sub_byte_integers_saturate(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    one, limits = np.ones((), dtype), ml_dtypes.iinfo(dtype)
    (actual,) = run_numpy("QuantizeLinear", make_floats(-99, 0, 99), np.float32(1), one, opset=25)
    assert_outputs_match([actual], [np.array([limits.min, 1, limits.max], dtype)])


@pytest.mark.parametrize("x", [make_normal(40, 9), -np.abs(make_normal(9)), make_floats(0, 0), make_floats(3)])
def test_dynamic_quantization(x):
    assert_matches_onnxruntime("DynamicQuantizeLinear", x, outputs=3, tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("left", "right", "columns"),
    [((2, 3, 700), (700, 5), (5,)), ((2, 3, 9), (2, 9, 4), ()), ((0, 4), (4, 2), ())],
)
def test_integer_matmuls(dtype, left, right, columns):
    a, b = make_quantized(dtype, *left), make_quantized(dtype, *right)
    a_zero_point, b_zero_point = make_quantized(dtype), make_quantized(dtype, *columns, seed=1)
    assert_matches_onnxruntime("MatMulInteger", a, b, a_zero_point, b_zero_point)
    operands = a, make_scales(), a_zero_point, b, make_scales(*columns), b_zero_point
    assert_matches_onnxruntime("QLinearMatMul", *operands, np.float32(0.7), make_quantized(dtype, seed=2))


def test_per_row_zero_point():
    a, b, zero_point = (
        make_quantized(np.uint8, 3, 3),
        make_quantized(np.int8, 3, 2),
        make_quantized(np.uint8, 3),
    )
    expected = (a.astype(np.int32) - zero_point[:, None]) @ b.astype(np.int32)
    assert_outputs_match(run_numpy("MatMulInteger", a, b, zero_point), [expected])


def test_sums_beyond_float32_are_exact():
    a = np.full((1, 3001), 255, np.uint8)
    assert run_numpy("MatMulInteger", a, a.T)[0].item() == 3001 * 255**2
    assert run_numpy("ConvInteger", a[..., None], a[..., None])[0].item() == 3001 * 255**2


@pytest.mark.parametrize("node", [{"pads": [1, 0, 2, 1]}, {"strides": [2, 1], "dilations": [1, 2]}, {"group": 2}])
def test_integer_convolutions(node):
    x, w = (
        make_quantized(np.uint8, 2, 4, 7, 8),
        make_quantized(np.uint8, 6, 4 // node.get("group", 1), 3, 2),
    )
    x_zero_point, w_zero_point = np.uint8(120), np.uint8(131)
    assert_matches_onnxruntime("ConvInteger", x, w, x_zero_point, w_zero_point, **node)
    operands = x, make_scales(), x_zero_point, w, make_scales(6), w_zero_point, np.float32(0.2), np.uint8(99)
    bias = make_quantized(np.int16, 6).astype(np.int32)
    assert_matches_onnxruntime("QLinearConv", *operands, bias, **node)


PACKED_FORMATS = """
    q4_0:32:18 q4_1:32:20 q5_0:32:22 q5_1:32:24 q8_0:32:34 q8_1:32:36 q2_k:256:84 q3_k:256:110
    q4_k:256:144 q5_k:256:176 q6_k:256:210 q8_k:256:292 iq4_nl:32:18 iq4_xs:256:136 tq1_0:256:54
    tq2_0:256:66 mxfp4:32:17 nvfp4:64:36 q1_0:128:18 q2_0:64:18
"""


@pytest.mark.parametrize("description", PACKED_FORMATS.split())
def test_packed_formats_match_onnx(description):
    name, elements, size = description.split(":")
    node = {"format": f"gguf:{name}", "shape": [100, 2 * int(elements)], "opset": 29}
    payload = make_quantized(np.uint8, 200 * int(size))
    model, feeds = build_node_model("DequantizePacked", payload, **node)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
        assert_outputs_match(run_numpy("DequantizePacked", payload, **node), expected, tolerance=0)


X, UINT8_VALUES = make_normal(2, 4), make_quantized(np.uint8, 2, 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "node", "cause"),
    [
        ("QuantizeLinear", [X, make_scales(3)], {}, r"scale has shape \[3\]; expected \[4\]"),
        ("QuantizeLinear", [X, make_scales(2, 3)], {"block_size": 2}, r"expected \[2, 2\]"),
        (
            "QuantizeLinear",
            [X, make_scales(), np.uint8(0)],
            {"output_dtype": TensorProto.INT8},
            "int8",
        ),
        ("DequantizeLinear", [UINT8_VALUES, make_scales(4)], {"axis": 2}, "axis"),
        ("MatMulInteger", [UINT8_VALUES, UINT8_VALUES], {}, "MatMulInteger"),
        (
            "DequantizePacked",
            [UINT8_VALUES[0]],
            {"format": "gguf:q4_0", "shape": [32], "opset": 29},
            "18",
        ),
    ],
)
def test_invalid_nodes(op_type, inputs, node, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        run_numpy(op_type, *inputs, **node)
