"""Static information about a value: dtype, shape and known elements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from partita.ir import dtypes
from partita.ir.containers import SparseValue
from partita.ir.dims import Dim, Expr, Shape, Symbol, Undecided, multiply_dims

# Integer tensors up to this many elements are evaluated symbolically, because they may be shapes.
MAX_SYMBOLIC_ELEMENTS = 64


@dataclass(frozen=True, slots=True, eq=False)
class ValueInfo:
    """A dtype, shape and value; each is None where unknown."""

    dtype: np.dtype | None = None  # The element type, also for a sequence or an optional.
    shape: Shape | None = None
    known_value: np.ndarray | None = None  # A constant, or an object array of `Dim`.
    is_tensor: bool = True  # True only for a dense tensor.
    is_sparse: bool = False  # If True, a constant's `known_value` is a `SparseTensor`.

    @staticmethod
    def from_array(array: Any) -> ValueInfo:
        if isinstance(array, SparseValue):
            return ValueInfo(array.dtype, array.shape, cast(Any, array), is_tensor=False, is_sparse=True)
        return ValueInfo(array.dtype, array.shape, array)

    @staticmethod
    def from_dims(dims: Any, dtype: np.dtype = dtypes.INT64) -> ValueInfo:
        """Describe a small tensor of `Dim` elements, as a constant if none is symbolic."""
        array = np.array(dims, object)
        if not any(isinstance(dim, Expr) for dim in array.flat):
            array = array.astype(dtypes.INT64).astype(dtype)
        array.flags.writeable = False  # Constants are read-only, so that no result aliases one.
        return ValueInfo(dtype, array.shape, array)

    @property
    def constant(self) -> np.ndarray | None:
        is_constant = self.known_value is not None and self.known_value.dtype == self.dtype
        return self.known_value if is_constant else None

    @property
    def sparse_constant(self) -> Any:
        return self.known_value if self.is_sparse else None

    @property
    def dims(self) -> Shape:
        """The shape. Raises `Undecided` if it is unknown."""
        if self.shape is None:
            raise Undecided
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_small(self) -> bool:
        if self.shape is None or not all(isinstance(dim, int) for dim in self.shape):
            return False
        return multiply_dims(self.shape) <= MAX_SYMBOLIC_ELEMENTS

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{','.join(map(str, self.shape))}]"
        name = dtypes.get_name(self.dtype)
        if self.is_sparse:
            return f"sparse {name}{shape}"
        return name + shape if self.is_tensor else f"container of {name}"


def make_read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def widen_info(info: ValueInfo) -> ValueInfo:
    """Promote a float16 or bfloat16 `info` to float32, dropping `known_value`. Return any other unchanged."""
    if info.dtype not in dtypes.FLOATS_16BIT:
        return info
    return ValueInfo(dtypes.FLOAT32, info.shape, None, info.is_tensor, info.is_sparse)


def get_elements(operand: Any) -> list[Any]:
    """Return the elements of an operand that is an attribute or an input, depending on the opset.

    `operand` is a tuple, an array or a `ValueInfo`, so that shape rules, lowerings and kernels share this function.
    """
    if operand is None:
        return []
    if not isinstance(operand, ValueInfo):
        return np.asarray(operand).ravel().tolist()
    if operand.known_value is not None:
        return operand.known_value.ravel().tolist()
    if operand.is_small and operand.dtype in dtypes.INTEGERS:
        return [Symbol(low=None).dim for _ in np.ndindex(*map(int, operand.dims))]
    raise Undecided


def get_scalar(operand: Any) -> Dim:
    values = get_elements(operand)
    if len(values) != 1:
        raise ValueError(f"a scalar operand has {len(values)} elements; expected one value")
    return values[0]
