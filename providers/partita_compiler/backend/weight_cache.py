"""Weights in the layout that kernels read, packed once and shared by all specializations."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from partita.execution.paging import release_pages
from partita.ir import dims
from partita.ir.dims import Symbol
from partita.utils.interning import InternTable
from partita_compiler.ir import kernel_ops
from partita_compiler.ir.buffers import WeightBuffer
from partita_compiler.ir.scalars import Read, Scalar


@dataclass(eq=False)
class PrepackedWeight:
    source: np.ndarray  # Referenced to prevent reuse of its id.
    data: Any


class WeightCache:
    """An entry lives as long as some specialization references it."""

    def __init__(self) -> None:
        self._entries = InternTable()

    def get_or_pack(self, buffer: WeightBuffer, packing_key: Hashable, pack: Callable[[], Any]) -> PrepackedWeight:
        def pack_weight() -> PrepackedWeight:
            entry = PrepackedWeight(buffer.array, pack())
            release_pages(buffer.array)
            return entry

        return self._entries.get_or_create((id(buffer.array), buffer.order, packing_key), pack_weight)


@dataclass(frozen=True)
class WeightView:
    """A strided view of a weight, as indexed by some loops."""

    buffer: WeightBuffer
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # Offset, shape and strides, in elements.

    @classmethod
    def from_read(cls, value: Scalar, axes: Sequence[Symbol]) -> "WeightView | None":
        if not (isinstance(value, Read) and isinstance(value.buffer, WeightBuffer)):
            return None
        if not kernel_ops.is_strided(value, axes):
            return None
        offset: Any = dims.substitute_symbols(value.address, dict.fromkeys(axes, 0))
        shape: Any = tuple(axis.extent for axis in axes)
        strides: Any = tuple(dims.get_coefficient(value.address, axis) for axis in axes)
        is_fixed = all(isinstance(number, int) for number in (offset, *shape, *strides))
        return cls(value.buffer, (offset, shape, strides)) if is_fixed else None

    def to_array(self) -> np.ndarray:
        flat, (offset, shape, strides) = self.buffer.to_flat_array(), self.layout
        byte_strides = [stride * flat.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(flat[offset:], shape, byte_strides)
