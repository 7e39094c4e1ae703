"""The base class of kernel generators. `runtime/abi.py` defines the calling convention."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from partita.ir.dtypes import FLOAT32, INT64
from partita_compiler.backend.kernel_signature import KernelSignature
from partita_compiler.ir.buffers import Buffer, WeightBuffer
from partita_cpu.codegen.builder import FunctionBuilder, ModuleBuilder, Operand, Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.microkernels import Microkernel
from partita_cpu.runtime import abi


@dataclass(eq=False)
class PrepackedBuffer(Buffer):
    data: np.ndarray


# Takes a weight, a packing key and a function that packs the weight. Returns the cached result.
PrepackFunction = Callable[[WeightBuffer, Hashable, Callable[[], np.ndarray]], PrepackedBuffer]


@dataclass(frozen=True)
class KernelContext:
    """The builder, root scope and parameters of the kernel being generated."""

    builder: FunctionBuilder
    scope: Emitter
    block: Pointer
    task: Value
    scratch: Pointer

    @property
    def thread_count(self) -> Value:
        return self.block[abi.THREADS]

    @property
    def microkernel_table(self) -> Pointer:
        return self.builder.to_pointer(self.block[abi.TILES])

    def declare_tasks(self, task_count: Operand) -> None:
        with self.builder.emit_if(self.task < 0):
            self.builder.emit_return(task_count)

    def split_range(self, count: Operand, part: Value, parts: Operand) -> tuple[Value, Value]:
        """Return the bounds of part number `part` when `count` items are split into `parts` nearly equal parts."""
        return part * count // parts, (part + 1) * count // parts


class Kernel(ABC):
    """A frozen dataclass whose fields determine its code."""

    @property
    def microkernels(self) -> tuple[Microkernel, ...]:
        """The microkernels whose libraries it calls. That of `FLOAT32_MICROKERNEL` is always loaded."""
        return ()

    @property
    def streamed_weights(self) -> Buffer | None:
        """The weights that it reads sequentially, each thread reading one part."""
        return None

    @abstractmethod
    def emit_body(self, context: KernelContext) -> None: ...


def build_kernel_module(kernel: Kernel, signature: KernelSignature, target: Target) -> ModuleBuilder:
    builder = FunctionBuilder(ModuleBuilder(target), abi.ENTRY_POINT, 3)
    block, task, scratch = builder.parameters
    words = builder.to_pointer(block)
    arguments = (words[index] for index in range(abi.FIRST_ARGUMENT, 1 << 30))
    pointers = {buffer: builder.to_pointer(next(arguments), buffer.dtype) for buffer in signature.buffers}
    scope = Emitter(builder, pointers, {symbol: next(arguments) for symbol in signature.sizes})
    kernel.emit_body(KernelContext(builder, scope, words, task, builder.to_pointer(scratch, FLOAT32)))
    builder.emit_return(scope.failed.value.to(INT64))
    return builder.module
