"""Conversions between dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

from partita.ir import dtypes
from partita.sparse.tensor import SparseTensor
from partita.utils.locks import defer_fork
from partita.utils.signals import reraise_signal_exception
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import get_option

_SATURATING_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_FLOAT8_E8M0 = "float8_e8m0fnu"


def _is_integer(dtype: np.dtype) -> bool:
    return dtype.name.startswith(("int", "uint"))


def _is_native(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def _convert_to_native(x: np.ndarray) -> np.ndarray:
    """Convert `x` losslessly to a built-in NumPy dtype, from which every cast is defined."""
    if _is_native(x.dtype):
        return x
    return x.astype(np.int8 if _is_integer(x.dtype) else np.float32)


def convert_dtype(x: np.ndarray, dtype: np.dtype, *, saturate: int = 1, round_mode: str = "up") -> np.ndarray:
    """Convert `x` to `dtype` by the rules of Cast."""
    if x.dtype == dtype:
        return x
    x = _parse_numbers(x, dtype) if x.dtype == dtypes.STRING else _convert_to_native(x)
    if dtype == dtypes.STRING:
        return _format_numbers(x)
    if _is_native(dtype) or _is_integer(dtype):
        return x.astype(dtype)
    if dtype.name == _FLOAT8_E8M0:
        return _encode_e8m0(x.astype(np.float64), saturate, round_mode).view(dtype)
    x = _round_to_odd(x)
    if saturate and dtype.name in _SATURATING_DTYPES:
        limit = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -limit, limit)
    return np.asarray(x).astype(dtype)


def _round_to_odd(x: np.ndarray) -> np.ndarray:
    """Round to float32 such that a second rounding, to a narrower dtype, equals a single rounding."""
    nearest = x.astype(np.float32)
    if np.can_cast(x.dtype, np.float32):
        return nearest
    direction = np.where(x > nearest, np.float32(np.inf), np.float32(-np.inf))
    is_even = nearest.view(np.uint32) & 1 == 0
    return np.where((x != nearest) & is_even, np.nextafter(nearest, direction), nearest)


def _encode_e8m0(x: np.ndarray, saturate: int, round_mode: str) -> np.ndarray:
    """Return the float8e8m0 bits of `x`: a biased exponent, or 255 for NaN."""
    x = np.abs(x)
    smallest, largest = 2.0**-127, 2.0**127
    fraction, exponent = np.frexp(np.clip(x, smallest, largest))  # The fraction is in [0.5, 1).
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}
    biased = exponent + 126 + get_option("round_mode", round_mode, rounds_up)
    is_number = ~np.isnan(x) if saturate else (smallest <= x) & (x <= largest)
    return np.where(is_number, biased, 255).astype(np.uint8)


def _parse_numbers(strings: np.ndarray, target: np.dtype) -> np.ndarray:
    if not _is_integer(target):
        return strings.astype(np.float64)

    def parse_integer(text: str) -> int:
        try:
            number = int(text)  # Parsing as a float would lose digits of an int64.
        except ValueError as error:
            reraise_signal_exception(error)
            number = int(float(text))
        return number % 2**64

    return np.asarray(np.frompyfunc(parse_integer, 1, 1)(strings), np.uint64)


def _format_numbers(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "f":
        return (x.astype(np.uint8) if x.dtype == dtypes.BOOL else x).astype(str).astype(object)
    x = x.astype(np.float32) if x.dtype == dtypes.FLOAT16 else x
    with defer_fork():
        from numpy import char
    text = np.array(char.mod("%.8g", x), object)  # onnxruntime's format.
    text[np.isnan(x)], text[x == np.inf], text[x == -np.inf] = "NaN", "INF", "-INF"
    return text


@register_kernel("Cast")
def cast(x: np.ndarray, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> np.ndarray:
    return convert_dtype(x, dtypes.from_onnx(to), saturate=saturate, round_mode=round_mode)


@register_kernel("CastLike", since=15)
def cast_like(x: np.ndarray, like: np.ndarray, *, saturate: int = 1, round_mode: str = "up") -> np.ndarray:
    return convert_dtype(x, like.dtype, saturate=saturate, round_mode=round_mode)


@register_kernel("CastElements", domain="partita", dtypes=("float32", "float16", "bfloat16"))
def cast_elements(x: Any, *, to: int) -> Any:
    """Cast the elements of a sequence, an optional or a sparse tensor."""
    if isinstance(x, list):
        return [cast(item, to=to) for item in x]
    if isinstance(x, SparseTensor):
        return SparseTensor(x.shape, cast(x.values(), to=to), x.layout)
    return None if x is None else cast(x, to=to)


def _get_bit_width(dtype: np.dtype) -> int:
    if dtype == dtypes.STRING:
        raise ValueError("dtype string has no bit width; expected a numeric or boolean dtype")
    if _is_native(dtype):
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo(dtype) if _is_integer(dtype) else ml_dtypes.finfo(dtype)).bits


@register_kernel("BitCast", since=26)
def bit_cast(x: np.ndarray, *, to: int) -> np.ndarray:
    dtype = dtypes.from_onnx(to)
    width = _get_bit_width(dtype)
    if _get_bit_width(x.dtype) != width:
        raise ValueError(f"the input dtype {x.dtype} and the target dtype {dtype} differ in bit width")
    if width < 8:  # Each element occupies a byte, whose unused bits a float dtype would misread.
        x = np.asarray(x.view(np.uint8) & (2**width - 1))
    return x.view(dtype)
