"""Recognize matmul(softmax(f(matmul(query, key))), value) as one `Attention` primitive."""

from partita.ir import dtypes
from partita.ir.dims import Symbol, get_symbols
from partita_compiler.ir import attention_scores, scalars, tensors
from partita_compiler.ir.printer import logger
from partita_compiler.ir.scalars import Accumulator, Apply, Literal, Reduce, Rewriter, Scalar
from partita_compiler.ir.tensors import Attention, Axes, Compute, Contraction, Load, Softmax, Source, Tensor

MAX_HEAD_SIZE = 512
_MAX_SCORE_OPS = 20  # Operations and casts between the query-key matmul and the softmax.
_MAX_SCORE_OP_HEIGHT = 6  # Per op's expression. Together, the two limits bound the recursion depth.


def _strip_float_casts(value: Scalar) -> Scalar:
    """Return `value` without any outer casts between float dtypes."""
    match tensors.inline_load(value):
        case Apply("cast", (source,)) if source.dtype in (dtypes.FLOAT32, *dtypes.FLOATS_16BIT):
            if value.dtype in dtypes.FLOATS:
                return _strip_float_casts(source)
    return value


def _strip_nan_guard(weights: Scalar) -> Scalar:
    """Return p for where(isnan(p), 0, p), which is how PyTorch exports the handling of fully masked rows."""
    match tensors.inline_load(weights):
        case Apply("select", (test, zero, probability)):
            match tensors.inline_load(test), tensors.inline_load(zero):
                case Apply("not", (Apply("eq", (a, b)),)), fill if a is b and _is_zero(fill):
                    if _strip_float_casts(a) is (probability := _strip_float_casts(probability)):
                        return probability
    return weights


def _is_zero(value: Scalar) -> bool:
    return isinstance(value, Literal) and value.value == 0


def _split_scale(factor: Scalar) -> tuple[Scalar, float]:
    match tensors.inline_load(factor):
        case Apply("mul", (Load() as x, Literal() as scale) | (Literal() as scale, Load() as x)):
            if attention_scores.is_safe_scale(scale.value):
                return x, scale.value
    return factor, 1.0


def _match_matmul(source: Source) -> Contraction | None:
    """Return `source` as a float32 contraction of two computed operands over one axis, even if it is a `Reduce`."""
    match source:
        case Contraction(reduction_axes=(_,), convolution=None, right=right):
            contraction = source
        case Compute(axes, Reduce("add", (axis,), Apply("mul", (left, right)))):
            contraction = Contraction(axes, (axis,), left, right)
        case _:
            return None
    return contraction if right.dtype == dtypes.FLOAT32 and not tensors.is_weight(right) else None


def _find_path_to_matmul(tensor: Tensor, max_length: int, seen: set[Tensor]) -> list[Tensor]:
    """Return the elementwise tensors from `tensor` back to a matmul of computed operands, followed by that matmul."""
    source = tensor.source
    if _match_matmul(source):
        return [tensor]
    if type(source) is not Compute or source.has_reduction or not max_length or tensor in seen:
        return []
    if source.body.height > _MAX_SCORE_OP_HEIGHT:
        return []
    seen.add(tensor)
    for load in tensors.find_loads(source):
        if load.tensor.size == tensor.size and (path := _find_path_to_matmul(load.tensor, max_length - 1, seen)):
            return [tensor, *path]
    return []


def _is_head_size(axis: Symbol) -> bool:
    return isinstance(axis.extent, int) and axis.extent <= MAX_HEAD_SIZE


def match_attention(axes: Axes, reduction_axes: Axes, weights: Scalar, value: Scalar) -> Attention | None:
    """Return the sum of `weights * value` over `summed` as `Attention`, if `weights` is a softmax of a matmul."""
    # The weights are never stored, so their casts to 16-bit floats are dropped.
    load = _strip_nan_guard(guarded := _strip_float_casts(weights))
    if not (isinstance(load, Load) and isinstance(load.tensor.source, Softmax)):
        return None
    if isinstance(
        result := _build_attention(axes, reduction_axes, weights, value, load, load is not guarded), Attention
    ):
        return result
    logger.debug("softmax of shape %s is not fused into attention: %s", list(load.tensor.shape), result)
    return None


def _build_attention(
    axes: Axes, reduction_axes: Axes, weights: Scalar, value: Scalar, load: Load, zeroes_nan: bool
) -> Attention | str:
    """Return the primitive or the reason for rejecting it. `load` is the load of the softmax behind `weights`."""
    softmax = load.tensor.source
    assert isinstance(softmax, Softmax)
    key_axis, value_axes = reduction_axes[0], tensors.find_exclusive_axes(axes, value, weights)
    others = [index for axis, index in enumerate(load.indices) if axis != softmax.axis]
    spans_softmax = (
        load.indices[softmax.axis] == key_axis.dim
        and load.tensor.shape[softmax.axis] == key_axis.extent
        and not any(key_axis in get_symbols(index) for index in others)
    )
    if len(reduction_axes) != 1 or len(value_axes) != 1 or not spans_softmax:
        return "its consumer is not a matmul over exactly the softmax axis"

    score = softmax.scores[load.indices]
    starts = (part.tensor for part in scalars.iterate_subexpressions(score) if isinstance(part, Load))
    path = next(filter(None, (_find_path_to_matmul(t, _MAX_SCORE_OPS, set()) for t in starts)), [])
    if not path:
        return f"no matmul of two computed operands precedes it within {_MAX_SCORE_OPS} elementwise operations"
    matmul_loads: set[Load] = set()

    def inline_path(part: Scalar) -> Scalar:
        if not isinstance(part, Load) or part.tensor not in path:
            return part
        if part.tensor is path[-1]:
            matmul_loads.add(part)
            return Accumulator()
        return inliner(tensors.inline_load(part))

    inliner = Rewriter(change=inline_path)
    score, first = inliner(score), _match_matmul(path[-1].source)
    assert first is not None
    parts = list(scalars.iterate_subexpressions(score))
    if len(matmul_loads) != 1:
        return "a score depends on several elements of the first matmul"
    if any(isinstance(part, scalars.Branch) or scalars.find_indirect_indices(*part.get_parts()[1]) for part in parts):
        return "the score has a branch or an indirect index"
    to_score_indices = Rewriter(dict(zip(first.axes, matmul_loads.pop().indices, strict=True)))
    (query, query_scale), (key, key_scale) = map(_split_scale, map(to_score_indices, (first.left, first.right)))
    if key_axis in query.symbols:
        query, key = key, query
    query_axes = [axis for axis in tensors.find_exclusive_axes(axes, weights, value) if axis not in key.symbols]
    if key_axis in query.symbols or not isinstance(key, Load):
        return "the keys are not one loaded operand of the first matmul"
    if not (_is_head_size(first.reduction_axes[0]) and _is_head_size(value_axes[0])):
        return f"a head size is symbolic or above {MAX_HEAD_SIZE}"
    if (scale := query_scale * key_scale) != 1:
        score = attention_scores.replace_accumulator(score, Accumulator() * scale)
    query_axis = (query_axes or tensors.make_axes((1,)))[-1]  # A single query has no axis of its own.
    named_axes = query_axis, key_axis, first.reduction_axes[0], value_axes[0]
    return Attention(axes, *named_axes, query, key, value, score, zeroes_nan)
