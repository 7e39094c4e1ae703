"""ArgMax and ArgMin, and the Casts after them."""

import numpy as np
import pytest
from onnx import TensorProto

import partita
from partita_coreml.provider import CoreMLProvider
from tests.support.coreml.sessions import COREML, assert_matches_reference, get_region_providers
from tests.support.graphs import GraphBuilder

pytestmark = pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])

FEEDS = {"x": np.array([[1, 5, 5, 1], [7, 2, 7, 2], [7, 2, 0, 9]], np.float32)}  # With ties.


def build_arg_reduction(op_type, dtype=np.float32, **attributes):
    graph = GraphBuilder()
    return graph, graph.add_node(op_type, graph.add_input("x", [3, 4], dtype), **attributes)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("axis", [0, -1])
def test_cast_to_int32_adds_no_operation(framework, op_type, axis, keepdims):
    graph, indices = build_arg_reduction(op_type, axis=axis, keepdims=keepdims)
    session = assert_matches_reference(graph.build_model(graph.Cast(indices, to=TensorProto.INT32)), FEEDS, framework)
    assert [record.provider for record in session.placement()] == [COREML, COREML]
    assert framework.packages[0].op_types == [f"reduce_{op_type.lower()}", "identity"]


def test_other_consumers_and_int64_output_need_no_cast(framework, op_type):
    graph, indices = build_arg_reduction(op_type, axis=1, keepdims=0)
    outputs = indices, graph.Cast(indices, to=TensorProto.INT32), graph.Gather(graph.add_weight(4, 2), indices)
    session = assert_matches_reference(graph.build_model(*outputs), FEEDS, framework)
    assert [y.dtype for y in session.run(None, FEEDS)] == [np.int64, np.int32, np.float32]
    assert "cast" not in framework.packages[0].op_types


@pytest.mark.parametrize("to", ["FLOAT", "FLOAT16", "BOOL", "INT64", "UINT8", "DOUBLE"])
def test_casts_to_other_types(framework, op_type, to):
    graph, indices = build_arg_reduction(op_type, axis=1)
    model = graph.build_model(graph.Cast(indices, to=getattr(TensorProto, to)))
    records = assert_matches_reference(model, FEEDS, framework, allow_fallback=True).placement()
    if to in ("UINT8", "DOUBLE"):
        assert "Core ML has no" in records[1].refusals[COREML]
    else:
        assert get_region_providers(records) == [COREML]


@pytest.mark.parametrize("axis", [0, -1])
def test_select_last_index(framework, op_type, axis):
    graph, indices = build_arg_reduction(op_type, axis=axis, select_last_index=1)
    assert_matches_reference(graph.build_model(graph.Cast(indices, to=TensorProto.INT32)), FEEDS, framework)
    assert "cast" not in framework.packages[0].op_types


def test_vector_input_returns_scalar(framework, op_type):
    graph = GraphBuilder()
    model = graph.build_model(graph.add_node(op_type, graph.add_input("x", [4]), keepdims=0))
    assert_matches_reference(model, {"x": FEEDS["x"][2]}, framework)


def test_cast_is_refused_with_its_producer(op_type):
    graph, indices = build_arg_reduction(op_type, np.float64)
    _, cast = partita.plan_placement(graph.build_model(graph.Cast(indices, to=TensorProto.INT32)), [CoreMLProvider])
    assert f"is fused with its {op_type}" in cast.refusals[COREML]
