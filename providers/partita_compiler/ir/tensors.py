"""The tensor graph: the primitives that operators are lowered to.

Most tensors are a `Compute`, an expression for each element. Views, gathers, padding, concatenation, pooling and
normalization differ only in that expression. `Contraction`, `Attention` and each `Template` have dedicated kernels.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from partita.ir.dims import Dim, Shape, Symbol, get_symbols, guard_equal, multiply_dims
from partita.ir.trees import Forest
from partita.operators.geometry.windows import Window
from partita.utils.properties import cached_property
from partita_compiler.ir import scalars
from partita_compiler.ir.scalars import Index, Literal, Reduce, Rewriter, Scalar

Indices = Sequence[Dim]
SizeEstimator = Callable[[Dim], int]
Axes = tuple[Symbol, ...]
# Expressions, each with its enclosing loops, or with None if nothing may be inlined into it.
Operands = list[tuple[Scalar, Axes | None]]

# Each reshape of a transposed tensor nests the divisions in an index one level deeper, which multiplies the size of
# the expression. Beyond this depth the tensor is stored, which resets the nesting.
MAX_DIVISION_DEPTH = 3

allocate_origin_id = itertools.count().__next__


@dataclass(eq=False)
class Input:
    input_index: int


@dataclass(eq=False)
class Weight:
    array: np.ndarray


@dataclass(eq=False)
class Compute:
    axes: Axes
    body: Scalar

    @cached_property
    def is_view(self) -> bool:
        """Whether it is free to inline at every use."""
        is_leaf = isinstance(self.body, Load | Literal | Index) and not self.body.children
        return is_leaf and self.body.division_depth <= MAX_DIVISION_DEPTH

    @cached_property
    def has_reduction(self) -> bool:
        return any(isinstance(part, Reduce) for part in scalars.iterate_subexpressions(self.body))

    def substitute_indices(self, indices: Indices) -> Scalar:
        return Rewriter(dict(zip(self.axes, indices, strict=True)))(self.body)


@dataclass(eq=False)
class Template(ABC):
    """A primitive with a dedicated kernel and no epilogue."""

    axes: Axes

    @abstractmethod
    def get_operands(self) -> Operands: ...


@dataclass(eq=False)
class Materialized(Compute):
    """Never inlined, because its consumers' loop order would be inefficient for it."""


@dataclass(eq=False)
class ZeroPadded(Compute):
    """Keeps its operand and pad widths, so that a convolution can absorb the padding."""

    inner: Tensor
    widths: Sequence[tuple[Dim, Dim]]


@dataclass(eq=False)
class Softmax(Compute):
    """Keeps its operand and axis, so that attention can be matched."""

    scores: Tensor
    axis: int


@dataclass(eq=False)
class Convolution:
    """The geometry of a contraction that is a convolution, for kernels and libraries that need it."""

    windows: list[Window]
    axes: Axes  # The input's batch, channel and spatial axes.
    input: Scalar


class NBitsWeight(NamedTuple):
    """Marks a right operand that reads quantized values in the packed layout of MatMulNBits."""

    bits: int
    block_size: int  # Along the reduction axis. Each block of each column has one scale and zero point.
    scales: np.ndarray
    zero_points: np.ndarray | None
    quantizes_left: bool  # Whether the left operand is first quantized to int8, per block.


@dataclass(eq=False)
class Contraction:
    """The sum of `left * right` over `reduction_axes`: in float32, or in int32 for 8-bit operands."""

    axes: Axes
    reduction_axes: Axes
    left: Scalar
    right: Scalar
    convolution: Convolution | None = None
    nbits_weight: NBitsWeight | None = None


@dataclass(eq=False)
class Attention:
    """softmax(score) over `key_axis`, times `value`. The scores are never stored."""

    axes: Axes
    query_axis: Symbol
    key_axis: Symbol
    head_dim_axis: Symbol  # Shared by queries and keys.
    value_axis: Symbol
    query: Scalar
    key: Scalar
    value: Scalar
    score: Scalar  # A function of `Accumulator`, the dot product of a query and a key.
    zeroes_nan: bool  # A row whose softmax is NaN gives 0.
    allows_bfloat16: bool = False  # Whether the operands of both matmuls may be rounded to bfloat16.


@dataclass(eq=False)
class TreeEnsemble(Template):
    """The scores of `forest` for each row, in row-major order."""

    feature_axis: Symbol
    feature_value: Scalar  # A function of the row and the feature.
    forest: Forest

    def get_operands(self) -> Operands:
        return [(self.feature_value, None)]


Source = Input | Weight | Compute | Contraction | Attention | Template


@dataclass(eq=False)
class Quantized:
    """(quantized_values - zero_point) * scale, with 8-bit quantized values."""

    quantized_values: Tensor
    scale: Tensor
    zero_point: Tensor
    axis: int | None  # Along which the scale and zero point are vectors. None: both are scalars.


