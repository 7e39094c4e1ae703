"""Arithmetic, comparison and logic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Node
from partita_coreml.builders.interface import builder
from partita_coreml.mil import Mil, Var
from partita_coreml.tensor_types import ALL_DTYPES, FLOATS, INTEGERS, NUMERIC_DTYPES

_BOOL = (dtypes.BOOL,)

# Operators that map to one MIL operation: its name, the first opset and the dtypes.
_UNARY = {
    **{name: (name.lower(), 6, FLOATS) for name in ("Ceil", "Exp", "Floor", "Log", "Sqrt", "Tanh")},
    **{name: (name.lower(), 7, FLOATS) for name in ("Acos", "Asin", "Atan", "Cos", "Sin", "Tan")},
    **{name: (name.lower(), 9, FLOATS) for name in ("Atanh", "Cosh", "Erf", "Sinh")},
    "Abs": ("abs", 6, NUMERIC_DTYPES),
    "Sign": ("sign", 9, NUMERIC_DTYPES),
    "Not": ("logical_not", 1, _BOOL),
}
_VARIADIC = {
    "Add": ("add", 7, NUMERIC_DTYPES),
    "Sub": ("sub", 7, NUMERIC_DTYPES),
    "Mul": ("mul", 7, NUMERIC_DTYPES),
    "Sum": ("add", 7, FLOATS),
    "Max": ("maximum", 7, NUMERIC_DTYPES),
    "Min": ("minimum", 7, NUMERIC_DTYPES),
    "Less": ("less", 7, NUMERIC_DTYPES),
    "LessOrEqual": ("less_equal", 12, NUMERIC_DTYPES),
    "Greater": ("greater", 7, NUMERIC_DTYPES),
    "GreaterOrEqual": ("greater_equal", 12, NUMERIC_DTYPES),
    "And": ("logical_and", 7, _BOOL),
    "Or": ("logical_or", 7, _BOOL),
    "Xor": ("logical_xor", 7, _BOOL),
}


def create_unary(operation: str) -> Callable[..., Var]:
    return lambda mil, x: getattr(mil, operation)(x)


def _create_variadic(operation: str) -> Callable[..., Var]:
    return lambda mil, first, *rest: functools.reduce(getattr(mil, operation), rest, first)


for _table, _make in ((_UNARY, create_unary), (_VARIADIC, _create_variadic)):
    for _op_type, (_operation, _since, _dtypes) in _table.items():
        builder(_op_type, since=_since, dtypes=_dtypes)(_make(_operation))


@builder("Neg", since=6, dtypes=NUMERIC_DTYPES)
def neg(mil: Mil, x: Var) -> Var:
    return mil.mul(x, -1)


@builder("Reciprocal", since=6)
def reciprocal(mil: Mil, x: Var) -> Var:
    return mil.real_div(1, x)  # MIL's `inverse` adds an epsilon.


@builder("Round", since=11)
def round_(mil: Mil, x: Var) -> Var:
    """Round half to even explicitly, because MIL's `round` does not specify how it breaks ties."""
    lower = mil.floor(x)
    fraction = mil.sub(x, lower)
    is_odd = mil.not_equal(lower, mil.mul(mil.floor(mil.mul(lower, 0.5)), 2))
    rounds_up = mil.logical_or(mil.greater(fraction, 0.5), mil.logical_and(mil.equal(fraction, 0.5), is_odd))
    return mil.select(rounds_up, mil.add(lower, 1), lower)


@builder("IsNaN", since=9)
def is_nan(mil: Mil, x: Var) -> Var:
    return mil.not_equal(x, x)


@builder("IsInf", since=10)
def is_inf(mil: Mil, x: Var, *, detect_negative: int, detect_positive: int) -> Var:
    # Comparing with NaN is always false.
    low = mil.equal(x, -math.inf if detect_negative else math.nan)
    return mil.logical_or(low, mil.equal(x, math.inf if detect_positive else math.nan))


@builder("Equal", since=7, dtypes=ALL_DTYPES)
def equal(mil: Mil, a: Var, b: Var) -> Var:
    return mil.equal(mil.cast_to_numeric(a), mil.cast_to_numeric(b))


@builder("Mean", since=7)
def mean(mil: Mil, first: Var, *rest: Var) -> Var:
    return mil.real_div(functools.reduce(mil.add, rest, first), 1 + len(rest))


def _check_divisor(node: Node) -> str | None:
    divisor = node.reads[-1]
    if divisor.dtype in INTEGERS and (divisor.constant is None or not np.all(divisor.constant)):
        return "an integer divisor must be a constant with no zero"
    return None


def _divide_truncating(mil: Mil, a: Var, b: Var) -> Var:
    return mil.mul(mil.floor_div(mil.abs(a), mil.abs(b)), mil.mul(mil.sign(a), mil.sign(b)))


@builder("Div", since=7, dtypes=NUMERIC_DTYPES, check=_check_divisor, limits="constant integer divisor")
def div(mil: Mil, a: Var, b: Var) -> Var:
    return mil.real_div(a, b) if mil.is_float(a) else _divide_truncating(mil, a, b)


@builder("Mod", since=10, dtypes=INTEGERS, check=_check_divisor, limits="constant divisor")
def mod(mil: Mil, a: Var, b: Var, *, fmod: int) -> Var:
    quotient = _divide_truncating(mil, a, b) if fmod else mil.floor_div(a, b)
    return mil.sub(a, mil.mul(quotient, b))


@builder("Pow", since=7)
def pow_(mil: Mil, base: Var, exponent: Var) -> Var:
    return mil.power(base, mil.cast(exponent, mil.get_dtype(base)))


@builder("Where", since=9, dtypes=_BOOL)
def where(mil: Mil, condition: Var, a: Var, b: Var) -> Var:
    return mil.select(condition, a, b)


@builder("Clip", since=6, dtypes=NUMERIC_DTYPES)
def clip(mil: Mil, x: Var, min: Any = None, max: Any = None) -> Var:
    x = x if min is None else mil.maximum(x, min)
    return x if max is None else mil.minimum(x, max)
