"""The argument list and the code cache key of a kernel."""

import dataclasses
from functools import cache
from typing import Any

import numpy as np

from partita.ir import dims, dtypes
from partita.ir.dims import Expr, Quotient, Symbol
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import OriginIds, get_field_values
from partita_compiler.ir.scalars import IndirectIndex, Scalar

_get_dtype_name = cache(dtypes.get_name)  # NumPy recomputes the name on each access.
_IDENTITY_TYPES = Scalar, Buffer, dims.Atom


class KernelSignature:
    """A kernel's parameters, and a `text` that is equal for kernels that can share their code."""

    def __init__(self, kernel: Any) -> None:
        self.buffers: list[Buffer] = []
        self.sizes: list[Symbol] = []
        self._ids: dict[Any, int] = {}
        self.text = self._serialize_item(kernel)

    def _serialize_item(self, item: Any) -> str:
        item_type = type(item)
        if item_type is int or item_type is str or item is None:
            return repr(item)
        if item_type is Expr:
            terms = item.sort_terms()
            return "+".join(["*".join([str(n), *map(self._serialize_item, atoms)]) for atoms, n in terms])
        if isinstance(item, (tuple, list)):
            return f"({','.join(map(self._serialize_item, item))})"
        if isinstance(item, _IDENTITY_TYPES):
            if item in self._ids:
                return f"#{self._ids[item]}"
            self._ids[item] = len(self._ids)
        if isinstance(item, Buffer):
            self.buffers.append(item)
            return f"buffer:{_get_dtype_name(item.dtype)}"
        if item_type is IndirectIndex:
            return f"indirect{self._serialize_item((item.value, item.size))}"
        if item_type is Quotient:
            return f"quotient{self._serialize_item((item.numerator, item.denominator))}"
        if isinstance(item, Symbol):
            if item.extent is None:
                self.sizes.append(item)
            return f"symbol{self._serialize_item((item.low, item.extent))}"
        if isinstance(item, np.dtype):
            return item.char + str(item.itemsize)
        if dataclasses.is_dataclass(item_type):
            parts = [self._serialize_item(part) for part in get_field_values(item) if type(part) is not OriginIds]
            return f"{item_type.__name__}({','.join(parts)})"
        return repr(item)
