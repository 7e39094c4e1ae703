"""Flat memory buffers that kernels read and write."""

from dataclasses import dataclass

import numpy as np

from partita.ir.dims import Dim, Shape


@dataclass(eq=False)
class Buffer:
    """An instance of exactly this class is an intermediate, which the memory plan assigns to an arena slot."""

    dtype: np.dtype
    size: Dim  # In elements.


@dataclass(eq=False)
class InputBuffer(Buffer):
    input_index: int


@dataclass(eq=False)
class OutputBuffer(Buffer):
    shape: Shape


@dataclass(eq=False)
class WeightBuffer(Buffer):
    array: np.ndarray  # The model's own array. Its identity is the key under which specializations share packed copies.
    order: tuple[int, ...]

    def to_flat_array(self) -> np.ndarray:
        return np.ascontiguousarray(self.array.transpose(self.order)).reshape(-1)
