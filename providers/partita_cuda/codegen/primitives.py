"""C++ expressions for types, literals, casts and the primitive scalar functions. prelude.cu has their helpers."""

import numpy as np

from partita.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS_16BIT

_INTEGER_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}
_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "lt": "<", "le": "<="},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
}
_C_LIBRARY_NAMES = {"abs": "fabs", "round": "rint", "rem": "fmod"}


def get_c_type(dtype: np.dtype) -> str:
    """Return the C++ type. 16-bit floats are only copied and converted, so they are represented as integers."""
    if dtype in (BOOL, FLOAT32, FLOAT64):
        return {BOOL: "bool", FLOAT32: "float", FLOAT64: "double"}[dtype]
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGER_TYPES[dtype.itemsize]}"


def get_storage_type(dtype: np.dtype) -> str:
    return "unsigned char" if dtype == BOOL else get_c_type(dtype)


def format_literal(bits: bytes, dtype: np.dtype) -> str:
    number = int.from_bytes(bits, "little")
    if dtype == FLOAT32:
        return f"__uint_as_float({number:#x}u)"
    if dtype == FLOAT64:
        return f"__longlong_as_double({number:#x}ull)"
    return f"({get_c_type(dtype)}){number:#x}ull"


def format_cast(x: str, source: np.dtype, target: np.dtype) -> str:
    if source in FLOATS_16BIT:
        return format_cast(f"from_{source.name}({x})", FLOAT32, target)
    if (source, target) == (FLOAT64, FLOAT16):
        return f"to_float16(round_to_odd({x}))"
    if target in FLOATS_16BIT:
        return f"to_{target.name}((float){x})"
    if source.kind == "f" and target.kind in "iu" and target != np.uint64:
        x = f"(i64){x}"  # So that a value out of range wraps, as in NumPy, and does not saturate.
    return f"({get_c_type(target)}){x}"


def format_call(function: str, operands: list[str], dtype: np.dtype) -> str:
    """Format a call of a primitive `function`, whose last operand has `dtype`."""
    a, b, c_type = operands[0], operands[-1], get_c_type(dtype)
    is_float = dtype.kind == "f"
    unsigned_type = "u64" if dtype.itemsize == 8 else "unsigned"  # Signed overflow is undefined.
    match function:
        case "select":
            return f"{a} ? {operands[1]} : {b}"
        case "after":
            return b
        case "max" | "min":
            return f"propagating_{function}<{c_type}>({a}, {b})"
        case "not":
            return f"!{a}" if dtype == BOOL else f"~{a}"
        case "neg":
            return f"-{a}" if is_float else f"0 - ({unsigned_type}){a}"
        case "add" | "sub" | "mul" | "shl" if not is_float:
            return f"({unsigned_type}){a} {_OPERATORS[function]} ({unsigned_type}){b}"
        case "div" | "rem" | "mod" if not is_float:
            return f"int_{function}<{c_type}>({a}, {b})"
        case "abs" if not is_float:
            return f"{a} > 0 ? ({unsigned_type}){a} : 0 - ({unsigned_type}){a}"
        case "floor" | "ceil" | "round" if not is_float:
            return a
        case _ if function in _OPERATORS:
            return f"{a} {_OPERATORS[function]} {b}"
    name = _C_LIBRARY_NAMES.get(function, function) + "f" * (dtype == FLOAT32)
    return f"{name}({', '.join(operands)})"