@dataclass(eq=False, repr=False)
class Tensor:
    dtype: np.dtype
    shape: Shape
    source: Source
    order: tuple[int, ...] | None = None  # The axes in memory, outermost first.
    # Increases in creation order, and identifies the source node. A pass gives a new tensor the id of an existing one
    # to have it scheduled next to that one and attributed to the same node.
    origin_id: int = field(default_factory=allocate_origin_id)
    quantized: Quantized | None = None  # The same values in quantized form, for an integer matmul.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return multiply_dims(self.shape)

    def __getitem__(self, indices: Indices) -> Scalar:
        if len(indices) != self.rank:
            raise ValueError(f"the tensor has rank {self.rank}; expected {len(indices)}")
        if 0 in self.shape:
            return scalars.make_literal(0, self.dtype)  # Never evaluated.
        if 1 in self.shape:
            indices = [0 if size == 1 else i for i, size in zip(indices, self.shape, strict=True)]
        match self.source:
            case Compute(is_view=True) as view:
                return view.substitute_indices(indices)
            case Weight(array) if array.size == 1:
                return Literal(array.tobytes(), self.dtype)
        return Load(self, tuple(indices))

    def load_scalar(self) -> Scalar:
        if not guard_equal(self.size, 1):
            raise ValueError(f"the tensor has shape {list(self.shape)}; expected one element")
        return self[[0] * self.rank]

    def load_broadcast(self, indices: Indices, shape: Shape) -> Scalar:
        """Return the element at `indices` of this tensor broadcast to `shape`."""
        skipped = len(shape) - self.rank
        if skipped < 0:
            raise ValueError(f"{list(self.shape)} does not broadcast to {list(shape)}")
        source_indices: list[Dim] = []
        for index, size, target_size in zip(indices[skipped:], self.shape, shape[skipped:], strict=True):
            matches = size != 1 and guard_equal(size, target_size)
            if not matches and not guard_equal(size, 1):
                raise ValueError(f"{list(self.shape)} does not broadcast to {list(shape)}")
            source_indices.append(index if matches else 0)
        return self[source_indices]


