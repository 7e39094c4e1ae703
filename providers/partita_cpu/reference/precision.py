"""Dtype helpers. Kernels widen 16-bit floats to float32, and round the result once."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from partita.ir import dtypes


def widen_array(x: Any) -> Any:
    """Convert a float16 or bfloat16 array to float32; return any other value unchanged."""
    is_16bit = isinstance(x, np.ndarray) and x.dtype in dtypes.FLOATS_16BIT
    return x.astype(dtypes.FLOAT32) if is_16bit else x


def cast_array(result: Any, dtype: np.dtype) -> np.ndarray:
    return np.asarray(result).astype(dtype, copy=False)


def compute_in_float32(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """Wrap a kernel: widen 16-bit float inputs, and cast its single result to the dtype of its first input."""

    @functools.wraps(function)
    def run_kernel(first: np.ndarray, /, *rest: Any, **attributes: Any) -> np.ndarray:
        return cast_array(function(widen_array(first), *map(widen_array, rest), **attributes), first.dtype)

    return run_kernel


def widen_inputs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel: widen 16-bit float inputs, and leave its results unchanged."""
    return lambda *inputs, **attributes: function(*map(widen_array, inputs), **attributes)


def create_zero(dtype: np.dtype) -> np.ndarray:
    return np.array("", object) if dtype == dtypes.STRING else np.zeros((), dtype)


def get_lowest_value(dtype: np.dtype) -> Any:
    """Return the identity value of a max reduction."""
    if dtype == dtypes.BOOL:
        return False
    return np.iinfo(dtype).min if dtype in dtypes.INTEGERS else -np.inf


def get_highest_value(dtype: np.dtype) -> Any:
    """Return the identity value of a min reduction."""
    if dtype == dtypes.BOOL:
        return True
    return np.iinfo(dtype).max if dtype in dtypes.INTEGERS else np.inf
