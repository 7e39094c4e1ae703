"""Elementwise arithmetic, logic and comparisons."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.operators.geometry import shape_ops
from partita.utils.locks import defer_fork
from partita_cpu.reference.precision import compute_in_float32, widen_array
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import get_option, to_scalar

# Each operator's ufunc, and the first opset in which the operator is equivalent to it.
_UNARY: dict[str, tuple[np.ufunc, int]] = {
    "Abs": (np.abs, 6),
    "Acos": (np.arccos, 7),
    "Acosh": (np.arccosh, 9),
    "Asin": (np.arcsin, 7),
    "Asinh": (np.arcsinh, 9),
    "Atan": (np.arctan, 7),
    "Atanh": (np.arctanh, 9),
    "BitwiseNot": (np.invert, 18),
    "Ceil": (np.ceil, 6),
    "Cos": (np.cos, 7),
    "Cosh": (np.cosh, 9),
    "Exp": (np.exp, 6),
    "Expm1": (np.expm1, 29),
    "Floor": (np.floor, 6),
    "Log": (np.log, 6),
    "Log1p": (np.log1p, 29),
    "Neg": (np.negative, 6),
    "Not": (np.logical_not, 1),
    "Reciprocal": (np.reciprocal, 6),
    "Round": (np.rint, 11),
    "Sign": (np.sign, 9),
    "Sin": (np.sin, 7),
    "Sinh": (np.sinh, 9),
    "Sqrt": (np.sqrt, 6),
    "Tan": (np.tan, 7),
    "Tanh": (np.tanh, 6),
}
_BINARY: dict[str, tuple[np.ufunc, int]] = {
    "Add": (np.add, 7),
    "And": (np.logical_and, 7),
    "BitwiseAnd": (np.bitwise_and, 18),
    "BitwiseOr": (np.bitwise_or, 18),
    "BitwiseXor": (np.bitwise_xor, 18),
    "Mul": (np.multiply, 7),
    "Or": (np.logical_or, 7),
    "Sub": (np.subtract, 7),
    "Xor": (np.logical_xor, 7),
}
_COMPARISONS: dict[str, tuple[np.ufunc, int]] = {
    "Equal": (np.equal, 7),
    "Greater": (np.greater, 7),
    "GreaterOrEqual": (np.greater_equal, 12),
    "Less": (np.less, 7),
    "LessOrEqual": (np.less_equal, 12),
}
_VARIADIC: dict[str, tuple[np.ufunc, int]] = {
    "Max": (np.maximum, 6),
    "Min": (np.minimum, 6),
    "Sum": (np.add, 6),
}


# The lambdas fix the input count, because a ufunc would treat an extra input as its `out` array.
def _create_unary(function: np.ufunc) -> Callable[..., Any]:
    return compute_in_float32(lambda x: function(x))


def _create_binary(function: np.ufunc) -> Callable[..., Any]:
    return compute_in_float32(lambda a, b: function(a, b))


def _create_comparison(function: np.ufunc) -> Callable[..., Any]:
    return lambda a, b: function(widen_array(a), widen_array(b))


def _create_variadic(function: np.ufunc) -> Callable[..., Any]:
    return compute_in_float32(lambda first, *rest: functools.reduce(function, rest, first))


for _table, _create_kernel in (
    (_UNARY, _create_unary),
    (_BINARY, _create_binary),
    (_COMPARISONS, _create_comparison),
    (_VARIADIC, _create_variadic),
):
    for _op_type, (_function, _since) in _table.items():
        register_kernel(_op_type, since=_since)(_create_kernel(_function))


@register_kernel("Mean", since=6)
@compute_in_float32
def mean(first: np.ndarray, *rest: np.ndarray) -> np.ndarray:
    return functools.reduce(np.add, rest, first) / (1 + len(rest))


@register_kernel("Erf", since=9)
@compute_in_float32
def erf(x: np.ndarray) -> np.ndarray:
    with defer_fork():
        from scipy import special

    return special.erf(x)


def _check_divisor(dividend: np.ndarray, divisor: np.ndarray) -> None:
    if divisor.dtype in dtypes.INTEGERS and dividend.size and not divisor.all():
        raise ZeroDivisionError("integer division by zero")


@register_kernel("Div", since=7)
@compute_in_float32
def div(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype not in dtypes.INTEGERS:
        return a / b
    _check_divisor(a, b)
    # With the remainder subtracted, floor division equals the truncating division of ONNX.
    return (a - np.fmod(a, b)) // b


@register_kernel("Mod", since=10)
@compute_in_float32
def mod(a: np.ndarray, b: np.ndarray, *, fmod: int = 0) -> np.ndarray:
    if fmod not in (0, 1):
        raise ValueError(f"fmod is {fmod}; expected 0 or 1")
    _check_divisor(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@register_kernel("Pow", since=7)
@compute_in_float32
def pow_(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype in dtypes.INTEGERS and exponent.dtype in dtypes.INTEGERS:
        return _compute_integer_power(base, exponent)
    if exponent.size == 1 and exponent.item() in (2, 3):  # Much faster than np.power.
        result = base * base if exponent.item() == 2 else base * base * base
        return result.reshape(shape_ops.broadcast_shapes(base.shape, exponent.shape))
    return np.power(base, exponent)


def _compute_integer_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """Compute the power exactly, wrapping on overflow. A negative power truncates to 0 unless `base` is 1 or -1."""
    wrapped = np.power(base.astype(np.uint64), np.abs(exponent).astype(np.uint64))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.uint64(0), wrapped)


@register_kernel("BitShift", since=11)
def bit_shift(x: np.ndarray, count: np.ndarray, *, direction: str) -> np.ndarray:
    shift = get_option("direction", direction, {"LEFT": np.left_shift, "RIGHT": np.right_shift})
    return shift(x, count)


@register_kernel("IsNaN", since=9)
def is_nan(x: np.ndarray) -> np.ndarray:
    return np.isnan(x)


@register_kernel("IsInf", since=10)
def is_inf(x: np.ndarray, *, detect_negative: int = 1, detect_positive: int = 1) -> np.ndarray:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@register_kernel("Where", since=9)
def where(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(condition, a, b)


@register_kernel("Clip", since=6)
@compute_in_float32
def clip(x: np.ndarray, min: Any = None, max: Any = None) -> np.ndarray:
    # `max` is applied last, so it takes precedence if min > max.
    if min is not None:
        x = np.maximum(x, to_scalar("min", np.asarray(min, x.dtype)))
    if max is not None:
        x = np.minimum(x, to_scalar("max", np.asarray(max, x.dtype)))
    return x
