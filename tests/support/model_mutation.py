"""Seeded mutation of valid models, at the byte level and at the protobuf level."""

import functools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from partita.testing.node_cases import load_cases, to_python

_MAX_BYTES = 20_000  # The size limit of an original case. A larger one is slower and adds no coverage.
_MAX_NODES = 40
_INTEGERS = (0, 0, 1, -1, -1, 2, -2, 3, 5, 7, -9, 64, 2**31, 2**40, -(2**40), 2**63 - 1, -(2**63))
_FLOATS = (0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, np.nan, np.inf, -np.inf)
_STRINGS = ("", "x", "\0", "../é", '"; %s {0}\n', "NOTSET", "SAME_LOWER", "linear", "LEAF")


class Mutant(NamedTuple):
    data: bytes
    feeds: dict[str, Any]
    description: str  # The original case's name, and the mutations applied.


@functools.cache
def load_original_cases() -> list[list[Any]]:
    """Group ONNX's node cases by operator, so that every operator is drawn equally often."""
    groups: dict[str, list[Any]] = {}
    for _, case in sorted(load_cases().items()):
        nodes = case.model.graph.node
        size = case.model.ByteSize() + sum(getattr(x, "nbytes", 0) for x in case.data_sets[0][0])
        if size <= _MAX_BYTES and len(nodes) <= _MAX_NODES:
            groups.setdefault(nodes[-1].op_type + "+" * (len(nodes) > 1), []).append(case)
    return list(groups.values())


def create_mutant(seed: int) -> Mutant:
    rng = random.Random(seed)
    case = rng.choice(rng.choice(load_original_cases()))
    mutator = _Mutator(case, rng)
    if rng.random() < 0.1:
        _wrap_in_function(mutator)
    mutations = rng.choices(_MUTATIONS, k=rng.choice((1, 1, 1, 2, 3)))
    for mutate in mutations:
        mutate(mutator)
    data = mutator.model.SerializeToString()
    if rng.random() < 0.15:
        data = _corrupt_bytes(data, rng)
        mutations.append(_corrupt_bytes)
    description = ", ".join([case.name, *(mutate.__name__.strip("_") for mutate in mutations)])
    return Mutant(data, mutator.feeds, description)


class _Mutator:
    def __init__(self, case: Any, rng: random.Random) -> None:
        self.rng, self.choose_item = rng, rng.choice
        self.model = onnx.ModelProto.FromString(case.model.SerializeToString())
        graph = self.model.graph
        values = to_python(case.data_sets[0][0])
        self.feeds = dict(zip((info.name for info in graph.input), values, strict=False))
        # Unlike feeds, constants exercise constant folding, shape inference and weight packing.
        for info in list(graph.input):
            if isinstance(self.feeds.get(info.name), np.ndarray) and rng.random() < 0.35:
                array = self.feeds.pop(info.name)
                graph.initializer.append(numpy_helper.from_array(array, info.name))
                graph.input.remove(info)

    def choose_message(self, message_type: type) -> Any:
        """Choose a nested message of `message_type`, or create a detached one if the model has none."""
        return self.choose_item(
            [child for child in _walk_messages(self.model) if type(child) is message_type] or [message_type()]
        )

    def choose_name(self) -> str:
        node = self.choose_message(onnx.NodeProto)
        return self.choose_item([*node.input, *node.output, "", self.choose_item(_STRINGS)])


def _walk_messages(message: Message) -> Iterator[Message]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _walk_messages(child)


def _wrap_in_function(mutator: _Mutator) -> None:
    graph, imports = mutator.model.graph, mutator.model.opset_import
    inputs = [item.name for item in (*graph.input, *graph.initializer)]
    outputs = [info.name for info in graph.output]
    mutator.model.functions.append(helper.make_function("f", "F", inputs, outputs, graph.node, imports))
    del graph.node[:]
    graph.node.append(helper.make_node("F", inputs, outputs, domain="f"))
    imports.add(domain="f", version=1)


def _mutate_list(mutator: _Mutator, items: Any, item: Any) -> None:
    index = mutator.rng.randrange(len(items)) if items else None
    match mutator.choose_item(("set", "set", "set", "drop", "add", "clear")):
        case "set" if items:
            items[index] = item
        case "drop" if items:
            del items[index]
        case "clear":
            del items[:]
        case _:
            items.append(item)


def _mutate_attribute(mutator: _Mutator) -> None:
    """Modify an existing attribute, or add one that the operator's schema allows."""
    node = mutator.choose_message(onnx.NodeProto)
    if onnx.defs.has(node.op_type, node.domain) and mutator.rng.random() < 0.5:
        schema_attributes = onnx.defs.get_schema(node.op_type, domain=node.domain).attributes
        if missing_names := sorted(schema_attributes.keys() - {item.name for item in node.attribute}):
            name = mutator.choose_item(missing_names)
            item = node.attribute.add(name=name, type=int(schema_attributes[name].type))
            return _set_attribute_value(mutator, item)
    _set_attribute_value(mutator, mutator.choose_message(AttributeProto))


