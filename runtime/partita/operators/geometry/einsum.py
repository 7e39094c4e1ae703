"""Einsum equation parsing and contraction order, for concrete and symbolic sizes. Invalid input raises ValueError."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from partita.ir.dims import Dim, Shape, may_equal
from partita.operators.geometry import shape_ops
from partita.utils.locks import defer_fork
from partita.utils.signals import reraise_signal_exception

# One letter per axis. An axis under an ellipsis is labeled with its negative index, so that ellipses of different
# ranks align. A broadcast axis of size 1 is labeled BROADCAST.
Labels = tuple[str, ...]
BROADCAST = ""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Equation(NamedTuple):
    inputs: list[Labels]
    output: Labels
    sizes: Mapping[str, Dim]

    def get_shape(self, labels: Sequence[str]) -> Shape:
        return tuple(self.sizes[label] for label in labels)


class ContractionStep(NamedTuple):
    """Multiplies one or two operands, and sums over the labels that the result lacks.

    Each result is appended to the operands. In a pair, a label that is summed belongs to both.
    """

    operands: tuple[int, ...]
    inputs: list[Labels]
    output: Labels

    @property
    def summed_labels(self) -> Labels:
        return tuple(label for label in _list_unique_labels(*self.inputs) if label not in self.output)


def parse_equation(equation: str, shapes: Sequence[Shape]) -> Equation:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"equation {equation!r} has {len(terms)} terms for {len(shapes)} operands")
    inputs = [_parse_labels(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]

    sizes: dict[str, Dim] = {}
    for term, labels, shape in zip(terms, inputs, shapes, strict=True):
        operand_sizes: dict[str, Dim] = {}
        for label, size in zip(labels, shape, strict=True):
            if not may_equal(operand_sizes.setdefault(label, size), size):
                raise ValueError(
                    f"the diagonal {term!r} needs equal sizes for label {label!r}, not shape {list(shape)}"
                )
            try:
                sizes[label] = shape_ops.broadcast_shapes((sizes.get(label, 1),), (size,))[0]
            except ValueError as error:
                reraise_signal_exception(error)
                name = f"label {label!r}" if label.isalpha() else "an axis under the ellipsis"
                raise ValueError(f"{name} has both size {sizes[label]} and {size}") from None

    ellipsis_labels = _make_ellipsis_labels(sum(not label.isalpha() for label in sizes))
    if arrow:
        prefix, has_ellipsis, suffix = _split_term(right)
        output = (*prefix, *(ellipsis_labels if has_ellipsis else ()), *suffix)
    else:
        counts = Counter(label for labels in inputs for label in labels if label.isalpha())
        output = (*ellipsis_labels, *sorted(label for label, count in counts.items() if count == 1))
    if len(set(output)) < len(output):
        raise ValueError(f"the output {right!r} repeats a label")
    if unknown_labels := set(output) - sizes.keys():
        raise ValueError(f"the output's label {min(unknown_labels)!r} is in no input")

    def resolve_label(label: str, size: Dim) -> str:
        return label if may_equal(size, sizes[label]) else BROADCAST

    pairs = zip(inputs, shapes, strict=True)
    return Equation([tuple(map(resolve_label, *pair)) for pair in pairs], output, sizes)


def _split_term(term: str) -> tuple[str, bool, str]:
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"the term {term!r} must be letters with at most one ellipsis")
    return match[1], bool(match[2]), match[3]


def _make_ellipsis_labels(rank: int) -> Labels:
    return tuple(map(str, range(-rank, 0)))


def _parse_labels(term: str, rank: int) -> Labels:
    prefix, has_ellipsis, suffix = _split_term(term)
    ellipsis_rank = rank - len(prefix) - len(suffix)
    if ellipsis_rank < 0 or (ellipsis_rank and not has_ellipsis):
        raise ValueError(f"the term {term!r} does not fit an operand of rank {rank}")
    return *prefix, *_make_ellipsis_labels(ellipsis_rank), *suffix


def _list_unique_labels(*terms: Labels) -> Labels:
    return tuple(dict.fromkeys(label for term in terms for label in term if label != BROADCAST))


def plan_contractions(equation: Equation, estimate: Callable[[Dim], int] = int) -> list[ContractionStep]:
    """Choose a low-cost contraction order. `estimate` maps a size to an integer, and affects only speed."""
    labels, steps = list(equation.inputs), list[ContractionStep]()
    pending = list(range(len(labels)))

    def add_step(*operands: int) -> int:
        """Add a step that keeps only the labels which are still needed."""
        inputs = [labels[operand] for operand in operands]
        others = [labels[operand] for operand in pending if operand not in operands]
        needed = _list_unique_labels(equation.output, *others)
        output_labels = [label for label in _list_unique_labels(*inputs) if label in needed]
        # Shared labels first, matching the output order of a batched matmul.
        output_labels.sort(key=lambda label: not all(label in term for term in inputs))
        labels.append(tuple(output_labels) if others else equation.output)
        steps.append(ContractionStep(operands, inputs, labels[-1]))
        return len(labels) - 1

    # Diagonals, broadcast axes and sums within one operand precede the pairwise contractions.
    label_counts = Counter(label for term in (*labels, equation.output) for label in _list_unique_labels(term))
    for index, term in enumerate(equation.inputs):
        if len(pending) == 1 or term != _list_unique_labels(term) or any(label_counts[x] == 1 for x in term):
            pending[index] = add_step(index)

    for indices in _find_contraction_path([labels[operand] for operand in pending], equation, estimate):
        pair = [pending[index] for index in sorted(indices)]
        result = add_step(*pair)
        pending = [*(operand for operand in pending if operand not in pair), result]
    return steps


def _find_contraction_path(
    terms: list[Labels], equation: Equation, estimate: Callable[[Dim], int]
) -> list[tuple[int, ...]]:
    """Return index pairs into the operand list. Each contraction removes its pair and appends the result."""
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    with defer_fork():
        from opt_einsum import paths

    sizes = {label: max(estimate(size), 1) for label, size in equation.sizes.items()}
    return list(paths.auto(list(map(frozenset, terms)), frozenset(equation.output), sizes))
