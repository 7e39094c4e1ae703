"""Elementwise arithmetic, comparison and logic."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from partita.ir import dtypes
from partita.ir.dims import proves_nonnegative
from partita.ir.value_info import ValueInfo
from partita_compiler.ir import tensors
from partita_compiler.ir.scalars import Index, Literal, Scalar, apply_function, make_cast, make_literal, make_select
from partita_compiler.ir.tensors import Load, Tensor, Weight
from partita_compiler.lowering.registry import lowering
from partita_compiler.lowering.validation import require_conditions

ScalarFunction = Callable[..., Scalar]


def register_elementwise(*op_types: str, **traits: Any) -> Callable[[ScalarFunction], ScalarFunction]:
    """Register a function of scalars as the lowering of an operator that broadcasts."""

    def decorate_function(function: ScalarFunction) -> ScalarFunction:
        def lower_node(out: ValueInfo, *operands: Tensor, **attributes: Any) -> Tensor:
            return tensors.compute_elementwise(out.dims, functools.partial(function, **attributes), *operands)

        lowering(*op_types, **traits)(lower_node)
        return function

    return decorate_function


def _create_primitive(name: str) -> ScalarFunction:
    return lambda *operands: apply_function(name, *operands)


def _create_variadic(name: str) -> ScalarFunction:
    return lambda *operands: functools.reduce(_create_primitive(name), operands)


for _name in ("Exp", "Log", "Sqrt", "Tanh", "Floor", "Ceil", "Round", "Abs", "Neg", "Not"):
    register_elementwise(_name)(_create_primitive(_name.lower()))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"):
    register_elementwise(_name.title())(_create_primitive(_name))
for _name in ("Add", "Sub", "Mul", "And", "Or", "Xor"):
    register_elementwise(_name, since=7)(_create_primitive(_name.lower()))
for _name in ("And", "Or", "Xor", "Not"):
    register_elementwise(f"Bitwise{_name}")(_create_primitive(_name.lower()))
register_elementwise("Erf", unsupported_dtypes=dtypes.INTEGERS)(_create_primitive("erf"))
register_elementwise("Equal", since=7)(_create_primitive("eq"))
register_elementwise("Less", since=7)(operator.lt)
register_elementwise("Greater", since=7)(operator.gt)
register_elementwise("LessOrEqual", since=7)(operator.le)
register_elementwise("GreaterOrEqual", since=7)(operator.ge)
register_elementwise("Where", since=7, is_data_movement=True)(make_select)

_VARIADIC_TRAITS: dict[str, Any] = {
    "since": 7,
    "predicate": lambda node: len(node.inputs) <= 32,
    "limits": "at most 32 inputs",
}
minimum = register_elementwise("Min", **_VARIADIC_TRAITS)(_create_variadic("min"))
maximum = register_elementwise("Max", **_VARIADIC_TRAITS)(_create_variadic("max"))
sum_ = register_elementwise("Sum", **_VARIADIC_TRAITS)(_create_variadic("add"))


@register_elementwise("Mean", **_VARIADIC_TRAITS)
def mean(*operands: Scalar) -> Scalar:
    return sum_(*operands) / len(operands)


@register_elementwise("Reciprocal")
def reciprocal(x: Scalar) -> Scalar:
    return 1 / x


@register_elementwise("Sign")
def sign(x: Scalar) -> Scalar:
    return make_select(x > 0, make_literal(1, x.dtype), make_select(x < 0, -1, x))


@register_elementwise("IsNaN")
def is_nan(x: Scalar) -> Scalar:
    return apply_function("not", apply_function("eq", x, x))


@register_elementwise("IsInf")
def is_inf(x: Scalar, *, detect_negative: int, detect_positive: int) -> Scalar:
    infinities = [-math.inf] * detect_negative + [math.inf] * detect_positive
    conditions = (apply_function("eq", x, infinity) for infinity in infinities)
    return _create_variadic("or")(make_literal(False, dtypes.BOOL), *conditions)


def _may_be_zero(value: Scalar) -> bool:
    match value:
        case Literal():
            return value.value == 0
        case Load(Tensor(source=Weight(array))):
            return not array.all()
        case Index(index):
            return not proves_nonnegative(index - 1)
    return True


def _apply_division(function: str, dividend: Scalar, divisor: Scalar) -> Scalar:
    """Divide. An integer `divisor` of 0 fails a kernel check, and the reference then raises the error."""
    result = apply_function(function, dividend, divisor)
    if divisor.dtype not in dtypes.INTEGERS or not _may_be_zero(divisor):
        return result
    return require_conditions([apply_function("not", apply_function("eq", divisor, 0))], result)


register_elementwise("Div", since=7)(functools.partial(_apply_division, "div"))


@register_elementwise(
    "Mod",
    since=7,
    predicate=lambda node: node.attributes["fmod"] or node.reads[0].dtype in dtypes.INTEGERS,
    limits="floats need fmod=1",
)
def mod(a: Scalar, b: Scalar, *, fmod: int) -> Scalar:
    return _apply_division("rem" if fmod else "mod", a, b)


@register_elementwise("BitShift", since=7, unsupported_dtypes=[d for d in dtypes.INTEGERS if d.kind == "i"])
def bit_shift(x: Scalar, count: Scalar, *, direction: str) -> Scalar:
    shifted = apply_function({"LEFT": "shl", "RIGHT": "shr"}[direction], x, count)
    return make_select(count < 8 * x.dtype.itemsize, shifted, 0)


@register_elementwise("Pow", since=7, unsupported_dtypes=dtypes.INTEGERS)
def pow_(x: Scalar, exponent: Scalar) -> Scalar:
    match exponent:
        case Literal(value=1 | 2 | 3 | 4):
            return _create_variadic("mul")(*[x] * int(exponent.value))
        case Literal(value=-1):
            return 1 / x
        case Literal(value=0.5):
            return apply_function("sqrt", x)
    # A large integer exponent would lose its parity in float32.
    compute_dtype = x.dtype if exponent.dtype == x.dtype else dtypes.FLOAT64
    return make_cast(apply_function("pow", make_cast(x, compute_dtype), make_cast(exponent, compute_dtype)), x.dtype)


@lowering("Clip", since=6)
def clip(out: ValueInfo, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    def clip_element(indices: tensors.Indices) -> Scalar:
        value = x[indices]
        for name, bound in (("max", min), ("min", max)):
            if isinstance(bound, Tensor):
                bound = bound.load_scalar()
            if bound is not None:
                value = apply_function(name, value, bound)
        return value

    return tensors.compute_tensor(x.shape, clip_element)


def compute_expm1(x: Scalar) -> Scalar:
    """Compute exp(x) - 1, accurately for `x` near or below 0."""
    tanh_half = apply_function("tanh", x * 0.5)
    return (tanh_half + tanh_half) / (1 - tanh_half)


@register_elementwise("Expm1")
def expm1(x: Scalar) -> Scalar:
    return make_select(x < 0.5, compute_expm1(x), apply_function("exp", x) - 1)


@register_elementwise("Log1p")
def log1p(x: Scalar) -> Scalar:
    rounded = 1 + x
    rounding_error = (x - (rounded - 1)) / rounded
    is_inside = apply_function("and", rounded > 0, rounded < math.inf)
    corrected = apply_function("log", rounded) + make_select(is_inside, rounding_error, 0)
    return make_select(apply_function("eq", rounded, 1), x, corrected)