def _set_attribute_value(mutator: _Mutator, item: AttributeProto) -> None:
    integer, real, text = (
        mutator.choose_item(_INTEGERS),
        mutator.choose_item(_FLOATS),
        mutator.choose_item(_STRINGS).encode(),
    )
    match item.type:
        case AttributeProto.INTS:
            _mutate_list(mutator, item.ints, integer)
        case AttributeProto.FLOATS:
            _mutate_list(mutator, item.floats, real)
        case AttributeProto.STRINGS:
            _mutate_list(mutator, item.strings, text)
        case _:
            item.i, item.f, item.s = integer, real, text


def _mutate_attribute_type(mutator: _Mutator) -> None:
    item = mutator.choose_message(AttributeProto)
    item.type = mutator.choose_item(AttributeProto.AttributeType.values())
    _set_attribute_value(mutator, item)


def _clear_field(mutator: _Mutator) -> None:
    child = mutator.choose_item(list(_walk_messages(mutator.model)))
    if fields := child.ListFields():
        child.ClearField(mutator.choose_item(fields)[0].name)


def _mutate_tensor_header(mutator: _Mutator) -> None:
    tensor = mutator.choose_message(TensorProto)
    if mutator.rng.random() < 0.6:
        _mutate_list(mutator, tensor.dims, mutator.choose_item(_INTEGERS))
    else:
        tensor.data_type = mutator.rng.randrange(30)


def _mutate_array(mutator: _Mutator, array: np.ndarray) -> np.ndarray:
    """Return `array` with a different shape, dtype or element."""
    mode = mutator.choose_item(("shape", "element", "element", "dtype"))
    if mode == "shape" or array.dtype.kind not in "biuf" or not array.size:
        shape = list(array.shape)
        _mutate_list(mutator, shape, mutator.choose_item((0, 1, 2, 3, 17)))
        return np.resize(array, shape)
    with np.errstate(all="ignore"):
        if mode == "dtype":
            return array.astype(mutator.choose_item(("f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?")))
        array = array.copy()
        element = np.array(mutator.choose_item(_FLOATS if array.dtype.kind == "f" else _INTEGERS))
        array.flat[mutator.rng.randrange(array.size)] = element.astype(array.dtype)
    return array


def _mutate_tensor(mutator: _Mutator) -> None:
    tensor = mutator.choose_message(TensorProto)
    try:
        array = _mutate_array(mutator, numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    except (ValueError, TypeError, KeyError, NotImplementedError, MemoryError):
        _mutate_feed(mutator)  # The model has no tensor, or an earlier mutation corrupted it.


def _mutate_feed(mutator: _Mutator) -> None:
    """Mutate a feed and its declared type, so that it passes input validation."""
    inputs = [x for x in mutator.model.graph.input if isinstance(mutator.feeds.get(x.name), np.ndarray)]
    if inputs:
        info = mutator.choose_item(inputs)
        mutator.feeds[info.name] = array = _mutate_array(mutator, mutator.feeds[info.name])
        shape = mutator.choose_item((array.shape, [None] * array.ndim, None))
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        info.type.CopyFrom(helper.make_tensor_type_proto(element, shape))


def _mutate_value_info(mutator: _Mutator) -> None:
    if mutator.rng.random() < 0.5:
        mutator.choose_message(onnx.TensorShapeProto.Dimension).dim_value = mutator.choose_item(_INTEGERS)
    else:
        mutator.choose_message(onnx.TypeProto.Tensor).elem_type = mutator.rng.randrange(30)


def _mutate_edges(mutator: _Mutator) -> None:
    """Create a cycle, an undefined name, or a wrong number of operands."""
    node = mutator.choose_message(onnx.NodeProto)
    _mutate_list(mutator, mutator.choose_item((node.input, node.input, node.output)), mutator.choose_name())


def _mutate_name(mutator: _Mutator) -> None:
    mutator.choose_message(
        mutator.choose_item((onnx.ValueInfoProto, onnx.NodeProto, TensorProto))
    ).name = mutator.choose_name()


def _mutate_operator(mutator: _Mutator) -> None:
    """Use an operator from another model or from this one, which can make a function recursive."""
    other = mutator.choose_item(
        (
            mutator.choose_message(onnx.NodeProto),
            mutator.choose_item(load_original_cases())[0].model.graph.node[-1],
        )
    )
    node = mutator.choose_message(onnx.NodeProto)
    node.op_type, node.domain = other.op_type, other.domain


def _mutate_opset(mutator: _Mutator) -> None:
    mutator.choose_message(onnx.OperatorSetIdProto).version = mutator.choose_item((*range(1, 26), *_INTEGERS))


def _insert_subgraph(mutator: _Mutator) -> None:
    copy = onnx.GraphProto.FromString(mutator.choose_message(onnx.GraphProto).SerializeToString())
    item = mutator.choose_message(AttributeProto)
    item.type = AttributeProto.GRAPH
    item.g.CopyFrom(copy)


def _corrupt_bytes(data: bytes, rng: random.Random) -> bytes:
    index = rng.randrange(len(data) + 1)
    if rng.random() < 0.1:
        return data[:index]
    return data[:index] + rng.randbytes(1) + data[index + rng.choice((1, 1, 1, 1, 0)) :]


_MUTATIONS = (
    *(_mutate_attribute, _mutate_tensor, _mutate_feed) * 4,
    *(_mutate_attribute_type, _clear_field, _mutate_tensor_header, _mutate_value_info),
    *(
        _mutate_edges,
        _mutate_edges,
        _mutate_name,
        _mutate_operator,
        _mutate_opset,
        _insert_subgraph,
    ),
)
