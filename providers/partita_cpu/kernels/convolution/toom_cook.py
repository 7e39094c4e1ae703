"""The one-dimensional transforms of Winograd convolution.

Computing consecutive outputs of a filter is the transpose of a polynomial multiplication. With the polynomials
evaluated at enough points, that takes one multiplication per point.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from partita_cpu.codegen.builder import Value

# The interpolation points by count, which includes infinity. They are evenly spaced in angle to keep rounding errors
# small, and have few significant bits to make the coefficients exact. Opposite points are adjacent and share sums.
_POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
    10: (0, 0.375, -0.375, 0.75, -0.75, 1.25, -1.25, 2.5, -2.5),
}
POINT_COUNTS = tuple(_POINTS)


class Transform(NamedTuple):
    """F(outputs, taps). With one output it is the direct dot product."""

    output_count: int
    tap_count: int

    @property
    def point_count(self) -> int:
        return self.output_count + self.tap_count - 1

    def compute_filter_matrix(self) -> np.ndarray:
        """Return the filter transform, of shape [point, tap]."""
        if self.output_count == 1:
            return np.eye(self.tap_count)
        finite = _POINTS[self.point_count]
        scales = [math.prod(p - other for other in finite if other != p) for p in finite]
        return self._compute_vandermonde(self.tap_count) / np.array([*scales, 1])[:, None]

    def transform_inputs(self, values: Sequence[Value]) -> list[Value]:
        """Map consecutive inputs to the values at the interpolation points."""
        if self.output_count == 1:
            return list(values)
        results = []
        for row in self._get_input_rows():
            # Opposite points have the same even and odd parts up to sign, so LLVM computes each part once.
            parts = [_emit_monic_sum(row[i::2], values[i::2]) for i in (0, 1) if row[i::2].any()]
            results.append(_emit_weighted_sum(parts))
        return results

    def transform_outputs(self, values: Sequence[Value]) -> list[Value]:
        """Map the products at the interpolation points to the outputs."""
        if self.output_count == 1:
            return [_emit_weighted_sum([(1, value) for value in values])]
        finite, results = _POINTS[self.point_count], []
        for power, row in enumerate(self._compute_vandermonde(self.output_count).T):
            terms = list(zip(row, values, strict=True))
            for index in reversed([i for i, point in enumerate(finite) if point < 0]):
                a, b = values[index - 1 : index + 1]
                terms[index - 1 : index + 1] = [(row[index - 1], a - b if power % 2 else a + b)]
            results.append(_emit_weighted_sum(terms))
        return results

    def get_error_gains(self) -> np.ndarray:
        """Return, by output and point, the squared factor of the input and output transforms."""
        if self.output_count == 1:
            return np.ones((1, self.tap_count))
        return self._compute_vandermonde(self.output_count).T ** 2 * [row @ row for row in self._get_input_rows()]

    def _get_input_rows(self) -> list[np.ndarray]:
        """Return the input transform's coefficients for each point."""
        finite = _POINTS[self.point_count]
        return [np.poly([x for x in finite if x != point])[::-1] for point in (*finite, math.inf)]

    def _compute_vandermonde(self, count: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial of `count` coefficients at each point."""
        finite = np.vander(np.array(_POINTS[self.point_count], float), count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])


def _emit_monic_sum(weights: np.ndarray, values: Sequence[Value]) -> tuple[float, Value]:
    """Factor a weighted sum into a scalar and a sum whose last weight is 1."""
    factor = weights[weights != 0][-1]
    return factor, _emit_weighted_sum(list(zip(weights / factor, values, strict=False)))


def _emit_weighted_sum(terms: Sequence[tuple[float, Value]]) -> Value:
    (weight, result), *rest = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    result = result if weight == 1 else result * weight
    for weight, value in rest:
        if abs(weight) == 1:
            result = result + value if weight > 0 else result - value
        else:
            result = value.builder.fma(value, weight, result)
    return result
