"""Find the trailing keys that a padding mask or a causal mask excludes for a block of queries.

A key is skipped only if that cannot change the result: its value is finite and, for any possible dot product, its score
is so far below the first key's that its softmax weight is 0.
"""

from collections.abc import Callable

from partita.ir.dims import Symbol
from partita.ir.dtypes import FLOAT32, INT32, INT64
from partita_compiler.ir import attention_scores
from partita_compiler.ir.scalars import Accumulator, Reduce, Scalar
from partita_compiler.ir.tensors import Attention
from partita_cpu.codegen import functions
from partita_cpu.codegen.builder import Operand, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.kernels.attention import online_softmax


def may_mask_keys(attention: Attention) -> bool:
    score = attention.score
    return attention.key_axis in score.symbols and attention_scores.is_monotonic_score(score)


def count_visible_keys(
    attention: Attention, scope: Emitter, first: Value, last: Value, sum_query_squares: Callable[[], Value]
) -> Value:
    """Return the number of leading keys that the queries `first` to `last`, inclusive, need."""
    builder, key_count = scope.builder, scope.emit_extent(attention.key_axis)

    def emit_score(inner: Emitter, dot: Operand) -> Value:
        accumulator = builder.to_value(dot, FLOAT32).splat(inner.lanes)
        return inner.create_child({Accumulator(): accumulator}).emit_value(attention.score)

    def emit_threshold(inner: Emitter, bound: Operand) -> Value:
        return emit_score(inner.create_child({attention.key_axis: 0}), -bound) - online_softmax.NEGLIGIBLE_GAP

    def sum_squares(operand: Scalar, axis: Symbol) -> Value:
        return scope.create_child().emit_value(Reduce("add", (attention.key_axis, axis), operand * operand))

    count = builder.new_variable(key_count)
    last_scope = scope.create_child({attention.query_axis: last})
    last_score = emit_score(last_scope.create_child({attention.key_axis: key_count - 1}), 0)
    # Bounding the dot products takes a pass over the keys, so first check that the last key is masked.
    with builder.emit_if(last_score < emit_threshold(last_scope, 0)):
        # The Cauchy-Schwarz bound, with a margin for rounding. It is NaN unless all values are finite.
        squared_bound = sum_query_squares() * sum_squares(attention.key, attention.head_dim_axis)
        bound = builder.call_intrinsic("sqrt", squared_bound) * 1.125 + 1.0
        bound += sum_squares(attention.value, attention.value_axis) * 0.0
        with builder.emit_if(bound < 2.0**64):
            count.value = 1
            query_count = last - first + 1 if attention.query_axis in attention.score.symbols else 1
            with builder.emit_for(0, query_count) as offset:
                query_scope = scope.create_child({attention.query_axis: last - offset})
                min_score, lanes = emit_threshold(query_scope, bound), builder.target.lanes
                with builder.emit_for(count.value, key_count, lanes) as start:
                    keys = query_scope.vectorize_axis(attention.key_axis, start, lanes, key_count)
                    assert keys.mask is not None
                    is_visible = ~(emit_score(keys, bound) < min_score) & keys.mask
                    with builder.emit_if(is_visible.reduce_or()):
                        ends = builder.select(is_visible, builder.iota(lanes, INT32) + 1, 0)
                        count.value = start + functions.reduce_lanes("max", ends).to(INT64)
    return count.value
