"""Every builder, through a saved package, against the NumPy tier."""

import numpy as np
import pytest

import partita
from partita_coreml.provider import CoreMLProvider
from tests.support.coreml.sessions import COREML, assert_matches_reference
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_floats, make_ints, make_normal

X, Y, IMAGE = make_normal(2, 3, 4), make_normal(3, 4, seed=1), make_normal(2, 4, 7, 6)
UNIT = np.abs(np.tanh(X)) * 0.9 + 0.01
INTEGERS, BOOLS = (X * 5).astype(np.int64), X > 0
EDGE_VALUES = make_floats(np.nan, np.inf, -np.inf, 0, 0.5, 1.5, 2.5, -0.5, -1.5, 2.6)
CHANNELS = [make_normal(4, seed=seed) for seed in range(3)]
POOL = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}


def create_cases(op_types, *inputs, **attributes):
    """Create a case for each operator. The first input is a graph input, and the others are constants."""
    return [(op_type, inputs, attributes) for op_type in op_types.split()]


CASES = [
    *create_cases("Abs Atan Ceil Cos Cosh Erf Exp Floor Neg Reciprocal Sign Sin Sinh Tan Tanh", X),
    *create_cases("Relu Sigmoid Softplus Softsign LeakyRelu Elu Selu Celu HardSigmoid HardSwish Mish", X),
    *create_cases("Gelu Shrink ThresholdedRelu Softmax LogSoftmax Hardmax Transpose Flatten", X),
    *create_cases("Softmax LogSoftmax Hardmax", X, axis=1, opset=11),
    *create_cases("Swish", X, opset=24),
    *create_cases("SwiGLU GeGLU", X, X[::-1], opset=29),
    *create_cases("Acos Asin Atanh Log Sqrt ReduceLogSum", UNIT),
    *create_cases("Round IsNaN IsInf", EDGE_VALUES),
    *create_cases("Log Reciprocal", make_floats(0, 1e-30)),
    *create_cases("Add Sub Mul Div Max Min Sum Mean PRelu Less LessOrEqual Greater GreaterOrEqual", X, Y),
    *create_cases("Pow", UNIT, Y),
    *create_cases("Pow", X[0, 0], np.full((2, 1), 2)),
    *create_cases("Add Sub Mul Div Mod Max Min Equal", INTEGERS, make_ints(3, -3, 1, 2)),
    *create_cases("Mod", INTEGERS, make_ints(3, -3, 1, 2), fmod=1),
    *create_cases("Abs Neg Sign ReduceSum ReduceMax ArgMax ArgMin", INTEGERS),
    *create_cases("And Or Xor Equal", BOOLS, Y > 0),
    *create_cases("Not ReduceMax ReduceMin Transpose Trilu", BOOLS),
    *create_cases("Where", BOOLS, Y, -1.0),
    *create_cases("Clip", X, -0.5, 0.25),
    *create_cases("Clip", X, min=-0.5, opset=6),
    *create_cases("Cast", X * 4, to=6),
    *create_cases("Cast", X, to=9),
    *create_cases("Cast", X, to=10),
    *create_cases("CastLike", INTEGERS, Y),
    *create_cases("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1", X, [0, -1], keepdims=0),
    *create_cases("ReduceL2 ReduceSumSquare ReduceLogSumExp", X, [1]),
    *create_cases("ReduceSum Neg Transpose", np.float32(2)),
    *create_cases("GlobalAveragePool GlobalMaxPool GlobalLpPool MeanVarianceNormalization", IMAGE),
    *create_cases("CumSum", INTEGERS, 1),
    *create_cases("CumSum", X, -1, exclusive=1, reverse=1),
    *create_cases("TopK", X, [2], outputs=2),
    *create_cases("Reshape", X, [0, -1]),
    *create_cases("Squeeze Unsqueeze", X[:1], [0]),
    *create_cases("Expand Tile", X[:, :1], [1, 5, 1]),
    *create_cases("Concat", X, X[:, :0], X, axis=1),
    *create_cases("Split", X, [1, 0, 3], axis=2, outputs=3),
    *create_cases("Slice", X, [-1, 1], [-(2**63), 2**63 - 1], [2, 1], [-2, 2**40]),
    *create_cases("Pad", X, [1, 0, -1, 0, 2, 1], 3.0),
    *create_cases("Pad", X, [1, 0, -1, 0, 2, 1], mode="reflect"),
    *create_cases("Pad", np.float32(2), make_ints()),
    *create_cases("DepthToSpace", make_normal(2, 8, 2, 3), blocksize=2),
    *create_cases("DepthToSpace", make_normal(2, 8, 2, 3), blocksize=2, mode="CRD"),
    *create_cases("SpaceToDepth", make_normal(2, 3, 4, 6), blocksize=2),
    *create_cases("Gather", BOOLS, -1, axis=1),
    *create_cases("GatherElements", X, [[[0, -1], [2, 1]]], axis=2),
    *create_cases("GatherND", X, [[[2, -1]], [[0, 1]]], batch_dims=1),
    *create_cases("MatMul", X, Y.T),
    *create_cases("MatMul", X, Y[0]),
    *create_cases("MatMul", Y[:, 0], X),
    *create_cases("Gemm", Y, Y, Y[0], transA=1, alpha=0.5, beta=2.0),
    *create_cases("Einsum", X, Y, Y[0], equation="bij,kj,j->kb"),
    *create_cases("Einsum", X, X[:1], equation="...ij,...kj->...ki"),
    *create_cases("Conv", IMAGE, make_normal(4, 2, 3, 2), CHANNELS[0], group=2, dilations=[2, 1]),
    *create_cases("Conv", IMAGE, make_normal(3, 4, 2, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    *create_cases("ConvTranspose", IMAGE, make_normal(4, 2, 3, 2), CHANNELS[0], group=2, pads=[1, 0, 0, 1]),
    *create_cases("ConvTranspose", X, make_normal(3, 2, 2), strides=[3], output_padding=[2]),
    *create_cases("MaxPool AveragePool LpPool", IMAGE, **POOL),
    *create_cases("AveragePool", IMAGE[:, :, :6], count_include_pad=1, **POOL),
    *create_cases("BatchNormalization", IMAGE, *CHANNELS, UNIT[0, 0]),
    *create_cases("InstanceNormalization", IMAGE, *CHANNELS[:2]),
    *create_cases("GroupNormalization", IMAGE, *CHANNELS[:2], num_groups=2),
    *create_cases("LayerNormalization", X, Y, Y[0], axis=1),
    *create_cases("RMSNormalization", X, Y[0], opset=23),
    *create_cases("LpNormalization", X * BOOLS[..., :1]),
    *create_cases("LRN", IMAGE, size=2, alpha=0.5),
    *create_cases("Resize", IMAGE, None, None, [2, 4, 10, 4], mode="cubic"),
    *create_cases("Resize", IMAGE, make_floats(), [1, 1, 2, 1.5], opset=11),
    *create_cases("Upsample", IMAGE, [1, 1, 2, 1.5], mode="linear", opset=9),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[c[0] for c in CASES])
def test_builder_matches_reference(framework, op_type, inputs, attributes):
    attributes = dict(attributes)
    graph, x = GraphBuilder(attributes.pop("opset", 21)), np.asarray(inputs[0])
    results = graph.add_node(op_type, graph.add_input("x", x.shape, x.dtype), *inputs[1:], **attributes)
    assert_matches_reference(
        graph.build_model(*([results] if isinstance(results, str) else results)), {"x": x}, framework
    )
    assert framework.feeds


def test_every_builder_has_test_case():
    built = {row.op_type for row in partita.supported_ops(CoreMLProvider) if "fold" not in row.limits}
    assert built == {op_type for op_type, *_ in CASES}
    assert len(built) >= 100


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda graph, x: graph.MaxPool(x, kernel_shape=[2], dilations=[2]), "no dilated pooling"),
        (lambda graph, x: graph.MaxPool(x, kernel_shape=[2], outputs=2)[1], "optional output"),
        (lambda graph, x: graph.ConvTranspose(x, x), "must be a constant"),
        (lambda graph, x: graph.Unsqueeze(x, [0, 1, 2]), "has rank 6"),
        (lambda graph, x: graph.Cast(x, to=11), "no float64"),
        (lambda graph, x: graph.Cast(x, to=7), "may not fit in int32"),
        (lambda graph, x: graph.Add(graph.add_input("n", [1], np.int64), [2**31]), "does not fit in int32"),
        (lambda graph, x: graph.Div(graph.add_input("n", [1], np.int64), [0]), "no zero"),
        (lambda graph, x: graph.NonZero(x), "no op builder for NonZero"),
    ],
)
def test_refusal_reports_reason(build, reason):
    graph = GraphBuilder()
    [record] = partita.plan_placement(
        graph.build_model(build(graph, graph.add_input("x", [2, 2, 4]))), [CoreMLProvider]
    )
    assert reason in record.refusals[COREML]


