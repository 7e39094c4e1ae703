"""Validate keyword arguments against an operator's attributes, and convert them to `AttributeProto`s."""

import inspect
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from partita import provider_registry
from partita.eager.resolution import ResolvedOperator, suggest_name
from partita.errors import InvalidArgument
from partita.ir import dtypes
from partita.ir.graph import Node
from partita.operators.decompositions import DECOMPOSITIONS
from partita.operators.inference.element_types import DTYPE_ATTRIBUTES
from partita.operators.schemas import get_schema
from partita.sparse.tensor import to_sparse_tensor
from partita.utils.masked_arrays import check_unmasked
from partita.utils.signals import reraise_signal_exception

_RUNTIME_KEYWORDS = ("output_count", "node_state")  # Keywords that the runtime supplies.
_TYPE_BY_ANNOTATION = {int: "INT", float: "FLOAT", str: "STRING"}
_PYTHON_TYPES: dict[str, Any] = {
    "INT": (numbers.Integral, np.bool_),
    "FLOAT": numbers.Real,
    "STRING": (str, bytes),
    "TENSOR": onnx.TensorProto,
    "SPARSE_TENSOR": onnx.SparseTensorProto,
    "GRAPH": onnx.GraphProto,
    "TYPE_PROTO": onnx.TypeProto,
}


class _AttributeSpec(NamedTuple):
    kind: str | None  # A name from `AttributeProto.AttributeType`, if it is declared.
    is_required: bool


def convert_attributes(operator: ResolvedOperator, attributes: Mapping[str, Any]) -> list[AttributeProto]:
    attributes = {name: value for name, value in attributes.items() if value is not None}
    specs, accepts_any = _get_attribute_specs(operator)
    for name in () if accepts_any else sorted(attributes.keys() - specs.keys()):
        raise InvalidArgument(f"{operator} has no attribute {name!r}{_suggest_attribute(operator, name, specs)}")
    if missing := [name for name, item in specs.items() if item.is_required and name not in attributes]:
        raise InvalidArgument(f"{operator} requires the attribute {missing[0]!r}")
    protos = []
    for name, value in attributes.items():
        check_unmasked(value, f"attribute {name!r}")
        kind = specs[name].kind if name in specs else None
        try:
            protos.append(_make_attribute(name, value, kind))
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            reraise_signal_exception(error)
            expected = _describe_type(kind) if kind else "a value that ONNX can represent"
            raise InvalidArgument(f"attribute {name!r} of {operator} is {value!r}; expected {expected}") from None
    return protos


def _suggest_attribute(operator: ResolvedOperator, name: str, specs: Mapping[str, _AttributeSpec]) -> str:
    schema = get_schema(operator.domain, operator.name, operator.opset)
    for index, parameter in enumerate(schema.inputs if schema else ()):
        if parameter.name.lower() == name.lower():
            return f"; at this opset it is input {index}, so pass it by position"
    return suggest_name(name, specs) or f"; its attributes: {', '.join(sorted(specs)) or 'none'}"


def _get_attribute_specs(operator: ResolvedOperator) -> tuple[dict[str, _AttributeSpec], bool]:
    """Return the attributes of the schema, else of the implementation, and whether others are accepted."""
    function = operator.custom_target
    if function is None:
        if schema := get_schema(operator.domain, operator.name, operator.opset):
            items: Any = schema.attributes.items()
            return {name: _AttributeSpec(item.type.name, item.required) for name, item in items}, False
        node = Node(operator.name, operator.domain, operator.opset, [], [], {}, operator.name)
        entry = DECOMPOSITIONS.find_entry(node) or provider_registry.get_reference_type()().find_kernel(node)
        if entry is None:
            return {}, True
        function = entry.function
    parameters = inspect.signature(function).parameters.values()
    specs = {
        item.name: _AttributeSpec(
            _TYPE_BY_ANNOTATION.get(item.annotation), item.default is item.empty and item.kind is item.KEYWORD_ONLY
        )
        for item in parameters
        if item.name not in _RUNTIME_KEYWORDS
        and (item.kind is item.KEYWORD_ONLY or (operator.custom_target and item.kind < item.VAR_POSITIONAL))
    }
    # A class receives subgraphs in `__call__`, so its constructor does not list every attribute.
    return specs, isinstance(function, type) or any(p.kind is p.VAR_KEYWORD for p in parameters)


def _make_attribute(name: str, value: Any, kind: str | None) -> AttributeProto:
    if name in DTYPE_ATTRIBUTES and isinstance(value, type | np.dtype):
        value = dtypes.to_onnx(dtypes.STRING if value is str else np.dtype(value))
    if kind is None:
        return helper.make_attribute(name, _to_proto(value))
    if kind in _PYTHON_TYPES:
        value = _convert_element(value, kind)
    elif isinstance(value, list | tuple | range | np.ndarray):
        value = [_convert_element(item, kind.removesuffix("S")) for item in value]
    else:
        raise TypeError
    return helper.make_attribute(name, value, attr_type=getattr(AttributeProto, kind))


def _convert_element(value: Any, kind: str) -> Any:
    if kind.endswith("TENSOR"):
        value = _to_proto(value)
    elif isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if not isinstance(value, _PYTHON_TYPES[kind]):
        raise TypeError
    return int(value) if kind == "INT" else float(value) if kind == "FLOAT" else value


def _to_proto(value: Any) -> Any:
    if (sparse := to_sparse_tensor(value)) is not None:
        return sparse.to_proto()
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value


def _describe_type(kind: str) -> str:
    description = kind.lower().replace("_", " ").replace("tensor", "array")
    if description.endswith("s"):
        return f"a list of {description}"
    return f"an {description}" if description[0] in "ai" else f"a {description}"
