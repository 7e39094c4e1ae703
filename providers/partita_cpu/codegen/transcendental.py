"""Transcendental functions of float32 vectors, and a few of float64 ones.

They preserve NaN, infinities and the sign of zero, and are within a few ulp over the whole range. A lane's result never
depends on the other lanes.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from partita.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from partita_cpu.codegen.builder import Pointer, Value

# ln 2 in two parts; the first has few enough bits that its products with an exponent are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469057e-4  # At full float64 precision.

# pi/2 split likewise, in float64. Above _MAX_ANGLE, the C library reduces the angle.
_HALF_PI_HIGH = float(np.float32(math.pi / 2))
_HALF_PI_LOW = math.pi / 2 - _HALF_PI_HIGH + math.cos(math.pi / 2)
_MAX_ANGLE = 2.0**22

# Minimax polynomials, lowest power first. Of exp(r) for |r| <= ln(2)/2:
_EXP = (1.0, 1.0, 0.500000008, 0.166665159, 0.0416662629, 0.00836916262, 0.00139464626)
# Polynomials for (r - 1)/x, where r is the eighth root of 1/erfc(x), and for exp(2x):
_ERF = (
    *(0.141047372, 0.0895264388, 0.0245180977, 0.00347840783),
    *(0.00111422324, 0.00049368488, -0.000102681147, 3.64710555e-05),
)
_TANH = (0.25, 0.0312501969, 0.00260336655, 0.000163870063, 7.48775269e-06, 5.00059354e-07)
# Polynomials for (f(x) - x)/x**3 in powers of x*x, for x up to 1 and up to 1/2:
_ATAN = (
    *(-0.333331527, 0.199937721, -0.142110485, 0.106659751),
    *(-0.0755214545, 0.0432109821, -0.0163673479, 0.00292053744),
)
_ASIN = (0.16666754, 0.0749524077, 0.0454772346, 0.0241468831, 0.0422198651)


def _get_taylor_coefficients(powers: range, sign: int = 1) -> list[float]:
    """Return sign**(n // 2) / n! for each n in `powers`."""
    return [sign ** (power // 2) / math.factorial(power) for power in powers]


def _emit_abs(x: Value) -> Value:
    return x.builder.call_intrinsic("fabs", x)


def _copy_sign(magnitude: Value, x: Value) -> Value:
    return x.builder.call_intrinsic("copysign", magnitude, x)


def emit_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.builder.to_value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = x.builder.fma(result, x, coefficient)
    return result


def _emit_power_of_two(power: Value) -> Value:
    """Compute 2**power, as float32 for an int32 `power` and as float64 for an int64 one."""
    bias, mantissa_bits, dtype = (127, 23, FLOAT32) if power.dtype == INT32 else (1023, 52, FLOAT64)
    return ((power + bias) << mantissa_bits).bitcast(dtype)


def _emit_scalef(x: Value, power: Value) -> Value:
    """Compute x * 2**power with AVX-512's vscalefps."""
    if x.lanes > 16:
        lane_ranges = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        low, high = (_emit_scalef(x.shuffle(x, h), power.shuffle(power, h)) for h in lane_ranges)
        return low.shuffle(high, range(x.lanes))
    all_lanes, current_rounding_mode = "i16 -1", "i32 4"
    ref = x.builder.call_external(
        "llvm.x86.avx512.mask.scalef.ps.512", x.type, x, power, x, all_lanes, current_rounding_mode
    )
    return Value(x.builder, ref, FLOAT32, x.lanes)


def emit_exp(x: Value, exponent_offset: int = 0) -> Value:
    builder, shift = x.builder, 1.5 * 2**23  # Adding this rounds to an integer, left in the low bits.
    x = builder.minimum(90.0, builder.maximum(-104.0, x))
    shifted = builder.fma(x, math.log2(math.e), shift)
    integer_part = shifted - shift
    near_one = emit_polynomial(builder.fma(integer_part, -_LN2_LOW, builder.fma(integer_part, -_LN2_HIGH, x)), _EXP)
    if x.lanes in (16, 32, 64) and builder.target.has_feature("avx512f"):
        return _emit_scalef(near_one, integer_part + exponent_offset if exponent_offset else integer_part)
    power = shifted.bitcast(INT32) + (exponent_offset - int(np.float32(shift).view(np.int32)))
    half = power >> 1  # Scaling in two steps reaches both the subnormals and infinity.
    return near_one * _emit_power_of_two(half) * _emit_power_of_two(power - half)


def _split_exp_float64(x: Value) -> tuple[Value, Value]:
    """Return an integer n and a small r for which exp(x) = 2**n * (1 + r)."""
    builder, shift = x.builder, 1.5 * 2**52
    shifted = builder.fma(x, math.log2(math.e), shift)
    integer_part = shifted - shift
    residual = builder.fma(integer_part, -_LN2_LOW, builder.fma(integer_part, -_LN2_HIGH, x))
    power = shifted.bitcast(INT64) - int(np.float64(shift).view(np.int64))
    return power, builder.fma(
        residual * residual, emit_polynomial(residual, _get_taylor_coefficients(range(2, 14))), residual
    )


def _emit_exp_float64(x: Value) -> Value:
    power, expm1 = _split_exp_float64(x.builder.minimum(710.0, x.builder.maximum(-746.0, x)))
    half = power >> 1
    return (expm1 + 1.0) * _emit_power_of_two(half) * _emit_power_of_two(power - half)


def _emit_tanh_float64(x: Value) -> Value:
    power, expm1 = _split_exp_float64(x.builder.minimum(20.0, _emit_abs(x)) * 2.0)
    scale = _emit_power_of_two(power)
    numerator = x.builder.fma(scale, expm1, scale - 1.0)
    return _copy_sign(numerator / (numerator + 2.0), x)


def emit_log(x: Value) -> Value:
    builder = x.builder
    is_subnormal = x < 2.0**-126
    root_half = int(np.float32(math.sqrt(0.5)).view(np.int32))
    bits = builder.select(is_subnormal, x * 2.0**24, x).bitcast(INT32) - root_half
    power = (bits >> 23).to(FLOAT32)
    power = builder.select(is_subnormal, power - 24.0, power)
    offset = ((bits & 0x7FFFFF) + root_half).bitcast(FLOAT32) - 1.0
    # log(1 + u) = 2 atanh(s) with s = u / (2 + u), and 2s = u - s*u.
    s = offset / (offset + 2.0)
    tail = emit_polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9)) * (s * s)
    result = builder.fma(power, _LN2_HIGH, builder.fma(power, _LN2_LOW, builder.fma(s, tail - offset, offset)))
    special_case = builder.select(x.compare("eq", 0), -math.inf, builder.select(x < 0, math.nan, x))
    return builder.select((x > 0) & (x < math.inf), result, special_case)


def _emit_odd_series(x: Value, coefficients: Sequence[float]) -> Value:
    """Compute x + c0 * x**3 + c1 * x**5 + ..."""
    square = x * x
    return x.builder.fma(x * square, emit_polynomial(square, coefficients), x)


def _emit_saturating_function(x: Value, coefficients: Sequence[float], limit: float, offset: float) -> Value:
    """Compute an odd function that approaches 1 as g / (g + offset), and rounds to 1 before `limit`.

    The effect of an error in g shrinks with the distance to 1, so 1 - erf and 1 - tanh stay accurate.
    """
    magnitude = x.builder.minimum(limit, _emit_abs(x))
    growth = magnitude * emit_polynomial(magnitude, coefficients)
    for _ in range(3):  # Squares 1 + g without ever adding the 1.
        growth = x.builder.fma(growth, growth, growth + growth)
    return _copy_sign(growth / (growth + offset), x)


def _emit_log1p(x: Value) -> Value:
    """Compute log(1 + x) for x >= 0. The second term corrects the rounding error of 1 + x."""
    x_plus_one = x + 1.0
    return x.builder.select(x < math.inf, emit_log(x_plus_one) + (x - (x_plus_one - 1.0)) / x_plus_one, x)


def _emit_sinh(x: Value) -> Value:
    magnitude = _emit_abs(x)
    half = emit_exp(magnitude, exponent_offset=-1)
    small = _emit_odd_series(magnitude, _get_taylor_coefficients(range(3, 13, 2)))
    return _copy_sign(x.builder.select(magnitude < 1.0, small, half - 0.25 / half), x)


def _emit_cosh(x: Value) -> Value:
    half = emit_exp(_emit_abs(x), exponent_offset=-1)
    return half + 0.25 / half


def _emit_inverse_hyperbolic(magnitude: Value, log1p_argument: Value) -> Value:
    """Compute log1p(log1p_argument), or log(2 * magnitude) where squaring `magnitude` could overflow."""
    is_large = magnitude > 2.0**28
    result = _emit_log1p(magnitude.builder.select(is_large, magnitude, log1p_argument))
    return magnitude.builder.select(is_large, result + math.log(2), result)


def _emit_asinh(x: Value) -> Value:
    magnitude = _emit_abs(x)
    root = x.builder.call_intrinsic("sqrt", x.builder.fma(x, x, 1.0))
    return _copy_sign(_emit_inverse_hyperbolic(magnitude, magnitude + x * x / (root + 1.0)), x)


def _emit_acosh(x: Value) -> Value:
    x_minus_one = x - 1.0
    result = _emit_inverse_hyperbolic(x, x_minus_one + x.builder.call_intrinsic("sqrt", x_minus_one * (x + 1.0)))
    return x.builder.select(x < 1.0, math.nan, result)


def _emit_atanh(x: Value) -> Value:
    magnitude = _emit_abs(x)
    result = _emit_log1p((magnitude + magnitude) / (1.0 - magnitude)) * 0.5
    return x.builder.select(magnitude > 1.0, math.nan, _copy_sign(result, x))


def _reduce_angle(x: Value) -> tuple[Value, Value, Value]:
    """Return the integer nearest to |x| / (pi/2), and the sine and cosine of the remainder."""
    builder, wide, shift = x.builder, _emit_abs(x).to(FLOAT64), 1.5 * 2**52
    shifted = builder.fma(wide, 2 / math.pi, shift)
    quadrant = shifted - shift
    residual = builder.fma(quadrant, -_HALF_PI_LOW, builder.fma(quadrant, -_HALF_PI_HIGH, wide)).to(FLOAT32)
    sine = _emit_odd_series(residual, _get_taylor_coefficients(range(3, 11, 2), -1))
    cosine = emit_polynomial(residual * residual, _get_taylor_coefficients(range(0, 12, 2), -1))
    return shifted.bitcast(INT64).to(INT32), sine, cosine


def _flip_sign(x: Value, bits: Value) -> Value:
    """Negate the lanes of `x` in which the sign bit of `bits` is set."""
    return (x.bitcast(INT32) ^ (bits & -(2**31))).bitcast(FLOAT32)


def _emit_trigonometric_function(name: str, x: Value) -> Value:
    quadrant, sine, cosine = _reduce_angle(x)
    quadrant += int(name == "cos")
    is_odd = (quadrant & 1) > 0
    result = x.builder.select(is_odd, cosine, sine)
    if name == "tan":
        result /= x.builder.select(is_odd, -sine, cosine)
    else:
        result = _flip_sign(result, quadrant << 30)
    if name != "cos":
        result = _flip_sign(result, x.bitcast(INT32))
    return _patch_with_libm(result, _emit_abs(x) > _MAX_ANGLE, name, x)


def _emit_atan(x: Value) -> Value:
    builder, magnitude = x.builder, _emit_abs(x)
    angle = _emit_odd_series(builder.select(magnitude > 1.0, 1.0 / magnitude, magnitude), _ATAN)
    return _copy_sign(builder.select(magnitude > 1.0, math.pi / 2 - angle, angle), x)


def _emit_reduced_asin(x: Value) -> tuple[Value, Value]:
    """Return whether |x| > 1/2, and acos |x| if so, or else asin |x|."""
    builder, magnitude = x.builder, _emit_abs(x)
    is_large = magnitude > 0.5
    angle = _emit_odd_series(
        builder.select(is_large, builder.call_intrinsic("sqrt", (1.0 - magnitude) * 0.5), magnitude), _ASIN
    )
    return is_large, builder.select(is_large, angle + angle, angle)


def _emit_asin(x: Value) -> Value:
    is_large, angle = _emit_reduced_asin(x)
    return _copy_sign(x.builder.select(is_large, math.pi / 2 - angle, angle), x)


def _emit_acos(x: Value) -> Value:
    is_large, angle = _emit_reduced_asin(x)
    steep = x.builder.select(x < 0.0, math.pi - angle, angle)
    return x.builder.select(is_large, steep, math.pi / 2 - _copy_sign(angle, x))


def _emit_pow(base: Value, exponent: Value) -> Value:
    """Compute in float64, because `exponent` amplifies the logarithm's error."""
    builder, magnitude, shift = base.builder, _emit_abs(base), 1.5 * 2**52
    root_half = int(np.float64(math.sqrt(0.5)).view(np.int64))
    bits = magnitude.to(FLOAT64).bitcast(INT64) - root_half
    near_one = ((bits & (2**52 - 1)) + root_half).bitcast(FLOAT64)
    s = (near_one - 1.0) / (near_one + 1.0)
    series = emit_polynomial(s * s, [2 / math.log(2) / n for n in range(1, 15, 2)])
    log2 = builder.fma(s, series, (bits >> 52).to(INT32).to(FLOAT64))
    is_finite_nonzero = (magnitude > 0.0) & (magnitude < math.inf)
    log2 = builder.select(is_finite_nonzero, log2, builder.select(magnitude <= 0.0, -math.inf, magnitude).to(FLOAT64))

    log2_result = builder.minimum(200.0, builder.maximum(-200.0, log2 * exponent.to(FLOAT64)))
    shifted = log2_result + shift
    fraction = emit_polynomial((log2_result - (shifted - shift)) * math.log(2), _get_taylor_coefficients(range(10)))
    result = (fraction * _emit_power_of_two(shifted.bitcast(INT64))).to(FLOAT32)
    result = builder.select(magnitude.compare("eq", 1) | exponent.compare("eq", 0), 1.0, result)

    def is_integer(number: Value) -> Value:
        return builder.call_intrinsic("floor", number).compare("eq", number)

    is_odd = is_integer(exponent) & ~is_integer(exponent * 0.5)
    result = builder.select(is_odd, _copy_sign(result, base), result)
    return builder.select((base < 0.0) & is_finite_nonzero & ~is_integer(exponent), math.nan, result)


def emit_fmod(a: Value, b: Value) -> Value:
    """Compute C's fmod. For float32 with a quotient below 2**24, float64 arithmetic is exact."""
    if a.dtype != FLOAT32:
        return call_libm("fmod", a, b)
    dividend, divisor = a.to(FLOAT64), b.to(FLOAT64)
    quotient = a.builder.call_intrinsic("trunc", dividend / divisor)
    residual = (dividend - quotient * divisor).to(FLOAT32)
    needs_libm = ~((_emit_abs(quotient) < 2.0**24) & (_emit_abs(b) < math.inf))
    return _patch_with_libm(_copy_sign(residual, a), needs_libm, "fmod", a, b)


def _patch_with_libm(result: Value, needs_libm: Value, name: str, *operands: Value) -> Value:
    """Replace the lanes of `result` in `needs_libm` with the result of the C function `name`."""
    builder, patched = result.builder, result.builder.new_variable(result)
    with builder.emit_if(needs_libm.reduce_or()):
        patched.value = builder.select(needs_libm, call_libm(name, *operands), result)
    return patched.value


def call_libm(name: str, *operands: Value) -> Value:
    builder = operands[0].builder
    first, *_ = values = builder.unify_types(*operands)
    name += "f" * (first.dtype == FLOAT32)
    if first.lanes == 1:
        return Value(builder, builder.call_external(name, first.type, *values), first.dtype)
    buffers = [Pointer(builder, builder.emit_alloca(first.type), first.dtype) for _ in values]
    for buffer, value in zip(buffers, values, strict=True):
        buffer.store(0, value)
    with builder.emit_for(0, first.lanes) as lane:
        items = [buffer[lane] for buffer in buffers]
        buffers[0][lane] = Value(builder, builder.call_external(name, items[0].type, *items), first.dtype)
    return buffers[0].load(0, first.lanes)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": emit_exp,
    "log": emit_log,
    "pow": _emit_pow,
    "erf": lambda x: _emit_saturating_function(x, _ERF, limit=4.2, offset=1.0),
    "tanh": lambda x: _emit_saturating_function(x, _TANH, limit=9.6, offset=2.0),
    **{name: functools.partial(_emit_trigonometric_function, name) for name in ("sin", "cos", "tan")},
    "asin": _emit_asin,
    "acos": _emit_acos,
    "atan": _emit_atan,
    "sinh": _emit_sinh,
    "cosh": _emit_cosh,
    "asinh": _emit_asinh,
    "acosh": _emit_acosh,
    "atanh": _emit_atanh,
}
FLOAT64_FUNCTIONS: dict[str, Callable[..., Value]] = {"exp": _emit_exp_float64, "tanh": _emit_tanh_float64}