def _subtract_matmul(graph, x):
    return graph.Sub(graph.add_weight(4), graph.MatMul(x, graph.add_weight(4, 4)))


def _divide_by_convolution(graph, x):
    return graph.Div(graph.add_weight(1, 3, 1, mean=3), graph.Conv(x, graph.add_weight(3, 3, 1)))


def _build_floor_of_unit_division(graph, x):
    return graph.Floor(graph.Div(x, 1.0))


def _build_masked_constant_attention(graph, x):
    return graph.Attention(graph.add_weight(1, 2, 3, 8), graph.add_weight(1, 2, 4, 8), graph.add_weight(1, 2, 4, 8), x)


def _build_sqrt_of_square(graph, x):
    return graph.Sqrt(graph.Pow(x, 2.0))


def _build_nearly_equal_constants(graph, x):
    tiny = np.zeros((200, 1, 1, 1), np.float32)
    other = tiny.copy()
    other[-1] = 1e-13
    return graph.Mul(graph.Sub(graph.Mul(x, other), graph.Mul(x, tiny)), 1e13)


@pytest.mark.parametrize(
    "build",
    [
        _subtract_matmul,
        _divide_by_convolution,
        _build_floor_of_unit_division,
        _build_masked_constant_attention,
        _build_sqrt_of_square,
        _build_nearly_equal_constants,
    ],
)
def test_patterns_miscompiled_by_default_passes(framework, build):
    graph = GraphBuilder(23)
    assert_matches_reference(graph.build_model(build(graph, graph.add_input("x", X.shape))), {"x": X}, framework, 1e-4)
    assert framework.feeds


BASES_OF_TWO = {
    "scalar": lambda graph: 2.0,
    "tensor": lambda graph: np.full((5, 1, 1, 1), 2, np.float32),
    "folded": lambda graph: graph.Add(1.5, 0.5),
    "cast": lambda graph: graph.Cast(2, to=1),
    "from a shape": lambda graph: graph.Cast(graph.Shape("x", end=1), to=1),
}


@pytest.mark.parametrize("base", BASES_OF_TWO)
def test_constant_base_of_two_emits_no_pow(framework, base):
    graph = GraphBuilder()
    exponent = graph.add_input("x", ["n", 3, 4])
    assert_matches_reference(graph.build_model(graph.Pow(BASES_OF_TWO[base](graph), exponent)), {"x": X}, framework)
    [package] = framework.packages
    assert "exp" in package.op_types and "pow" not in package.op_types
