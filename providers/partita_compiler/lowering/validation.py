"""Checks of operands: shapes at compile time, and values when the kernel runs.

After a failed check, the reference runs the region to raise the error that the user sees.
"""

from collections.abc import Sequence

from partita.ir import dtypes
from partita.ir.dims import Dim, guard_equal
from partita_compiler.ir import scalars
from partita_compiler.ir.scalars import IndirectIndex, Scalar
from partita_compiler.ir.tensors import Indices, Tensor


def check_index(value: Scalar, size: Dim) -> Dim:
    """Convert `value` to an index. A literal is bounds-checked now, any other value when the kernel runs."""
    if size == 0:
        raise ValueError("the indexed axis has size 0; expected at least 1")
    if isinstance(value, scalars.Literal):
        if not -size <= value.value < size:
            raise ValueError(f"index is {value.value}; expected a value in [{-size}, {size})")
        return value.value + size if value.value < 0 else value.value
    return IndirectIndex(scalars.make_cast(value, dtypes.INT64), size).dim


def load_with_bounds_check(x: Tensor, indices: Indices) -> Scalar:
    """Load `x[indices]`, retaining the bounds check of any index that the element does not depend on."""
    value = x[indices]
    for index in indices:
        if any(indirect_index not in value.symbols for indirect_index in scalars.find_indirect_indices(index)):
            value = scalars.Apply("after", (scalars.Index(index), value), value.dtype)
    return value


def require_conditions(conditions: Sequence[Scalar], value: Scalar) -> Scalar:
    """Return `value` with a kernel check that fails, like an out-of-range index, unless all `conditions` hold."""
    for condition in conditions:
        check = IndirectIndex(scalars.make_cast(scalars.apply_function("not", condition), dtypes.INT64), 1)
        value = scalars.Apply("after", (scalars.Index(check.dim), value), value.dtype)
    return value


def check_length(value: Scalar, max_length: Dim) -> Scalar:
    """Return `value` with a kernel check that it is in [0, max_length]. Unlike an index, it cannot be negative."""
    length = scalars.make_cast(value, dtypes.INT64)
    out_of_range = scalars.Index(max_length + 1)
    return scalars.Index(IndirectIndex(scalars.make_select(length < 0, out_of_range, length), max_length + 1).dim)


def check_shape(name: str, x: Tensor | None, *shape: Dim) -> None:
    """Raise ValueError unless `x` is omitted or has `shape`."""
    if x is not None and (x.rank != len(shape) or not all(map(guard_equal, x.shape, shape))):
        raise ValueError(f"{name} has shape {list(x.shape)}; expected {list(shape)}")
