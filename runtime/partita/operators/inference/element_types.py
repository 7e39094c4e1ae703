"""Each operator's output dtypes, read from its ONNX schema or else from its shape rule."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from partita.errors import InvalidGraph
from partita.ir import dtypes
from partita.ir.graph import Node
from partita.ir.value_info import ValueInfo, widen_info
from partita.operators.inference import SHAPE_RULES
from partita.operators.schemas import cache_by_operator, get_schema

DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# Unless an attribute sets it, the output dtype of these operators is that of their first input.
_FOLLOW_FIRST_INPUT = frozenset(
    """Bernoulli ConcatFromSequence EyeLike Optional OptionalGetElement RandomNormalLike
    RandomUniformLike SequenceAt SequenceConstruct SplitToSequence""".split()  # noqa: SIM905
)


class _Signature(NamedTuple):
    inputs: list[str | None]  # Type variables; None where a variadic input may mix types.
    outputs: list[str | None]
    allowed: dict[str, Sequence[str]]


@cache_by_operator
def _get_signature(domain: str, op_type: str, opset: int) -> _Signature | None:
    schema = get_schema(domain, op_type, opset)
    if schema is None:
        return None
    inputs, outputs = (
        [formal.type_str if formal.is_homogeneous else None for formal in formals]
        for formals in (schema.inputs, schema.outputs)
    )
    allowed = {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints}
    return _Signature(inputs, outputs, allowed)


def list_allowed_dtypes(domain: str, op_type: str, opset: int) -> list[str]:
    """Return the names of the element types that the schema allows for the operator's main type variable."""
    signature = _get_signature(domain, op_type, opset)
    if signature is None:
        return []
    main = next(filter(None, signature.inputs[op_type == "Where" :] + signature.outputs), "")
    tensors = [text for text in signature.allowed.get(main, [main]) if text.startswith("tensor(")]
    return sorted(dtypes.get_name(dtypes.from_onnx(text[7:-1])) for text in tensors)


def has_forbidden_input(node: Node) -> bool:
    """Return whether the schema forbids an input's dtype. Such a node still runs if a kernel supports it."""
    signature = _get_signature(node.domain, node.op_type, node.opset)
    if signature is None:
        return False
    return any(
        f"tensor({dtypes.get_onnx_name(dtypes.to_onnx(value.dtype))})"
        not in signature.allowed.get(variable, [variable])
        for value, variable in zip(node.inputs, signature.inputs, strict=False)
        if value and value.dtype is not None and variable
    )


def infer_output_types(node: Node, inputs: Sequence[ValueInfo | None]) -> list[ValueInfo]:
    """Infer the output types, without shapes. Raise `InvalidGraph` if inputs of one type variable differ in dtype."""
    if node.has_half_constants:
        inputs = [info and widen_info(info) for info in inputs]
    signature = _get_signature(node.domain, node.op_type, node.opset)
    if signature is None or not signature.outputs:
        return _get_declared_types(node, inputs)
    bound: dict[str, ValueInfo] = {}
    for index, info in enumerate(inputs if signature.inputs else ()):
        variable = signature.inputs[min(index, len(signature.inputs) - 1)]
        if info is None or info.dtype is None or variable not in signature.allowed:
            continue
        if bound.setdefault(variable, info).dtype != info.dtype:
            first, second = dtypes.get_name(bound[variable].dtype), dtypes.get_name(info.dtype)
            raise InvalidGraph(f"{node.describe(inputs)}: {first} and {second} must be one type")

    results = []
    for index in range(len(node.outputs)):
        variable = signature.outputs[min(index, len(signature.outputs) - 1)] or ""
        if variable in bound:
            results.append(ValueInfo(bound[variable].dtype, is_tensor=bound[variable].is_tensor))
            continue
        allowed = signature.allowed.get(variable, [variable])
        tensors = [text for text in allowed if text.startswith("tensor(")]
        if len(allowed) == len(tensors) == 1:
            results.append(ValueInfo(dtypes.from_onnx(tensors[0][7:-1])))
        else:
            is_tensor = len(tensors) == len(allowed)
            results.append(ValueInfo(_select_dtype(node, inputs), is_tensor=is_tensor))
    return results


def _get_declared_types(node: Node, inputs: Sequence[ValueInfo | None]) -> list[ValueInfo]:
    """Return the output types that the shape rule declares, for an operator without a schema."""
    entry = SHAPE_RULES.find_entry(node)
    infos = [ValueInfo() for _ in node.outputs]
    for index, kind in enumerate(entry.traits.dtypes[: len(infos)] if entry else ()):
        if not isinstance(kind, int):
            infos[index] = ValueInfo(kind)
        elif kind < len(inputs) and (source := inputs[kind]):
            infos[index] = ValueInfo(source.dtype)
    return infos


def _select_dtype(node: Node, inputs: Sequence[ValueInfo | None]) -> np.dtype | None:
    """Return the dtype of an output whose type variable no input binds."""
    for name in DTYPE_ATTRIBUTES:
        if node.attributes.get(name):
            return dtypes.from_onnx(node.attributes[name])
    match node.op_type, inputs:
        case "ConstantOfShape", _:
            return node.attributes["value"].dtype if "value" in node.attributes else dtypes.FLOAT32
        case "SequenceEmpty", _:
            return dtypes.FLOAT32
        case "LayerNormalization", _:
            return dtypes.from_onnx(node.attributes["stash_type"])
        case "QuantizeLinear", _:
            return np.dtype(np.uint8)
        case "DequantizeLinear", [_, ValueInfo() as scale, *_]:
            return scale.dtype
        case "RMSNormalization", [_, ValueInfo() as scale]:
            return scale.dtype
        case op_type, [ValueInfo() as first, *_] if op_type in _FOLLOW_FIRST_INPUT:
            return first.dtype
    return None
