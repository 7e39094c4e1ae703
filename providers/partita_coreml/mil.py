"""A wrapper around MIL's builder, through which op builders add operations.

It does not import coremltools, so that builders can be listed and queried without it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from partita.ir import dtypes
from partita.ir.dims import Dim
from partita.operators.geometry import shape_ops
from partita.provider import Declined
from partita_coreml import tensor_types

Var: TypeAlias = Any  # A MIL variable. It has a `shape`, a `rank`, and a `val` if it is constant.

_TYPE_NAMES = {dtypes.FLOAT32: "fp32", dtypes.FLOAT16: "fp16", dtypes.INT32: "int32", dtypes.BOOL: "bool"}


def _is_constant_two(operand: Var | float) -> bool:
    value = getattr(operand, "val", operand)
    return value is not None and bool(np.all(value == 2))


class Mil:
    """`mil.add(x, 1)` adds the MIL operation of that name. `x` and `y` can be passed by position.

    A positional Python number is converted to the dtype of the other operand. A float keyword argument or an array is
    converted to its storage dtype.
    """

    def __init__(self, builder: Any, to_numpy_type: Callable[[Any], Any], float_type: np.dtype) -> None:
        self._builder, self._numpy_type, self._float_type = builder, to_numpy_type, float_type
        self._name_counter = itertools.count()

    def __getattr__(self, op_type: str) -> Callable[..., Var]:
        return functools.partial(self._add_operation, op_type)

    def _add_operation(self, op_type: str, *operands: Any, **keywords: Any) -> Var:
        keywords.update(zip("xy", self._match_operand_types(operands), strict=False))
        for key, item in keywords.items():
            if isinstance(item, float | np.ndarray):
                keywords[key] = self._convert_constant(np.asarray(item))
        # Feature names never contain a double underscore, so these names cannot collide with them.
        keywords.setdefault("name", f"{op_type}__{next(self._name_counter)}")
        result = getattr(self._builder, op_type)(**keywords)
        if not isinstance(result, list | tuple) and result.rank > tensor_types.MAX_RANK:
            raise Declined(f"an intermediate value has rank {result.rank}, and Core ML allows {tensor_types.MAX_RANK}")
        return result

    def _match_operand_types(self, operands: Sequence[Any]) -> list[Any]:
        variable = next((item for item in operands if hasattr(item, "sym_type")), None)
        return [
            np.asarray(item, float if self.is_float(variable) else int) if isinstance(item, int | float) else item
            for item in operands
        ]

    def _convert_constant(self, array: np.ndarray) -> Any:
        dtype = self.get_storage_dtype(array.dtype)
        if dtype == dtypes.FLOAT16:
            # Clamp finite values: masks are multiplied by float32's minimum, and 0 * inf is NaN.
            limit = float(np.finfo(dtype).max)
            array = np.where(np.isfinite(array), np.clip(array, -limit, limit), array)
        return np.asarray(array, dtype, order="C")[()]

    def get_storage_dtype(self, dtype: np.dtype) -> np.dtype:
        """Return the dtype in which the program stores values of the ONNX `dtype`."""
        return {"f": self._float_type, "b": dtypes.BOOL}.get(dtype.kind, dtypes.INT32)

    def get_dtype(self, x: Var) -> np.dtype:
        return np.dtype(self._numpy_type(x.dtype))

    def is_float(self, x: Var) -> bool:
        return self.get_dtype(x).kind == "f"

    def add_constant(self, array: np.ndarray) -> Var:
        return self._add_operation("const", val=np.atleast_1d(array))

    def cast(self, x: Var, dtype: np.dtype) -> Var:
        if self.get_dtype(x) == dtype:
            return x
        if dtype == dtypes.BOOL:
            return self.not_equal(x, 0)
        return self._add_operation("cast", x, dtype=_TYPE_NAMES[dtype])

    def cast_to_numeric(self, x: Var) -> Var:
        """Cast bool to int32, because many MIL operations do not support bool."""
        return self.cast(x, dtypes.INT32) if self.get_dtype(x) == dtypes.BOOL else x

    def select(self, condition: Var, a: Any, b: Any) -> Var:
        """Broadcast explicitly, because MIL infers the result's shape from `a` and `b` only."""
        condition, a, b = (
            self.add_constant(item) if isinstance(item, np.ndarray) else item
            for item in (condition, *self._match_operand_types([a, b]))
        )
        branch_shape = shape_ops.broadcast_shapes(a.shape, b.shape)
        shape = tensor_types.get_program_shape(shape_ops.broadcast_shapes(condition.shape, branch_shape))
        a = a if branch_shape == shape else self.broadcast(a, shape)
        return self._add_operation("select", cond=self.broadcast(condition, shape), a=a, b=b)

    def reshape(self, x: Var, shape: Sequence[Dim]) -> Var:
        sizes = tensor_types.get_program_shape(shape)
        return x if tuple(x.shape) == sizes else self._add_operation("reshape", x, shape=sizes)

    def transpose(self, x: Var, order: Sequence[int]) -> Var:
        return x if list(order) == sorted(order) else self._add_operation("transpose", x, perm=list(order))

    def broadcast(self, x: Var, shape: Sequence[int]) -> Var:
        target = tuple(map(int, shape_ops.broadcast_shapes(tuple(x.shape), tuple(shape))))
        x = self.reshape(x, (1,) * (len(target) - x.rank) + tuple(x.shape))
        repeats = [target_size // size for target_size, size in zip(target, x.shape, strict=True)]
        return x if max(repeats) == 1 else self.tile(x, reps=repeats)

    def slice_by_sizes(self, x: Var, starts: Sequence[int], sizes: Sequence[int]) -> Var:
        if tuple(sizes) == tuple(x.shape):
            return x
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        return self.slice_by_index(x, begin=list(starts), end=ends)

    def pad(self, x: Var, widths: Sequence[tuple[Dim, Dim]], value: float = 0.0) -> Var:
        """Pad the last axes of a float tensor. A negative width crops."""
        pairs = [(0, 0)] * (x.rank - len(widths)) + [(int(a), int(b)) for a, b in widths]
        added = [max(width, 0) for pair in pairs for width in pair]
        sizes = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
        if any(added):
            x = self._add_operation("pad", x, pad=added, mode="constant", constant_val=float(value))
        return self.slice_by_sizes(x, [max(-begin, 0) for begin, _ in pairs], sizes)

    def power(self, x: Var, exponent: Any) -> Var:
        """Compute x ** exponent without emitting a `pow` that has a constant operand of 2.

        coremltools replaces sqrt(pow(x, 2)) by x, and Core ML evaluates pow(2, x) as pow(x, 2).
        """
        if _is_constant_two(exponent):
            return self.broadcast(self.mul(x, x), getattr(exponent, "shape", ()))
        if _is_constant_two(x) and not isinstance(exponent, int | float):
            return self.broadcast(self.exp(self.mul(exponent, math.log(2))), x.shape)
        return self.pow(x, exponent)

    def log(self, x: Var) -> Var:
        return self._add_operation("log", x, epsilon=0.0)  # The default epsilon is nonzero.

    def reshape_per_channel(self, values: Var, rank: int) -> Var:
        """Reshape a vector to broadcast along axis 1."""
        return self.reshape(values, (*values.shape, *[1] * (rank - 2)))
