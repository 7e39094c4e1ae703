"""The graph IR that every stage reads: values, nodes and graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from partita.ir.containers import SparseValue
from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo

_UNKNOWN = ValueInfo()


@dataclass(eq=False, repr=False, slots=True)
class Value:
    name: str
    info: ValueInfo = _UNKNOWN
    producer: Node | None = None
    consumers: list[Node] = field(default_factory=list)
    is_output: bool = False  # Whether it is an output of its own graph.
    is_shape_input: bool = False  # Its elements determine a shape, so providers receive it on the host.
    dequantized_by: Node | None = None  # Set on a folded weight, whose quantized form a provider may prefer.

    @property
    def dtype(self) -> np.dtype | None:
        return self.info.dtype

    @property
    def shape(self) -> Shape | None:
        return self.info.shape

    @property
    def constant(self) -> np.ndarray | None:
        return self.info.constant

    def __repr__(self) -> str:
        return f"{self.name}: {self.info}"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op_type: str
    domain: str  # "" for ai.onnx.
    opset: int
    inputs: list[Value | None]  # None for an omitted optional input.
    outputs: list[Value]
    attributes: dict[str, Any]  # Includes the schema's defaults. Lists are tuples, and strings are `str`.
    path: str  # Unique in the model; includes the enclosing subgraphs and function calls.
    origin: str | None = None  # For a node that Partita generated, the path of the model's node that it expands.
    is_shape_arithmetic: bool = False
    is_custom: bool = False  # A custom operator defines it, even if it has a built-in operator's name.
    # The node computes in float32; its float16 or bfloat16 inputs are constants that the provider must widen.
    has_half_constants: bool = False

    @property
    def subgraphs(self) -> dict[str, Graph]:
        if not self.attributes or Graph not in map(type, self.attributes.values()):
            return {}
        return {key: item for key, item in self.attributes.items() if type(item) is Graph}

    @property
    def reads(self) -> list[Value]:
        """The inputs, followed by the outer values that the subgraphs capture."""
        values = list(filter(None, self.inputs))
        for graph in self.subgraphs.values():
            values += graph.captures
        return values

    def with_values(self, inputs: list[Value | None], outputs: list[Value]) -> Node:
        """Return a copy of the node with other inputs and outputs."""
        kind = self.op_type, self.domain, self.opset
        node = Node(*kind, inputs, outputs, self.attributes, self.path, self.origin)
        node.has_half_constants = self.has_half_constants
        return node

    def walk_nodes(self) -> Iterator[Node]:
        """Yield the node, then every node of its subgraphs."""
        yield self
        for subgraph in self.subgraphs.values():
            yield from subgraph.walk_nodes()

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def describe(self, inputs: Iterable[object] | None = None) -> str:
        """Format the node for an error message, with `inputs` or else the inferred input types."""
        if inputs is None:
            inputs = (value.info if value else None for value in self.inputs)
        operands = ", ".join(map(describe_value, inputs)) or "no inputs"
        return f"{self.operator} node '{self.path}' (opset {self.opset}; {operands})"

    def __repr__(self) -> str:
        return self.describe()


@dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]  # In topological order.
    captures: list[Value] = field(default_factory=list)  # Values of enclosing graphs.
    # A subgraph's declared outputs, which are the only type information when a loop runs zero iterations.
    declared_outputs: list[ValueInfo] = field(default_factory=list)

    def walk_nodes(self) -> Iterator[Node]:
        """Yield every node, including those of subgraphs."""
        for node in self.nodes:
            yield from node.walk_nodes()


def describe_value(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, ValueInfo):
        return str(value)
    if isinstance(value, SparseValue):
        return str(ValueInfo.from_array(value))
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype):
        return str(ValueInfo(dtype, tuple(getattr(value, "shape", ()))))
    return f"sequence of {len(value)}" if isinstance(value, list) else type(value).__name__
