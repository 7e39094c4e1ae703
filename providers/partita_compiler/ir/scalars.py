"""Expressions for one element of a tensor. They are interned, so common subexpressions are found by identity."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from partita.ir import dims, dtypes
from partita.ir.dims import Dim, Substitution, Symbol, get_symbols
from partita.utils.interning import InternTable
from partita.utils.properties import cached_property
from partita_compiler.ir.buffers import Buffer

COMPARISONS = frozenset({"eq", "lt", "le"})
_get_scalar_symbols = operator.attrgetter("symbols")


class _InternedMeta(type):
    _instances = InternTable()

    def __call__(cls, *fields: Any) -> Any:
        return _InternedMeta._instances.get_or_create((cls, *fields), type.__call__, cls, *fields)


class Scalar(metaclass=_InternedMeta):
    """Python's operators build expressions. A number takes the dtype of the other operand."""

    if TYPE_CHECKING:

        @property
        def dtype(self) -> np.dtype: ...

    def get_parts(self) -> tuple[Sequence[Scalar], Sequence[Dim]]:
        """Return the direct operands and index expressions."""
        return (), ()

    def replace_parts(self, operands: Sequence[Scalar], indices: Sequence[Dim]) -> Scalar:
        return self

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The sizes and loop indices that the value depends on."""
        operands, indices = self.get_parts()
        return dims.unite_symbols([*map(_get_scalar_symbols, operands), *map(get_symbols, indices)])

    @cached_property
    def children(self) -> Sequence[Scalar]:
        """The operands, and the values of the indirect indices."""
        operands, indices = self.get_parts()
        return [*operands, *[indirect_index.value for indirect_index in find_indirect_indices(*indices)]]

    @cached_property
    def height(self) -> int:
        """The length of the longest chain of operations, which is the recursion depth of a pass."""
        return max((child.height + 1 for child in self.children), default=0)

    @cached_property
    def division_depth(self) -> int:
        """The nesting depth of divisions of loop indices."""
        index_depths = map(dims.get_division_nesting, self.get_parts()[1])
        return max((*index_depths, *(child.division_depth for child in self.children)), default=0)

    def __add__(self, other: Operand) -> Scalar:
        return apply_function("add", self, other)

    def __sub__(self, other: Operand) -> Scalar:
        return apply_function("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return apply_function("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply_function("mul", self, other)

    def __truediv__(self, other: Operand) -> Scalar:
        return apply_function("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return apply_function("div", other, self)

    def __neg__(self) -> Scalar:
        return apply_function("neg", self)

    def __lt__(self, other: Operand) -> Scalar:
        return apply_function("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return apply_function("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return apply_function("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return apply_function("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Scalar | float


@dataclass(eq=False)
class Literal(Scalar):
    bits: bytes  # Unlike a float, this distinguishes -0.0 from 0.0.
    dtype: np.dtype

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype).item()


@dataclass(eq=False)
class Index(Scalar):
    """The value of an index expression."""

    index: Dim
    dtype = dtypes.INT64

    def get_parts(self) -> tuple[Sequence[Scalar], Sequence[Dim]]:
        return (), (self.index,)

    def replace_parts(self, operands: Sequence[Scalar], indices: Sequence[Dim]) -> Scalar:
        return Index(*indices)


@dataclass(eq=False)
class Read(Scalar):
    """An element of a buffer."""

    buffer: Buffer
    address: Dim  # In elements.

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    def get_parts(self) -> tuple[Sequence[Scalar], Sequence[Dim]]:
        return (), (self.address,)

    def replace_parts(self, operands: Sequence[Scalar], indices: Sequence[Dim]) -> Scalar:
        return Read(self.buffer, *indices)


@dataclass(eq=False)
class Apply(Scalar):
    """A primitive function, with NumPy's semantics on every back end.

    `div` truncates integers, `mod` has the divisor's sign and `rem` the dividend's; all three return 0 for an integer
    divisor of 0. `min` and `max` propagate NaN. 16-bit floats are only cast and selected. `after` evaluates both
    operands and returns the second.
    """

    function: str
    operands: tuple[Scalar, ...]
    dtype: np.dtype

    def get_parts(self) -> tuple[Sequence[Scalar], Sequence[Dim]]:
        return self.operands, ()

    def replace_parts(self, operands: Sequence[Scalar], indices: Sequence[Dim]) -> Scalar:
        return Apply(self.function, tuple(operands), self.dtype)


@dataclass(eq=False)
class Branch(Scalar):
    """`if_true` if `test >= 0`, else `if_false`. The other side is not evaluated, so it may index out of bounds."""

    test: Dim
    if_true: Scalar
    if_false: Scalar

    @property
    def dtype(self) -> np.dtype:
        return self.if_true.dtype

    def get_parts(self) -> tuple[Sequence[Scalar], Sequence[Dim]]:
        return (self.if_true, self.if_false), (self.test,)

    def replace_parts(self, operands: Sequence[Scalar], indices: Sequence[Dim]) -> Scalar:
        return make_branch(indices[0], *operands)


@dataclass(eq=False)
class Reduce(Scalar):
    """`body` combined by `function` over every value of `axes`, none of which is empty."""

    function: str
    axes: tuple[Symbol, ...]
    body: Scalar

    @property
    def dtype(self) -> np.dtype:
        return self.body.dtype

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.body.symbols.difference(self.axes)

    def get_parts(self) -> tuple[Sequence[Scalar], Sequence[Dim]]:
        return (self.body,), ()

    def replace_parts(self, operands: Sequence[Scalar], indices: Sequence[Dim]) -> Scalar:
        return Reduce(self.function, self.axes, *operands)


@dataclass(eq=False)
class Accumulator(Scalar):
    """The placeholder for a matmul's sum in its epilogue."""

    dtype: ClassVar[np.dtype] = dtypes.FLOAT32


