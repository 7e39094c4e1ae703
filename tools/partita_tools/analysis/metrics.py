"""The error between two runtimes' outputs."""

import math
from typing import Any

import numpy as np


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Return |actual - expected| / |expected|, maximized over the tensors in them.

    The error is infinite if they differ in shape, in strings, or in their non-finite elements.
    """
    if isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return math.inf
        actual, expected = np.array([actual[key] for key in expected]), np.array(list(expected.values()))
    if isinstance(expected, list):
        has_same_length = len(actual) == len(expected)
        return max(map(compute_relative_error, actual, expected), default=0.0) if has_same_length else math.inf
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape or expected.dtype.kind in "OSU":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    distance = np.linalg.norm(actual[is_finite] - expected[is_finite])
    return float(distance / (np.linalg.norm(expected[is_finite]) or 1))
