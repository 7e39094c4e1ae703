"""Compare a Core ML result with the reference result, within a tolerance that depends on the precision."""

import numpy as np

# Relative tolerance, by `uses_float16`. The absolute tolerance is this times the tensor's typical magnitude.
_TOLERANCES = {False: 1e-3, True: 5e-2}
_MIN_MAGNITUDE = 1e-2  # Results near 0 often come from cancellation of much larger terms.


def describe_mismatch(actual: np.ndarray, expected: np.ndarray, uses_float16: bool) -> str | None:
    tolerance = _TOLERANCES[uses_float16]
    if expected.dtype.kind == "f":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.abs(expected[np.isfinite(expected)])
        # Use the median, because a mask's huge values would inflate a maximum and hide every error.
        typical_magnitude = max(float(np.median(finite)) if finite.size else 0, _MIN_MAGNITUDE)
        is_mismatch = ~np.isclose(actual, expected, tolerance, tolerance * typical_magnitude, equal_nan=True)
        allowed_count = 0.0
    else:
        is_mismatch = actual != expected
        allowed_count = tolerance * expected.size if uses_float16 else 0  # Rounding can change near ties.
    if (count := np.count_nonzero(is_mismatch)) <= allowed_count:
        return None
    first = np.argmax(is_mismatch)
    example = f"{actual.flat[first]} where the CPU has {expected.flat[first]}"
    return f"{count} of {expected.size} elements differ, such as {example}"
