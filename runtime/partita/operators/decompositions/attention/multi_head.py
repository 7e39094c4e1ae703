"""onnxruntime's MultiHeadAttention, and Attention and QAttention, which add the projection."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.operators.decompositions.attention import core
from partita.operators.decompositions.builder import MICROSOFT, Builder, decomposition
from partita.operators.decompositions.quantized.contrib import matmul_integer_to_float
from partita.operators.decompositions.validation import check_positive, get_rank, reject_options

MASK_FILTER_VALUE = -10000.0
# Finite, so that a row whose every earlier key is padding still has weights.
_CAUSAL_MASK_VALUE = float(np.finfo(np.float32).min)


@decomposition("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
) -> tuple[Value, ...]:
    """Return the output, the present keys and values, and the scores before the softmax."""
    reject_options(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    check_positive(num_heads=num_heads)
    query, key, value = _split_qkv(g, query, key, value, bias, num_heads)
    key, value, offset = core.append_cache(g, past_key, past_value, key, value)

    keys = core.make_key_positions(g, key)
    mask_bias = None
    if key_padding_mask:
        is_unmasked = _decode_padding_mask(g, key_padding_mask, query, keys)
        mask_bias = core.apply_masks(g, None, [is_unmasked], mask_filter_value)
    if unidirectional:
        # The last query attends to every key, even if there are more keys than tokens so far.
        queries = core.make_query_positions(g, query, offset)
        is_newest = g.Equal(g.Add(queries, 1), g.Add(offset, g.get_size(query, 2)))
        queries = g.Where(is_newest, g.get_size(key, 2), queries)
        mask_bias = core.apply_masks(g, mask_bias, core.make_window_masks(g, queries, keys, -1, 0), _CAUSAL_MASK_VALUE)
    if attention_bias:
        addend = g.widen_float(g.check_shape("attention_bias", attention_bias, None, None, None, None))
        mask_bias = g.add_optional(addend, mask_bias and g.cast_like(mask_bias, addend))

    stages = core.build_attention(g, query, key, value, mask_bias, scale=scale or None)
    output = core.merge_heads(g, g.cast_like(stages.output, query))
    return output, key, value, g.cast_like(stages.biased, query)


def _split_qkv(
    g: Builder, query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int
) -> list[Value]:
    """Split the query, key and value of any input layout into heads, and add `bias`."""
    is_cached = False
    if key is None:
        if value is not None:
            raise ValueError(f"value is {value.info} but key is missing; expected both, key only, or neither")
        parts = _unpack_heads(g, "the packed query", query, heads, 3)
    else:
        parts = [core.split_heads(g, "query", query, heads)]
        pair = {"key": key, "value": value or key}
        if value is None:
            parts += _unpack_heads(g, "the packed key", key, heads, 2)
        elif is_cached := get_rank(key, 3) == 4:
            parts += [g.check_shape(name, x, None, heads, None, None) for name, x in pair.items()]
        else:
            parts += [core.split_heads(g, name, x, heads) for name, x in pair.items()]
    if bias is None:
        return parts
    widths = g.make_vector(*(g.Mul(g.get_size(part, 3), heads) for part in parts))
    biases = g.Split(g.check_shape("bias", bias, None), widths, outputs=3)
    # Keys and values of rank 4 are cached from an earlier step, and already include the bias.
    for index in range(1 if is_cached else 3):
        parts[index] = g.Add(parts[index], g.Reshape(biases[index], [heads, 1, -1]))
    return parts


def _unpack_heads(g: Builder, name: str, packed: Value, heads: int, count: int) -> list[Value]:
    packed = g.check_shape(name, packed, None, None, heads, count, None)
    return _unstack_tensor(g, g.Transpose(packed, perm=[3, 0, 2, 1, 4]), count)


def _unstack_tensor(g: Builder, x: Value, count: int) -> list[Value]:
    return [g.Squeeze(part, [0]) for part in g.Split(x, [1] * count, outputs=count)]


def _decode_padding_mask(g: Builder, mask: Value, query: Value, keys: Value) -> Value:
    """Convert a mask of any supported rank to booleans that are true for the unmasked keys."""
    batch, tokens, key_count = g.get_size(query, 0), g.get_size(query, 2), g.get_size(keys, 0)
    rank, mask = mask.info.rank, g.cast_to(mask, dtypes.INT64)
    match rank:
        case 1:
            return _decode_mask_index(g, mask, batch, keys)
        case 2:
            mask = g.Unsqueeze(mask, [1, 2])
        case 3:
            mask = g.reshape_to(mask, batch, 1, tokens, key_count)
        case 4:  # A square mask for the maximum length; the rows of the current tokens apply.
            mask = g.slice_axis(g.slice_axis(mask, 2, g.Sub(key_count, tokens), key_count), 3, 0, key_count)
        case _:
            raise ValueError(f"the mask must have rank 1 to 4, not {rank}")
    return g.Greater(mask, 0)


def _decode_mask_index(g: Builder, mask: Value, batch: Value, keys: Value) -> Value:
    """Decode a vector of end positions per batch entry, optionally followed by start positions or packing offsets."""
    count, double_batch = g.get_size(mask, 0), g.Mul(batch, 2)
    has_starts, with_offsets = g.Equal(count, double_batch), g.Add(g.Mul(batch, 3), 2)
    expected = g.Where(g.Or(has_starts, g.Equal(count, with_offsets)), count, batch)
    mask = g.pad_axis(g.reshape_to(mask, expected), 0, batch)  # The reshape rejects other lengths.
    ends, starts = g.slice_axis(mask, 0, 0, batch), g.Where(has_starts, g.slice_axis(mask, 0, batch, double_batch), 0)
    return g.And(g.Less(keys, core.expand_per_batch(g, ends)), g.GreaterOrEqual(keys, core.expand_per_batch(g, starts)))


@decomposition("Attention", domain=MICROSOFT)
def attention(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    **options: Any,
) -> tuple[Value, Value]:
    reject_options(past_sequence_length=past_sequence_length)
    x, weights = g.check_shape("input", x, None, None, None), g.check_shape("weights", weights, None, None)
    if qkv_hidden_sizes:
        if len(qkv_hidden_sizes) != 3 or qkv_hidden_sizes[0] != qkv_hidden_sizes[1]:
            raise ValueError(f"qkv_hidden_sizes is {list(qkv_hidden_sizes)}; expected 3 sizes, the first two equal")
        weights = g.check_shape("weights", weights, None, sum(qkv_hidden_sizes))
    projected = g.add_optional(g.MatMul(x, weights), bias)
    return _build_self_attention(g, projected, qkv_hidden_sizes, mask_index, past, attention_bias, options)


@decomposition("QAttention", domain=MICROSOFT)
def quantized_attention(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    **options: Any,
) -> tuple[Value, Value]:
    projected = matmul_integer_to_float(g, x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return _build_self_attention(g, projected, (), mask_index, past, None, options)


def _build_self_attention(
    g: Builder,
    projected: Value,
    widths: Sequence[int],
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    options: dict[str, Any],
) -> tuple[Value, Value]:
    """Apply attention to the packed query, key and value in `projected`, with the cache as one tensor."""
    unsupported = "do_rotary", "rotary_embedding_dim", "past_present_share_buffer"
    reject_options(**{name: options.pop(name, 0) for name in unsupported})
    third = g.Div(g.get_size(projected, -1), 3)
    query, key, value = g.Split(projected, g.make_vector(*(widths or [third] * 3)), axis=-1, outputs=3)
    cache: Sequence[Value | None] = None, None
    if past:
        cache = _unstack_tensor(g, g.check_shape("past", past, 2, None, None, None, None), 2)
    output, key, value, _ = multi_head_attention(g, query, key, value, None, mask, attention_bias, *cache, **options)
    return output, g.Concat(g.Unsqueeze(key, [0]), g.Unsqueeze(value, [0]), axis=0)
