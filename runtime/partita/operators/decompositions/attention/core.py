"""The steps that every attention operator shares, on [batch, heads, tokens, head size] tensors.

They emit the pattern that the compiler fuses: MatMul, elementwise operators, Softmax, MatMul.
"""

import math
from typing import NamedTuple

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import may_equal
from partita.ir.graph import Value
from partita.operators.decompositions.builder import Builder, Size
from partita.operators.decompositions.validation import check_paired_inputs

SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


class Stages(NamedTuple):
    """The intermediate score matrices and the output. Dead code elimination removes the unused ones."""

    scores: Value
    capped: Value
    biased: Value
    weights: Value
    output: Value


def split_heads(g: Builder, name: str, x: Value, heads: int) -> Value:
    """Convert [batch, tokens, heads * head size] to [batch, heads, tokens, head size]."""
    x = g.check_shape(name, x, None, None, None)
    if x.shape and not may_equal(x.shape[2] % heads, 0):
        raise ValueError(f"the {x.shape[2]} features of {name} do not divide into {heads} heads")
    x = g.reshape_to(x, g.Shape(x, end=2), heads, g.Div(g.get_size(x, 2), heads))
    return g.Transpose(x, perm=SWAP_HEADS_AND_TOKENS)


def merge_heads(g: Builder, x: Value) -> Value:
    x = g.Transpose(x, perm=SWAP_HEADS_AND_TOKENS)
    return g.reshape_to(x, g.Shape(x, end=2), g.Mul(g.get_size(x, 2), g.get_size(x, 3)))


def append_cache(
    g: Builder, past_key: Value | None, past_value: Value | None, key: Value, value: Value
) -> tuple[Value, Value, Value]:
    """Append `key` and `value` to the cache. Return (present key, present value, past length)."""
    check_paired_inputs(past_key=past_key, past_value=past_value)
    if past_key is None:
        return key, value, g.make_vector(0)
    key, value = g.Concat(past_key, key, axis=2), g.Concat(past_value, value, axis=2)
    return key, value, g.get_size(past_key, 2)


def repeat_heads(g: Builder, x: Value, heads: Size) -> Value:
    """Repeat each key or value head for the query heads that share it."""
    kv_heads = g.get_size(x, 1)
    group = g.Div(g.make_vector(heads), kv_heads)
    if group.constant is not None and group.constant.item() == 1:
        return x
    repeated = g.Expand(g.Unsqueeze(x, [2]), g.make_vector(1, 1, group, 1, 1))
    return g.reshape_to(repeated, g.get_size(x, 0), heads, g.Shape(x, start=2))


def expand_per_batch(g: Builder, numbers: Value) -> Value:
    """Reshape one integer per batch entry to broadcast against the scores."""
    return g.Reshape(g.cast_to(numbers, dtypes.INT64), [-1, 1, 1, 1])


def make_query_positions(g: Builder, query: Value, offset: Value) -> Value:
    """Return each query's position in the key sequence, shaped to broadcast against the scores."""
    return g.Add(g.Unsqueeze(g.make_range(g.get_size(query, 2)), [0, 1, 3]), offset)


def make_key_positions(g: Builder, key: Value) -> Value:
    return g.make_range(g.get_size(key, 2))


def make_window_masks(g: Builder, queries: Value, keys: Value, left: int, right: int) -> list[Value]:
    """Return masks that limit a key's distance from its query. A negative `left` or `right` means no limit."""
    conditions = []
    if left >= 0:
        conditions.append(g.GreaterOrEqual(keys, g.Sub(queries, left)))
    if right >= 0:
        conditions.append(g.LessOrEqual(keys, g.Add(queries, right)))
    return conditions


def apply_masks(g: Builder, bias: Value | None, conditions: list[Value], fill: float = -math.inf) -> Value | None:
    """Return `bias`, replaced with `fill` wherever one of `conditions` is false."""
    if not conditions:
        return bias
    allowed, *others = conditions
    for condition in others:
        allowed = g.And(allowed, condition)
    bias = g.make_constant(0, dtypes.FLOAT32) if bias is None else g.widen_float(bias)
    return g.Where(allowed, bias, g.make_like(fill, bias))


def build_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    *,
    scale: float | None,
    softcap: float = 0,
    sinks: Value | None = None,
    softmax_dtype: np.dtype | None = None,
) -> Stages:
    """Compute softmax(cap(scale * query @ key.T) + bias) @ value, in at least float32.

    `sinks` holds one extra softmax logit per head. With `sinks`, `bias` must span all keys.
    """
    query, key, value = (g.widen_float(x) for x in (query, key, value))
    if sinks is not None:
        # A sink is a key with a value of zero. This form needs only a standard Softmax.
        is_key = g.Less(g.make_range(g.Add(g.get_size(key, 2), 1)), g.get_size(key, 2))
        key, value = g.pad_axis(key, 2, 1), g.pad_axis(value, 2, 1)
        bias = g.make_constant(0, dtypes.FLOAT32) if bias is None else g.pad_axis(bias, -1, 1)
        bias = g.Where(is_key, bias, g.Reshape(g.cast_like(sinks, bias), [-1, 1, 1]))

    scores = g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2]))
    if scale is None:
        head_size = g.cast_like(g.Squeeze(g.get_size(query, 3)), scores)
        scores = g.Mul(scores, g.Reciprocal(g.Sqrt(head_size)))
    else:
        scores = g.scale_by(scores, scale)
    capped = scores
    if softcap > 0:
        capped = g.scale_by(g.Tanh(g.scale_by(scores, 1 / softcap)), softcap)
    biased = g.add_optional(capped, bias and g.cast_like(bias, capped))
    logits = biased if softmax_dtype is None else g.cast_to(biased, softmax_dtype)
    weights = g.cast_like(g.Softmax(logits, axis=-1), value)
    return Stages(scores, capped, biased, weights, g.MatMul(weights, value))
