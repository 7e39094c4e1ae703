"""Einsum: one matmul for each pair of operands."""

import math
from collections.abc import Mapping

from partita.ir.dims import Dim
from partita.ir.graph import Node
from partita.operators.geometry import einsum as equations
from partita_coreml.builders.interface import builder
from partita_coreml.builders.reductions import reduce_axes
from partita_coreml.mil import Mil, Var


def _check_no_diagonal(node: Node) -> str | None:
    for term in node.attributes["equation"].partition("->")[0].split(","):
        letters = [char for char in term if char.isalpha()]
        if len(set(letters)) < len(letters):
            return f"the term {term!r} repeats a label, and Core ML has no diagonal operation"
    return None


def _group_axes(mil: Mil, x: Var, labels: equations.Labels, sizes: Mapping[str, Dim], *groups: equations.Labels) -> Var:
    """Transpose and reshape `x` to one axis per group of labels."""
    named = [label for label in labels if label != equations.BROADCAST]
    x = mil.reshape(x, [sizes[label] for label in named])
    x = mil.transpose(x, [named.index(label) for group in groups for label in group])
    return mil.reshape(x, [math.prod(int(sizes[label]) for label in group) for group in groups])


@builder("Einsum", since=12, check=_check_no_diagonal, limits="no diagonals")
def einsum(mil: Mil, *operands: Var, equation: str) -> Var:
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    shapes = [tuple(x.shape) if term else () for term, x in zip(terms, operands, strict=True)]
    parsed = equations.parse_equation(equation, shapes)
    values, labels, sizes = list(operands), parsed.inputs[0], parsed.sizes
    for step in equations.plan_contractions(parsed):
        first, *others = (values[position] for position in step.operands)
        if others:
            left, right = step.inputs
            batch = tuple(label for label in step.output if label in left and label in right)
            rows = tuple(label for label in step.output if label not in right)
            columns = tuple(label for label in step.output if label not in left)
            result = mil.matmul(
                _group_axes(mil, first, left, sizes, batch, rows, step.summed_labels),
                _group_axes(mil, others[0], right, sizes, batch, step.summed_labels, columns),
            )
            result = _group_axes(mil, result, batch + rows + columns, sizes, step.output)
        else:
            result = _group_axes(mil, first, step.inputs[0], sizes, step.output, step.summed_labels)
            result = reduce_axes(mil, "sum", result, [1] if step.summed_labels else [])
        values.append(result)
        labels = step.output
    return _group_axes(mil, values[-1], labels, sizes, parsed.output)
