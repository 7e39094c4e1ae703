"""GroupQueryAttention: attention over a key-value cache with a separate length for each batch entry."""

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.operators.decompositions.attention import core
from partita.operators.decompositions.attention.rotary import gather_angles, rotate_pairs
from partita.operators.decompositions.builder import MICROSOFT, Builder, decomposition
from partita.operators.decompositions.validation import check_paired_inputs, check_positive, reject_options


@decomposition("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    g: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,  # Saved models carry this default; only the norm weights use it.
) -> tuple[Value, ...]:
    reject_options(
        k_scale=k_scale,
        v_scale=v_scale,
        kv_cache_bit_width=kv_cache_bit_width,
        q_norm_weight=q_norm_weight,
        k_norm_weight=k_norm_weight,
        query_seqlens=query_seqlens,
        qk_output=qk_output,
        sliding_window_cache=sliding_window_cache,
    )
    for name, quant_type in ("k_quant_type", k_quant_type), ("v_quant_type", v_quant_type):
        if quant_type != "NONE":
            raise ValueError(f"{name} is not supported, but is set to {quant_type!r}; expected 'NONE'")
    check_paired_inputs(past_key=past_key, past_value=past_value)
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise ValueError(
            f"local_window_size is {local_window_size} with causal={causal}; expected -1, or > 0 if causal"
        )
    query, key, value = _split_qkv(g, query, key, value, num_heads, kv_num_heads)

    batch, tokens = g.get_size(query, 0), g.get_size(query, 2)
    total_length = g.Reshape(g.cast_to(total_sequence_length, dtypes.INT64), [1])
    capacity = g.get_size(past_key, 2) if past_key else g.make_vector(0)
    last = g.reshape_to(g.cast_to(seqlens_k, dtypes.INT64), batch, 1, 1, 1)
    lengths = g.Add(g.check_bounds(last, total_length), 1)
    # A first prompt is padded on the right, so its offset is 0 for an entry of any length.
    is_first = g.Equal(tokens, total_length)
    offsets = g.check_bounds(g.Where(is_first, 0, g.Sub(lengths, tokens)), g.Add(capacity, 1))
    queries = core.make_query_positions(g, query, offsets)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError(
                f"do_rotary={do_rotary} needs cos_cache and sin_cache, but they are {cos_cache}, {sin_cache}"
            )
        positions = g.Squeeze(queries, [3])
        if position_ids:
            ids = g.reshape_to(position_ids, batch, 1, tokens)
            # By the specification, a first prompt has consecutive positions from the first ID of the batch.
            start = g.Gather(g.Reshape(ids, [-1]), 0)
            positions = g.Where(is_first, g.Add(start, positions), ids)
        angles = gather_angles(g, cos_cache, sin_cache, positions)
        query, key = (rotate_pairs(g, x, *angles, rotary_interleaved) for x in (query, key))

    # A buffer with spare capacity keeps its size; any other cache grows.
    slots = g.Max(capacity, total_length)
    key, value = (_update_cache(g, *pair, offsets, slots) for pair in ((past_key, key), (past_value, value)))

    keys = g.make_range(total_length)
    left_window = max(local_window_size - 1, -1)  # The window includes the query's own token.
    # A padding token uses the position of the last real token, so that it has unmasked keys.
    conditions = core.make_window_masks(g, g.Min(queries, last), keys, left_window, 0 if causal else -1)
    if attention_bias:
        attention_bias = g.check_shape("attention_bias", attention_bias, None, None, None, None)
        attention_bias = g.slice_axis(attention_bias, 3, 0, total_length)
    if head_sink:
        head_sink = g.check_shape("head_sink", head_sink, num_heads)
    elif smooth_softmax == 1:
        head_sink = g.make_constant([0], dtypes.FLOAT32)
    valid_keys, valid_values = (
        core.repeat_heads(g, g.slice_axis(x, 2, 0, total_length), num_heads) for x in (key, value)
    )
    stages = core.build_attention(
        g,
        query,
        valid_keys,
        valid_values,
        core.apply_masks(g, attention_bias, conditions if causal else [g.Less(keys, lengths)]),
        scale=scale or None,
        softcap=softcap,
        sinks=head_sink,
    )
    return core.merge_heads(g, g.cast_like(stages.output, query)), key, value


def _split_qkv(
    g: Builder, query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> tuple[Value, Value, Value]:
    check_positive(num_heads=heads, kv_num_heads=kv_heads)
    check_paired_inputs(key=key, value=value)
    if heads % kv_heads:
        raise ValueError(f"num_heads {heads} is not a multiple of kv_num_heads {kv_heads}")
    if key is None or value is None:
        packed = core.split_heads(g, "the packed query", query, heads + 2 * kv_heads)
        return g.Split(packed, [heads, kv_heads, kv_heads], axis=1, outputs=3)
    query = core.split_heads(g, "query", query, heads)
    # Use the query's sizes, so that keys or values of another length are an error.
    sizes = g.get_size(query, 0), kv_heads, g.Shape(query, start=2)
    return (
        query,
        g.reshape_to(core.split_heads(g, "key", key, kv_heads), *sizes),
        g.reshape_to(core.split_heads(g, "value", value, kv_heads), *sizes),
    )


def _update_cache(g: Builder, past: Value | None, new: Value, offsets: Value, slots: Value) -> Value:
    """Build a cache of `slots` tokens: each batch entry's `past` up to its offset, then `new`, then zeros."""
    tokens = g.get_size(new, 2)
    sources = g.Sub(g.Unsqueeze(g.make_range(slots), [0, 1, 3]), offsets)
    nearest = g.Squeeze(g.Max(g.Min(sources, g.Sub(tokens, 1)), 0), [1])
    by_token = g.Transpose(new, perm=core.SWAP_HEADS_AND_TOKENS)
    gathered = g.Transpose(g.GatherND(by_token, nearest, batch_dims=1), perm=core.SWAP_HEADS_AND_TOKENS)
    cache = g.Where(g.Less(sources, tokens), gathered, g.make_like(0, new))
    if past is None:
        return cache
    capacity = g.get_size(past, 2)
    past = g.check_shape("past_key or past_value", past, None, None, None, None)
    past = g.reshape_to(past, g.Shape(new, end=2), capacity, g.get_size(new, 3))  # No broadcasting.
    return g.Where(g.Less(sources, 0), g.pad_axis(past, 2, g.Sub(slots, capacity)), cache)
