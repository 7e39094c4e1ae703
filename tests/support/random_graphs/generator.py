"""Build a graph by random mutations, tracking the value of each result for several feeds.

Each mutation is evaluated on the NumPy tier, and rolled back if it is invalid or its result is too large to compare,
so a mutation need not validate its input.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx

import partita
from tests.support.graphs import GraphBuilder
from tests.support.nodes import NUMPY_TIER

FEED_COUNT = 3
SIZES = (1, 1, 2, 2, 3, 4, 5, 6, 8, 9, 16, 17, 33)

_MAX_ELEMENTS = 100_000
_MAX_MAGNITUDE = 50  # Bounds each float, because the tolerance is absolute where terms cancel.
# These give the same bits on every tier. Only their results may be compared, rounded or cast,
# where a difference of one ulp would be amplified.
_EXACT = frozenset(
    """Add Sub Mul Neg Abs Relu Min Max Floor Sign Less Equal Not And Where Cast ReduceMax ReduceMin
    ArgMax MaxPool Shape Reshape Flatten Transpose Unsqueeze Squeeze Expand Tile Slice Split Concat
    Pad Gather GatherElements Trilu Range Clip QuantizeLinear DequantizeLinear MatMulInteger
    ConvInteger TopK GatherND""".split()  # noqa: SIM905
)

T = TypeVar("T")
Size = tuple[int, ...]  # The size of one axis in each feed.
# The only source of randomness: returns an integer in [0, argument). Zero is the simplest choice.
RandomSource = Callable[[int], int]
Mutation = Callable[["GraphGenerator", str], str | list[str]]


def make_static_size(size: int) -> Size:
    return (size,) * FEED_COUNT


ONE = make_static_size(1)


def _get_sizes(arrays: list[np.ndarray]) -> list[Size]:
    return list(zip(*(array.shape for array in arrays), strict=True))


class GraphGenerator:
    def __init__(self, draw_integer: RandomSource, is_portable: bool) -> None:
        """A portable graph has only finite results."""
        self.draw_integer, self.is_portable = draw_integer, is_portable
        self.graph = GraphBuilder(21 if is_portable else 23, seed=draw_integer(1 << 16))
        self.arrays: dict[str, list[np.ndarray]] = {}
        self.results: list[str] = []
        self._inexact: set[str] = set()
        shape = [self.draw_size() for _ in range(self.draw_choice((1, 2, 2, 3, 3, 3, 4, 4, 4)))]
        if len(shape) > 2 and self.draw_boolean(0.7):
            shape[1] = make_static_size(self.draw_choice(SIZES))  # A convolution needs fixed channels.
        self._first_input = self.draw_operand(shape)

    def draw_choice(self, options: Sequence[T]) -> T:
        if not options:
            raise ValueError("options is empty")
        return options[self.draw_integer(len(options))]

    def draw_boolean(self, probability: float) -> bool:
        return self.draw_integer(100) >= 100 * (1 - probability)

    def draw_permutation(self, items: Sequence[T]) -> list[T]:
        rest = list(items)
        return [rest.pop(self.draw_integer(len(rest))) for _ in items]

    def draw_size(self, options: Sequence[int] = SIZES) -> Size:
        if self.draw_boolean(0.45):
            return tuple(0 if self.draw_boolean(0.04) else self.draw_choice(options) for _ in ONE)
        return make_static_size(self.draw_choice(options))

    def get_shape(self, x: str) -> list[Size]:
        return _get_sizes(self.arrays[x])

    def get_float32_shape(self, x: str) -> list[Size]:
        if self.get_dtype(x) != np.float32:
            raise ValueError("the mutation requires a float32 input")
        return self.get_shape(x)

    def get_dtype(self, x: str) -> np.dtype:
        return self.arrays[x][0].dtype

    def draw_axis(self, x: str) -> int:
        return self.draw_choice(range(len(self.get_shape(x))))

    def draw_signed_axis(self, axis: int, x: str) -> int:
        """Return `axis` or its negative equivalent."""
        return axis - len(self.get_shape(x)) * self.draw_boolean(0.4)

    def add_input_or_weight(self, arrays: list[np.ndarray]) -> str:
        """Add an input with the values `arrays` or, at random if their shape is static, a weight."""
        sizes = _get_sizes(arrays)
        known = [s[0] if len(set(s)) == 1 and not self.draw_boolean(0.15) else None for s in sizes]
        if None not in known and self.arrays and self.draw_boolean(0.6):
            name, arrays = self.graph.add_constant(arrays[0]), arrays[:1] * FEED_COUNT
            self.arrays[name] = arrays
            return name
        return self.add_input(arrays, known)

    def add_input(self, arrays: list[np.ndarray], declared: Sequence[int | None]) -> str:
        name = self.graph.add_input(f"x{len(self.graph.inputs)}", declared, arrays[0].dtype)
        self.arrays[name] = arrays
        return name

    def draw_arrays(self, shape: Sequence[Size], dtype: Any = np.float32, scale: float = 1) -> list[np.ndarray]:
        shapes = [[size[feed_index] for size in shape] for feed_index in range(FEED_COUNT)]
        if max(map(math.prod, shapes)) > _MAX_ELEMENTS:
            shapes = [[min(size, 9) for size in sizes] for sizes in shapes]
        kind, drawn = np.dtype(dtype).kind, map(self.graph.rng.standard_normal, shapes)
        scale = 3 if kind == "i" else scale
        return [np.asarray(x > 0 if kind == "b" else x * scale).astype(dtype) for x in drawn]

    def draw_operand(self, shape: Sequence[Size], dtype: Any = np.float32, scale: float = 1) -> str:
        return self.add_input_or_weight(self.draw_arrays(shape, dtype, scale))

    def draw_input(self, shape: Sequence[Size]) -> str:
        """Add a graph input, never a weight, whose static sizes are declared."""
        arrays = self.draw_arrays(shape)
        if _get_sizes(arrays) != list(shape):
            raise ValueError("the feed is too large")
        return self.add_input(arrays, [s[0] if len(set(s)) == 1 else None for s in shape])

    def draw_broadcast_operand(self, shape: Sequence[Size], dtype: Any = np.float32) -> str:
        """Return an existing or new value that broadcasts with `shape`."""

        def is_broadcastable(x: str) -> bool:
            pairs = zip(reversed(self.get_shape(x)), reversed(shape), strict=False)
            return self.get_dtype(x) == dtype and all(a == b or ONE in (a, b) for a, b in pairs)

        if self.draw_boolean(0.6) and (known := list(filter(is_broadcastable, [self._first_input, *self.results]))):
            return self.draw_choice(known)
        return self.draw_operand(self.draw_broadcast_shape(shape), dtype)

    def draw_broadcast_shape(self, shape: Sequence[Size]) -> list[Size]:
        suffix = shape[self.draw_integer(len(shape) + 1) :] if self.draw_boolean(0.4) else shape
        return [
            tuple(self.draw_choice((n, 1)) for n in s) if self.draw_boolean(0.2) else self.draw_choice((s, s, s, ONE))
            for s in suffix
        ]

    def make_binary_node(self, op_type: str, a: str, b: str) -> str:
        """Add a binary node. An integer divisor of 0 would raise, so it is replaced by 1."""
        if op_type in ("Div", "Mod") and (dtype := self.get_dtype(b)).kind in "iu":
            b = self.graph.Where(self.graph.Equal(b, np.zeros((), dtype)), np.ones((), dtype), b)
        return self.graph.add_node(op_type, a, b)

    def require_exact(self, *values: str) -> None:
        if self._inexact.intersection(values):
            raise ValueError("a rounding error could change the result")

    def require_nonempty(self, *values: str) -> None:
        if any(0 in array.shape for name in values for array in self.arrays[name]):
            raise ValueError("the mutation requires nonempty inputs")

    def try_mutation(self, mutation: Mutation) -> bool:
        g, known = self.graph, [self._first_input, *self.results]
        checkpoints = [(items, len(items)) for items in (g.nodes, g.inputs, g.initializers)]
        try:
            outputs = mutation(self, self.draw_choice(known) if self.draw_boolean(0.3) else known[-1])
            nodes, outputs = g.nodes[checkpoints[0][1] :], [outputs] if isinstance(outputs, str) else outputs
            # An intermediate that fusion would eliminate then becomes an output or gets a second consumer.
            inner = [node.output[0] for node in nodes if node.output[0] not in outputs]
            exposed = [self.draw_choice(inner)] if inner and self.draw_boolean(0.2) else []
            values = self._evaluate_nodes(nodes, [*exposed, *outputs])
            if not all(self._is_bounded(values[name]) for name in outputs):
                raise ValueError("the result is too large")
        except (ValueError, IndexError, partita.PartitaError):
            for items, length in checkpoints:
                del items[length:]
            return False
        for node in nodes:
            if node.op_type not in _EXACT or self._inexact.intersection(node.input):
                self._inexact.update(node.output)
        self.arrays |= values
        self.results += [name for name, arrays in values.items() if self._is_bounded(arrays)]
        return True

    def try_mutation_twice(self, mutation: Mutation) -> bool:
        """Apply `mutation` twice with the same choices, which mostly give the same operators and constants."""
        source, choices = self.draw_integer, []

        def record_choice(count: int) -> int:
            choices.append(source(count))
            return choices[-1]

        self.draw_integer = record_choice
        if is_applied := self.try_mutation(mutation):
            self.draw_integer = lambda count: choices.pop(0) % count if choices else 0
            self.try_mutation(mutation)
        self.draw_integer = source
        return is_applied

    def _evaluate_nodes(self, nodes: list[onnx.NodeProto], output_names: list[str]) -> dict[str, list[np.ndarray]]:
        read = {name for node in nodes for name in node.input}
        part = GraphBuilder(self.graph.opset)
        part.nodes, part.initializers = (
            nodes,
            [w for w in self.graph.initializers if w.name in read],
        )
        names = [n for n in (*(x.name for x in self.graph.inputs), *self.results) if n in read]
        for name in names:
            part.add_input(name, [None] * len(self.get_shape(name)), self.get_dtype(name))
        session = partita.InferenceSession(part.build_model(*output_names), providers=NUMPY_TIER)
        feed_series = ({name: self.arrays[name][feed_index] for name in names} for feed_index in range(FEED_COUNT))
        results = zip(*(session.run(None, feeds) for feeds in feed_series), strict=True)
        return dict(zip(output_names, map(list, results), strict=True))

    def _is_bounded(self, arrays: list[np.ndarray]) -> bool:
        for array in arrays:
            if array.size > _MAX_ELEMENTS or not arrays[0].ndim == array.ndim <= 5:
                return False
            if self.is_portable or array.dtype.kind == "f":
                numbers = array if self.is_portable else array[np.isfinite(array)]
                if not np.all(np.abs(numbers.astype(np.float64)) <= _MAX_MAGNITUDE):
                    return False
        return True
