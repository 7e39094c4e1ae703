"""The table of prepacked weights that one program refers to by index."""

from collections.abc import Callable, Hashable

import numpy as np

from partita_compiler.backend.weight_cache import PrepackedWeight, WeightCache
from partita_compiler.ir.buffers import WeightBuffer
from partita_cpu.kernels.base import PrepackedBuffer


class WeightTable:
    def __init__(self, cache: WeightCache) -> None:
        self._cache = cache
        self._cache_entries: list[PrepackedWeight] = []  # The cache references them weakly.
        self._indices: dict[int, int] = {}  # By the array's id.
        self.arrays: list[np.ndarray] = []

    def prepack_weight(self, weight: WeightBuffer, key: Hashable, pack: Callable[[], np.ndarray]) -> PrepackedBuffer:
        self._cache_entries.append(entry := self._cache.get_or_pack(weight, key, pack))
        return PrepackedBuffer(entry.data.dtype, entry.data.size, entry.data)

    def assign_index(self, buffer: WeightBuffer | PrepackedBuffer) -> int:
        """Return the index of the buffer's data in `arrays`. A weight that no kernel has packed is flattened."""
        if isinstance(buffer, WeightBuffer):
            buffer = self.prepack_weight(buffer, None, buffer.to_flat_array)
        if id(buffer.data) not in self._indices:
            self._indices[id(buffer.data)] = len(self.arrays)
            self.arrays.append(buffer.data)
        return self._indices[id(buffer.data)]
