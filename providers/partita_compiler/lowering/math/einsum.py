"""Einsum: one contraction for each pair of operands."""

from partita.ir import dtypes
from partita.ir.dims import Dim, get_symbols
from partita.ir.value_info import ValueInfo
from partita.operators.geometry import einsum as equations
from partita.operators.geometry.einsum import BROADCAST, ContractionStep, Equation, Labels
from partita_compiler.ir.scalars import Scalar
from partita_compiler.ir.tensors import Indices, Tensor, Weight, compute_tensor, make_reduction
from partita_compiler.lowering.registry import lowering
from partita_compiler.passes.contractions import Factor, make_contraction


def _estimate_size(size: Dim) -> int:
    """Return a typical value of `size` without adding a guard on it."""
    for symbol in get_symbols(size):
        if symbol.shape_env:
            return symbol.shape_env.estimate_size(size)
    return int(size)


def _create_operand_reader(step: ContractionStep, x: Tensor, labels: Labels) -> Factor:
    def load_element(output_indices: Indices, reduction_indices: Indices) -> Scalar:
        index = dict(zip(step.output + step.summed_labels, (*output_indices, *reduction_indices), strict=True))
        return x[[0 if label == BROADCAST else index[label] for label in labels]]

    return load_element


def _lower_contraction(step: ContractionStep, operands: list[Tensor], equation: Equation) -> Tensor:
    shape, reduction_shape = equation.get_shape(step.output), equation.get_shape(step.summed_labels)
    terms = list(zip(operands, step.inputs, strict=True))
    if len(terms) == 1:
        factor = _create_operand_reader(step, *terms[0])
        return compute_tensor(shape, lambda i: make_reduction("add", reduction_shape, lambda k: factor(i, k)))
    # The right operand is the packed one, and it determines the result's contiguous axis.
    terms.sort(key=lambda t: (isinstance(t[0].source, Weight), set(step.output[-1:]) <= set(t[1])))
    left, right = (_create_operand_reader(step, *term) for term in terms)
    return make_contraction(shape, reduction_shape, left, right)


# As for MatMul, BLAS is much faster for float64.
@lowering("Einsum", since=12, unsupported_dtypes=[dtypes.FLOAT64])
def einsum(out: ValueInfo, *operands: Tensor, equation: str) -> Tensor:
    parsed = equations.parse_equation(equation, [x.shape for x in operands])
    values = list(operands)
    for step in equations.plan_contractions(parsed, _estimate_size):
        values.append(_lower_contraction(step, [values[operand] for operand in step.operands], parsed))
    return values[-1]
