"""Compile specializations of a region on demand, and select one for each call."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

import numpy as np

from partita.errors import NodeFailed, PartitaError
from partita.ir.dims import Dim, Symbol
from partita.operators.decompositions import DECOMPOSITIONS
from partita.operators.inference.element_types import has_forbidden_input
from partita.provider import Declined, Executable, FastCall, Region, decline_fast_call
from partita.utils.locks import create_lock, defer_fork
from partita.utils.signals import reraise_signal_exception
from partita_compiler.backend.specialization import CallSizes, KernelCheckError, Specialization
from partita_compiler.frontend.tracer import InvalidInputs, Tracer, collect_input_sizes, compute_input_key
from partita_compiler.ir.kernel_ops import Program
from partita_compiler.ir.printer import format_graph, format_ops, log_stage
from partita_compiler.ir.tensors import Tensor
from partita_compiler.passes.bufferization import build_program
from partita_compiler.passes.memory_planning import MemoryPlan

_MAX_SPECIALIZATIONS = 64  # Beyond this, compiling costs more than it can save.


class CompiledProgram(ABC):
    """A `Program` as compiled by one back end."""

    symbols: list[Symbol]
    memory_plan: MemoryPlan
    # For code with a limited index range: the buffers' element counts, and their limit.
    element_counts: Sequence[Dim] = ()
    max_elements = 0

    @abstractmethod
    def bind_sizes(self, sizes: CallSizes) -> Executable:
        """Return a function for inputs with `sizes`. It may raise `KernelCheckError`."""

    def create_fast_path(self, sizes: CallSizes, inputs: Sequence[Any], shape_input_indices: Sequence[int]) -> FastCall:
        """Return a fast path for inputs with the layout of `inputs`, and equal to them at `shape_input_indices`."""
        return decline_fast_call


@dataclass(slots=True)
class _BoundCall:
    execute: Executable
    program: CompiledProgram
    sizes: CallSizes
    fast_path: FastCall | None = None  # Created on the second call with these shapes.


class Backend(Protocol):
    def prepare_region(self, region: Region) -> AbstractContextManager[None]:
        """Return a context for compiling the region's first specialization, which packs its weights."""

    def run_passes(self, outputs: Sequence[Tensor]) -> None:
        """Transform the tensor graph before layout assignment and fusion."""

    def compile_program(self, program: Program) -> CompiledProgram: ...


def compile_region(region: Region, inputs: Sequence[Any], backend: Backend) -> tuple[Specialization, CompiledProgram]:
    """Run all stages of the compiler on `region`, for inputs like `inputs`."""
    tracer = Tracer(region, inputs)
    outputs, format_dim = tracer.trace_region(), tracer.guards.format_dim
    log_stage("tensor graph after tracing", format_graph, outputs, tracer.provenance)
    for graph in (outputs, *tracer.loop_bodies):
        backend.run_passes(graph)
    program = build_program(outputs, len(inputs), tracer.guards.estimate_size, tracer.provenance)
    compiled = backend.compile_program(program)
    log_stage("kernel IR", format_ops, program.ops, tracer.provenance, compiled.memory_plan.slot_indices)
    specialization = Specialization(
        input_key=compute_input_key(region, inputs),
        input_size_count=len(collect_input_sizes(region, inputs)),
        guards=tracer.guards.format_guards(),
        symbols=tuple(format_dim(symbol.dim) for symbol in compiled.symbols),
        slots=tuple(tuple(map(format_dim, sizes)) for sizes in compiled.memory_plan.slot_sizes),
        alignment=compiled.memory_plan.alignment,
        outputs=tuple((tuple(map(format_dim, output.shape)), output.dtype) for output in program.outputs),
        element_counts=tuple(map(format_dim, compiled.element_counts)),
        max_elements=compiled.max_elements,
    )
    log_stage("specialization", str, specialization)
    return specialization, compiled


