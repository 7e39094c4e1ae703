"""Emit the IR's scalar functions on vectors.

Transcendental functions are inlined for float32; for float64, most call the C library.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from partita.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS_16BIT, INT32
from partita_cpu.codegen import transcendental
from partita_cpu.codegen.builder import Value

_UINT16, _UINT32 = np.dtype(np.uint16), np.dtype(np.uint32)


def _emit_min_max(is_max: bool, a: Value, b: Value) -> Value:
    select_extremum = a.builder.maximum if is_max else a.builder.minimum
    if not a.is_float:
        return select_extremum(a, b)
    # The select propagates a NaN in its second operand, which suffices if the other is a finite constant.
    if not b.ref.startswith("%") and not b.ref.startswith(("0x7ff", "0xfff")):
        return select_extremum(b, a)
    return a.builder.select(a.compare("ne", a), a, select_extremum(a, b))


def _emit_division(a: Value, b: Value, remainder: bool) -> Value:
    if a.is_float:
        return transcendental.emit_fmod(a, b) if remainder else a / b
    # The processor traps on a zero divisor, and on the minimum integer divided by -1.
    builder, is_zero = a.builder, b.compare("eq", 0)
    negates = b.compare("eq", -1) if a.dtype.kind == "i" else is_zero
    divisor = builder.select(is_zero | negates, 1, b)
    return a % divisor if remainder else builder.select(is_zero, 0, builder.select(negates, -a, a / divisor))


def _emit_modulo(a: Value, b: Value) -> Value:
    remainder = _emit_division(a, b, remainder=True)
    return a.builder.select(remainder.compare("ne", 0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder)


def _create_rounding_emitter(name: str) -> Callable[[Value], Value]:
    return lambda x: x.builder.call_intrinsic(name, x) if x.is_float else x


def emit_cast(x: Value, dtype: np.dtype) -> Value:
    if x.dtype in FLOATS_16BIT:
        return emit_cast(_widen_to_float32(x), dtype)
    if x.dtype == FLOAT64 and dtype == FLOAT16:
        x = _round_to_odd(x)
    return _narrow_from_float32(x.to(FLOAT32), dtype) if dtype in FLOATS_16BIT else x.to(dtype)


def _round_to_odd(x: Value) -> Value:
    """Convert float64 to a float32 that rounds to a narrower type with no double-rounding error."""
    builder, nearest = x.builder, x.to(FLOAT32)
    magnitude, rounded_magnitude = (
        builder.call_intrinsic("fabs", x),
        builder.call_intrinsic("fabs", nearest).to(FLOAT64),
    )
    truncated = nearest.bitcast(INT32) - (rounded_magnitude > magnitude).to(INT32)
    return (truncated | rounded_magnitude.compare("ne", magnitude).to(INT32)).bitcast(FLOAT32)


def _get_half_type(x: Value) -> str:
    return "half" if x.lanes == 1 else f"<{x.lanes} x half>"


def _widen_to_float32(x: Value) -> Value:
    if x.dtype == BFLOAT16:
        return (x.bitcast(_UINT16).to(_UINT32) << 16).bitcast(FLOAT32)
    half = x.builder.emit_assignment(f"bitcast {x} to {_get_half_type(x)}")
    return x.emit_result(f"fpext {_get_half_type(x)} {half} to {x.type.replace('i16', 'float')}", FLOAT32)


def _narrow_from_float32(x: Value, dtype: np.dtype) -> Value:
    if dtype == FLOAT16:
        half = x.builder.emit_assignment(f"fptrunc {x} to {_get_half_type(x)}")
        return x.emit_result(f"bitcast {_get_half_type(x)} {half} to {x.type.replace('float', 'i16')}", dtype)
    bits = x.bitcast(_UINT32)
    to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.builder.select(x.compare("ne", x), 0x7FC0, to_even).to(_UINT16).bitcast(dtype)


_GENERIC_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "eq": lambda a, b: a.compare("eq", b),
    "div": functools.partial(_emit_division, remainder=False),
    "rem": functools.partial(_emit_division, remainder=True),
    "mod": _emit_modulo,
    "max": functools.partial(_emit_min_max, True),
    "min": functools.partial(_emit_min_max, False),
    "abs": lambda x: x.builder.call_intrinsic("fabs", x) if x.is_float else x.builder.select(x < 0, -x, x),
    "sqrt": lambda x: x.builder.call_intrinsic("sqrt", x),
    "floor": _create_rounding_emitter("floor"),
    "ceil": _create_rounding_emitter("ceil"),
    "round": _create_rounding_emitter("rint"),
    "select": lambda condition, a, b: a.builder.select(condition, a, b),
    "after": lambda _, value: value,
}


def is_scalar_only(function: str, dtype: np.dtype) -> bool:
    """Return whether `function` is a C library call, made for one lane at a time."""
    is_inlined = dtype == FLOAT32 or function in transcendental.FLOAT64_FUNCTIONS
    return function in transcendental.FUNCTIONS and not is_inlined


def emit_function(function: str, operands: Sequence[Value], dtype: np.dtype) -> Value:
    if function == "cast":
        return emit_cast(operands[0], dtype)
    if dtype == FLOAT64 and function in transcendental.FLOAT64_FUNCTIONS:
        return transcendental.FLOAT64_FUNCTIONS[function](*operands)
    if is_scalar_only(function, dtype):
        return transcendental.call_libm(function, *operands)
    return (transcendental.FUNCTIONS.get(function) or _GENERIC_FUNCTIONS[function])(*operands)


def reduce_lanes(function: str, vector: Value, lanes: int = 1) -> Value:
    """Combine the lanes of `vector` pairwise until `lanes` are left."""
    while vector.lanes > max(lanes, 2):
        half = vector.lanes // 2
        parts = [vector.shuffle(vector, range(start, start + half)) for start in (0, half)]
        vector = emit_function(function, parts, vector.dtype)
    if vector.lanes <= lanes:
        return vector
    return emit_function(function, [vector.extract_lane(0), vector.extract_lane(1)], vector.dtype)


def transpose_vectors(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square matrix of vectors by repeated interleaving."""
    count = len(rows)
    half, result = count // 2, list(rows)
    interleaved = [lane + side for lane in range(count) for side in (0, count)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(result[:half], result[half:], strict=True)
        result = [a.shuffle(b, indices) for a, b in pairs for indices in (interleaved[:count], interleaved[count:])]
    return result


def sum_each_vector(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of `vectors[i]`, padded to a power of two with repeated sums."""
    count, lanes = 1 << (len(vectors) - 1).bit_length(), vectors[0].lanes
    for _ in range((max(count, lanes) - 1).bit_length()):
        vectors += vectors[-1:] * (len(vectors) % 2)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        width = 2 * vectors[0].lanes
        if lanes > 1:
            evens, odds = range(0, width, 2), range(1, width, 2)
            vectors = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in pairs]
            lanes //= 2
        else:
            vectors = [a.shuffle(b, range(width)) for a, b in pairs]
    return vectors[0]
