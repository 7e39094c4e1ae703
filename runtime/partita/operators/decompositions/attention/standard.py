"""The standard Attention operator."""

import math

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.operators.decompositions.attention import core
from partita.operators.decompositions.builder import Builder, decomposition
from partita.operators.decompositions.validation import check_positive, get_rank


@decomposition("Attention", since=23)
def attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value, ...]:
    if qk_matmul_output_mode not in range(4):
        raise ValueError(f"qk_matmul_output_mode must be 0 to 3, not {qk_matmul_output_mode}")
    if min(left_window_size, right_window_size) < -1:
        raise ValueError(f"left_window_size {left_window_size} and right_window_size {right_window_size} must be >= -1")
    if past_key and nonpad_kv_seqlen:
        raise ValueError(f"nonpad_kv_seqlen {nonpad_kv_seqlen.info} cannot be combined with past_key {past_key.info}")

    is_flat = get_rank(query, 3 if q_num_heads else 4) == 3
    if is_flat:
        check_positive(q_num_heads=q_num_heads, kv_num_heads=kv_num_heads)
    query, key, value = (
        core.split_heads(g, name, x, heads) if is_flat else g.check_shape(name, x, None, heads or None, None, None)
        for name, x, heads in (("Q", query, q_num_heads), ("K", key, kv_num_heads), ("V", value, kv_num_heads))
    )
    key, value, offset = core.append_cache(g, past_key, past_value, key, value)

    keys, conditions = core.make_key_positions(g, key), []
    if nonpad_kv_seqlen:
        lengths = core.expand_per_batch(g, nonpad_kv_seqlen)
        offset = g.Sub(lengths, g.get_size(query, 2))
        conditions.append(g.Less(keys, lengths))
    queries = core.make_query_positions(g, query, offset)
    right_window = 0 if is_causal else right_window_size
    conditions += core.make_window_masks(g, queries, keys, left_window_size, right_window)
    bias = core.apply_masks(g, attn_mask and _convert_mask(g, attn_mask, key), conditions)

    heads = g.get_size(query, 1)
    stages = core.build_attention(
        g,
        query,
        core.repeat_heads(g, key, heads),
        core.repeat_heads(g, value, heads),
        bias,
        scale=scale,
        softcap=softcap,
        softmax_dtype=dtypes.from_onnx(softmax_precision) if softmax_precision else None,
    )
    if bias and (attn_mask or nonpad_kv_seqlen or left_window_size >= 0):
        stages = _zero_masked_rows(g, stages, bias)
    output = g.cast_like(stages.output, query)
    scores = g.cast_like(stages[qk_matmul_output_mode], query)
    return core.merge_heads(g, output) if is_flat else output, key, value, scores


def _convert_mask(g: Builder, mask: Value, key: Value) -> Value:
    """Convert `mask` to an additive bias. Keys beyond its last column are masked."""
    if mask.dtype is None:
        raise ValueError(f"the dtype of attn_mask '{mask.name}' is unknown; expected a declared or inferable dtype")
    bias = core.apply_masks(g, None, [mask]) if mask.dtype == dtypes.BOOL else None
    bias = bias or (mask if mask.dtype in dtypes.FLOATS else g.cast_like(mask, key))
    missing = g.Sub(g.get_size(key, 2), g.get_size(bias, -1))
    # A mask that is too wide is not cropped, so that it fails to broadcast.
    return g.pad_axis(bias, -1, g.Max(missing, 0), g.make_like(-math.inf, bias))


def _zero_masked_rows(g: Builder, stages: core.Stages, bias: Value) -> core.Stages:
    """Set the weights and output to zero for each query whose keys are all masked.

    `bias` identifies those queries. Testing the weights for NaN would hide a NaN in the inputs.
    """
    is_fully_masked = g.Equal(g.ReduceMax(bias, [-1]), g.make_like(-math.inf, bias))
    weights, output = (g.Where(is_fully_masked, g.make_like(0, x), x) for x in (stages.weights, stages.output))
    return stages._replace(weights=weights, output=output)
