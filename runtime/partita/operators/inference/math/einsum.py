"""Shape rule of Einsum."""

from partita.ir.dims import Shape
from partita.ir.value_info import ValueInfo
from partita.operators.geometry.einsum import parse_equation
from partita.operators.inference.registry import register_rule


@register_rule("Einsum", since=12)
def einsum(*operands: ValueInfo, equation: str) -> Shape:
    parsed = parse_equation(equation, [operand.dims for operand in operands])
    return parsed.get_shape(parsed.output)
