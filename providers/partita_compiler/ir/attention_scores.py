"""Analyze and rewrite the expression that maps a query-key dot product to an attention score."""

from collections.abc import Iterator
from dataclasses import replace

from partita_compiler.ir import scalars
from partita_compiler.ir.scalars import Accumulator, Apply, Literal, Rewriter, Scalar
from partita_compiler.ir.tensors import Attention

_MONOTONIC_FUNCTIONS = frozenset({"add", "max", "min", "tanh", "cast"})


def is_safe_scale(scale: float) -> bool:
    """Return whether `scale` can move into or out of a dot product without overflow or underflow."""
    return 2**-12 <= abs(scale) <= 1


def uses_accumulator(part: Scalar) -> bool:
    return Accumulator() in scalars.iterate_subexpressions(part)


def replace_accumulator(score: Scalar, replacement: Scalar) -> Scalar:
    return Rewriter.from_replacement(Accumulator(), replacement)(score)


def move_scale_to_queries(attention: Attention) -> Attention:
    """Apply a constant factor once per query instead of once per score."""
    users = [part for part in scalars.iterate_subexpressions(attention.score) if Accumulator() in part.children]
    if len(users) != 1 or not is_safe_scale(scale := _get_constant_factor(users[0])):
        return attention
    unscaled = Rewriter.from_replacement(users[0], Accumulator())
    return replace(attention, query=attention.query * scale, score=unscaled(attention.score))


def _get_constant_factor(part: Scalar) -> float:
    """Return the constant by which `part` multiplies its other operand, or 0 if there is none."""
    match part:
        case Apply("mul", (_, Literal() as factor) | (Literal() as factor, _)):
            return factor.value
        case Apply("div", (_, Literal() as divisor)) if divisor.value:
            return 1 / divisor.value
    return 0


def iterate_biases(score: Scalar) -> Iterator[Scalar]:
    """Yield the maximal subexpressions that do not depend on the accumulator: masks and position biases."""
    if not uses_accumulator(score):
        yield score
        return
    for child in score.children:
        yield from iterate_biases(child)


def is_monotonic_score(score: Scalar) -> bool:
    """Return whether `score` is provably nondecreasing in the accumulator."""
    if not isinstance(score, Apply) or not uses_accumulator(score):
        return score is Accumulator() or not uses_accumulator(score)
    first, *rest = map(uses_accumulator, score.operands)
    is_monotonic = (
        (score.function in _MONOTONIC_FUNCTIONS and score.dtype.kind == "f")
        or (score.function == "sub" and not any(rest))
        or (score.function == "select" and not first)
        or _get_constant_factor(score) > 0
    )
    return is_monotonic and all(map(is_monotonic_score, score.operands))
