"""A compiled program as relocatable data: no addresses, no closures and no compiler objects.

Together with its `Specialization`, which holds the guards and the arithmetic for sizes and arena offsets, it is all
that `link_program` and an `Executor` need.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class ObjectFile(NamedTuple):
    key: str  # A digest of all that `code` depends on, including the target processor.
    code: bytes


class KernelCall(NamedTuple):
    kernel_name: str
    object_index: int
    arguments: tuple[int, ...]  # Each is a weight's index, or the complement of an index in the frame.
    next_weight: int | None  # The index of the first weight that a later call streams, for prefetching.


@dataclass(frozen=True, eq=False, repr=False)
class ProgramData:
    objects: tuple[ObjectFile, ...]
    microkernels: dict[int, dict[int, str]]  # By object index: the symbol for each index of the microkernel table.
    weights: tuple[np.ndarray, ...]  # Contiguous, in the layout that kernels read.
    calls: tuple[KernelCall, ...]
    # The sections of the frame, in order: addresses of arena slots, sizes, addresses of inputs and of outputs.
    slot_count: int
    size_count: int
    input_count: int
    output_count: int
    arena_offset: int  # In bytes from the start of the workspace.

    def __str__(self) -> str:
        counts = self.slot_count, self.size_count, self.input_count, self.output_count
        sections = zip(("slot", "size", "input", "output"), counts, strict=True)
        frame = [f"{section}{index}" for section, count in sections for index in range(count)]
        lines = [f"object{index}: {key[:12]}, {len(code)} bytes" for index, (key, code) in enumerate(self.objects)]
        lines += [f"object{index} exports {len(names)} microkernels" for index, names in self.microkernels.items()]
        lines += [f"weight{index}: {weight.dtype}{list(weight.shape)}" for index, weight in enumerate(self.weights)]
        for call in self.calls:
            arguments = ", ".join(frame[~word] if word < 0 else f"weight{word}" for word in call.arguments)
            prefetch = "" if call.next_weight is None else f" prefetch weight{call.next_weight}"
            lines.append(f"call {call.kernel_name} in object{call.object_index} ({arguments}){prefetch}")
        return "\n".join(lines)
