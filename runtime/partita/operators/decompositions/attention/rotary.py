"""Rotary position embeddings: the standard operator and onnxruntime's."""

from partita.ir.dims import may_equal
from partita.ir.graph import Value
from partita.operators.decompositions.builder import MICROSOFT, Builder, decomposition
from partita.operators.decompositions.validation import get_rank, reject_options


def rotate_pairs(g: Builder, x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotate one pair of features per angle along the last axis. The remaining features are unchanged."""
    pairs, size = g.get_size(cos, -1), g.get_size(x, -1)
    width = g.Mul(pairs, 2)
    is_known = width.constant is not None and size.constant is not None
    unrotated_count = g.Sub(size, width).constant if is_known else None
    if unrotated_count is not None and unrotated_count.item() < 0:
        raise ValueError(f"the cache {cos.info} has more angles than a head of {x.info} has pairs")

    leading, axis = g.Shape(x, end=-1), -1 if interleaved else -2
    paired = g.slice_axis(x, -1, 0, width)
    paired = g.reshape_to(paired, leading, *((pairs, 2) if interleaved else (2, pairs)))
    real, imaginary = g.Split(paired, axis=axis, num_outputs=2, outputs=2)
    cos, sin = (g.Unsqueeze(g.cast_like(table, paired), [axis]) for table in (cos, sin))
    rotated = g.Concat(
        g.Sub(g.Mul(real, cos), g.Mul(imaginary, sin)), g.Add(g.Mul(real, sin), g.Mul(imaginary, cos)), axis=axis
    )
    rotated = g.reshape_to(rotated, leading, width)
    if unrotated_count is not None and unrotated_count.item() == 0:
        return rotated
    return g.Concat(rotated, g.slice_axis(x, -1, width, size), axis=-1)


def gather_angles(g: Builder, cos: Value, sin: Value, positions: Value) -> tuple[Value, Value]:
    cos, sin = g.check_shape("cos_cache", cos, None, None), g.check_shape("sin_cache", sin, None, None)
    return g.gather_rows(cos, positions), g.gather_rows(sin, positions)


def _apply_rotary(g: Builder, x: Value, cos: Value, sin: Value, head_size: Value, interleaved: int) -> Value:
    """Rotate [batch, tokens, features] or [batch, heads, tokens, head size] by angles per token.

    Both are viewed as [batch, heads, tokens, heads, head size], with 1 for one of the head axes,
    so the rank need not be known.
    """
    if get_rank(x, 3) not in (3, 4):
        raise ValueError(f"the input must have rank 3 or 4, but is {x.info}")
    inner_heads = g.Div(g.get_size(x, -1), head_size)
    sizes = g.get_size(x, 0), _count_outer_heads(g, x), g.get_size(x, -2), inner_heads, head_size
    cos, sin = g.Unsqueeze(cos, [1, 3]), g.Unsqueeze(sin, [1, 3])
    return g.reshape_to(rotate_pairs(g, g.reshape_to(x, *sizes), cos, sin, interleaved), g.Shape(x))


def _count_outer_heads(g: Builder, x: Value) -> Value:
    """Return the size of the axis between batch and tokens, or 1 if there is none."""
    return g.Gather(g.Concat(g.Shape(x, start=1, end=-2), [1], axis=0), [0])


def _get_head_size(g: Builder, x: Value, num_heads: int, flat_default: Value) -> Value:
    """Return the last size at rank 4. At rank 3, divide it by `num_heads`, or return `flat_default` if that is 0."""
    features = g.get_size(x, -1)
    if x.shape and len(x.shape) == 3 and num_heads and not may_equal(x.shape[2] % num_heads, 0):
        raise ValueError(f"{x.shape[2]} features do not divide into {num_heads} heads")
    is_flat = g.Equal(g.Size(g.Shape(x)), 3)
    return g.Where(is_flat, g.Div(features, num_heads) if num_heads else flat_default, features)


@decomposition("RotaryEmbedding", since=23)
def rotary_embedding(
    g: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    if get_rank(x, 4) == 3 and num_heads < 1:
        raise ValueError(f"num_heads is {num_heads}; expected a positive value for an input of rank 3")
    if position_ids:
        cos, sin = gather_angles(g, cos, sin, g.check_shape("position_ids", position_ids, None, None))
    head_size = _get_head_size(g, x, num_heads, g.get_size(x, -1))
    pairs = g.Div([rotary_embedding_dim] if rotary_embedding_dim else head_size, 2)
    count = None if pairs.constant is None else pairs.constant.item()
    cos, sin = (
        # The reshape repeats the check for sizes that are known only when the model runs.
        g.reshape_to(g.check_shape("cos_cache or sin_cache", table, None, None, count), g.Shape(table, end=2), pairs)
        for table in (cos, sin)
    )
    return _apply_rotary(g, x, cos, sin, head_size, interleaved)


@decomposition("RotaryEmbedding", domain=MICROSOFT)
def contrib_rotary_embedding(
    g: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    reject_options(is_packed_batching=is_packed_batching)
    if scale != 1:
        raise ValueError(f"scale is not supported, but is set to {scale}; expected 1")
    if rotary_embedding_dim and num_heads < 1:
        raise ValueError(f"num_heads is {num_heads}; expected > 0 with rotary_embedding_dim {rotary_embedding_dim}")
    tokens = g.get_size(x, -2)
    if get_rank(position_ids, 2) < 2:  # Only the first token's position is given.
        positions = g.Add(g.Reshape(position_ids, [1, 1]), g.make_range(tokens))
    else:
        positions = g.reshape_to(position_ids, g.get_size(x, 0), tokens)
    head_size = _get_head_size(g, x, num_heads, g.Mul(g.get_size(cos, 1), 2))
    cos, sin = gather_angles(g, cos, sin, positions)
    if rotary_embedding_dim:  # The caches may be as wide as for a whole head.
        pairs = rotary_embedding_dim // 2
        cos, sin = (
            g.reshape_to(g.slice_axis(table, 2, 0, pairs), g.Shape(table, end=2), pairs) for table in (cos, sin)
        )
    return _apply_rotary(g, x, cos, sin, head_size, interleaved)
