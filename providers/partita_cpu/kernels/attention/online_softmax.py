"""Online softmax, which processes scores one block at a time.

Each query keeps an approximate running maximum of its scores, and sums of weights relative to that.
"""

import math

import numpy as np

from partita.ir.dtypes import FLOAT32, INT32
from partita_cpu.codegen.builder import Value
from partita_cpu.codegen.transcendental import emit_polynomial

INITIAL_MAX = float(np.finfo(np.float32).min)  # Finite, so that a score of -inf has weight 0, not NaN.
_UNDERFLOW_GAP = 69.0  # Weights below 1e-30 are flushed to 0, which avoids slow subnormals.
_RESCALE_THRESHOLD = 4.0  # A score may exceed the running maximum by this much, which avoids most rescaling.
# A score this far below another is guaranteed a weight of 0.
NEGLIGIBLE_GAP = _UNDERFLOW_GAP + _RESCALE_THRESHOLD + 1

# The minimax polynomial of 2**r for |r| <= 1/2, lowest power first.
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151286, 0.00132647271)


def update_running_max(running_max: Value, block_max: Value) -> Value:
    return running_max.builder.select(block_max > running_max + _RESCALE_THRESHOLD, block_max, running_max)


def emit_weight(score: Value, running_max: Value) -> Value:
    """Compute exp(score - running_max) with fewer instructions than a general exp, as it dominates the cost."""
    builder, gap = score.builder, score - running_max
    shift = 1.5 * 2**23 + 127  # Adding this leaves a biased exponent in the low bits.
    shifted = builder.fma(gap, math.log2(math.e), shift)
    fraction = builder.fma(gap, math.log2(math.e), shift - shifted)
    near_one = emit_polynomial(fraction, _EXP2)
    power = (shifted.bitcast(INT32) << 23).bitcast(FLOAT32)
    return builder.select(gap < -_UNDERFLOW_GAP, 0.0, near_one * power)


def normalize_output(result: Value, inverse_sum: Value, zeroes_nan: bool) -> Value:
    if not zeroes_nan:
        return result * inverse_sum
    # A fully masked row has weights of 0, so its sums are 0, or NaN where a value is not finite.
    builder, is_masked = result.builder, inverse_sum.compare("eq", math.inf)
    return builder.select(inverse_sum > 0.0, result * builder.select(is_masked, 1.0, inverse_sum), 0.0)
