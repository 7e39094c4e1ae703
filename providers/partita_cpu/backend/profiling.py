"""Time each kernel that compiled regions run."""

import contextlib
import ctypes
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from partita.execution.profiler import Activity, Profiler
from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.graph import Node
from partita.provider import Executable, Provider
from partita.utils.locks import create_lock
from partita.utils.properties import cached_property
from partita_compiler.ir import kernel_ops, scalars
from partita_compiler.ir.kernel_ops import AttentionOp, KernelOp, LoopNest, MatmulOp, WhileOp
from partita_compiler.ir.provenance import Provenance
from partita_compiler.ir.scalars import Apply, Reduce
from partita_compiler.ir.tensors import get_extents
from partita_cpu.kernels.base import Kernel
from partita_cpu.runtime import abi
from partita_cpu.runtime.thread_pool import get_thread_pool, leak_reference

_MAX_LISTED_FUNCTIONS = 6


class KernelTiming(NamedTuple):
    kernel: str
    description: str  # The call's sizes, and the scalar functions that it applies.
    flops: int  # The operation count of its matmuls, as for the direct algorithm.
    nodes: tuple[Node, ...]  # The source nodes of its op.
    start: float  # From `time.perf_counter`.
    seconds: float


class DebugInfo:
    """Maps the entries of one call table to ops. It is registered for as long as it is referenced."""

    def __init__(
        self,
        provenance: Provenance,
        kernels: Sequence[tuple[KernelOp, Sequence[Kernel]]],
        addresses: Sequence[int],
        sizes: Mapping[Symbol, int],
    ) -> None:
        """`kernels` lists each op's kernels, and `sizes` has each symbol's index in the frame."""
        entries = [
            (type(kernel).__name__, op_index, kernel is group[-1])
            for op_index, (_, group) in enumerate(kernels)
            for kernel in group
        ]
        self.entries, self.sizes = dict(zip(addresses, entries, strict=True)), sizes
        self.ops, self._provenance = [op for op, _ in kernels], provenance
        self.descriptions: dict[tuple[int, tuple[int, ...]], tuple[str, str, int]] = {}
        for address in addresses:
            _debug_infos[address] = weakref.ref(self, partial(_debug_infos.pop, address))

    @cached_property
    def nodes(self) -> list[tuple[Node, ...]]:
        """The source nodes of each op."""
        return list(map(tuple, self._provenance.find_source_nodes([op.origin_ids for op in self.ops])))

    def create_timing(self, address: int, sizes: tuple[int, ...], start: float, end: float) -> KernelTiming:
        if (key := (address, sizes)) not in self.descriptions:
            self.descriptions[key] = _describe_entry(self, address, sizes)
        nodes = self.nodes[self.entries[address][1]]
        return KernelTiming(*self.descriptions[key], nodes, start, end - start)


# The callback that removes an entry is built in, so no signal handler can run inside it.
_debug_infos: dict[int, weakref.ref[DebugInfo]] = {}
_Sample = tuple[DebugInfo, int, tuple[int, ...], float, float]


class _Recorder:
    """Owns the thread pool's single observer, which is installed while any thread records."""

    def __init__(self) -> None:
        self._samples: dict[int, list[_Sample]] = {}  # By thread.
        self._starts: dict[int, float] = {}  # By frame.
        self._lock = create_lock()
        self._callback = abi.OBSERVER_TYPE(self._observe_kernel)
        leak_reference(self)  # Another thread may be about to call the observer when recording ends.

    def _observe_kernel(self, entry_address: int, frame: int, is_after: int) -> None:
        if not is_after:
            self._starts[frame] = time.perf_counter()
            return
        now = time.perf_counter()
        start, samples = self._starts.pop(frame), self._samples.get(threading.get_ident())
        if samples is not None and (reference := _debug_infos.get(entry_address)) and (debug_info := reference()):
            words = ctypes.cast(frame, ctypes.POINTER(ctypes.c_int64))
            sizes = tuple(words[index] for index in debug_info.sizes.values())
            samples.append((debug_info, entry_address, sizes, start, now))

    @contextlib.contextmanager
    def collect_samples(self) -> Iterator[list[_Sample]]:
        thread = threading.get_ident()
        samples: list[_Sample] = []
        with self._lock:
            self._samples[thread] = samples
            get_thread_pool().set_observer(self._callback)
        try:
            yield samples
        finally:
            with self._lock:
                self._samples.pop(thread, None)
                if not self._samples:
                    get_thread_pool().set_observer(None)


