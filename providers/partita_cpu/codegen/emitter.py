"""Emit scalar expressions, with one loop axis vectorised across the lanes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from partita.ir import dims
from partita.ir.dims import Atom, Dim, Quotient, Symbol
from partita.ir.dtypes import BOOL, FLOATS_16BIT, INT32, INT64
from partita_compiler.ir import scalars
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import Store
from partita_compiler.ir.scalars import Apply, Branch, Index, IndirectIndex, Literal, Read, Reduce, Scalar
from partita_compiler.ir.tensors import get_extent
from partita_compiler.passes.loop_transforms import iterate_quotients
from partita_cpu.codegen import functions
from partita_cpu.codegen.builder import FunctionBuilder, Operand, Pointer, Value, Variable
from partita_cpu.codegen.load_patterns import emit_pattern_load, find_load_pattern

_CACHE_LINE_BYTES = 64
_UNROLL = 4  # Vectors in one iteration: enough independent work to hide an addition's latency.
_MAX_UNROLLED_NODES = 24  # A larger expression has enough instruction-level parallelism without unrolling.
_MAX_LANES = 16


class Emitter:
    """One scope of a kernel. A child scope reuses its parent's values, but not vice versa."""

    def __init__(
        self, builder: FunctionBuilder, pointers: Mapping[Buffer, Pointer], sizes: Mapping[Symbol, Value]
    ) -> None:
        self.builder, self.pointers = builder, pointers
        self.failed: Variable = builder.new_variable(False, BOOL)  # Whether an index was out of range.
        self._values: dict[Any, Value] = dict(sizes)
        # `_values` has this axis's index in lane 0. Masked-off lanes access no memory.
        self._lane_axis: Symbol | None = None
        self.lanes = 1
        self._is_aligned = False  # Whether the index in lane 0 is a multiple of `lanes`.
        self.mask: Value | None = None

    def create_child(self, values: Mapping[Any, Operand] | None = None) -> Emitter:
        inner = copy.copy(self)
        inner._values = self._values | {key: self.builder.to_value(v) for key, v in (values or {}).items()}
        return inner

    def vectorize_axis(self, axis: Symbol, first: Operand, lanes: int, limit: Operand | None = None) -> Emitter:
        """Create a scope in which `axis` counts up from `first` across the lanes, masked from `limit` on."""
        inner = self.create_child({axis: first})
        inner._lane_axis, inner.lanes, inner.mask = (axis if lanes > 1 else None), lanes, None
        inner._is_aligned = False
        if limit is not None:
            count = self.builder.minimum(self.builder.to_value(limit) - first, lanes).to(INT32)
            inner.mask = self.builder.iota(lanes, INT32) < count
        return inner

    @property
    def first_lane_index(self) -> Value:
        """The index of the vectorised axis in lane 0."""
        return self._values[self._lane_axis]

    def bind_linear_index(self, axes: Sequence[Symbol], linear_index: Value) -> Emitter:
        """Create a scope with `axes` bound to the coordinates of the row-major `linear_index`."""
        values = {}
        for axis in reversed(axes):
            values[axis], linear_index = linear_index % self.emit_extent(axis), linear_index // self.emit_extent(axis)
        return self.create_child(values)

    @contextlib.contextmanager
    def emit_loops(self, axes: Sequence[Symbol], expressions: Sequence[Scalar]) -> Iterator[Emitter]:
        """Emit nested loops over `axes`, hoisting the invariant parts of `expressions` out of each."""
        with contextlib.ExitStack() as stack:
            scope = self
            for axis in axes:
                scope.hoist_invariants(expressions)
                index = stack.enter_context(self.builder.emit_for(0, scope.emit_extent(axis)))
                scope = scope.create_child({axis: index})
            yield scope

    def emit_vector_loop(
        self,
        axis: Symbol,
        expressions: Sequence[Scalar],
        lanes: int,
        body: Callable[[Emitter], None],
        bounds: tuple[Operand, Operand] | None = None,
    ) -> None:
        """Emit `body` for whole vectors of `axis`, then for the tail. `bounds` starts at a multiple of `lanes`."""
        self.hoist_invariants(expressions)
        builder, (start, stop) = self.builder, bounds or (0, self.emit_extent(axis))
        is_static = bounds is None and isinstance(axis.extent, int)
        length: Any = axis.extent if is_static else builder.to_value(stop) - start
        vectorized_length = length & -lanes

        def emit_iteration(first: Value, width: int, limit: Operand | None = None) -> None:
            scope = self.vectorize_axis(axis, first, width, limit)
            scope._is_aligned = True
            body(scope)

        if not is_static or vectorized_length:
            with builder.emit_for(start, vectorized_length + start, lanes) as first:
                emit_iteration(first, lanes)
        if lanes > 1 and not (is_static and vectorized_length == length):
            tail_lanes = min(lanes, builder.target.lanes)
            limit = None if is_static and length % tail_lanes == 0 else stop
            with builder.emit_for(vectorized_length + start, stop, tail_lanes) as first:
                emit_iteration(first, tail_lanes, limit)

    def emit_extent(self, axis: Symbol) -> Value:
        return self.emit_index(get_extent(axis))

    def hoist_invariants(self, expressions: Iterable[Scalar]) -> None:
        """Emit every subexpression whose symbols are bound, except those inside a branch."""
        stack = [(expression, False) for expression in expressions]
        seen = set(stack)
        while stack:
            node, is_guarded = stack.pop()
            if not is_guarded and self._are_bound(node.symbols) and not _reads_accumulator(node):
                self.emit_value(node)
                continue
            for quotient in (q for index in node.get_parts()[1] for q in iterate_quotients(index)):
                if all(symbol in self._values for symbol in quotient.symbols):
                    self._emit_atom(quotient)
            items = [(child, is_guarded or isinstance(node, Branch)) for child in node.children]
            stack += [item for item in items if item not in seen]
            seen.update(items)

    def _is_cached(self, item: Atom | Scalar) -> bool:
        return item in self._values and self.builder.is_in_scope(self._values[item])

    def _are_bound(self, symbols: frozenset[Symbol]) -> bool:
        return all(symbol in self._values or isinstance(symbol, IndirectIndex) for symbol in symbols)

    def emit_index(self, dim: Dim) -> Value:
        """Emit `dim`, as a vector if it depends on the vectorised axis."""
        result = None
        for monomial, coefficient in dim.sort_terms() if isinstance(dim, dims.Expr) else [((), dim)]:
            term = self.builder.to_value(coefficient)
            for atom in monomial:
                term = term * self._emit_atom(atom)
            result = term if result is None else result + term
        assert result is not None
        return result

    def _emit_atom(self, atom: Atom) -> Value:
        if atom is self._lane_axis:
            return self._values[atom] + self.builder.iota(self.lanes)
        if not self._is_cached(atom):
            assert isinstance(atom, Quotient | IndirectIndex), atom
            self._values[atom] = (
                self._emit_quotient(atom) if isinstance(atom, Quotient) else self._emit_indirect_index(atom)
            )
        return self._values[atom]

    def _emit_quotient(self, atom: Quotient) -> Value:
        numerator, denominator = self.emit_index(atom.numerator), self.emit_index(atom.denominator)
        if isinstance(atom.denominator, int) and atom.denominator.bit_count() == 1:
            return numerator >> (atom.denominator.bit_length() - 1)
        if atom.low is not None:
            return numerator // denominator
        remainder = functions.emit_function("mod", [numerator, denominator], INT64)
        return functions.emit_function("div", [numerator - remainder, denominator], INT64)

    def _emit_indirect_index(self, atom: IndirectIndex) -> Value:
        raw_index, size = self.emit_value(atom.value), self.emit_index(atom.size)
        index = self.builder.select(raw_index < 0, raw_index + size, raw_index)
        is_out_of_range = (index < 0) | (index >= size)
        is_failure = is_out_of_range if self.mask is None else is_out_of_range & self.mask
        self.failed.value = self.failed.value | is_failure.reduce_or()
        return self.builder.select(is_out_of_range, 0, index)

    def emit_address(self, read: Read) -> tuple[Pointer, Value, int]:
        """Return the buffer, the offset or vector of offsets, and the number of consecutive elements."""
        pointer, axis = self.pointers[read.buffer], self._lane_axis
        if axis is None or dims.get_coefficient(read.address, axis) != 1:
            return pointer, self.emit_index(read.address), 1
        return pointer, self.emit_index(read.address - axis.dim) + self._values[axis], self.lanes

    def prefetch_read(self, read: Read, count: int) -> None:
        """Prefetch `count` elements, starting at the address of `read`."""
        pointer, offset, _ = self.emit_address(read)
        offset = offset.extract_lane(0) if offset.lanes > 1 else offset
        for line in range(0, count, _CACHE_LINE_BYTES // read.dtype.itemsize):
            pointer.prefetch(offset + line, level=2)

    def prefetch_operands(self, store: Store, rows: Sequence[Symbol], count: int) -> None:
        """Prefetch the memory that `store` accesses, except what is invariant along `rows`."""
        for node in scalars.iterate_subexpressions(store.value, store.target):
            if isinstance(node, Read) and not node.children and not node.symbols.isdisjoint(rows):
                self.prefetch_read(node, count)

    def emit_store(self, store: Store) -> None:
        self.store_value(store.target, self.emit_value(store.value))

    def store_value(self, target: Read, value: Value) -> None:
        pointer, offset, _ = self.emit_address(target)
        pointer.store(offset, value.splat(self.lanes), self.mask)

    def emit_value(self, scalar: Scalar) -> Value:
        if not self._is_cached(scalar):
            self._values[scalar] = self._emit_without_cache(scalar)
        return self._values[scalar]

    def _emit_without_cache(self, scalar: Scalar) -> Value:
        match scalar:
            case Literal(bits, dtype) if dtype in FLOATS_16BIT:
                return self.builder.to_value(np.frombuffer(bits, np.uint16).item(), dtype)
            case Literal():
                return self.builder.to_value(scalar.value, scalar.dtype)
            case Index(index):
                return self.emit_index(index)
            case Read():
                return self._emit_read(scalar)
            case Apply(function, operands, dtype):
                return functions.emit_function(function, list(map(self.emit_value, operands)), dtype)
            case Branch():
                return self._emit_branch(scalar)
            case Reduce():
                return self._emit_reduction(scalar)
        raise TypeError(f"scalar has type {type(scalar).__name__}, which cannot be emitted")

    def _emit_read(self, read: Read) -> Value:
        pointer, offset, lanes = self.emit_address(read)
        axis = self._lane_axis if offset.lanes > 1 else None
        if axis and (pattern := find_load_pattern(read, axis, self.lanes, self._is_aligned)):
            return emit_pattern_load(pointer + offset.extract_lane(0), pattern, self.mask)
        return pointer.load(offset, lanes, self.mask)

    def _get_lane_count(self, scalar: Scalar) -> int:
        return self.lanes if self._lane_axis in scalar.symbols or _reads_accumulator(scalar) else 1

    def _emit_padded_read(self, scalar: Branch) -> Value | None:
        """Emit a read with constant padding as a select of addresses, with no jump. Return None for other branches."""
        tests, fill, read = [scalar.test], scalar.if_false, scalar.if_true
        while isinstance(read, Branch) and read.if_false is fill:
            tests.append(read.test)
            read = read.if_true
        if not (isinstance(fill, Literal) and isinstance(read, Read)) or read.dtype == BOOL:
            return None
        axis = self._lane_axis
        if read.children or any(axis in dims.get_symbols(test) for test in tests):
            return None
        if axis and count_strided_reads([read], axis):
            return None
        pointer, offset, lanes = self.emit_address(read)
        address, padding = ((pointer + offset).address, self.builder.define_constant(self.emit_value(fill), lanes))
        for test in tests:
            address = self.builder.select(self.emit_index(test) >= 0, address, padding.address)
        return self.builder.to_pointer(address, read.dtype).load(0, lanes, self.mask)

    def _emit_branch(self, scalar: Branch) -> Value:
        if (padded := self._emit_padded_read(scalar)) is not None:
            return padded
        test = self.emit_index(scalar.test) >= 0
        result = self.builder.new_variable(0, scalar.dtype, self._get_lane_count(scalar))
        for condition, side in ((test, scalar.if_true), (~test, scalar.if_false)):
            scope = self.create_child()
            if test.lanes > 1:
                condition = scope.mask = condition if self.mask is None else condition & self.mask
            with self.builder.emit_if(condition.reduce_or()):
                value = scope.emit_value(side)
                result.value = self.builder.select(condition, value, result.value) if test.lanes > 1 else value
        return result.value

    def accumulate_term(self, function: str, accumulator: Value, term: Scalar) -> Value:
        match term:
            case Apply("mul", (a, b)) if function == "add" and accumulator.is_float:
                return self.builder.fma(self.emit_value(a), self.emit_value(b), accumulator)
        # A maximum tests its first operand for NaN, so the term goes first to keep that off the dependency chain.
        return functions.emit_function(function, [self.emit_value(term), accumulator], term.dtype)

    def _emit_reduction(self, scalar: Reduce) -> Value:
        builder, function, body = self.builder, scalar.function, scalar.body
        identity_value = self.emit_value(scalars.get_identity_value(function, scalar.dtype))

        def update_accumulator(accumulator: Variable, scope: Emitter, mask: Value | None = None) -> None:
            previous = accumulator.value
            updated = scope.accumulate_term(function, previous, body)
            accumulator.value = updated if mask is None else builder.select(mask, updated, previous)

        if self._lane_axis in scalar.symbols:  # Each lane is a separate reduction.
            accumulator = builder.new_variable(identity_value, lanes=self.lanes)
            with self.emit_loops(scalar.axes, [body]) as scope:
                update_accumulator(accumulator, scope)
            return accumulator.value

        axis = min(reversed(scalar.axes), key=lambda a: count_strided_reads([body], a))
        lanes = choose_lane_count(axis, [body], builder.target.lanes)
        tail_lanes = min(lanes, builder.target.lanes)
        accumulators = {n: builder.new_variable(identity_value, lanes=n) for n in (lanes, tail_lanes)}
        with self.create_child().emit_loops([a for a in scalar.axes if a is not axis], [body]) as scope:
            scope.emit_vector_loop(axis, [body], lanes, lambda s: update_accumulator(accumulators[s.lanes], s, s.mask))
        result, *tail = (functions.reduce_lanes(function, item.value, tail_lanes) for item in accumulators.values())
        if tail:
            result = functions.emit_function(function, [result, *tail], scalar.dtype)
        return functions.reduce_lanes(function, result)


def _reads_accumulator(scalar: Scalar) -> bool:
    return any(isinstance(node, scalars.Accumulator) for node in scalars.iterate_subexpressions(scalar))


def count_strided_reads(expressions: Sequence[Scalar], axis: Symbol) -> int:
    """Count the accesses that are neither contiguous nor invariant along `axis`."""
    reads = (node for node in scalars.iterate_subexpressions(*expressions) if isinstance(node, Read))
    return sum(dims.get_coefficient(read.address, axis) not in (0, 1) for read in reads)


def count_gathers(expressions: Sequence[Scalar], axis: Symbol) -> int:
    """Count the strided reads that match no load pattern."""
    reads = (node for node in scalars.iterate_subexpressions(*expressions) if isinstance(node, Read))
    strided = (read for read in reads if count_strided_reads([read], axis))
    return sum(not find_load_pattern(read, axis, _MAX_LANES, is_aligned=True) for read in strided)


def choose_lane_count(axis: Symbol, expressions: Sequence[Scalar], register_lanes: int) -> int:
    nodes = [node for node in scalars.iterate_subexpressions(*expressions) if axis in node.symbols]
    arithmetic = [node for node in nodes if isinstance(node, Apply)]
    if any(functions.is_scalar_only(node.function, node.dtype) for node in arithmetic):
        return 1
    strided = count_strided_reads(expressions, axis)
    # A gather is no faster than scalar loads, so vectorised arithmetic must amortize it.
    if 3 * count_gathers(expressions, axis) > len(arithmetic) + 1 or (strided and axis.extent in (2, 3, 4)):
        return 1
    can_unroll = len(nodes) <= _MAX_UNROLLED_NODES and not strided
    lanes = register_lanes * (_UNROLL if can_unroll else 1)
    while isinstance(axis.extent, int) and lanes > max(axis.extent, register_lanes):
        lanes //= 2
    while isinstance(axis.extent, int) and lanes >= 2 * axis.extent:
        lanes //= 2
    return lanes
