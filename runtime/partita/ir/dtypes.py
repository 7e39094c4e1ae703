"""ONNX element types as NumPy dtypes, and their names."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
STRING = np.dtype(object)  # Elements are `str`.

FLOATS_16BIT = (FLOAT16, BFLOAT16)
FLOATS = (FLOAT32, FLOAT64, *FLOATS_16BIT)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))


# `TensorProto.DataType` in numeric order, and the NumPy names that differ from ONNX's.
_ONNX_NAMES = """undefined float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64 complex64
    complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2
    int2 float6e2m3 float6e3m2""".split()  # noqa: SIM905
_NUMPY_NAMES = {
    "float": "float32", "string": "object", "float8e4m3fn": "float8_e4m3fn", "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2", "float8e5m2fnuz": "float8_e5m2fnuz", "float4e2m1": "float4_e2m1fn",
    "float8e8m0": "float8_e8m0fnu", "float6e2m3": "float6_e2m3fn", "float6e3m2": "float6_e3m2fn",
}  # fmt: skip
_DTYPES = {code: np.dtype(_NUMPY_NAMES.get(name, name)) for code, name in enumerate(_ONNX_NAMES) if code}
_ELEMENT_TYPES = {dtype: code for code, dtype in _DTYPES.items()}


@cache
def from_onnx(element_type: int | str) -> np.dtype:
    """Return the dtype for a `TensorProto.DataType` number, or for its name as Cast before opset 6 takes it."""
    for code, dtype in _DTYPES.items():
        if code == element_type or _ONNX_NAMES[code] == str(element_type).lower():
            return dtype
    raise ValueError(f"{element_type} is not an ONNX element type")


@cache
def to_onnx(dtype: np.dtype) -> int:
    if (code := _ELEMENT_TYPES.get(STRING if np.issubdtype(dtype, np.str_) else dtype)) is None:
        raise ValueError(f"dtype {dtype} has no ONNX element type")
    return code


def get_onnx_name(element_type: int) -> str:
    """Return the lowercase name of a `TensorProto.DataType`, as type strings spell it."""
    if element_type not in range(len(_ONNX_NAMES)):
        raise ValueError(f"{element_type} is not an ONNX element type")
    return _ONNX_NAMES[element_type]


def get_name(dtype: np.dtype | None) -> str:
    if dtype is None:
        return "?"
    return "string" if dtype == STRING else dtype.name


def format_type(proto: Any) -> str:
    """Format a `TypeProto` as onnxruntime does, such as `seq(tensor(float))`."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({get_onnx_name(proto.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({get_onnx_name(proto.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({format_type(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({format_type(proto.optional_type.elem_type)})"
        case "map_type":
            key, value = proto.map_type.key_type, proto.map_type.value_type
            return f"map({get_onnx_name(key)},{format_type(value)})"
    return "unknown"
