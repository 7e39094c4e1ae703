"""Cached access to ONNX's operator schemas and their attributes."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import onnx
from onnx import AttributeProto

from partita.errors import InvalidGraph
from partita.utils.signals import reraise_signal_exception

# Bounded, as a model may name any operator and any opset.
cache_by_operator = lru_cache(4096)


@cache_by_operator
def get_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, min(max(opset, 0), 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


@cache_by_operator
def get_attribute_types(domain: str, op_type: str, opset: int) -> Mapping[str, Any]:
    schema: Any = get_schema(domain, op_type, opset)
    return {name: int(item.type) for name, item in schema.attributes.items()} if schema else {}


@cache_by_operator
def get_default_attributes(domain: str, op_type: str, opset: int) -> Mapping[str, Any]:
    schema = get_schema(domain, op_type, opset)
    defaults = {name: item.default_value for name, item in schema.attributes.items()} if schema else {}
    return {name: decode_attribute(item) for name, item in defaults.items() if item.type}


def decode_attribute(item: AttributeProto) -> Any:
    try:
        value = onnx.helper.get_attribute_value(item)
        if item.type == AttributeProto.STRINGS:
            return tuple(text.decode() for text in value)
        if item.type == AttributeProto.STRING:
            return value.decode()
    except ValueError as error:
        reraise_signal_exception(error)
        raise InvalidGraph(f"attribute '{item.name}' cannot be read: {error}") from None
    return tuple(value) if isinstance(value, list) else value