class CompiledRegion:
    def __init__(self, region: Region, backend: Backend, max_shapes: int) -> None:
        """`max_shapes` limits the number of cached bound calls."""
        self._region, self._backend, self._max_shapes = region, backend, max_shapes
        self._shape_input_indices = [index for index, value in enumerate(region.inputs) if value.is_shape_input]
        self._specializations: dict[Hashable, list[tuple[Specialization, CompiledProgram]]] = {}
        self._calls: dict[Hashable, _BoundCall] = {}  # A FIFO cache. Each call reads it without the lock.
        self._lock = create_lock()

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if (results := self._region.fast_call(tuple(inputs))) is not None:
            return results
        try:
            key: Any = tuple([(array.shape, array.dtype) for array in inputs])
        except AttributeError as error:
            reraise_signal_exception(error)
            types = [type(value).__name__ for value in inputs]
            raise Declined(f"the inputs have types {types}; expected only tensors") from None
        if self._shape_input_indices:
            key = key, *[inputs[index].tobytes()[:1024] for index in self._shape_input_indices]
        try:
            if (call := self._calls.get(key)) is None:
                return self._bind_inputs(key, inputs).execute(inputs)
            if call.fast_path is None:
                call.fast_path = call.program.create_fast_path(call.sizes, inputs, self._shape_input_indices)
            self._region.fast_call = call.fast_path
            return call.execute(inputs)
        except KernelCheckError:
            reason = "a kernel reported an out-of-range index or a zero divisor"
            self._raise_reference_error(inputs, Declined(reason, is_failure=True))
        except InvalidInputs as invalid:
            self._raise_reference_error(inputs, Declined(f"cannot be lowered: {invalid}", [invalid.node]))
        except MemoryError as error:
            reraise_signal_exception(error)
            first = self._region.nodes[0].describe()
            raise NodeFailed(f"out of memory in the region that starts at {first}: {error}") from None

    def _bind_inputs(self, key: Hashable, inputs: Sequence[Any]) -> _BoundCall:
        input_key, input_sizes = compute_input_key(self._region, inputs), collect_input_sizes(self._region, inputs)
        with defer_fork(), self._lock:
            candidates = self._specializations.setdefault(input_key, [])
            for specialization, program in candidates:  # noqa: B007
                if sizes := specialization.compute_sizes(input_sizes):
                    break
            else:
                specialization, program = self._compile_specialization(inputs)
                candidates.insert(0, (specialization, program))
                sizes = specialization.compute_sizes(input_sizes)
            if sizes is None:
                raise Declined(f"input sizes {input_sizes} fail the guards traced from them", is_failure=True)
            call = self._calls[key] = _BoundCall(program.bind_sizes(sizes), program, sizes)
            if len(self._calls) > self._max_shapes:
                del self._calls[next(iter(self._calls))]
        return call

    def _compile_specialization(self, inputs: Sequence[Any]) -> tuple[Specialization, CompiledProgram]:
        if (count := sum(map(len, self._specializations.values()))) >= _MAX_SPECIALIZATIONS:
            if not self._region.provider.settings.is_deterministic:
                raise Declined(f"its inputs have needed more than {_MAX_SPECIALIZATIONS} specializations")
            # Another provider would round differently, so evict a specialization instead.
            next(filter(None, self._specializations.values())).pop()
        for value, array in zip(self._region.inputs, inputs, strict=True):
            if array.dtype != value.dtype:
                raise Declined(f"'{value.name}' has dtype {array.dtype}; expected {value.dtype}")
        try:
            with nullcontext() if count else self._backend.prepare_region(self._region):
                return compile_region(self._region, inputs, self._backend)
        except (PartitaError, InvalidInputs, MemoryError):
            raise
        except Exception as error:
            reraise_signal_exception(error)
            if invalid := list(filter(has_forbidden_input, self._region.nodes)):
                raise Declined("ONNX does not allow an input's dtype", invalid) from error
            raise Declined(f"compiling raised {error!r}", is_failure=True) from error

    def _raise_reference_error(self, inputs: Sequence[Any], if_valid: Declined) -> NoReturn:
        """Run the reference provider to raise its error, which names the node. If it succeeds, raise `if_valid`."""
        region, device = self._region, self._region.provider.device
        arrays = [a if isinstance(a, np.ndarray) else device.download(a) for a in inputs]
        if all(DECOMPOSITIONS.find_entry(n) or not region.reference.refusal(n) for n in region.nodes):
            region.reference.compile(replace(region, provider=region.reference))(arrays)
        raise if_valid
