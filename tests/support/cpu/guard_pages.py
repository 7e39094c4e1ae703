"""Run generated code with every buffer next to a guard page, so that an out-of-bounds access crashes.

Buffers get no padding. The kernels are unchanged; only the addresses of buffers differ.
"""

import contextlib
import ctypes
import dataclasses
import functools
import math
import mmap
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from partita.provider import decline_fast_call
from partita_compiler.backend.specialization import KernelCheckError
from partita_compiler.passes.memory_planning import MemoryPlan
from partita_cpu.backend import compilation
from partita_cpu.codegen import driver, jit
from partita_cpu.runtime import abi
from partita_cpu.runtime.linker import link_program
from partita_cpu.runtime.thread_pool import get_thread_pool, leak_reference

HAS_GUARDS = sys.platform != "win32"

_GUARD_BYTES = 1 << 18  # Wide enough to catch an access that is off by a whole row.
_POISON_BYTE = 0xFF  # A NaN in every float type, which exposes reads of uninitialized memory.
_BYTE = np.dtype(np.uint8)


@functools.cache
def _get_mprotect() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("mprotect", ctypes.CDLL(None))
    )


def _protect_pages(pages: np.ndarray) -> None:
    assert _get_mprotect()(pages.ctypes.data, pages.size, 0) == 0


def _allocate_guarded(shape: Sequence[int], dtype: np.dtype, at_start: bool = False) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    capacity = size + -size % mmap.PAGESIZE
    pages = mmap.mmap(-1, capacity + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE)
    mapping = np.frombuffer(pages, _BYTE)
    mapping[_GUARD_BYTES:-_GUARD_BYTES] = _POISON_BYTE
    _protect_pages(mapping[:_GUARD_BYTES])
    _protect_pages(mapping[-_GUARD_BYTES:])
    return np.ndarray(shape, dtype, pages, _GUARD_BYTES if at_start else _GUARD_BYTES + capacity - size)


def copy_with_guards(array: np.ndarray, at_start: bool = False) -> np.ndarray:
    """Return a copy with a guard page directly after its end, or before its start."""
    if not HAS_GUARDS:
        return array
    copy = _allocate_guarded(array.shape, array.dtype, at_start)
    copy[...] = array
    return copy


@contextlib.contextmanager
def use_guard_pages(at_start: bool = False) -> Iterator[None]:
    """Guard the buffers of programs compiled in the block, for their lifetime: after the end, or `at_start`."""
    if not HAS_GUARDS:
        yield
        return
    create_program = functools.partial(_GuardedProgram, at_start=at_start)
    with mock.patch.object(compilation, "CpuProgram", create_program):
        yield


class _PlanWithoutSharing(MemoryPlan):
    """Gives each buffer its own slot, of exactly its size."""

    alignment = 1

    def __init__(self, uses, estimate) -> None:
        super().__init__([list(dict.fromkeys(b for step in uses for b in step))], estimate)


class _GuardedProgram(compilation.CpuProgram):
    def __init__(self, program, target, weight_cache, executor, at_start: bool) -> None:
        self._target, self._at_start = target, at_start
        with mock.patch.multiple(compilation, MemoryPlan=_PlanWithoutSharing, link_program=self._link_guarded):
            super().__init__(program, target, weight_cache, executor)
        _guard_workers()

    def _link_guarded(self, data, runtime):
        weights = tuple(copy_with_guards(weight, self._at_start) for weight in data.weights)
        return link_program(dataclasses.replace(data, weights=weights), runtime)

    def create_fast_path(self, sizes, inputs, shape_input_indices):
        return decline_fast_call

    def bind_sizes(self, sizes):
        allocate = functools.partial(_allocate_guarded, at_start=self._at_start)
        lengths = np.diff([*sizes.offsets, sizes.arena_bytes]).tolist()
        run, zeros = _load_guarded_driver(self._target), _get_guarded_zeros(self._at_start)

        def execute_program(inputs):
            workspace = _get_guarded_workspace(self.data.arena_offset, threading.get_ident())
            workspace[: abi.SCRATCH_BYTES] = _POISON_BYTE
            arena = workspace.ctypes.data + self.data.arena_offset
            slots = [allocate([length], _BYTE) for length in lengths]
            offsets = [slot.ctypes.data - arena for slot in slots]
            descriptor = self._executor.build_descriptor(self._linked, sizes._replace(offsets=offsets))
            descriptor[abi.CALL_ZEROS] = zeros.ctypes.data
            results = [allocate(*output) for output in sizes.outputs]
            arrays = (*(copy_with_guards(x, self._at_start) for x in inputs), *results)
            if run(descriptor.tobytes(), arrays, workspace.ctypes.data):
                raise KernelCheckError
            return [result.copy() for result in results]

        return execute_program


@functools.cache
def _get_guarded_zeros(at_start: bool) -> np.ndarray:
    return copy_with_guards(np.zeros(abi.ZERO_COUNT, np.float32), at_start)


@functools.lru_cache(16)
def _get_guarded_workspace(size: int, _thread: int) -> np.ndarray:
    """Allocate the calling thread's scratch, a guard, and then the argument block and the frame."""
    workspace = _allocate_guarded([size + _GUARD_BYTES], _BYTE, at_start=True)
    _protect_pages(workspace[abi.SCRATCH_BYTES :][:_GUARD_BYTES])
    return workspace


@functools.cache
def _load_guarded_driver(target) -> Callable[..., int]:
    """Load a driver whose workspace layout matches `_get_guarded_workspace`."""
    with (
        mock.patch.object(abi, "SCRATCH_BYTES", abi.SCRATCH_BYTES + _GUARD_BYTES),
        mock.patch.object(abi, "FRAME_START", abi.FRAME_START + _GUARD_BYTES),
    ):
        description = f"driver {abi.PYTHON_ABI} with a guard of {_GUARD_BYTES}"
        library = jit.load_library(description, target, lambda: driver.build_driver_module(target))
    leak_reference(library)
    return abi.RUN_TYPE(library.find_address("run"))


def _guard_workers() -> None:
    pool = get_thread_pool()
    for worker_index in range(1, pool._thread_count):
        index = abi.FIRST_WORKER_STATE + worker_index * abi.WORKER_STATE_WORDS + abi.WORKER_SCRATCH
        pool._words[index] = _get_worker_scratch(worker_index).ctypes.data


@functools.cache
def _get_worker_scratch(worker_index: int) -> np.ndarray:
    scratch = _allocate_guarded([abi.SCRATCH_BYTES], _BYTE)
    leak_reference(scratch)
    return scratch
