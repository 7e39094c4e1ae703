"""Bind a linked program to the sizes of a call, and run it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.execution import cancellation
from partita.ir.dtypes import INT64
from partita.provider import Executable, FastCall, decline_fast_call
from partita.utils.signals import reraise_signal_exception
from partita_compiler.backend.specialization import CallSizes, KernelCheckError
from partita_cpu.runtime import abi
from partita_cpu.runtime.fast_path import FastPathFactory, supports_call
from partita_cpu.runtime.linker import LinkedProgram, Runtime
from partita_cpu.runtime.memory import Workspace
from partita_cpu.runtime.thread_pool import MAX_THREADS, get_thread_pool


class Executor:
    """The thread count and the workspaces that the programs of one session share."""

    def __init__(self, runtime: Runtime, thread_count: int) -> None:
        self.runtime, self.thread_count = runtime, min(thread_count, MAX_THREADS)
        self._fast_paths = FastPathFactory(runtime.run_address)
        self._idle_workspaces: list[Workspace] = []
        get_thread_pool().start_workers(self.thread_count, runtime.worker_main)

    def build_descriptor(self, program: LinkedProgram, sizes: CallSizes) -> np.ndarray:
        data = program.data
        header = {
            abi.CALL_TABLE: program.call_table.ctypes.data,
            abi.CALL_COUNT: len(data.calls),
            abi.THREAD_COUNT: self.thread_count,
            abi.CALL_POOL: get_thread_pool().address,
            abi.CALL_TILES: program.microkernel_table.ctypes.data,
            abi.CALL_ZEROS: self.runtime.zeros.ctypes.data,
            abi.SLOT_COUNT: data.slot_count,
            abi.SIZE_COUNT: data.size_count,
            abi.ARRAY_COUNT: data.input_count + data.output_count,
        }
        offsets = [data.arena_offset + offset for offset in sizes.offsets]
        return np.array([*map(header.get, range(abi.HEADER_WORDS)), *offsets, *sizes.symbols], INT64)

    def create_fast_path(
        self, program: LinkedProgram, sizes: CallSizes, inputs: Sequence[Any], shape_input_indices: Sequence[int]
    ) -> FastCall:
        if not supports_call(program.data.arena_offset + sizes.arena_bytes, len(inputs) + len(sizes.outputs)):
            return decline_fast_call
        definition, descriptor = self.runtime.fast_path_definition, self.build_descriptor(program, sizes)
        return self._fast_paths.create_call(definition, descriptor, inputs, shape_input_indices, sizes.outputs, program)

    def bind_sizes(self, program: LinkedProgram, sizes: CallSizes) -> Executable:
        descriptor, run = self.build_descriptor(program, sizes).tobytes(), self.runtime.run
        outputs, idle_workspaces, fast_paths = sizes.outputs, self._idle_workspaces, self._fast_paths
        required_bytes = program.data.arena_offset + sizes.arena_bytes
        contiguous, empty = np.ascontiguousarray, np.empty

        def execute_program(inputs: Sequence[Any], _keepalive: LinkedProgram = program) -> Sequence[Any]:
            results = [empty(shape, dtype) for shape, dtype in outputs]
            try:
                workspace = idle_workspaces.pop()
            except IndexError as error:
                reraise_signal_exception(error)
                workspace = Workspace(required_bytes)
            if workspace.shrink_threshold or required_bytes > workspace.capacity_bytes:
                workspace = workspace.fit_to_size(required_bytes)
                # Fast calls bypass this code, so they would not count towards shrinking a large workspace.
                fast_paths.set_paused(workspace.shrink_threshold > 0)
            try:
                failed = run(descriptor, (*map(contiguous, inputs), *results), workspace.address)
            except SystemError as error:  # ctypes wraps an exception that a signal handler raised in native code.
                reraise_signal_exception(error)
                raise error.__cause__ or error from None
            idle_workspaces.append(workspace)
            if failed:
                cancellation.raise_if_cancelled()
                raise KernelCheckError
            return results

        return execute_program
