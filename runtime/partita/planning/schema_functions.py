"""The function bodies that ONNX's schemas define for some operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from partita.ir import dtypes
from partita.ir.dims import Undecided
from partita.ir.graph import Node, Value
from partita.operators.schemas import get_schema
from partita.utils.signals import reraise_signal_exception


def get_schema_function(node: Node) -> onnx.FunctionProto | None:
    """Return the node's function body, if any. Raise `Undecided` if it depends on unknown dtypes or shapes."""
    schema: Any = get_schema(node.domain, node.op_type, node.opset)
    if schema is None or node.attributes.keys() - schema.attributes.keys():
        return None  # A body would ignore an unknown attribute, and hide the mistake.
    if schema.has_function:
        version = _select_version(schema.function_opset_versions, node.opset)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    # ONNX requires subgraphs as protos, which are not retained after loading.
    if not schema.has_context_dependent_function or node.subgraphs:
        return None

    inputs = list(filter(None, node.inputs))
    if any(value.dtype is None for value in inputs):
        raise Undecided
    try:
        data = schema.get_context_dependent_function_with_opset_version(
            _select_version(schema.context_dependent_function_opset_versions, node.opset),
            _make_node_proto(node, schema).SerializeToString(),
            [_make_type_proto(value).SerializeToString() for value in node.inputs],
        )
    except (ValueError, TypeError, RuntimeError, onnx.shape_inference.InferenceError) as error:
        reraise_signal_exception(error)
        raise ValueError(str(error)) from error
    if not data and not all(isinstance(dim, int) for value in inputs for dim in value.info.dims):
        raise Undecided
    return onnx.FunctionProto.FromString(data) if data else None


def _select_version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _make_node_proto(node: Node, schema: Any) -> onnx.NodeProto:
    proto = helper.make_node(
        node.op_type,
        [f"input{i}" if value else "" for i, value in enumerate(node.inputs)],
        [f"output{i}" if value.name else "" for i, value in enumerate(node.outputs)],
        domain=node.domain,
    )
    for name, item in node.attributes.items():
        value = onnx.numpy_helper.from_array(item) if isinstance(item, np.ndarray) else item
        # The element type of an empty list cannot be inferred.
        attribute_type: Any = int(schema.attributes[name].type) if isinstance(item, tuple) else None
        proto.attribute.append(helper.make_attribute(name, value, attr_type=attribute_type))
    return proto


def _make_type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None or value.dtype is None:
        return onnx.TypeProto()
    sizes = [dim if isinstance(dim, int) else None for dim in value.shape or ()]
    shape = None if value.shape is None else sizes
    return helper.make_tensor_type_proto(dtypes.to_onnx(value.dtype), shape)
