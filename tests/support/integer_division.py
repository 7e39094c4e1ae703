"""Graphs with an integer division in each kind of kernel, shared by the back ends' tests."""

import numpy as np
import pytest
from onnx import TensorProto

import partita
from tests.support.graphs import GraphBuilder
from tests.support.nodes import NUMPY_TIER, assert_outputs_match

SHAPE = (19, 37)  # No vector width or tile size divides these.


def _cast_to_float(g, x):
    return g.Cast(x, to=TensorProto.FLOAT)


def _divide_in_matmul_epilogue(g, a, b):
    result = g.MatMul(_cast_to_float(g, a), np.eye(SHAPE[1], dtype=np.float32))
    return g.Div(g.Cast(result, to=TensorProto.INT32), b)


def _divide_by_integer_matmul(g, a, b):
    identity = np.eye(SHAPE[1], dtype=np.int8)
    return g.Div(a, g.MatMulInteger(g.Cast(b, to=TensorProto.INT8), identity))


def _divide_in_attention_scores(g, a, b):
    query, key, value = (
        _cast_to_float(g, a),
        g.add_weight(SHAPE[1], SHAPE[1], scale=0.01),
        g.add_weight(37, 8),
    )
    return g.MatMul(g.Softmax(g.Add(g.MatMul(query, key), _cast_to_float(g, g.Mod(a, b)))), value)


def _divide_in_pooling(g, a, b):
    image = g.Unsqueeze(_cast_to_float(g, g.Div(a, b)), [0, 1])
    return g.MaxPool(image, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1])


GRAPHS = {
    "Div": lambda g, a, b: g.Div(a, b),
    "Mod": lambda g, a, b: g.Mod(a, b),
    "fmod": lambda g, a, b: g.Mod(a, b, fmod=1),
    "padding": lambda g, a, b: g.Pad(g.Div(a, b), [1, 3, 2, 5]),
    "concatenation": lambda g, a, b: g.Concat(a, g.Div(a, b), a, axis=1),
    "transpose": lambda g, a, b: g.Transpose(g.Div(a, b)),
    "row reduction": lambda g, a, b: g.ReduceSum(g.Div(a, b), [1]),
    "column reduction": lambda g, a, b: g.ReduceSum(g.Div(a, b), [0]),
    "softmax": lambda g, a, b: g.Softmax(_cast_to_float(g, g.Div(a, b))),
    "where": lambda g, a, b: g.Where(g.Equal(b, np.int32(0)), a, g.Div(a, b)),
    "gather index": lambda g, a, b: g.Gather(g.add_weight(9), g.Mod(a, b)),
    "matmul epilogue": _divide_in_matmul_epilogue,
    "integer matmul": _divide_by_integer_matmul,
    "attention": _divide_in_attention_scores,
    "pooling": _divide_in_pooling,
}


def assert_only_zero_divisors_raise(graph_name, create_session):
    """Return the session, so that the caller can check its placement."""
    g = GraphBuilder()
    operands = (g.add_input(name, ["rows", SHAPE[1]], np.int32) for name in "ab")
    model = g.build_model(GRAPHS[graph_name](g, *operands))
    feeds = {name: g.rng.integers(1, 9, SHAPE, np.int32) for name in "ab"}
    expected = partita.InferenceSession(model, providers=NUMPY_TIER).run(None, feeds)
    session = create_session(model)
    for zero_index in ((0, 0), (7, 20), (-1, -1)):
        assert_outputs_match(session.run(None, feeds), expected, 1e-4)
        divisor = feeds["b"].copy()
        divisor[zero_index] = 0
        with pytest.raises(partita.NodeFailed, match=r"(Div|Mod)_\d.*integer division by zero"):
            session.run(None, feeds | {"b": divisor})
    return session