@dataclass(eq=False)
class Load(Scalar):
    """An element of a tensor. Bufferization replaces it by the tensor's expression or by a `Read`."""

    tensor: Tensor
    indices: tuple[Dim, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype

    def get_parts(self) -> tuple[Sequence[Scalar], Sequence[Dim]]:
        return (), self.indices

    def replace_parts(self, operands: Sequence[Scalar], indices: Sequence[Dim]) -> Scalar:
        return Load(self.tensor, tuple(indices))


def make_weight(array: np.ndarray) -> Tensor:
    return Tensor(array.dtype, array.shape, Weight(array))


def make_axes(shape: Shape) -> Axes:
    return tuple([Symbol("i", extent=size) for size in shape])


def get_extent(axis: Symbol) -> Dim:
    assert axis.extent is not None
    return axis.extent


def get_extents(axes: Sequence[Symbol]) -> Shape:
    return tuple(map(get_extent, axes))


def get_indices(axes: Sequence[Symbol]) -> tuple[Dim, ...]:
    return tuple(0 if axis.extent == 1 else axis.dim for axis in axes)


def drop_unit_axes(axes: Sequence[Symbol]) -> Axes:
    return tuple(axis for axis in axes if axis.extent != 1)


def compute_tensor(shape: Shape, expression: Callable[[Indices], Scalar]) -> Tensor:
    axes = make_axes(shape)
    body = expression(get_indices(axes))
    return Tensor(body.dtype, tuple(shape), Compute(axes, body))


def compute_elementwise(shape: Shape, expression: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    return compute_tensor(shape, lambda i: expression(*(x.load_broadcast(i, shape) for x in operands)))


def cast_tensor(x: Tensor, dtype: np.dtype) -> Tensor:
    return x if x.dtype == dtype else compute_tensor(x.shape, lambda i: scalars.make_cast(x[i], dtype))


def copy_tensor(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Return a copy that is not a view, so that it can have its own layout."""
    copy = compute_tensor(x.shape, x.__getitem__)
    assert isinstance(copy.source, Compute)
    copy.source.is_view = False
    copy.order = None if order is None else tuple(order)
    return copy


def materialize_tensor(x: Tensor, order: Sequence[int]) -> Tensor:
    """Return a copy that is always computed by its own loop nest, with its axes in `order`."""
    axes = make_axes(x.shape)
    source = Materialized(axes, x[get_indices(axes)])
    source.is_view = False
    return Tensor(x.dtype, x.shape, source, tuple(order))


def make_reduction(function: str, shape: Shape, expression: Callable[[Indices], Scalar]) -> Scalar:
    axes = make_axes(shape)
    body = expression(get_indices(axes))
    if 0 in shape:
        return scalars.get_identity_value(function, body.dtype)
    return Reduce(function, drop_unit_axes(axes), body) if drop_unit_axes(axes) else body


def reduce_tensor(function: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduce `x` over `axes`, which remain with size 1."""
    axes = sorted(axes)
    sizes = tuple(x.shape[axis] for axis in axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return compute_tensor(shape, lambda i: make_reduction(function, sizes, lambda k: x[replace_indices(i, axes, k)]))


def replace_indices(indices: Indices, axes: Sequence[int], values: Indices) -> list[Dim]:
    replacements = dict(zip(axes, values, strict=True))
    return [replacements.get(axis, index) for axis, index in enumerate(indices)]


def linearize_index(indices: Indices, shape: Shape) -> Dim:
    flat: Dim = 0
    for index, size in zip(indices, shape, strict=True):
        flat = index if type(flat) is int and not flat else flat * size + index
    return flat


def delinearize_index(flat: Dim, shape: Shape) -> list[Dim]:
    """Invert `linearize_index`, in a form whose linearization simplifies back to `flat`."""
    indices: list[Dim] = []
    outer: Dim = 0
    for axis, size in enumerate(shape):
        inner = outer if size == 1 else flat // multiply_dims(shape[axis + 1 :])
        indices.append(inner - outer * size)
        outer = inner
    return indices


def reshape_indices(indices: Indices, shape: Shape, target: Shape) -> list[Dim]:
    """Return the indices of the same element after reshaping from `shape` to `target`."""
    if 0 in shape:
        return [0] * len(target)
    # Splitting at common boundaries avoids divisions for the axes that the reshape preserves.
    starts = {multiply_dims(target[:axis]): axis for axis in range(len(target))}
    result: list[Dim] = []
    start = 0
    for end in range(1, len(shape) + 1):
        target_end = len(target) if end == len(shape) else starts.get(multiply_dims(shape[:end]))
        if target_end is not None and (target_end > len(result) or end == len(shape)):
            flat = linearize_index(indices[start:end], shape[start:end])
            result += delinearize_index(flat, target[len(result) : target_end])
            start = end
    return result or [0] * len(target)


def reshape_tensor(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else compute_tensor(shape, lambda i: x[reshape_indices(i, shape, x.shape)])


def transpose_tensor(x: Tensor, perm: Sequence[int]) -> Tensor:
    inverse = sorted(range(x.rank), key=perm.__getitem__)
    return compute_tensor(tuple(x.shape[axis] for axis in perm), lambda i: x[[i[a] for a in inverse]])


def get_expressions(source: Source) -> list[Scalar]:
    match source:
        case Template():
            return [expression for expression, _ in source.get_operands()]
        case Compute():
            return [source.body]
        case Contraction():
            return [source.left, source.right]
        case Attention():
            return [source.query, source.key, source.value, source.score]
    return []


def find_loads(source: Source) -> list[Load]:
    return [part for part in scalars.iterate_subexpressions(*get_expressions(source)) if isinstance(part, Load)]


def sort_topologically(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that `outputs` depend on, each after its operands and otherwise by `origin_id`."""
    operands: dict[Tensor, list[Tensor]] = {}
    stack = list(outputs)
    while stack:
        if (tensor := stack.pop()) not in operands:
            operands[tensor] = [load.tensor for load in find_loads(tensor.source)]
            stack += operands[tensor]
    ordered: dict[Tensor, None] = {}
    stack = sorted(operands, key=lambda tensor: -tensor.origin_id)
    while stack:
        if pending := [operand for operand in operands.pop(stack[-1], ()) if operand not in ordered]:
            stack += pending
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def build_consumer_map(tensors: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    consumers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for operand in {load.tensor for load in find_loads(tensor.source)}:
            consumers[operand].append(tensor)
    return consumers


def find_axes_using(load: Load, symbol: Symbol) -> list[int]:
    return [axis for axis, index in enumerate(load.indices) if symbol in get_symbols(index)]


def find_exclusive_axes(axes: Axes, factor: Scalar, other: Scalar) -> list[Symbol]:
    return [axis for axis in axes if axis in factor.symbols and axis not in other.symbols]


def is_weight(factor: Scalar) -> bool:
    return isinstance(factor, Load) and isinstance(factor.tensor.source, Weight)


def match_upcast_weight(factor: Scalar) -> Scalar | None:
    """Return `factor` as cast(load) if it is a float32 copy of a 16-bit float weight."""
    inlined = inline_load(factor)
    source = scalars.strip_upcast(inlined)
    return inlined if source is not inlined and is_weight(source) else None


def inline_load(scalar: Scalar) -> Scalar:
    """Return the expression behind a load of a plain `Compute`, and any other `scalar` unchanged."""
    if isinstance(scalar, Load) and type(scalar.tensor.source) is Compute:
        return scalar.tensor.source.substitute_indices(scalar.indices)
    return scalar
