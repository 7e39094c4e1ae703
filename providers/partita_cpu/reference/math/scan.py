"""Cumulative operators along one axis."""

from collections.abc import Callable
from typing import Any

import numpy as np

from partita.ir.value_info import get_scalar
from partita.operators.geometry import shape_ops
from partita_cpu.reference.precision import compute_in_float32
from partita_cpu.reference.registry import register_kernel


def _create_scan(combine: np.ufunc) -> Callable[..., np.ndarray]:
    @compute_in_float32
    def run_kernel(x: np.ndarray, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> np.ndarray:
        axis = shape_ops.normalize_axis(get_scalar(axis), x.ndim)
        step = -1 if reverse else 1
        terms = np.moveaxis(x, axis, -1)[..., ::step]
        if exclusive:
            terms = np.roll(terms, 1, -1)
            terms[..., :1] = combine.identity
        return np.moveaxis(combine.accumulate(terms, -1, x.dtype)[..., ::step], -1, axis)

    return run_kernel


register_kernel("CumSum", since=11)(_create_scan(np.add))
register_kernel("CumProd", since=26)(_create_scan(np.multiply))


@register_kernel("LogCumSumExp", since=29)
@compute_in_float32
def log_cum_sum_exp(x: np.ndarray, *, axis: int) -> np.ndarray:
    return np.logaddexp.accumulate(x, shape_ops.normalize_axis(axis, x.ndim))
