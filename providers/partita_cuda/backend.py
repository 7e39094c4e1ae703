"""Compile a program for the GPU, and run it: by direct launches the first time, then as a CUDA graph."""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.dtypes import FLOAT32, INT64
from partita.provider import Executable
from partita.utils.locks import create_lock
from partita.utils.signals import reraise_signal_exception
from partita_compiler.backend.compiled_region import CompiledProgram
from partita_compiler.backend.frame import FrameLayout
from partita_compiler.backend.kernel_signature import KernelSignature
from partita_compiler.backend.specialization import CallSizes, KernelCheckError
from partita_compiler.backend.weight_cache import WeightCache
from partita_compiler.ir.buffers import Buffer, WeightBuffer
from partita_compiler.ir.kernel_ops import AttentionOp, KernelOp, LoopNest, MatmulOp, Program
from partita_compiler.passes.memory_planning import MemoryPlan
from partita_cuda.codegen.writer import DimEvaluator, generate_source
from partita_cuda.device import create_out_of_memory_error
from partita_cuda.gemm_operation import GemmOperation, GemmResources
from partita_cuda.gpu import Gpu, StreamTask, round_up_size
from partita_cuda.kernels.gemm import MAX_SPLIT_K_BLOCKS, WORKSPACE_BYTES
from partita_cuda.kernels.loop_nest import LoopNestKernel
from partita_cuda.operations import AttentionOperation, KernelOperation, LibraryCall, Operation

GRAPHS_PER_REGION = 16
_MAX_LIBRARY_CHOICES = 4096


@dataclass(eq=False)
class _ResidentBuffer(Buffer):
    """Device memory with a fixed address for the lifetime of the program."""

    address: int


@dataclass(eq=False)
class _LaunchGraph:
    """The launches for one shape bucket, and the memory that they address."""

    arena: Any
    slot_sizes: Sequence[int]
    slot_addresses: list[int]
    frame: Any
    launches: list[StreamTask]
    replay: StreamTask | None = None
    has_run: bool = False

    def launch_all(self) -> None:
        for launch_kernels in self.launches:
            launch_kernels()


class Backend:
    """The state shared by the regions of one session. `lock` serializes their runs."""

    def __init__(self, gpu: Gpu, allows_tf32: bool) -> None:
        self.gpu, self.allows_tf32 = gpu, allows_tf32
        self.lock = create_lock()
        self.weights = WeightCache()
        self.sources: dict[str, str] = {}  # Keyed by kernel signature.
        self.programs: weakref.WeakSet[CudaProgram] = weakref.WeakSet()
        self.error_flag = gpu.allocate_flag()
        self.workspace = gpu.allocate_memory(WORKSPACE_BYTES)
        gpu.copy_to_device(self.workspace.ptr, np.zeros(MAX_SPLIT_K_BLOCKS, np.int32))

    def upload_array(self, array: np.ndarray) -> Any:
        memory = self.gpu.allocate_memory(array.nbytes)
        self.gpu.copy_to_device(memory.ptr, array)
        return memory

    def release_graphs(self) -> None:
        for program in list(self.programs):
            program.release_graphs()


