"""Convert ONNX's graph and function protos to the IR."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from partita.errors import InvalidGraph
from partita.ir import dtypes
from partita.ir.dims import Symbol
from partita.ir.graph import Graph, Node, Value
from partita.ir.value_info import ValueInfo, make_read_only
from partita.loading.weights import WeightStore
from partita.operators.schemas import decode_attribute, get_attribute_types, get_default_attributes
from partita.sparse.tensor import SparseTensor
from partita.utils.signals import reraise_signal_exception

Scope = ChainMap[str, Value]

_CONSTANT_DTYPES: dict[str, np.dtype] = {"float": dtypes.FLOAT32, "int": dtypes.INT64, "string": dtypes.STRING}


def normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {normalize_domain(item.domain): item.version for item in imports}


def is_static(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def read_value_info(proto: onnx.TypeProto) -> ValueInfo:
    """Convert a declared type. Each dynamic axis gets its own symbol: inputs may differ in equally named axes."""
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return ValueInfo(read_value_info(getattr(proto, kind).elem_type).dtype, is_tensor=False)
    is_sparse = kind == "sparse_tensor_type"
    if kind != "tensor_type" and not is_sparse:
        return ValueInfo(is_tensor=kind is None)
    tensor = proto.sparse_tensor_type if is_sparse else proto.tensor_type
    _check_utf8(*(dim.dim_param for dim in tensor.shape.dim))
    shape = tuple(dim.dim_value if is_static(dim) else Symbol(dim.dim_param or "?").dim for dim in tensor.shape.dim)
    try:
        dtype = dtypes.from_onnx(tensor.elem_type) if tensor.elem_type else None
    except ValueError as error:
        reraise_signal_exception(error)
        raise InvalidGraph(str(error)) from None
    return ValueInfo(dtype, shape if tensor.HasField("shape") else None, None, not is_sparse, is_sparse)


@dataclass(frozen=True)
class GraphReader:
    """Reads nodes in one context: a graph, or one call of a function."""

    weights: WeightStore
    opsets: Mapping[str, int]
    prefix: str = ""
    origin: str | None = None
    arguments: Mapping[str, Any] | None = None  # The attributes that a function was called with.

    def read_graph(self, proto: onnx.GraphProto, scope: Scope) -> Graph:
        """Read a graph, and add its values to the innermost map of `scope`."""
        for tensor in proto.initializer:
            scope[tensor.name] = Value(tensor.name, ValueInfo.from_array(self.weights.read_tensor(tensor)))
        for sparse in proto.sparse_initializer:
            name = sparse.values.name
            scope[name] = Value(name, ValueInfo.from_array(self.weights.read_sparse(sparse)))
        inputs = [
            Value(info.name, read_value_info(info.type)) for info in proto.input if info.name not in scope.maps[0]
        ]
        scope.update((value.name, value) for value in inputs)
        nodes = self.read_nodes(proto.node, scope)
        for info in (*proto.value_info, *proto.output):
            if (value := scope.maps[0].get(info.name)) and value.producer:
                value.info = read_value_info(info.type)
        outputs = [_resolve_name(scope, info.name, f"graph '{proto.name}'") for info in proto.output]
        used = (value for group in (*(node.reads for node in nodes), outputs) for value in group)
        local_values = set(scope.maps[0].values())
        captures = [value for value in dict.fromkeys(used) if value not in local_values]
        return Graph(inputs, outputs, nodes, captures)

    def read_function(self, function: onnx.FunctionProto, caller: Node, origin: str | None) -> Graph:
        """Return the body of `function`, bound to the inputs and attributes of `caller`."""
        if len(caller.inputs) > len(function.input) or len(caller.outputs) > len(function.output):
            raise InvalidGraph(
                f"{caller.describe()} has more inputs or outputs than its function's"
                f" {len(function.input)} inputs and {len(function.output)} outputs"
            )
        defaults = {item.name: self._decode_attribute(item) for item in function.attribute_proto}
        opsets = {**self.opsets, **read_opsets(function.opset_import)}
        inner = GraphReader(self.weights, opsets, f"{caller.path}/", origin, defaults | caller.attributes)
        arguments: dict[str, Any] = dict.fromkeys(function.input)
        arguments.update(zip(function.input, caller.inputs, strict=False))
        scope: Scope = ChainMap(arguments)
        nodes = inner.read_nodes(function.node, scope)
        # A body need not define an output that its caller omits.
        outputs = [
            _resolve_name(scope, name, caller.describe()) if output.name else Value("")
            for name, output in zip(function.output, caller.outputs, strict=False)
        ]
        return Graph([], outputs, nodes)

    def read_nodes(self, protos: Sequence[onnx.NodeProto], scope: Scope) -> list[Node]:
        # Outputs are defined first, because some exporters do not sort nodes topologically.
        nodes, paths, input_names, local_values = [], set(), [], scope.maps[0]
        for index, proto in enumerate(protos):
            # Each field access creates a Python object, so read each field once.
            name, op_type, domain = proto.name, proto.op_type, normalize_domain(proto.domain)
            inputs, outputs = proto.input[:], proto.output[:]
            _check_utf8(name, op_type, domain, *inputs, *outputs)
            input_names.append(inputs)
            while outputs and not outputs[-1] and op_type != "Split":  # The output count of Split is significant.
                outputs.pop()
            name = name or f"{op_type}#{index}"
            while name in paths:
                name = f"{name}#{index}"
            paths.add(name)
            opset, path = self.opsets.get(domain, 1), self.prefix + name
            if not domain and domain not in self.opsets:  # The operator's semantics depend on the opset.
                raise InvalidGraph(f"node '{path}' needs an ai.onnx opset, but none is imported")
            op_type = f"{op_type}:{proto.overload}" if proto.overload else op_type
            node = Node(op_type, domain, opset, [], [], {}, path, self.origin)
            for output in outputs:
                if output in local_values:
                    raise InvalidGraph(f"node '{path}' defines '{output}', which already exists")
                node.outputs.append(Value(output, producer=node))
                local_values[output or f"\0{index}.{len(node.outputs)}"] = node.outputs[-1]
            nodes.append(node)
        for node, proto, names in zip(nodes, protos, input_names, strict=True):
            consumer = f"{node.operator} node '{node.path}'"
            node.inputs = [
                (local_values.get(name) or _resolve_name(scope, name, consumer)) if name else None for name in names
            ]
            while node.inputs and node.inputs[-1] is None:
                node.inputs.pop()
            node.attributes = self._read_attributes(node, proto, scope)
        return _sort_nodes(nodes)

    def _read_attributes(self, node: Node, proto: onnx.NodeProto, scope: Scope) -> dict[str, Any]:
        result = dict(get_default_attributes(node.domain, node.op_type, node.opset))
        types = get_attribute_types(node.domain, node.op_type, node.opset)
        for item in proto.attribute[:]:
            _check_utf8(item.name, item.ref_attr_name)
            if not item.ref_attr_name and item.type != types.get(item.name, item.type):
                _check_attribute_type(item, types[item.name], node)
            if item.ref_attr_name:
                if self.arguments and item.ref_attr_name in self.arguments:
                    result[item.name] = self.arguments[item.ref_attr_name]
            elif item.type == AttributeProto.GRAPH:
                inner = replace(self, prefix=f"{node.path}/{item.name}/")
                result[item.name] = inner.read_graph(item.g, scope.new_child())
            else:
                result[item.name] = self._decode_attribute(item)
        return result

    def _decode_attribute(self, item: AttributeProto) -> Any:
        if item.type == AttributeProto.TENSOR:
            return self.weights.read_tensor(item.t)
        if item.type == AttributeProto.SPARSE_TENSOR:
            return self.weights.read_sparse(item.sparse_tensor)
        if item.type == AttributeProto.TENSORS:
            return tuple(map(self.weights.read_tensor, item.tensors))
        return decode_attribute(item)


def _check_attribute_type(item: AttributeProto, expected_type: Any, node: Node) -> None:
    """Raise for a wrong type. Allow an int for a float and any empty list, which Python exporters produce."""
    actual, expected = map(AttributeProto.AttributeType.Name, (item.type, expected_type))
    is_empty_list = expected.endswith("S") and decode_attribute(item) == ()
    if not is_empty_list and actual.replace("INT", "FLOAT") != expected:
        raise InvalidGraph(
            f"{node.operator} node '{node.path}': attribute '{item.name}' has the wrong type: {actual}, not {expected}"
        )


def get_constant_value(node: Node) -> np.ndarray | SparseTensor:
    """Return the tensor of a Constant node."""
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise InvalidGraph(f"{node.describe()} must have one attribute and one output")
    [(name, value)] = node.attributes.items()
    if isinstance(value, SparseTensor):
        return value
    kind = name.removeprefix("value_").removesuffix("s")
    try:
        return make_read_only(np.asarray(value, _CONSTANT_DTYPES.get(kind)))
    except (TypeError, ValueError) as error:
        reraise_signal_exception(error)
        raise InvalidGraph(f"{node.describe()}: attribute '{name}' has the wrong type") from None


def _check_utf8(*names: str | bytes) -> None:
    """Raise for a name that is not UTF-8, which protobuf returns as bytes."""
    if bytes in map(type, names):
        name = next(name for name in names if isinstance(name, bytes))
        raise InvalidGraph(f"the name {name!r} is not UTF-8; the model may be damaged")


def _resolve_name(scope: Scope, name: str, consumer: str) -> Value:
    try:
        return scope[name]
    except KeyError as error:
        reraise_signal_exception(error)
        raise InvalidGraph(f"{consumer} uses '{name}', which is undefined") from None


def _sort_nodes(nodes: list[Node]) -> list[Node]:
    """Sort topologically, preserving the existing order where it is valid."""
    pending, visited, order = set(nodes), set(), []
    for root in nodes:
        stack = [root]
        while stack:
            node = stack[-1]
            if node not in pending:
                stack.pop()
                continue
            dependencies = [value.producer for value in node.reads if value.producer in pending]
            if not dependencies:
                pending.remove(node)
                order.append(node)
            elif node in visited:
                raise InvalidGraph(f"the graph has a cycle through node '{node.path}'")
            visited.add(node)
            stack.extend(filter(None, dependencies))
    return order