_recorder = _Recorder()


@contextlib.contextmanager
def record_kernels() -> Iterator[list[KernelTiming]]:
    """Yield a list that, after the block, holds a timing of every kernel that this thread ran in it.

    Each timing includes under a microsecond of recording overhead.
    """
    timings: list[KernelTiming] = []
    with _recorder.collect_samples() as samples:
        yield timings
    timings += (DebugInfo.create_timing(*sample) for sample in samples)


def add_profiling(executable: Executable, provider: Provider, profiler: Profiler) -> Executable:
    """Wrap `executable` so that it reports each kernel to `profiler`."""

    @cache
    def create_activity(kernel: str, description: str, flops: int, nodes: tuple[Node, ...]) -> Activity:
        activity = Activity("Node", f"{kernel} {description}", provider.name, provider.tier, flops=flops)
        return profiler.attach_nodes(activity, nodes)

    def run_with_profiling(inputs: Sequence[Any]) -> Sequence[Any]:
        if not profiler.is_recording:
            return executable(inputs)
        with record_kernels() as timings:
            results = executable(inputs)
        for timing in timings:
            profiler.add_event(create_activity(*timing[:4]), timing.start, timing.seconds)
        return results

    return run_with_profiling


def _describe_entry(debug_info: DebugInfo, address: int, sizes: Sequence[int]) -> tuple[str, str, int]:
    kernel, op_index, is_last = debug_info.entries[address]
    op = debug_info.ops[op_index]
    if isinstance(op, WhileOp):
        return kernel, "of a loop", 0
    size_values = dict(zip(debug_info.sizes, sizes, strict=True))
    shape, flops = _describe_shape(
        op, lambda axes: dims.substitute_symbols(dims.multiply_dims(get_extents(axes)), size_values)
    )
    if not is_last:
        return kernel, f"for {shape}", 0
    functions = Counter(
        f"reduce-{node.function}" if isinstance(node, Reduce) else node.function
        for node in scalars.iterate_subexpressions(*kernel_ops.iterate_expressions(op))
        if isinstance(node, Apply | Reduce)
    )
    names = [name for name, _ in functions.most_common(_MAX_LISTED_FUNCTIONS)]
    return kernel, " ".join([shape, *names]), flops if isinstance(flops, int) else 0


def _describe_shape(op: KernelOp, count_elements: Callable[[Sequence[Symbol]], dims.Dim]) -> tuple[str, dims.Dim]:
    """Return the sizes of `op` as text, and its floating-point operation count."""
    if isinstance(op, MatmulOp):
        b, m, n, k = map(count_elements, (op.batch, op.rows, op.columns, op.reduction_axes))
        return f"{f'{b}x ' if b != 1 else ''}m={m} n={n} k={k}", 2 * b * m * n * k
    if isinstance(op, AttentionOp):
        attention = op.attention
        matrix_axes = attention.query_axis, attention.key_axis, attention.head_dim_axis, attention.value_axis
        queries, keys, head_dim, value_dim = (count_elements([axis]) for axis in matrix_axes)
        heads = count_elements([axis for axis in attention.axes if axis not in matrix_axes])
        flops = 2 * heads * queries * keys * (head_dim + value_dim)
        return f"{heads}x queries={queries} keys={keys} depth={head_dim}", flops
    if isinstance(op, LoopNest):
        return f"[{', '.join(str(count_elements([axis])) for axis in op.axes)}]", 0
    return type(op).__name__, 0
