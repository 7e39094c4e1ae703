"""Promote arithmetic on float16 and bfloat16 to float32, so that intermediates are not rounded.

A promoted node computes in float32, and a cast converts each result to the declared dtype. The cast's output represents
the result during simplification, so functions, decompositions, custom operators and graph outputs see declared dtypes.
Other promoted nodes read its float32 *source* instead, and the cast is removed as dead code unless the rounded value is
used.

A 16-bit value without a source is exact: an input, a weight, the result of the model's own Cast, or data movement on
those.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from partita.ir import dtypes
from partita.ir.dtypes import FLOAT32, FLOATS_16BIT
from partita.ir.graph import Graph, Node, Value
from partita.ir.value_info import ValueInfo, widen_info
from partita.provider import Provider

# These copy elements, which commutes with rounding. A scatter qualifies only without a `reduction`.
_DATA_MOVEMENT = frozenset(
    """CenterCropPad Compress Concat ConcatFromSequence DepthToSpace Expand Flatten Gather GatherElements GatherND
    Optional OptionalGetElement Pad Reshape ReverseSequence Scatter ScatterElements ScatterND SequenceAt
    SequenceConstruct SequenceErase SequenceInsert Slice SpaceToDepth Split SplitToSequence Squeeze TensorScatter Tile
    Transpose Trilu Unsqueeze Where partita.ToDense partita.ToSparse""".split()  # noqa: SIM905
)
_CAST_OPSET = 13  # The first opset in which Cast supports bfloat16.
_CASTS = frozenset({"Cast", "CastLike"})
# The results of these depend on the declared dtype itself.
_NEVER_PROMOTED = frozenset({"BitCast", "EyeLike", "RandomNormalLike", "RandomUniformLike"})
# Float16 converters wrap these in Casts to and from float32, because some runtimes have no 16-bit kernel for them.
_WRAPPED_BY_CONVERTERS = frozenset({"CumSum", "Max", "Min", "Range", "Resize", "RoiAlign", "TopK", "Upsample"})

FindProvider = Callable[[Node], Provider | None]  # Returns the first provider that supports a node.


class AppendNode(Protocol):
    def __call__(self, node: Node, may_merge: bool = True) -> list[Value]:
        """Infer, fold or append `node`, and return the values that replace its outputs."""


class Promoter:
    def __init__(
        self, append_node: AppendNode, infer_dtypes: Callable[[Node], Node], find_provider: FindProvider
    ) -> None:
        """Create a promoter. `infer_dtypes` copies a valid node with output dtypes set, and returns any other as is."""
        self.append_node = append_node
        self._infer_dtypes, self._find_provider = infer_dtypes, find_provider
        # The float32 source of each inexact 16-bit value. Such a value is never merged with a duplicate, because equal
        # rounded values may have different sources.
        self.sources: dict[Value, Value] = {}
        # The original dtype of each float32 value that a Cast widened from 16 bits.
        self._widened_dtypes: dict[Value, np.dtype] = {}
        # The same for each result of a wrapped operator on such a value. A Cast back to that dtype does not round.
        self._wrapped_dtypes: dict[Value, np.dtype] = {}

    def release_values(self) -> None:
        """Drop the references that would keep unused float32 constants alive."""
        for mapping in (self.sources, self._widened_dtypes, self._wrapped_dtypes):
            mapping.clear()

    def add_node(self, node: Node) -> list[Value]:
        """Append the node in float32 where that keeps precision. Results have declared dtypes."""
        results = self._add_node(node)
        self._record_wrapping(node, results)
        return results

    def _record_wrapping(self, node: Node, results: list[Value]) -> None:
        if not results or results[0].dtype != FLOAT32:
            return
        for value in node.reads:
            if node.operator == "Cast" and value.dtype is not None and value.dtype in FLOATS_16BIT:
                self._widened_dtypes[results[0]] = value.dtype
            elif node.operator in _WRAPPED_BY_CONVERTERS and value in self._widened_dtypes:
                self._wrapped_dtypes[results[0]] = self._widened_dtypes[value]

    def _add_node(self, node: Node) -> list[Value]:
        is_cast = node.operator in _CASTS
        if not is_cast and not any(value and value.dtype in FLOATS_16BIT for value in node.inputs):
            return self.append_node(node)
        declared = self._infer_dtypes(node)
        if declared is node or not _is_promotable(declared):
            return self.append_node(node)
        if is_cast and len(node.outputs) == 1:
            return self._add_cast(node, declared.outputs[0])

        is_data_movement = node.operator in _DATA_MOVEMENT and node.attributes.get("reduction", "none") == "none"
        rounds = not is_data_movement and any(value.dtype in FLOATS_16BIT for value in declared.outputs)
        if not rounds and not any(value in self.sources for value in node.inputs):
            return self.append_node(node)
        if (promoted := self._promote_node(declared)) is None:
            return self.append_node(node)
        results = self.append_node(promoted)
        if not is_data_movement:
            pairs = zip(results, declared.outputs, strict=True)
            return [self.demote_value(result, output.info, node.path) for result, output in pairs]
        # A consumer that needs 16-bit values gets them by 16-bit data movement, without converting the whole result.
        narrow_values = self.append_node(node, may_merge=False)
        self.sources.update(zip(narrow_values, results, strict=True))
        return narrow_values

    def elide_cast(self, node: Node) -> Value | None:
        """Return the existing result of casting an inexact 16-bit value to its own dtype or to float32, if any."""
        x = node.inputs[0] if node.operator in _CASTS and node.inputs else None
        if x is None or x not in self.sources or len(node.outputs) != 1:
            return None
        result = {x.dtype: x, FLOAT32: self.sources[x]}.get(self._infer_dtypes(node).outputs[0].dtype)
        self._record_wrapping(node, [result] if result else [])
        return result

    def promote_value(self, value: Value, path: str, body: Graph | None = None) -> Value:
        """Return a 16-bit value as float32. A required cast is appended to `body`, or else to the current graph."""
        if value in self.sources:
            return self.sources[value]
        cast = _make_cast(value, FLOAT32, path)
        if body is None:
            return self.append_node(cast)[0]
        body.nodes.append(cast)
        return cast.outputs[0]

    def demote_value(self, source: Value, declared: ValueInfo, path: str) -> Value:
        """Return the value that represents `source` in the declared dtype."""
        if declared.dtype is None or declared.dtype not in FLOATS_16BIT or source.dtype in FLOATS_16BIT:
            return source
        [narrow_value] = self.append_node(_make_cast(source, declared.dtype, path), may_merge=False)
        self.sources[narrow_value] = source
        return narrow_value

    def _promote_node(self, node: Node) -> Node | None:
        """Return a float32 copy of `node`, or None if its provider supports only the declared dtypes."""
        is_constant = all(value.constant is not None for value in node.reads)
        provider = None if is_constant else self._find_provider(node)
        keeps_constants = is_constant or bool(provider and provider.widens_constants)
        if provider and not keeps_constants and not self._are_casts_supported(node):
            return None

        def promote_input(value: Value | None) -> Value | None:
            if value is None or value.dtype not in FLOATS_16BIT:
                return value
            is_weight = value.constant is not None and value.info.is_tensor
            if keeps_constants and is_weight and value not in self.sources:
                return value
            return self.promote_value(value, node.path)

        outputs = [Value(value.name, widen_info(value.info)) for value in node.outputs]
        promoted = node.with_values(list(map(promote_input, node.inputs)), outputs)
        promoted.has_half_constants = any(value.dtype in FLOATS_16BIT for value in promoted.reads)
        return None if provider and provider.refusal(promoted) else promoted

    def _are_casts_supported(self, node: Node) -> bool:
        """Return whether providers support the casts around `node`, which can be false without a fallback provider."""
        narrow_value = next(value for value in node.reads if value.dtype in FLOATS_16BIT)
        assert narrow_value.dtype is not None
        widening = _make_cast(narrow_value, FLOAT32, node.path)
        narrowing = _make_cast(widening.outputs[0], narrow_value.dtype, node.path)
        return bool(self._find_provider(widening) and self._find_provider(narrowing))

    def _add_cast(self, node: Node, output: Value) -> list[Value]:
        """Append a cast. It rounds only if it is the model's own node, changes the dtype and ends no wrapping."""
        x, dtype = node.reads[0], output.dtype
        assert dtype is not None
        ends_wrapping = x in self._wrapped_dtypes and self._wrapped_dtypes[x] == dtype
        if (node.origin or ends_wrapping) and dtype in FLOATS_16BIT and dtype != x.dtype:
            source = x if x.dtype == FLOAT32 else self.promote_value(x, node.path)
            return [self.demote_value(source, output.info, node.path)]
        if dtype == dtypes.STRING or not any(value in self.sources for value in node.inputs):
            return self.append_node(node)
        attributes = node.attributes | {"to": dtypes.to_onnx(dtype)}
        inputs: list[Value | None] = [self.sources.get(x, x)]
        return self.append_node(replace(node, op_type="Cast", inputs=inputs, attributes=attributes))


def _is_promotable(node: Node) -> bool:
    if not node.reads or any(value.dtype is None for value in (*node.reads, *node.outputs)):
        return False
    if node.operator == "DequantizeLinear" and node.reads[0].constant is not None:
        return False  # Its result is a weight, which is stored in the declared dtype.
    return node.operator not in _NEVER_PROMOTED and not node.has_half_constants


def _make_cast(value: Value, dtype: np.dtype, parent_path: str) -> Node:
    """Create a node that converts a tensor, or the elements of a sequence, optional or sparse tensor.

    It has no `origin`, so it does not affect the reported placement of the node at `parent_path`.
    """
    info = value.info
    operator = ("Cast", "", _CAST_OPSET) if info.is_tensor else ("CastElements", "partita", 1)
    result = Value(value.name, ValueInfo(dtype, info.shape, None, info.is_tensor, info.is_sparse))
    path = f"{parent_path}/{value.name} to {dtype.name}"
    return Node(*operator, [value], [result], {"to": dtypes.to_onnx(dtype)}, path)
