"""Load a program's object files, and resolve its indices to addresses in this process."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from partita.ir.dtypes import FLOAT32, INT64
from partita.utils.properties import cached_property
from partita_cpu.runtime import abi
from partita_cpu.runtime.fast_path import create_method_definition
from partita_cpu.runtime.program import ObjectFile, ProgramData
from partita_cpu.runtime.thread_pool import leak_reference


class Library(Protocol):
    """A loaded object file. Its code stays mapped while it is referenced."""

    def find_address(self, name: str) -> int: ...

    def find_addresses(self, names: Collection[str]) -> list[int]: ...


class Runtime:
    """The code and constants that all programs for one target share. It is never freed.

    The loader and the object files are parameters, so that running a program does not depend on the code generator.
    """

    def __init__(
        self, load_object: Callable[[ObjectFile], Library], driver: ObjectFile, get_fast_path: Callable[[], ObjectFile]
    ) -> None:
        self.load_object, self._get_fast_path = load_object, get_fast_path
        self.resident_libraries = {library := load_object(driver)}
        self.run_address, self.worker_main = library.find_addresses(["run", "worker_main"])
        self.run = abi.RUN_TYPE(self.run_address)
        self.zeros = np.zeros(abi.ZERO_COUNT, FLOAT32)
        leak_reference(self)

    @cached_property
    def fast_path_definition(self) -> int:
        """Loaded on first use, because the first call of a model does not need it."""
        self.resident_libraries.add(library := self.load_object(self._get_fast_path()))
        return create_method_definition(library.find_address("fast_path"))


@dataclass(frozen=True, eq=False)
class LinkedProgram:
    """Owns everything that its tables point to."""

    data: ProgramData
    libraries: list[Library]
    entries: np.ndarray  # Per call: the kernel's address, a word count, and the block's words from NEXT_WEIGHTS on.
    call_table: np.ndarray  # The address of each entry.
    microkernel_table: np.ndarray


def link_program(data: ProgramData, runtime: Runtime) -> LinkedProgram:
    libraries = list(map(runtime.load_object, data.objects))
    microkernel_table = np.zeros(max(map(max, data.microkernels.values()), default=0) + 1, INT64)
    for object_index, symbols in data.microkernels.items():
        runtime.resident_libraries.add(libraries[object_index])  # Most later programs need it too.
        microkernel_table[list(symbols)] = libraries[object_index].find_addresses(symbols.values())

    addresses = [weight.ctypes.data for weight in data.weights]
    words: list[int] = []
    offsets = []
    for _, object_index, arguments, next_weight in data.calls:
        offsets.append(8 * len(words))
        words += libraries[object_index].find_address(abi.ENTRY_POINT), 2 + len(arguments)
        words += (0, 0) if next_weight is None else (addresses[next_weight], data.weights[next_weight].nbytes)
        words += (word if word < 0 else addresses[word] for word in arguments)
    entries = np.array(words, INT64)
    return LinkedProgram(data, libraries, entries, np.array(offsets, INT64) + entries.ctypes.data, microkernel_table)