class CudaProgram(CompiledProgram):
    """The header of its frame is the address of the error flag."""

    max_elements = 2**31 - 2**28  # Kernels index with 32 bits, and a loop counter may exceed its bound.

    def __init__(self, program: Program, backend: Backend) -> None:
        self._backend = backend
        self._keepalive_references: list[Any] = []  # The weights that launches point to.
        workspace = _ResidentBuffer(FLOAT32, WORKSPACE_BYTES // 4, backend.workspace.ptr)
        resources = GemmResources(backend.gpu, backend.allows_tf32, workspace, self._prepack_weight)
        self._operations = [_create_operation(op, resources) for op in program.ops]
        kernels = [kernel for operation in self._operations for kernel in operation.kernels]
        signatures = {id(kernel): KernelSignature(kernel) for kernel in kernels}
        uses = [
            list(dict.fromkeys([*op.buffers, *(b for k in op.kernels for b in signatures[id(k)].buffers)]))
            for op in self._operations
        ]
        self.memory_plan = MemoryPlan(uses, program.estimate_size)
        sizes = [size for signature in signatures.values() for size in signature.sizes]
        sizes += [size for operation in self._operations for size in operation.library_sizes]
        self.symbols = list(dict.fromkeys(sizes))
        self.element_counts = list({buffer.size for buffers in uses for buffer in buffers})

        frame = FrameLayout(program, self.memory_plan, self.symbols, header_size=1)
        self._frame_size = frame.word_count

        def encode_argument(argument: Buffer | Symbol) -> int:
            if isinstance(argument, WeightBuffer):
                argument = self._prepack_weight(argument, None, argument.to_flat_array)
            return argument.address if isinstance(argument, _ResidentBuffer) else frame.encode_argument(argument)

        arguments: dict[Any, None] = dict.fromkeys(itertools.chain(self.symbols, *uses))
        self._argument_words = {argument: encode_argument(argument) for argument in arguments}

        for kernel in kernels:
            if (signature := signatures[id(kernel)]).text not in backend.sources:
                backend.sources[signature.text] = generate_source(kernel, signature)
        functions = backend.gpu.load_kernels([backend.sources[s.text] for s in signatures.values()])
        self._kernel_calls = {
            key: (function, [self._argument_words[item] for item in (*signature.buffers, *signature.sizes)])
            for (key, signature), function in zip(signatures.items(), functions, strict=True)
        }
        self._graphs: LRUCache[Hashable, _LaunchGraph] = LRUCache(GRAPHS_PER_REGION)
        self._library_choices: LRUCache[Hashable, tuple[set[int], set[Symbol]]] = LRUCache(_MAX_LIBRARY_CHOICES)
        with backend.lock:
            backend.programs.add(self)
        backend.gpu.synchronize_stream()  # The weights may be used from another stream.

    def release_graphs(self) -> None:
        self._graphs.clear()

    def _prepack_weight(
        self, buffer: WeightBuffer, packing_key: Hashable, pack: Callable[[], np.ndarray]
    ) -> _ResidentBuffer:
        def pack_and_upload() -> tuple[Any, np.dtype, int]:
            array = pack()
            return self._backend.upload_array(array), array.dtype, array.size

        weight = self._backend.weights.get_or_pack(buffer, packing_key, pack_and_upload)
        self._keepalive_references.append(weight)
        memory, dtype, size = weight.data
        return _ResidentBuffer(dtype, size, memory.ptr)

    def _create_evaluator(self, values: Sequence[int]) -> DimEvaluator:
        symbol_values = dict(zip(self.symbols, values, strict=True))
        return functools.cache(lambda dim: int(dims.substitute_symbols(dim, symbol_values)))

    def _select_library_operations(self, buckets: tuple[int, ...]) -> tuple[set[int], set[Symbol]]:
        """Return the indices of the operations that call a library for `buckets`, and the symbols they specialize."""
        try:
            evaluate_dim = self._create_evaluator(buckets)
            indices = {n for n, op in enumerate(self._operations) if op.prefers_library(evaluate_dim)}
        except ZeroDivisionError as error:  # Rounded sizes need not pass the guards.
            reraise_signal_exception(error)
            return set(), set(self.symbols)
        return indices, {size for n in indices for size in self._operations[n].library_sizes}

    def _build_graph(
        self, values: tuple[int, ...], library_indices: Collection[int], slot_sizes: Sequence[int]
    ) -> _LaunchGraph:
        gpu, evaluate_dim = self._backend.gpu, self._create_evaluator(values)
        *offsets, arena_bytes = itertools.accumulate(slot_sizes, initial=0)
        arena, frame = gpu.allocate_memory(arena_bytes), gpu.allocate_memory(8 * self._frame_size)
        graph = _LaunchGraph(arena, slot_sizes, [arena.ptr + offset for offset in offsets], frame, [])

        def get_address(buffer: Buffer) -> int:
            slot = self.memory_plan.slot_indices.get(buffer)
            return self._argument_words[buffer] if slot is None else graph.slot_addresses[slot]

        for index, operation in enumerate(self._operations):
            actions = operation.plan_library_actions(evaluate_dim) if index in library_indices else ()
            for action in actions or operation.select_actions(evaluate_dim):
                if isinstance(action, LibraryCall):
                    addresses = [get_address(read.buffer) for read in action.operands]
                    graph.launches.append(functools.partial(action.routine, addresses))
                    continue
                function, words = self._kernel_calls[id(action)]
                block_count = min(max(action.get_block_count(evaluate_dim, gpu.multiprocessor_count), 1), 1 << 20)
                thread_count = action.get_thread_count(evaluate_dim)
                graph.launches.append(gpu.create_launcher(function, block_count, thread_count, [frame.ptr, *words]))
        return graph

    def bind_sizes(self, sizes: CallSizes) -> Executable:
        """Return an executable for `sizes`, which shares one graph with all sizes in the same buckets.

        Generated kernels read their sizes at run time, so a decoder replays a graph although its length changes at
        every step. Only the sizes that are passed to a library must match exactly.
        """
        backend, gpu, graphs = self._backend, self._backend.gpu, self._graphs
        byte_counts = [math.prod(shape) * dtype.itemsize for shape, dtype in sizes.outputs]
        buckets = tuple(map(_get_shape_bucket, sizes.symbols))
        with backend.lock:
            if buckets not in self._library_choices:
                self._library_choices[buckets] = self._select_library_operations(buckets)
            library_indices, exact_symbols = self._library_choices[buckets]
        columns = zip(self.symbols, sizes.symbols, buckets, strict=True)
        values = tuple(exact if size in exact_symbols else bucket for size, exact, bucket in columns)
        key = buckets, values
        slot_sizes = [b - a for a, b in itertools.pairwise([*sizes.offsets, sizes.arena_bytes])]
        # Larger sizes in the same buckets reuse the graph only if they fit in its slots.
        may_grow = any(n > 1 and s not in exact_symbols for s, n in zip(self.symbols, buckets, strict=True))
        capacities = [2 * size for size in slot_sizes] if may_grow else slot_sizes
        flag_address = backend.error_flag.ctypes.data

        def launch_kernels(inputs: Sequence[Any]) -> list[Any]:
            graph = graphs.get(key)
            if graph is None or any(map(operator.lt, graph.slot_sizes, slot_sizes)):
                if graph is None and len(graphs) >= graphs.maxsize:
                    graphs.popitem()  # Frees its arena before the new one is allocated.
                graph = graphs[key] = self._build_graph(values, library_indices, capacities)
            # Shape inputs arrive in host memory, and kernels may also read them as data.
            inputs = [backend.upload_array(np.ascontiguousarray(a)) if type(a) is np.ndarray else a for a in inputs]
            outputs = list(map(gpu.allocate_memory, byte_counts))
            frame = [flag_address, *graph.slot_addresses, *sizes.symbols]
            frame += [gpu.get_address(a) if hasattr(a, "shape") else a.ptr for a in inputs]
            frame += [memory.ptr for memory in outputs]
            gpu.copy_to_device(graph.frame.ptr, np.array(frame, INT64))
            if graph.has_run and graph.replay is None and len(graph.launches) > 1:
                graph.replay = gpu.capture_graph(graph.launch_all)
            (graph.replay or graph.launch_all)()
            graph.has_run = True
            # Creating the array objects overlaps with the device's work.
            results = [gpu.create_array(m, *spec) for m, spec in zip(outputs, sizes.outputs, strict=True)]
            gpu.synchronize_stream()
            return results

        def run_program(inputs: Sequence[Any]) -> Sequence[Any]:
            with backend.lock, gpu.select_device():
                results = retry_on_out_of_memory(backend, lambda: launch_kernels(inputs))
                if backend.error_flag[0]:
                    backend.error_flag[0] = 0
                    raise KernelCheckError
            return results

        return run_program


def _get_shape_bucket(value: int) -> int:
    if value <= 1:
        return value
    return round_up_size(value) if value > 64 else 1 << (value - 1).bit_length()


def retry_on_out_of_memory(backend: Backend, function: Callable[[], Any]) -> Any:
    """Call `function`. On a MemoryError, free the graphs' arenas and retry once."""
    try:
        return function()
    except MemoryError as error:
        reraise_signal_exception(error)
        backend.release_graphs()
    try:
        return function()
    except MemoryError as error:
        reraise_signal_exception(error)
        backend.release_graphs()
        failure = create_out_of_memory_error(error)
    raise failure  # Outside the handler, so that no traceback keeps device memory alive.


def _create_operation(op: KernelOp, resources: GemmResources) -> Operation:
    if isinstance(op, LoopNest):
        return KernelOperation([LoopNestKernel(op)])
    if isinstance(op, AttentionOp):
        return AttentionOperation(op)
    assert isinstance(op, MatmulOp)  # The provider refuses nodes that lower to other ops.
    return GemmOperation(op, resources)
