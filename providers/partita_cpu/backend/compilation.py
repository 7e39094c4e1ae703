"""The CPU's `CompiledProgram`: select kernels, plan memory, assemble, link, and pass calls to the executor."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from partita.provider import Executable, FastCall
from partita.utils.signals import call_uninterrupted
from partita_compiler.backend.compiled_region import CompiledProgram
from partita_compiler.backend.frame import FrameLayout
from partita_compiler.backend.kernel_signature import KernelSignature
from partita_compiler.backend.specialization import CallSizes
from partita_compiler.backend.weight_cache import WeightCache
from partita_compiler.ir.kernel_ops import Program
from partita_compiler.passes.concat_elimination import eliminate_concats
from partita_compiler.passes.memory_planning import MemoryPlan
from partita_cpu.backend.assembly import assemble_program
from partita_cpu.backend.kernel_selection import select_program_kernels
from partita_cpu.backend.prepacking import WeightTable
from partita_cpu.backend.profiling import DebugInfo
from partita_cpu.codegen import jit
from partita_cpu.codegen.driver import build_driver_module
from partita_cpu.codegen.fast_path import build_fast_path_module
from partita_cpu.codegen.target import Target
from partita_cpu.runtime import abi
from partita_cpu.runtime.executor import Executor
from partita_cpu.runtime.linker import Runtime, link_program
from partita_cpu.runtime.program import ObjectFile


def get_driver_object(target: Target) -> ObjectFile:
    return jit.get_object_file(f"driver {abi.PYTHON_ABI}", target, partial(build_driver_module, target))


def get_fast_path_object(target: Target) -> ObjectFile:
    return jit.get_object_file(f"fast path {abi.PYTHON_ABI}", target, partial(build_fast_path_module, target))


@cache
def get_runtime(target: Target) -> Runtime:
    return Runtime(jit.load_object, get_driver_object(target), partial(get_fast_path_object, target))


class CpuProgram(CompiledProgram):
    def __init__(self, program: Program, target: Target, weight_cache: WeightCache, executor: Executor) -> None:
        self._executor, self._weights = executor, WeightTable(weight_cache)
        program = replace(program, ops=eliminate_concats(program.ops))
        groups = list(select_program_kernels(program.ops, target, self._weights.prepack_weight, program.estimate_size))
        kernels = [(kernel, KernelSignature(kernel)) for _, group in groups for kernel in group]
        self.memory_plan = MemoryPlan([signature.buffers for _, signature in kernels], program.estimate_size)
        self.symbols = list(dict.fromkeys(size for _, signature in kernels for size in signature.sizes))
        frame = FrameLayout(program, self.memory_plan, self.symbols)
        self.data = assemble_program(program, kernels, frame, self._weights, target)
        # One helper thread then serves all of the loader's calls into LLVM.
        self._linked = call_uninterrupted(partial(link_program, self.data, executor.runtime))
        self._debug_info = DebugInfo(program.provenance, groups, self._linked.call_table.tolist(), frame.symbol_indices)

    def bind_sizes(self, sizes: CallSizes) -> Executable:
        return self._executor.bind_sizes(self._linked, sizes)

    def create_fast_path(self, sizes: CallSizes, inputs: Sequence[Any], shape_input_indices: Sequence[int]) -> FastCall:
        return self._executor.create_fast_path(self._linked, sizes, inputs, shape_input_indices)
