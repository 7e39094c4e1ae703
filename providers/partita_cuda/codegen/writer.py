"""Write CUDA C++ for scalar expressions.

Every identifier is generated and every constant is written as a number, so no text from a model reaches the source.
Element offsets are 32-bit; the provider refuses larger tensors.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from partita.ir import dims
from partita.ir.dims import Atom, Dim, Quotient, Symbol
from partita.ir.dtypes import FLOAT32
from partita_compiler.backend.kernel_signature import KernelSignature
from partita_compiler.ir import scalars
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.scalars import Apply, Branch, Index, IndirectIndex, Literal, Read, Reduce, Scalar
from partita_compiler.ir.tensors import get_extent, get_extents
from partita_cuda.codegen.primitives import format_call, format_cast, format_literal, get_c_type, get_storage_type

ENTRY_POINT = "partita_kernel"
PRELUDE = Path(__file__).with_name("prelude.cu").read_text("utf-8")

DimEvaluator = Callable[[Dim], int]


class Kernel(ABC):
    """A frozen dataclass whose fields determine the kernel's source.

    The kernel is valid for any block count and any sizes, which it reads from the frame at run time. One captured
    launch therefore serves many shapes.
    """

    max_threads: ClassVar[int] = 256  # Per block.
    min_blocks_per_multiprocessor: ClassVar[int] = 1  # Limits the registers per thread.

    def get_thread_count(self, evaluate_dim: DimEvaluator) -> int:
        return self.max_threads

    @abstractmethod
    def get_block_count(self, evaluate_dim: DimEvaluator, multiprocessor_count: int) -> int: ...

    @abstractmethod
    def write_body(self, writer: SourceWriter) -> None: ...


def generate_source(kernel: Kernel, signature: KernelSignature) -> str:
    """Generate a kernel whose arguments are immediate values or, if negative, complements of frame indices."""
    writer = SourceWriter(signature)
    kernel.write_body(writer)
    count = len(signature.buffers) + len(signature.sizes)
    parameters = "".join(f", i64 a{index}" for index in range(count))
    bounds = f"__launch_bounds__({kernel.max_threads}, {kernel.min_blocks_per_multiprocessor})"
    header = f'extern "C" __global__ void {bounds} {ENTRY_POINT}(const i64* frame{parameters}) {{'
    return "\n".join([PRELUDE, header, *writer.lines, "}\n"])


class SourceWriter:
    """Writes one C++ scope. A nested scope reuses the variables of the enclosing scopes."""

    def __init__(self, signature: KernelSignature) -> None:
        self.lines: list[str] = []
        self.is_block_uniform = False  # Whether all threads of a block enter this scope, as block reductions need.
        self._names = (f"v{index}" for index in itertools.count())
        self._variables: dict[Any, str] = {}
        parameters: list[Buffer | Symbol] = [*signature.buffers, *signature.sizes]
        for index, item in enumerate(parameters):
            c_type = "i64" if isinstance(item, Symbol) else f"{get_storage_type(item.dtype)}*"
            argument = f"({c_type})(a{index} < 0 ? __ldg(frame + ~a{index}) : a{index})"
            self._variables[item] = self.define_variable(c_type, argument)

    def write_line(self, text: str) -> None:
        self.lines.append(text)

    def define_variable(self, c_type: str, expression: str) -> str:
        name = next(self._names)
        self.write_line(f"{c_type} {name} = {expression};")
        return name

    def define_constants(self, **values: Dim) -> None:
        """Define named sizes for the code of a .cu file."""
        for name, dim in values.items():
            self.write_line(f"const int {name} = {self.emit_index(dim)};")

    @contextlib.contextmanager
    def open_block(
        self, header: str, values: Mapping[Any, str] | None = None, end: str = "}"
    ) -> Iterator[SourceWriter]:
        inner = copy.copy(self)
        inner._variables, inner.is_block_uniform = self._variables | dict(values or {}), False
        self.write_line(f"{header} {{")
        yield inner
        self.write_line(end)

    def open_lambda(self, name: str, result: str, parameters: Mapping[Any, str]) -> Any:
        """Open a lambda whose parameters are indices or `Accumulator`."""
        declared = (f"{'int' if isinstance(k, Symbol) else 'float'} {n}" for k, n in parameters.items())
        return self.open_block(f"auto {name} = [&]({', '.join(declared)}) -> {result}", parameters, "};")

    @contextlib.contextmanager
    def open_loop(self, axes: Sequence[Symbol], start: str = "0", step: str = "1") -> Iterator[SourceWriter]:
        """Open a single loop over the linearized `axes`."""
        counter, count = next(self._names), self.emit_index(dims.multiply_dims(get_extents(axes)))
        with self.open_block(f"for (int {counter} = {start}; {counter} < {count}; {counter} += {step})") as writer:
            quotient = counter
            for axis in reversed(axes[1:]):
                size = f"(unsigned){writer.emit_index(get_extent(axis))}"
                writer._variables[axis] = writer.define_variable("int", f"{quotient} % {size}")
                quotient = writer.define_variable("int", f"{quotient} / {size}")
            writer._variables.update(dict.fromkeys(axes[:1], quotient))
            yield writer

    def emit_index(self, dim: Dim, c_type: str = "int") -> str:
        terms = dim.sort_terms() if isinstance(dim, dims.Expr) else [((), dim)]
        texts = [
            " * ".join([f"({c_type}){value}ll", *(f"({c_type}){self._emit_atom(a, c_type)}" for a in term)])
            for term, value in terms
        ]
        return f"({' + '.join(texts)})"

    def _emit_atom(self, atom: Atom, c_type: str) -> str:
        if isinstance(atom, Quotient):
            # Symbols from shape inputs may need 64 bits even where the result does not.
            c_type = "i64" if any(symbol.low is None for symbol in atom.symbols) else c_type
            if (atom, c_type) not in self._variables:
                a, b = (self.emit_index(atom.numerator, c_type), self.emit_index(atom.denominator, c_type))
                is_unsigned = c_type == "int" and atom.low is not None
                text = f"(unsigned){a} / (unsigned){b}" if is_unsigned else f"floor_div({a}, {b})"
                self._variables[atom, c_type] = self.define_variable(c_type, text)
            return self._variables[atom, c_type]
        if isinstance(atom, IndirectIndex) and atom not in self._variables:
            call = f"check_index({self.emit_value(atom.value)}, {self.emit_index(atom.size)}, frame)"
            self._variables[atom] = self.define_variable("int", call)
        return self._variables[atom]

    def emit_pointer(self, read: Read) -> str:
        return f"({self._variables[read.buffer]} + {self.emit_index(read.address)})"

    def emit_store(self, target: Read, value: str) -> None:
        self.write_line(f"*{self.emit_pointer(target)} = {value};")

    def emit_value(self, scalar: Scalar) -> str:
        if scalar not in self._variables:
            self._variables[scalar] = self.define_variable(get_c_type(scalar.dtype), self._emit_expression(scalar))
        return self._variables[scalar]

    def _emit_expression(self, scalar: Scalar) -> str:
        match scalar:
            case Literal(bits, dtype):
                return format_literal(bits, dtype)
            case Index(index):
                return self.emit_index(index, "i64")
            case Read():
                return f"__ldg{self.emit_pointer(scalar)}"  # No kernel reads what it writes.
            case Apply("cast", (operand,), dtype):
                return format_cast(self.emit_value(operand), operand.dtype, dtype)
            case Apply(function, operands):
                return format_call(function, list(map(self.emit_value, operands)), operands[-1].dtype)
            case Branch(test, then, otherwise):
                result = self.define_variable(get_c_type(scalar.dtype), "0")
                for header, value in ((f"if ({self.emit_index(test)} >= 0)", then), ("else", otherwise)):
                    with self.open_block(header) as writer:
                        writer.write_line(f"{result} = {writer.emit_value(value)};")
                return result
            case Reduce():
                return self._emit_reduction(scalar)
        raise TypeError(f"cannot generate CUDA C++ for an expression of type {type(scalar).__name__}")

    def emit_block_reductions(self, expressions: Sequence[Scalar]) -> None:
        """Emit a block-wide reduction for each reduction that depends only on indices defined in this scope."""
        stack, seen = list(expressions), set(expressions)
        while stack:
            node = stack.pop()
            is_ready = all(s in self._variables or isinstance(s, IndirectIndex) for s in node.symbols)
            if isinstance(node, Reduce) and is_ready:
                self.emit_value(node)
            elif not isinstance(node, Branch):
                stack += [child for child in node.children if child not in seen]
                seen.update(node.children)

    def _emit_reduction(self, scalar: Reduce) -> str:
        c_type, body = get_c_type(scalar.dtype), scalar.body
        if self.is_block_uniform:
            self.emit_block_reductions([body])
        identity_value = self.emit_value(scalars.get_identity_value(scalar.function, scalar.dtype))
        accumulator = self.define_variable(c_type, identity_value)
        with contextlib.ExitStack() as loops:
            if self.is_block_uniform:
                writer = loops.enter_context(self.open_loop(scalar.axes, "threadIdx.x", "blockDim.x"))
            else:
                writer = self
                for axis in scalar.axes:
                    writer = loops.enter_context(writer.open_loop([axis]))
            match scalar.function, body:
                case "add", Apply("mul", (a, b)) if body.dtype == FLOAT32:
                    update = f"fmaf({writer.emit_value(a)}, {writer.emit_value(b)}, {accumulator})"
                case _:
                    update = format_call(scalar.function, [accumulator, writer.emit_value(body)], body.dtype)
            writer.write_line(f"{accumulator} = {update};")
        if not self.is_block_uniform:
            return accumulator
        combine = format_call(scalar.function, ["a", "b"], scalar.dtype)
        function = f"[]({c_type} a, {c_type} b) -> {c_type} {{ return {combine}; }}"
        return f"reduce_block({accumulator}, {identity_value}, {function})"
