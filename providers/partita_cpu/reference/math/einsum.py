"""Einsum, as a series of batched matmuls."""

import functools
import math
from typing import Any

import numpy as np

from partita.operators.geometry import einsum as equations
from partita.operators.geometry.einsum import BROADCAST, ContractionStep, Labels
from partita_cpu.reference.precision import compute_in_float32
from partita_cpu.reference.registry import register_kernel


@functools.lru_cache(maxsize=256)
def _plan_contractions(equation: str, *shapes: tuple[int, ...]) -> list[ContractionStep]:
    return equations.plan_contractions(equations.parse_equation(equation, shapes))


def _reduce_operand(step: ContractionStep, x: np.ndarray) -> np.ndarray:
    (labels,) = step.inputs
    x = x.squeeze(tuple(axis for axis, label in enumerate(labels) if label == BROADCAST))
    remaining_labels = [label for label in labels if label != BROADCAST]
    subscripts: Any = [[remaining_labels.index(label) for label in term] for term in (remaining_labels, step.output)]
    return np.asarray(np.einsum(x, *subscripts))


def _contract_pair(step: ContractionStep, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    left, right = step.inputs
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch = tuple(label for label in step.output if label in left and label in right)
    rows = tuple(label for label in left if label not in right)
    columns = tuple(label for label in right if label not in left)

    def group_axes(x: np.ndarray, labels: Labels, *groups: Labels) -> np.ndarray:
        x = x.transpose([labels.index(label) for group in groups for label in group])
        return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

    a = group_axes(a, left, batch, rows, step.summed_labels)
    b = group_axes(b, right, batch, step.summed_labels, columns)
    labels = batch + rows + columns
    result = (a @ b if step.summed_labels else a * b).reshape([sizes[label] for label in labels])
    return result.transpose([labels.index(label) for label in step.output])


@register_kernel("Einsum", since=12)
@compute_in_float32
def einsum(*operands: np.ndarray, equation: str) -> np.ndarray:
    values = dict(enumerate(operands))
    for index, step in enumerate(_plan_contractions(equation, *(x.shape for x in operands)), len(operands)):
        inputs = list(map(values.pop, step.operands))
        values[index] = _reduce_operand(step, *inputs) if len(inputs) == 1 else _contract_pair(step, *inputs)
    return values.popitem()[1]