@dataclass(eq=False)
class IntegerAccumulator(Accumulator):
    dtype = dtypes.INT32


def make_accumulator(dtype: np.dtype) -> Accumulator:
    return IntegerAccumulator() if dtype == dtypes.INT32 else Accumulator()


class IndirectIndex(Symbol, metaclass=_InternedMeta):
    """An index loaded from data. Negative values count from the end; values out of range are errors."""

    def __init__(self, value: Scalar, size: Dim) -> None:
        super().__init__("indirect", extent=size)
        self.value, self.size = value, size
        self.symbols = self.symbols | value.symbols


def find_indirect_indices(*indices: Dim) -> list[IndirectIndex]:
    found = []
    for index in indices:
        if isinstance(index, dims.Expr) and IndirectIndex in map(type, index.symbols):
            indirect_indices = [symbol for symbol in index.symbols if type(symbol) is IndirectIndex]
            found += sorted(indirect_indices, key=lambda indirect_index: indirect_index.creation_index)
    return found


def make_literal(value: Any, dtype: np.dtype) -> Literal:
    with np.errstate(all="ignore"):
        return Literal(np.asarray(value).astype(dtype).tobytes(), dtype)


def apply_function(function: str, *operands: Operand) -> Scalar:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Scalar))
    typed = tuple(item if isinstance(item, Scalar) else make_literal(item, dtype) for item in operands)
    if any(operand.dtype != dtype for operand in typed):
        raise TypeError(f"the operands of {function} have dtypes {[str(x.dtype) for x in typed]}; expected one dtype")
    return Apply(function, typed, dtypes.BOOL if function in COMPARISONS else dtype)


def make_select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    a, b = apply_function("select", if_true, if_false).children
    return Apply("select", (condition, a, b), a.dtype)


def make_cast(value: Scalar, dtype: np.dtype) -> Scalar:
    if value.dtype == dtype:
        return value
    if isinstance(value, Literal):
        return make_literal(np.frombuffer(value.bits, value.dtype)[0], dtype)
    return Apply("cast", (value,), dtype)


def strip_upcast(value: Scalar) -> Scalar:
    """Return the 16-bit float that `value` casts to float32, or `value` if it is no such cast."""
    match value:
        case Apply("cast", (operand,), dtypes.FLOAT32) if operand.dtype in dtypes.FLOATS_16BIT:
            return operand
    return value


def make_branch(test: Dim, if_true: Scalar, if_false: Scalar) -> Scalar:
    if if_true is if_false or dims.proves_nonnegative(test):
        return if_true
    return if_false if dims.proves_nonnegative(-test - 1) else Branch(test, if_true, if_false)


def make_bounds_check(bounds: Sequence[tuple[Dim, Dim]], inside: Scalar, outside: float | Scalar) -> Scalar:
    """Return `inside` where 0 <= index < size for each (index, size) in `bounds`, and `outside` elsewhere."""
    fill = outside if isinstance(outside, Scalar) else make_literal(outside, inside.dtype)
    for index, size in reversed(bounds):
        inside = make_branch(index, make_branch(size - 1 - index, inside, fill), fill)
    return inside


def get_identity_value(function: str, dtype: np.dtype) -> Literal:
    """Return the result of an empty reduction by `function`."""
    if function in ("add", "mul"):
        return make_literal(function == "mul", dtype)
    limits: Any = (-np.inf, np.inf)
    if dtype.kind in "biu":
        limits = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return make_literal(limits[function == "min"], dtype)


def iterate_subexpressions(*roots: Scalar) -> Iterator[Scalar]:
    """Yield each distinct subexpression of `roots` once."""
    seen, stack = set(roots), list(dict.fromkeys(reversed(roots)))
    while stack:
        yield (scalar := stack.pop())
        insert_index = len(stack)
        for child in scalar.children:
            if child not in seen:
                seen.add(child)
                stack.insert(insert_index, child)


class Rewriter:
    """Rebuilds expressions bottom-up, applying `substitution` and passing each subexpression to `change`."""

    def __init__(
        self, substitution: Substitution | None = None, change: Callable[[Scalar], Scalar] | None = None
    ) -> None:
        self._substitution, self._transform = dict(substitution or {}), change
        self._results: dict[Scalar, Scalar] = {}

    @classmethod
    def from_replacement(cls, old: Scalar, new: Scalar) -> Rewriter:
        """Replace `old` by `new`. Unlike `change`, skip subexpressions that equal `old` only after rewriting."""
        rewriter = cls(change=lambda part: part)
        rewriter._results[old] = new
        return rewriter

    def __call__(self, scalar: Scalar) -> Scalar:
        if self._transform is None and scalar.symbols.isdisjoint(self._substitution):
            return scalar
        if (result := self._results.get(scalar)) is None:
            parts = operands, indices = scalar.get_parts()
            # An index changes only by substitution, or through the value of an indirect index.
            if self._substitution or len(scalar.children) > len(operands):
                indices = tuple(map(self.rewrite_index, indices))
            new_parts = tuple(map(self, operands)), indices
            result = scalar if new_parts == parts else scalar.replace_parts(*new_parts)
            result = self._results[scalar] = self._transform(result) if self._transform else result
        return result

    def rewrite_index(self, index: Dim) -> Dim:
        if not isinstance(index, dims.Expr):
            return index
        for indirect_index in find_indirect_indices(index):
            if indirect_index not in self._substitution:
                self._substitution[indirect_index] = IndirectIndex(self(indirect_index.value), indirect_index.size).dim
        return dims.substitute_symbols(index, self._substitution)
