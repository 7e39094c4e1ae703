"""The tensor types of an ML Program, and conversion to and from ONNX's.

A program supports floats, int32 and, for intermediate values only, bool. Its tensors have rank 1 to 5.
"""

from collections.abc import Sequence

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim
from partita.ir.value_info import ValueInfo

FLOATS = (dtypes.FLOAT32, dtypes.FLOAT16)
INTEGERS = (dtypes.INT32, dtypes.INT64)
NUMERIC_DTYPES = (*FLOATS, *INTEGERS)
ALL_DTYPES = (*NUMERIC_DTYPES, dtypes.BOOL)

MAX_RANK = 5
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def get_program_shape(shape: Sequence[Dim]) -> tuple[int, ...]:
    """Return `shape` as integers. The program represents a scalar as a one-element vector."""
    return tuple(map(int, shape)) or (1,)


def get_feature_dtype(info: ValueInfo) -> np.dtype:
    """Return the dtype of a program input or output."""
    return dtypes.FLOAT32 if info.dtype in FLOATS else dtypes.INT32


def get_tensor_refusal(name: str, info: ValueInfo) -> str | None:
    """Return the reason why a program cannot represent the value, or None if `info` shows none."""
    if not info.is_tensor:
        return f"'{name}' is not a tensor"
    if info.dtype is None:
        return f"the dtype of '{name}' is unknown"
    if info.dtype not in ALL_DTYPES:
        return f"Core ML has no {dtypes.get_name(info.dtype)}"
    if info.shape is not None and info.rank > MAX_RANK:
        return f"'{name}' has rank {info.rank}, and Core ML allows {MAX_RANK}"
    constant = info.constant if info.dtype == dtypes.INT64 else None
    if constant is not None and ((constant < INT32_MIN) | (constant > INT32_MAX)).any():
        return f"'{name}' does not fit in int32, and Core ML has no int64"
    return None


def convert_output(feature: np.ndarray, info: ValueInfo) -> np.ndarray:
    """Copy a program output to a new array with the ONNX dtype and shape."""
    with np.errstate(over="ignore"):
        return np.array(feature, info.dtype, order="C").reshape(tuple(map(int, info.dims)))
