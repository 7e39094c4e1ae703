"""The table of decompositions, and the builder that they add nodes with.

    @decomposition("QuickGelu", domain=MICROSOFT)
    def quick_gelu(g: Builder, x: Value, *, alpha: float = 1.702) -> Value:
        return g.Mul(x, g.Sigmoid(g.scale_by(x, alpha)))

A decomposition returns a value or a tuple of values, and raises ValueError for an invalid node. Each value's dtype and
shape are inferred when it is created; either may be None, and sizes may be symbolic. A decomposition that requires them
raises `Undecided`, as `value.info.rank` does, and is called again with the actual inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import may_equal
from partita.ir.graph import Graph, Node, Value
from partita.ir.value_info import ValueInfo, make_read_only
from partita.operators.registry import OperatorTable, SupportTraits
from partita.operators.schemas import get_default_attributes

DECOMPOSITIONS = OperatorTable(SupportTraits)
decomposition = DECOMPOSITIONS.register

# An int, or a one-element int64 vector from `Shape`. Providers evaluate such vectors symbolically, so one
# decomposition handles every sequence length.
Size = int | Value

MICROSOFT = "com.microsoft"
OPSET = 23  # The opset that decompositions are written in.


class Builder:
    """`g.Op(*inputs, **attributes)` adds a standard node and returns its output.

    An input that is not a `Value` becomes a constant: Python ints become int64. Pass `outputs=n` to get a tuple, and
    `domain=` or `opset=` for other operators.
    """

    def __init__(
        self,
        caller: Node,
        add_node: Callable[[Node], list[Value]],
        inline_graph: Callable[[Graph, Sequence[Value]], list[Value]] | None = None,
    ) -> None:
        self.caller, self._add_node, self._inline_graph, self._node_count = caller, add_node, inline_graph, 0

    def inline_graph(self, graph: Graph, *inputs: Value) -> list[Value]:
        """Add the nodes of a graph attribute, applied to the inputs, and return its outputs."""
        if self._inline_graph is None:
            raise ValueError(f"cannot inline a subgraph of node '{self.caller.path}': the builder has no inline_graph")
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"the subgraph has {len(graph.inputs)} inputs; expected {len(inputs)}")
        return self._inline_graph(graph, inputs)

    def make_constant(self, value: Any, dtype: Any = None) -> Value:
        return Value(f"{self.caller.path}/constant", ValueInfo.from_array(make_read_only(np.asarray(value, dtype))))

    def make_like(self, number: Any, other: Value) -> Value:
        """Create a constant with the dtype of `other`."""
        if other.dtype is None:
            return self.CastLike(self.make_constant(number), other)
        if other.dtype in dtypes.FLOATS_16BIT:  # Use a Cast, so that promotion keeps the float32 precision.
            return self.Cast(self.make_constant(number, dtypes.FLOAT32), to=dtypes.to_onnx(other.dtype))
        return self.make_constant(np.asarray(number).astype(other.dtype))

    def check_shape(self, name: str, x: Value, *sizes: int | None) -> Value:
        """Validate and return `x`. A size of None matches any size. An unknown rank is checked at run time."""
        if x.shape is None:
            return self.Transpose(x, perm=list(range(len(sizes))))
        pairs = zip(x.shape, sizes, strict=False)
        if len(x.shape) != len(sizes) or not all(b is None or may_equal(a, b) for a, b in pairs):
            expected = ",".join("?" if size is None else str(size) for size in sizes)
            raise ValueError(f"{name} must have shape [{expected}], but is {x.info}")
        return x

    def to_scalar(self, x: Value) -> Value:
        return self.Reshape(x, np.empty(0, np.int64))

    def get_size(self, x: Value, axis: int) -> Value:
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def make_vector(self, *sizes: Size) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.make_constant(sizes, dtypes.INT64)
        parts = [size if isinstance(size, Value) else self.make_vector(size) for size in sizes]
        return self.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def reshape_to(self, x: Value, *sizes: Size) -> Value:
        return self.Reshape(x, self.make_vector(*sizes), allowzero=1)

    def slice_axis(self, x: Value, axis: int, start: Size, end: Size) -> Value:
        return self.Slice(x, self.make_vector(start), self.make_vector(end), [axis])

    def pad_axis(self, x: Value, axis: int, count: Size, fill: Value | None = None) -> Value:
        """Append `count` elements to `axis` of `x`."""
        return self.Pad(x, self.make_vector(0, count), fill, [axis])

    def make_range(self, size: Value) -> Value:
        return self.Range(0, self.Squeeze(size), 1)

    def check_bounds(self, x: Value, limit: Value) -> Value:
        """Return `x`, failing at run time unless every element is in [0, limit).

        ONNX has no assertion operator, so this gathers from an identity table.
        """
        return self.gather_rows(self.make_range(limit), x)

    def cast_to(self, x: Value, dtype: np.dtype) -> Value:
        # NumPy interprets None as float64, so an unknown dtype must not be compared.
        has_dtype = x.dtype is not None and x.dtype == dtype
        return x if has_dtype else self.Cast(x, to=dtypes.to_onnx(dtype))

    def cast_like(self, x: Value, other: Value) -> Value:
        return self.CastLike(x, other) if other.dtype is None else self.cast_to(x, other.dtype)

    def widen_float(self, x: Value) -> Value:
        """Cast a 16-bit float to float32, so that it can be combined with float32 operands."""
        return self.cast_to(x, dtypes.FLOAT32) if x.dtype in dtypes.FLOATS_16BIT else x

    def add_optional(self, x: Value, addend: Value | None) -> Value:
        return x if addend is None else self.Add(x, addend)

    def scale_by(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.Mul(x, self.make_like(factor, x))

    def gather_rows(self, table: Value, indices: Value) -> Value:
        """Gather along axis 0, treating a negative index as an error instead of wrapping it."""
        indices = self.cast_to(indices, dtypes.INT64)
        return self.Gather(table, self.Where(self.Less(indices, 0), self.Squeeze(self.get_size(table, 0)), indices))

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def add_operator(
            *inputs: Any, outputs: int = 0, domain: str = "", opset: int = OPSET, **attributes: Any
        ) -> Any:
            self._node_count += 1
            path = f"{self.caller.path}/{op_type}#{self._node_count}"
            values = [v if v is None or isinstance(v, Value) else self.make_constant(v) for v in inputs]
            while values and values[-1] is None:
                values.pop()
            node_attributes = dict(get_default_attributes(domain, op_type, opset))
            for name, item in attributes.items():
                if item is not None:
                    node_attributes[name] = tuple(item) if isinstance(item, list) else item
            output_values = [Value(f"{path}:{index}") for index in range(outputs or 1)]
            origin = self.caller.origin or self.caller.path
            results = self._add_node(Node(op_type, domain, opset, values, output_values, node_attributes, path, origin))
            return tuple(results) if outputs else results[0]

        return add_operator
