"""BERT's first layer as one operator: word, position and segment embeddings, then LayerNormalization."""

from partita.ir import dtypes
from partita.ir.graph import Value
from partita.operators.decompositions.builder import MICROSOFT, Builder, decomposition
from partita.operators.decompositions.quantized.contrib import dequantize_tensor
from partita.operators.decompositions.validation import check_paired_inputs


def _embed_ids(g: Builder, table: Value, ids: Value) -> Value:
    return g.gather_rows(g.check_shape("an embedding", table, None, None), ids)


def _make_positions(g: Builder, input_ids: Value) -> Value:
    return g.make_range(g.get_size(g.check_shape("input_ids", input_ids, None, None), 1))


def _count_tokens(g: Builder, input_ids: Value, mask: Value | None) -> Value:
    """Count the unmasked tokens of each batch entry, or return zeros if `mask` is None."""
    if mask is None:
        return g.Expand(g.make_constant(0, dtypes.INT32), g.get_size(input_ids, 0))
    return g.ReduceSum(g.cast_to(g.Equal(mask, g.make_like(1, mask)), dtypes.INT32), [1], keepdims=0)


@decomposition("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    g: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """Ignore the value of `mask_index_type`: 0 only indicates that the lengths output is unused."""
    if mask_index_type not in (0, 1):
        raise ValueError(f"mask_index_type must be 0 or 1, not {mask_index_type}")
    check_paired_inputs(segment_ids=segment_ids, segment_embedding=segments)
    position_ids = position_ids or _make_positions(g, input_ids)
    embedding_sum = g.Add(_embed_ids(g, words, input_ids), _embed_ids(g, positions, position_ids))
    embedding_sum = g.add_optional(embedding_sum, segments and segment_ids and _embed_ids(g, segments, segment_ids))
    result = g.LayerNormalization(embedding_sum, gamma, beta, epsilon=epsilon)
    return result, _count_tokens(g, input_ids, mask), embedding_sum


@decomposition("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    g: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    check_paired_inputs(segment_ids=segment_ids, segment_embedding=segments, segment_scale=segment_scale)
    position_rows = _embed_ids(g, positions, _make_positions(g, input_ids))
    embedding_sum = g.Add(
        dequantize_tensor(g, _embed_ids(g, words, input_ids), word_scale, word_zero),
        dequantize_tensor(g, position_rows, position_scale, position_zero),
    )
    if segments and segment_ids and segment_scale:
        rows = _embed_ids(g, segments, segment_ids)
        embedding_sum = g.Add(embedding_sum, dequantize_tensor(g, rows, segment_scale, segment_zero))
    gamma = dequantize_tensor(g, gamma, gamma_scale, gamma_zero)
    beta = dequantize_tensor(g, beta, beta_scale, beta_zero)
    return g.LayerNormalization(embedding_sum, gamma, beta, epsilon=epsilon), _count_tokens(g, input_ids, mask)
