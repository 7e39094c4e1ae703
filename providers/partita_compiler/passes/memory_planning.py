"""Assign intermediate buffers to slots of one arena, for all input sizes at once.

Buffers with disjoint lifetimes share a slot. The assignment is fixed here. A `Specialization` computes each slot's size
per call, with arithmetic that does not grow with the number of kernels.
"""

from collections.abc import Sequence

from partita.ir.dims import Dim
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.tensors import SizeEstimator

ALIGNMENT = 256


class MemoryPlan:
    alignment = ALIGNMENT

    def __init__(self, uses: Sequence[Sequence[Buffer]], estimate_size: SizeEstimator) -> None:
        """`uses` lists the buffers that each kernel accesses, in execution order."""
        temporaries = [[buffer for buffer in buffers if type(buffer) is Buffer] for buffers in uses]
        last_use = {buffer: index for index, buffers in enumerate(temporaries) for buffer in buffers}
        self.slot_indices: dict[Buffer, int] = {}
        self.slot_sizes: list[dict[Dim, None]] = []  # The distinct byte sizes of each slot's buffers.
        capacities: list[int] = []  # Estimated, in bytes.
        free: list[int] = []
        for index, buffers in enumerate(temporaries):
            for buffer in buffers:
                if buffer in self.slot_indices:
                    continue
                size = buffer.size * buffer.dtype.itemsize
                required = estimate_size(size)
                if not free:
                    free.append(len(capacities))
                    capacities.append(0)
                    self.slot_sizes.append({})
                # Best fit. Ties go to the slot freed last, which may still be in cache.
                slot = min(reversed(free), key=lambda s: (capacities[s] < required, abs(capacities[s] - required)))
                free.remove(slot)
                self.slot_indices[buffer] = slot
                self.slot_sizes[slot][size] = None
                capacities[slot] = max(capacities[slot], required)
            free += [self.slot_indices[buffer] for buffer in buffers if last_use[buffer] == index]

    @property
    def slot_count(self) -> int:
        return len(self.slot_sizes)
