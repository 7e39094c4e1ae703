"""The compiled tier, which compiles regions to native code with LLVM."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Node
from partita.provider import Executable, OpSupport, Region
from partita.utils.locks import defer_fork
from partita.utils.properties import cached_property
from partita.utils.signals import call_uninterrupted, reraise_signal_exception
from partita_compiler.backend.compiled_region import CompiledProgram
from partita_compiler.backend.provider import CompilingProvider
from partita_compiler.backend.specialization import CallSizes
from partita_compiler.backend.weight_cache import WeightCache
from partita_compiler.ir import scalars, templates, tensors
from partita_compiler.ir.kernel_ops import Program
from partita_compiler.passes import mixed_precision
from partita_compiler.passes.bufferization import build_program
from partita_cpu import options
from partita_cpu.standalone.base import Standalone
from partita_cpu.standalone.non_max_suppression import NonMaxSuppression
from partita_cpu.standalone.sparse_matmul import SparseMatmul

_WINOGRAD_CHANNELS = range(32, 129)
_PREPACKING_OPERATORS = frozenset({"MatMul", "Gemm", "MatMulInteger"})  # These prepack input 1.
_STANDALONE_OPERATORS: dict[tuple[str, str], type[Standalone]] = {
    (cls.support.domain, cls.support.op_type): cls for cls in (NonMaxSuppression, SparseMatmul)
}


class CompiledTier(CompilingProvider):
    name = options.NAME
    tier = "compiled"
    rank = 90
    extra_primitives = (
        tensors.NBitsWeight,
        tensors.TreeEnsemble,
        templates.PairwiseCoupling,
        templates.TopK,
        templates.Recurrence,
        templates.WhileLoop,
        templates.Scatter,
    )
    option_defaults = options.OPTION_DEFAULTS

    def absence(self) -> str | None:
        return _get_self_check_error() if self.options["compile"] else None

    def refusal(self, node: Node) -> str | None:
        if not self.options["compile"]:
            return "the option 'compile' is off"
        if operator_class := _find_standalone(node):
            return operator_class.get_refusal(node)
        if node.subgraphs and (inner_node := next(filter(_find_standalone, node.walk_nodes()), None)):
            return f"'{inner_node.path}' in its body needs a separate region"
        uses_float16 = any(v and v.dtype == dtypes.FLOAT16 for v in (*node.inputs, *node.outputs))
        if uses_float16 and not self._converts_float16:
            return "this processor has no float16 conversion"
        return super().refusal(node)

    @property
    def int8_operand_dtype(self) -> np.dtype | None:
        return self._target.int8_operand_dtype

    def supported_ops(self) -> Iterator[OpSupport]:
        yield from super().supported_ops()
        yield from (operator_class.support for operator_class in _STANDALONE_OPERATORS.values())

    def needs_own_region(self, node: Node) -> bool:
        return _find_standalone(node) is not None

    def prepare_region(self, region: Region) -> AbstractContextManager[None]:
        with defer_fork():
            from partita_cpu.runtime.slabs import prefault_weight_memory

        if self._executor.thread_count < 2:
            return super().prepare_region(region)
        right_operands = {v for node in region.nodes if node.operator in _PREPACKING_OPERATORS for v in node.reads[1:2]}
        weights = [value.constant for value in right_operands if value.constant is not None]
        # float32 weights may be packed losslessly as 16-bit floats.
        return prefault_weight_memory(weight.size * min(weight.itemsize, 2) for weight in weights)

    def run_passes(self, outputs: Sequence[tensors.Tensor]) -> None:
        if self.settings.precision == "bfloat16" and self._target.multiplies_bfloat16:
            copies = mixed_precision.downcast_matmul_operands(outputs, dtypes.BFLOAT16, _benefits_from_bfloat16)
            mixed_precision.reuse_downcast_images(outputs, copies)
            mixed_precision.allow_bfloat16_attention(outputs)
        mixed_precision.fuse_weight_upcasts(outputs)

    def compile(self, region: Region) -> Executable:
        if operator_class := _find_standalone(region.nodes[0]):
            return operator_class(region, self._target, self._executor.thread_count).run_node
        executable = super().compile(region)
        if profiler := self.settings.profiler:
            with defer_fork():
                from partita_cpu.backend.profiling import add_profiling

            return add_profiling(executable, self, profiler)
        return executable

    def compile_program(self, program: Program) -> CompiledProgram:
        with defer_fork():
            from partita_cpu.backend.compilation import CpuProgram

        return CpuProgram(program, self._target, self._weight_cache, self._executor)

    @cached_property
    def _target(self) -> Any:
        with defer_fork():
            from partita_cpu.codegen.target import get_host_target

        return get_host_target(self.options["lanes"])

    @cached_property
    def _converts_float16(self) -> bool:
        return bool(self.absence()) or self._target.converts_float16

    @cached_property
    def _weight_cache(self) -> WeightCache:
        return WeightCache()

    @cached_property
    def _executor(self) -> Any:
        with defer_fork():
            from partita_cpu.backend.compilation import get_runtime
            from partita_cpu.runtime.executor import Executor
            from partita_cpu.runtime.thread_pool import count_usable_processors

        return Executor(get_runtime(self._target), self.settings.threads or count_usable_processors())


def _find_standalone(node: Node) -> type[Standalone] | None:
    operator_class = _STANDALONE_OPERATORS.get((node.domain, node.op_type))
    return operator_class if operator_class and node.opset >= operator_class.support.opsets[0] else None


def _benefits_from_bfloat16(matmul: tensors.Contraction) -> bool:
    """Return whether `matmul` has a weight operand and an even K, for which bfloat16 doubles the speed."""
    length = matmul.reduction_axes[-1].extent
    if matmul.nbits_weight or not (isinstance(length, int) and length % 2 == 0):
        return False
    # For filters that fit in cache, float32 Winograd convolution is faster still.
    windows = matmul.convolution.windows if matmul.convolution else []
    if len(windows) == 2 and all(w.stride == 1 and w.kernel_size == 3 for w in windows):
        _, groups, filters, *_ = tensors.get_extents(matmul.axes)
        if groups == 1 and length in _WINOGRAD_CHANNELS and filters in _WINOGRAD_CHANNELS:
            return False
    if weight := tensors.match_upcast_weight(matmul.right):
        return scalars.strip_upcast(weight).dtype == dtypes.BFLOAT16
    return tensors.is_weight(matmul.right)


@cache
def _get_self_check_error() -> str | None:
    with defer_fork():
        return call_uninterrupted(_run_self_check)


def _run_self_check() -> str | None:
    """Compile and run a small expression. Return a description of the failure, or None."""
    x = np.arange(5, dtype=dtypes.FLOAT32)
    tensor = tensors.Tensor(x.dtype, x.shape, tensors.Input(0))
    result = tensors.compute_tensor(x.shape, lambda i: scalars.apply_function("sqrt", tensor[i] * tensor[i]) + 1)
    try:
        if sys.implementation.name != "cpython" or sys.maxsize < 2**32:
            return f"it needs 64-bit CPython, not {sys.implementation.name} with sys.maxsize {sys.maxsize}"
        with defer_fork():
            from partita_cpu.backend.compilation import CpuProgram, get_runtime
            from partita_cpu.codegen.target import get_host_target
            from partita_cpu.runtime.executor import Executor
            from partita_cpu.runtime.fast_path import can_read_array_data

        if not can_read_array_data():
            return "the memory layout of tuples or NumPy arrays in this Python is not supported"
        target = get_host_target()
        program = CpuProgram(build_program([result], 1, int), target, WeightCache(), Executor(get_runtime(target), 1))
        [actual] = program.bind_sizes(CallSizes([], [], 0, [(x.shape, x.dtype)]))([x])
    except Exception as error:
        reraise_signal_exception(error)
        return f"LLVM does not work here ({error!r}); try reinstalling llvmlite"
    return None if np.array_equal(actual, x + 1) else f"the self-check returned {actual}; expected {x + 1}"
