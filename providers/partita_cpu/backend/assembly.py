"""Compile selected kernels to object files, and assemble them into a `ProgramData`."""

from collections.abc import Sequence
from functools import cache, partial

from partita_compiler.backend.frame import FrameLayout
from partita_compiler.backend.kernel_signature import KernelSignature
from partita_compiler.ir.buffers import WeightBuffer
from partita_compiler.ir.kernel_ops import Program
from partita_compiler.passes.memory_planning import ALIGNMENT
from partita_cpu.backend.prepacking import WeightTable
from partita_cpu.codegen import jit
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, PrepackedBuffer, build_kernel_module
from partita_cpu.kernels.microkernels import FLOAT32_MICROKERNEL, Microkernel, library
from partita_cpu.runtime import abi
from partita_cpu.runtime.program import KernelCall, ObjectFile, ProgramData

_WEIGHT_TYPES = WeightBuffer, PrepackedBuffer
_MAX_ARGUMENTS = abi.BLOCK_BYTES // 8 - abi.FIRST_ARGUMENT


def assemble_program(
    program: Program,
    kernels: Sequence[tuple[Kernel, KernelSignature]],
    frame: FrameLayout,
    weights: WeightTable,
    target: Target,
) -> ProgramData:
    microkernels = dict.fromkeys([FLOAT32_MICROKERNEL, *(m for kernel, _ in kernels for m in kernel.microkernels)])
    objects = [_compile_microkernel(microkernel, target) for microkernel in microkernels]
    object_indices: dict[str, int] = {}  # By signature, so that equal kernels share an object file.
    calls, next_weights = [], _find_next_weights([kernel for kernel, _ in kernels], weights)
    for (kernel, signature), next_weight in zip(kernels, next_weights, strict=True):
        arguments = [
            weights.assign_index(buffer) if isinstance(buffer, _WEIGHT_TYPES) else frame.encode_argument(buffer)
            for buffer in signature.buffers
        ]
        arguments += map(frame.encode_argument, signature.sizes)
        name = type(kernel).__name__
        if len(arguments) > _MAX_ARGUMENTS:
            raise OverflowError(f"{name} has {len(arguments)} arguments; expected at most {_MAX_ARGUMENTS}")
        if signature.text not in object_indices:
            object_indices[signature.text] = len(objects)
            build_module = partial(build_kernel_module, kernel, signature, target)
            objects.append(jit.get_object_file(signature.text, target, build_module))
        calls.append(KernelCall(name, object_indices[signature.text], tuple(arguments), next_weight))
    size_count, input_count, output_count = len(frame.symbol_indices), program.input_count, len(program.outputs)
    return ProgramData(
        objects=tuple(objects),
        microkernels={index: library.get_function_names(target, item) for index, item in enumerate(microkernels)},
        weights=tuple(weights.arrays),
        calls=tuple(calls),
        slot_count=frame.word_count - size_count - input_count - output_count,
        size_count=size_count,
        input_count=input_count,
        output_count=output_count,
        arena_offset=abi.FRAME_START + -(-8 * frame.word_count // ALIGNMENT) * ALIGNMENT,
    )


@cache
def _compile_microkernel(microkernel: Microkernel, target: Target) -> ObjectFile:
    return jit.get_object_file(microkernel.name, target, partial(library.build_library, target, microkernel))


def _find_next_weights(kernels: Sequence[Kernel], weights: WeightTable) -> list[int | None]:
    """Return, for each kernel, the index of the first weight that a later kernel streams."""
    indices: list[int | None] = [None]
    for kernel in reversed(kernels):
        streamed = kernel.streamed_weights
        indices.append(weights.assign_index(streamed) if isinstance(streamed, PrepackedBuffer) else indices[-1])
    return indices[-2::-1]
