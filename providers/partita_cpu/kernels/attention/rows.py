"""Attention for very few queries, as when a decoder generates one token.

A row is one query of one head, and the key axis is vectorized. A task processes all its rows for each block of keys, so
heads that share keys and values load them from memory once.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.dtypes import FLOAT32
from partita_compiler.ir.scalars import Accumulator, Read, Scalar
from partita_compiler.ir.tensors import Attention
from partita_cpu.codegen import functions
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.kernels.attention import online_softmax
from partita_cpu.kernels.base import KernelContext

MAX_ROWS = 8  # In one task.
_KEY_BLOCK_SIZE = 64
_ACCUMULATOR_COUNT = 4  # Enough result vectors to hide the FMA latency.


def can_vectorize_keys(attention: Attention) -> bool:
    """Return whether the layouts of the keys and the values allow vector loads."""
    has_keys = is_contiguous(attention.key, attention.head_dim_axis) or is_contiguous(attention.key, attention.key_axis)
    return has_keys and is_contiguous(attention.value, attention.value_axis)


def is_contiguous(read: Scalar, axis: Symbol) -> bool:
    return isinstance(read, Read) and dims.get_coefficient(read.address, axis) == 1


class QueryRows:
    """A row's state in scratch memory is its query, its result, a vector of running sums and its running maximum."""

    def __init__(self, attention: Attention, target: Read, context: KernelContext, first: Value, end: Value):
        self.attention, self.target, self.builder, self.scope = attention, target, context.builder, context.scope
        self.first, self.end = first, end
        self.lanes = lanes = context.builder.target.lanes
        self.result_offset = len(self._get_vector_offsets(attention.head_dim_axis)) * lanes
        self.sum_offset = self.result_offset + len(self._get_vector_offsets(attention.value_axis)) * lanes
        self.max_offset = self.sum_offset + lanes
        self.scores = context.scratch
        self.transpose_buffer = self.scores + _KEY_BLOCK_SIZE
        self.states = self.transpose_buffer + lanes * lanes

    def _get_vector_offsets(self, axis: Symbol) -> range:
        return range(0, int(axis.extent or 0), self.lanes)

    @contextmanager
    def _iterate_rows(self) -> Iterator[tuple[Emitter, Pointer]]:
        queries = self.scope.emit_extent(self.attention.query_axis)
        with self.builder.emit_for(self.first, self.end) as row:
            indices = {self.attention.axes[0]: row // queries, self.attention.query_axis: row % queries}
            state = self.states + (row - self.first) * (self.max_offset + self.lanes)
            yield self.scope.create_child(indices), state

    def _vectorize_axis(self, scope: Emitter, axis: Symbol, start: Operand) -> Emitter:
        size = int(axis.extent or 0)
        return scope.vectorize_axis(axis, start, self.lanes, size if size % self.lanes else None)

    def emit_attention(self) -> None:
        builder, attention, lanes = self.builder, self.attention, self.lanes
        with self._iterate_rows() as (scope, state):
            with builder.emit_for(0, self.result_offset, lanes) as start:
                vector_scope = self._vectorize_axis(scope, attention.head_dim_axis, start)
                query = vector_scope.emit_value(attention.query).splat(lanes)
                state.store(start, query if vector_scope.mask is None else builder.select(vector_scope.mask, query, 0))
            with builder.emit_for(self.result_offset, self.max_offset, lanes) as start:
                state.store(start, builder.to_value(0, FLOAT32).splat(lanes))
            state[self.max_offset] = online_softmax.INITIAL_MAX
        key_count = self.scope.emit_extent(attention.key_axis)
        with builder.emit_for(0, key_count, _KEY_BLOCK_SIZE) as first, self._iterate_rows() as (scope, state):
            count = builder.minimum(key_count - first, _KEY_BLOCK_SIZE)
            block_max = self._compute_scores(scope, state, first, count)
            self._accumulate_values(scope, state, first, count, self._update_softmax(state, count, block_max))
        with self._iterate_rows() as (scope, state):
            inverse = 1.0 / functions.reduce_lanes("add", state.load(self.sum_offset, lanes))
            with builder.emit_for(0, self.sum_offset - self.result_offset, lanes) as start:
                sums = state.load(self.result_offset + start, lanes)
                result = online_softmax.normalize_output(sums, inverse, attention.zeroes_nan)
                self._vectorize_axis(scope, attention.value_axis, start).store_value(self.target, result)

    def _compute_scores(self, scope: Emitter, state: Pointer, first: Value, count: Value) -> Value:
        """Store a block's scores, and return their maximum."""
        builder, attention, lanes = self.builder, self.attention, self.lanes
        scope.hoist_invariants([attention.key, attention.score])
        block_max = builder.new_variable(online_softmax.INITIAL_MAX, FLOAT32, lanes)
        with builder.emit_for(0, count, lanes) as offset:
            vector_scope = scope.vectorize_axis(attention.key_axis, first + offset, lanes, first + count)
            assert vector_scope.mask is not None
            if is_contiguous(attention.key, attention.head_dim_axis):
                dots = self._multiply_by_key(scope, state, first + offset, first + count - 1)
            else:
                dots = self._multiply_by_feature(vector_scope, state)
            score = vector_scope.create_child({Accumulator(): dots}).emit_value(attention.score)
            score = builder.select(vector_scope.mask, score, -math.inf)
            self.scores.store(offset, score)
            block_max.value = builder.maximum(score, block_max.value)
        return functions.reduce_lanes("max", block_max.value)

    def _multiply_by_key(self, scope: Emitter, query: Pointer, first: Value, last: Value) -> Value:
        builder, attention, lanes = self.builder, self.attention, self.lanes
        parts = {start: query.load(start, lanes) for start in self._get_vector_offsets(attention.head_dim_axis)}
        with builder.emit_for(0, lanes) as lane:
            key_scope = scope.create_child({attention.key_axis: builder.minimum(first + lane, last)})
            accumulator = builder.to_value(0, FLOAT32)
            for start, part in parts.items():
                key = self._vectorize_axis(key_scope, attention.head_dim_axis, start).emit_value(attention.key)
                accumulator = builder.fma(part, key, accumulator)
            self.transpose_buffer.store(lane * lanes, accumulator)
        return functions.sum_each_vector([self.transpose_buffer.load(lane * lanes, lanes) for lane in range(lanes)])

    def _multiply_by_feature(self, keys_scope: Emitter, query: Pointer) -> Value:
        builder, attention = self.builder, self.attention
        accumulator = builder.new_variable(0, FLOAT32, self.lanes)
        with builder.emit_for(0, self.scope.emit_extent(attention.head_dim_axis)) as feature:
            keys = keys_scope.create_child({attention.head_dim_axis: feature}).emit_value(attention.key)
            accumulator.value = builder.fma(query[feature], keys, accumulator.value)
        return accumulator.value

    def _update_softmax(self, state: Pointer, count: Value, block_max: Value) -> Value:
        """Convert the scores to softmax weights, and return the rescale factor for the results of earlier blocks."""
        builder, lanes, old_max = self.builder, self.lanes, state[self.max_offset]
        state[self.max_offset] = running_max = online_softmax.update_running_max(old_max, block_max)
        rescale_factor = online_softmax.emit_weight(old_max, running_max)
        accumulator = builder.new_variable(state.load(self.sum_offset, lanes) * rescale_factor)
        with builder.emit_for(0, count, lanes) as offset:
            weights = online_softmax.emit_weight(self.scores.load(offset, lanes), running_max)
            self.scores.store(offset, weights)
            accumulator.value += weights
        state.store(self.sum_offset, accumulator.value)
        return rescale_factor

    def _accumulate_values(
        self, scope: Emitter, state: Pointer, first: Value, count: Value, rescale_factor: Value
    ) -> None:
        builder, attention, results = self.builder, self.attention, state + self.result_offset
        starts = self._get_vector_offsets(attention.value_axis)
        scope.hoist_invariants([attention.value])
        for group in range(0, len(starts), _ACCUMULATOR_COUNT):
            sums = {
                start: builder.new_variable(results.load(start, self.lanes) * rescale_factor)
                for start in starts[group : group + _ACCUMULATOR_COUNT]
            }
            with builder.emit_for(0, count) as key:
                key_scope, weight = scope.create_child({attention.key_axis: first + key}), self.scores[key]
                for start, accumulator in sums.items():
                    value = self._vectorize_axis(key_scope, attention.value_axis, start).emit_value(attention.value)
                    accumulator.value = builder.fma(weight, value, accumulator.value)
            for start, accumulator in sums.items():
                results.store(start, accumulator.value)
