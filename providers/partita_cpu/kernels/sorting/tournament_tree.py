"""A tournament tree, which yields keys in descending order without sorting the rest.

Each node holds the maximum of its children, which fill one vector. So building the tree costs about as much as reading
the keys, and popping one needs no data-dependent branch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from partita.ir.dtypes import INT32, INT64
from partita_cpu.codegen.builder import FunctionBuilder, Pointer, Value
from partita_cpu.codegen.functions import reduce_lanes

FAN_OUT = 16


def get_tree_capacity(count: Any) -> Any:
    """Return the storage size in keys. Inner levels are laid out for a full tree, which may have twice as many."""
    return (count * 9 // (4 * FAN_OUT) + 4) * FAN_OUT


def get_key_dtype(dtype: np.dtype) -> np.dtype:
    """Return a dtype with a spare value below every key. There is none for 64-bit integers."""
    return INT32 if dtype.itemsize < 4 or dtype == np.float32 else INT64


def emit_sort_key(x: Value, nan_sign: int) -> Value:
    """Return an integer that orders as `x` does, with NaN beyond the infinity of sign `nan_sign`."""
    key_dtype = get_key_dtype(x.dtype)
    if not x.is_float:
        return x.to(key_dtype)
    bits, max_key = x.bitcast(key_dtype), np.iinfo(key_dtype).max
    magnitude = bits & max_key
    return x.builder.select(x.compare("ne", x), nan_sign * max_key, x.builder.select(bits < 0, -magnitude, magnitude))


class TournamentTree:
    """The children of node `n` start at `n * FAN_OUT + 1`. Ties go to the lowest index."""

    def __init__(self, builder: FunctionBuilder, storage: Pointer, count: Value) -> None:
        self._builder, self._count = builder, count
        self._nodes = storage + (FAN_OUT - 1)  # Siblings then share a cache line.
        self.sentinel = int(np.iinfo(storage.dtype).min)  # The key of an empty leaf.
        first_leaf, capacity = builder.new_variable(1), builder.new_variable(FAN_OUT)
        with builder.emit_loop() as break_unless:
            break_unless(capacity.value < count)
            first_leaf.value += capacity.value
            capacity.value *= FAN_OUT
        self._first_leaf = first_leaf.value

    def insert_keys(self, load_keys: Callable[[Value, Value | None], Value]) -> None:
        """Build the tree. `load_keys(start, limit)` returns one vector; `limit` is None except for the tail."""
        builder, nodes, full_count = self._builder, self._nodes, self._count & -FAN_OUT
        with builder.emit_for(0, full_count, FAN_OUT) as first:
            nodes.store(self._first_leaf + first, load_keys(first, None))
        with builder.emit_if(full_count < self._count):
            is_valid = builder.iota(FAN_OUT) < self._count - full_count
            keys = builder.select(is_valid, load_keys(full_count, self._count), self.sentinel)
            nodes.store(self._first_leaf + full_count, keys)

        level, groups = builder.new_variable(self._first_leaf), builder.new_variable(self._count)
        with builder.emit_loop() as break_unless:
            groups.value = builder.ceil_divide(groups.value, FAN_OUT)
            parent_level = (level.value - 1) // FAN_OUT
            with builder.emit_if(parent_level > 0):
                padding = builder.to_value(self.sentinel, nodes.dtype).splat(FAN_OUT)
                nodes.store(parent_level + ((groups.value - 1) & -FAN_OUT), padding)
            with builder.emit_for(parent_level, parent_level + groups.value) as node:
                nodes[node] = reduce_lanes("max", self._load_children(node))
            level.value = parent_level
            break_unless(parent_level > 0)

    @property
    def has_more(self) -> Value:
        return self._nodes[0] > self.sentinel

    def pop_max(self) -> Value:
        """Remove the maximum key, and return its index."""
        builder, nodes = self._builder, self._nodes
        best, node = nodes[0], builder.new_variable(0)
        with builder.emit_loop() as break_unless:
            lane = _find_first_set_lane(self._load_children(node.value).compare("eq", best))
            node.value = node.value * FAN_OUT + 1 + lane
            break_unless(node.value < self._first_leaf)
        position, key = node.value - self._first_leaf, builder.new_variable(self.sentinel, nodes.dtype)
        with builder.emit_loop() as break_unless:
            parent, lane = (node.value - 1) // FAN_OUT, (node.value - 1) & (FAN_OUT - 1)
            is_changed = builder.iota(FAN_OUT, INT32).compare("eq", lane.to(INT32))
            # Excluding the changed key from the reduction lets the reductions of all levels overlap.
            others = builder.select(is_changed, self.sentinel, self._load_children(parent))
            # Store a whole vector, because loading one after a partial store stalls store forwarding.
            nodes.store(parent * FAN_OUT + 1, builder.select(is_changed, key.value, others))
            key.value, node.value = builder.maximum(reduce_lanes("max", others), key.value), parent
            break_unless(parent > 0)
        nodes[0] = key.value
        return position

    def _load_children(self, node: Value) -> Value:
        return self._nodes.load(node * FAN_OUT + 1, FAN_OUT)


def _find_first_set_lane(lanes: Value) -> Value:
    builder = lanes.builder
    bits = Value(builder, builder.emit_assignment(f"bitcast {lanes} to i16"), np.dtype(np.uint16)).to(INT64)
    return Value(builder, builder.call_external("llvm.cttz.i64", "i64", bits, "i1 false"), INT64)
