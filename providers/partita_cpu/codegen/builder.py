"""A small typed layer over LLVM IR, in which kernels read like array code.

A `Value` is a scalar or a vector of one dtype; operators mix the two and accept Python numbers, and emit instructions
into the value's `FunctionBuilder`. Nothing is reassociated or contracted unless a kernel requests it.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from partita.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from partita_cpu.codegen.target import Target

BYTE = np.dtype(np.uint8)


def get_element_type(dtype: np.dtype) -> str:
    """Represent 16-bit floats as integers, because they are only copied and converted."""
    names = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}
    return names.get(dtype) or f"i{8 * dtype.itemsize}"


def get_llvm_type(dtype: np.dtype, lanes: int) -> str:
    return get_element_type(dtype) if lanes == 1 else f"<{lanes} x {get_element_type(dtype)}>"


def get_intrinsic_suffix(dtype: np.dtype, lanes: int) -> str:
    element = {FLOAT32: "f32", FLOAT64: "f64"}.get(dtype) or get_element_type(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def _define_operator(
    float_opcode: str, signed_opcode: str, unsigned_opcode: str, is_reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def emit_operator(self: Value, other: Operand) -> Value:
        a, b = (other, self) if is_reflected else (self, other)
        return self.emit_binary(float_opcode, signed_opcode if self.dtype.kind == "i" else unsigned_opcode, a, b)

    return emit_operator


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    builder: FunctionBuilder
    ref: str
    dtype: np.dtype
    lanes: int = 1

    @property
    def type(self) -> str:
        return get_llvm_type(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype in (FLOAT32, FLOAT64)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def emit_result(self, instruction: str, dtype: np.dtype | None = None) -> Value:
        return Value(self.builder, self.builder.emit_assignment(instruction), dtype or self.dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes >= lanes:
            return self
        vector = get_llvm_type(self.dtype, lanes)
        if not self.ref.startswith("%"):
            return Value(self.builder, f"splat ({self})", self.dtype, lanes)
        first = self.builder.emit_assignment(f"insertelement {vector} poison, {self}, i32 0")
        mask = f"<{lanes} x i32> zeroinitializer"
        ref = self.builder.emit_assignment(f"shufflevector {vector} {first}, {vector} poison, {mask}")
        return Value(self.builder, ref, self.dtype, lanes)

    def emit_binary(self, float_opcode: str, integer_opcode: str, a: Operand, b: Operand) -> Value:
        x, y = self.builder.unify_types(a, b)
        return x.emit_result(f"{float_opcode if x.is_float else integer_opcode} {x}, {y.ref}")

    def compare(self, relation: str, other: Operand) -> Value:
        """Compare. With a NaN operand, only `ne` is true."""
        x, y = self.builder.unify_types(self, other)
        if x.is_float:
            return x.emit_result(f"fcmp {'u' if relation == 'ne' else 'o'}{relation} {x}, {y.ref}", BOOL)
        sign = "" if relation in ("eq", "ne") else "s" if x.dtype.kind == "i" else "u"
        return x.emit_result(f"icmp {sign}{relation} {x}, {y.ref}", BOOL)

    def bitcast(self, dtype: np.dtype) -> Value:
        return self.emit_result(f"bitcast {self} to {get_llvm_type(dtype, self.lanes)}", dtype)

    def to(self, dtype: np.dtype) -> Value:
        """Convert among integers, bool, float32 and float64."""
        source, is_widening = self.dtype, dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if dtype == BOOL:
            return self if source == BOOL else self.compare("ne", 0)
        if self.is_float and dtype.kind != "f":
            # An out-of-range result is undefined; convert through a wide integer, as NumPy does.
            wide = INT32 if dtype.itemsize < 4 or dtype == INT32 else dtype if dtype == np.uint64 else INT64
            opcode = "fptoui" if wide.kind == "u" else "fptosi"
            integer = self.emit_result(f"{opcode} {self} to {get_llvm_type(wide, self.lanes)}", wide)
            return integer.emit_result(f"freeze {integer}").to(dtype)
        if get_element_type(dtype) == get_element_type(source):
            return Value(self.builder, self.ref, dtype, self.lanes)
        if self.is_float:
            opcode = "fpext" if is_widening else "fptrunc"
        elif dtype.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        else:
            opcode = "trunc" if not is_widening else "sext" if source.kind == "i" else "zext"
        return self.emit_result(f"{opcode} {self} to {get_llvm_type(dtype, self.lanes)}", dtype)

    def shuffle(self, other: Value, lane_indices: Sequence[int]) -> Value:
        mask = f"<{len(lane_indices)} x i32> <{', '.join(f'i32 {index}' for index in lane_indices)}>"
        ref = self.builder.emit_assignment(f"shufflevector {self}, {other}, {mask}")
        return Value(self.builder, ref, self.dtype, len(lane_indices))

    def extract_lane(self, lane: int) -> Value:
        return Value(self.builder, self.builder.emit_assignment(f"extractelement {self}, i32 {lane}"), self.dtype)

    def reduce_or(self) -> Value:
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.{get_intrinsic_suffix(self.dtype, self.lanes)}"
        return Value(self.builder, self.builder.call_external(name, "i1", self), BOOL)

    __add__ = __radd__ = _define_operator("fadd", "add", "add")
    __sub__ = _define_operator("fsub", "sub", "sub")
    __rsub__ = _define_operator("fsub", "sub", "sub", is_reflected=True)
    __mul__ = __rmul__ = _define_operator("fmul", "mul", "mul")
    __truediv__ = _define_operator("fdiv", "sdiv", "udiv")  # Integers truncate.
    __rtruediv__ = _define_operator("fdiv", "sdiv", "sdiv", is_reflected=True)
    __floordiv__ = _define_operator("", "udiv", "udiv")  # Only for nonnegative integers.
    __rfloordiv__ = _define_operator("", "udiv", "udiv", is_reflected=True)
    __mod__ = _define_operator("frem", "srem", "urem")  # The result has the sign of the dividend.
    __and__ = _define_operator("", "and", "and")
    __or__ = _define_operator("", "or", "or")
    __xor__ = _define_operator("", "xor", "xor")
    __lshift__ = _define_operator("", "shl", "shl")
    __rshift__ = _define_operator("", "ashr", "lshr")

    def __neg__(self) -> Value:
        return self.emit_result(f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("ge", other)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is unknown until the kernel runs; use FunctionBuilder.emit_if")


Operand = Value | int | float


@dataclass(frozen=True, eq=False, slots=True)
class Pointer:
    """Offsets count elements. No access assumes alignment."""

    builder: FunctionBuilder
    ref: str
    dtype: np.dtype

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def _storage_dtype(self) -> np.dtype:
        return BYTE if self.dtype == BOOL else self.dtype

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(self.builder, self._emit_element_pointer(self.builder.to_value(offset)), self.dtype)

    def _emit_element_pointer(self, offset: Value) -> str:
        return self.builder.emit_assignment(f"getelementptr {get_element_type(self._storage_dtype)}, {self}, {offset}")

    def cast(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.builder, self.ref, dtype)

    @property
    def address(self) -> Value:
        return Value(self.builder, self.builder.emit_assignment(f"ptrtoint {self} to i64"), INT64)

    def __getitem__(self, offset: Operand) -> Value:
        return self.load(offset)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        self.store(offset, self.builder.to_value(value, self.dtype))

    def load(self, offset: Operand, lanes: int = 1, mask: Value | None = None) -> Value:
        """Load consecutive elements, or gather if `offset` is a vector. Masked-off lanes are 0."""
        offsets = self.builder.to_value(offset)
        lanes = max(lanes, offsets.lanes)
        llvm_type = get_llvm_type(self._storage_dtype, lanes)
        if offsets.lanes == 1 and (mask is None or lanes == 1):
            ref = self.builder.emit_assignment(f"load {llvm_type}, ptr {self._emit_element_pointer(offsets)}, align 1")
        else:
            name, *operands = self._get_masked_operands("gather" if offsets.lanes > 1 else "load", offsets, lanes, mask)
            ref = self.builder.call_external(name, llvm_type, *operands, f"{llvm_type} zeroinitializer")
        return Value(self.builder, ref, self._storage_dtype, lanes).to(self.dtype)

    def store(self, offset: Operand, value: Value, mask: Value | None = None) -> None:
        offsets = self.builder.to_value(offset)
        value = value.to(self._storage_dtype).splat(offsets.lanes)
        if offsets.lanes == 1 and (mask is None or value.lanes == 1):
            self.builder.emit_instruction(f"store {value}, ptr {self._emit_element_pointer(offsets)}, align 1")
        else:
            operation = "scatter" if offsets.lanes > 1 else "store"
            name, *operands = self._get_masked_operands(operation, offsets, value.lanes, mask)
            self.builder.call_external(name, "void", value, *operands)

    def _get_masked_operands(self, operation: str, offsets: Value, lanes: int, mask: Value | None) -> list[str]:
        pointer, suffix = (f"<{lanes} x ptr>", f"v{lanes}p0") if offsets.lanes > 1 else ("ptr", "p0")
        active = (self.builder.to_value(True, BOOL) if mask is None else mask).splat(lanes)
        name = f"llvm.masked.{operation}.{get_intrinsic_suffix(self._storage_dtype, lanes)}.{suffix}"
        return [name, f"{pointer} {self._emit_element_pointer(offsets)}", "i32 1", str(active)]

    def prefetch(self, offset: Operand, level: int = 1) -> None:
        """Prefetch a line into the cache of that `level`. Any address is safe."""
        self.builder.call_external("llvm.prefetch.p0", "void", self + offset, "i32 0", f"i32 {4 - level}", "i32 1")

    def update_atomic(self, operation: str, offset: Operand, value: Operand) -> Value:
        """Apply `operation` to a word atomically, and return its previous value."""
        instruction = f"atomicrmw {operation} {self + offset}, {self.builder.to_value(value)} seq_cst"
        return Value(self.builder, self.builder.emit_assignment(instruction), INT64)

    def load_acquire(self, offset: Operand) -> Value:
        instruction = f"load atomic i64, {self + offset} acquire, align 8"
        return Value(self.builder, self.builder.emit_assignment(instruction), INT64)

    def store_release(self, offset: Operand, value: Operand) -> None:
        self.builder.emit_instruction(f"store atomic {self.builder.to_value(value)}, {self + offset} release, align 8")


class Variable:
    """A mutable value for loops and branches. LLVM promotes it to a register."""

    def __init__(self, initial: Value) -> None:
        self._prototype, self._slot = initial, initial.builder.emit_alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._prototype.emit_result(f"load {self._prototype.type}, ptr {self._slot}")

    @value.setter
    def value(self, new_value: Operand) -> None:
        builder, prototype = self._prototype.builder, self._prototype
        value = builder.to_value(new_value, prototype.dtype).splat(prototype.lanes)
        builder.emit_instruction(f"store {value}, ptr {self._slot}")


class ModuleBuilder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: list[FunctionBuilder] = []
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        defined_names = {function.name for function in self.functions}
        declared = [text for name, text in self.declarations.items() if name not in defined_names]
        header = f'target triple = "{self.target.triple}"'
        return "\n".join([header, *declared, *map(str, self.functions)])


class FunctionBuilder:
    """Builds a function that takes 64-bit words and returns one, so that all functions share a calling convention."""

    def __init__(self, module: ModuleBuilder, name: str, parameter_count: int) -> None:
        self.module, self.target, self.name = module, module.target, name
        self.parameters = [Value(self, f"%p{index}", INT64) for index in range(parameter_count)]
        self._allocas: list[str] = []
        self._instructions: list[str] = []
        self._name_count = 0
        self._in_scope: list[str] = []  # Registers that dominate the insertion point, in order of definition.
        self._out_of_scope: set[str] = set()
        module.functions.append(self)

    def __str__(self) -> str:
        header = f"define i64 @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([header, *self._allocas, *self._instructions, "ret i64 0", "}"])

    def _generate_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"

    def emit_instruction(self, line: str) -> None:
        self._instructions.append(line)

    def emit_assignment(self, instruction: str) -> str:
        name = f"%{self._generate_name()}"
        self._instructions.append(f"{name} = {instruction}")
        self._in_scope.append(name)
        return name

    def is_in_scope(self, value: Value) -> bool:
        """Return False once the branch or loop that defined `value` has ended."""
        return value.ref not in self._out_of_scope

    @contextlib.contextmanager
    def _enter_scope(self) -> Iterator[None]:
        outer_count = len(self._in_scope)
        yield
        self._out_of_scope.update(self._in_scope[outer_count:])
        del self._in_scope[outer_count:]

    def emit_alloca(self, llvm_type: str) -> str:
        name = f"%{self._generate_name()}"
        self._allocas.append(f"{name} = alloca {llvm_type}")
        return name

    def to_value(self, value: Any, dtype: np.dtype = INT64) -> Value:
        if isinstance(value, Value):
            return value
        if dtype in (FLOAT32, FLOAT64):
            text = "0x" + struct.pack(">d", float(dtype.type(value))).hex()
        else:
            text = str(bool(value)).lower() if dtype == BOOL else str(int(value))
        return Value(self, text, dtype)

    def new_variable(self, initial: Operand, dtype: np.dtype = INT64, lanes: int = 1) -> Variable:
        return Variable(self.to_value(initial, dtype).splat(lanes))

    def to_pointer(self, address: Value, dtype: np.dtype = INT64) -> Pointer:
        return Pointer(self, self.emit_assignment(f"inttoptr {address} to ptr"), dtype)

    def define_constant(self, element: Value, count: int) -> Pointer:
        """Return read-only memory that holds `count` copies of `element`."""
        name = f'"{count} x {element}"'
        self.module.declarations[name] = f"@{name} = private constant {element.splat(count)}"
        return Pointer(self, f"@{name}", element.dtype)

    def iota(self, lanes: int, dtype: np.dtype = INT64) -> Value:
        items = ", ".join(f"{get_element_type(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{items}>", dtype, lanes)

    def unify_types(self, *operands: Operand) -> list[Value]:
        """Convert Python numbers to the operands' dtype, and splat scalars to their lane count."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype, lanes = (values[0].dtype if values else INT64, max((v.lanes for v in values), default=1))
        return [self.to_value(operand, dtype).splat(lanes) for operand in operands]

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        a, b = (value.splat(condition.lanes) for value in self.unify_types(if_true, if_false))
        return a.emit_result(f"select {condition}, {a}, {b}")

    def minimum(self, a: Operand, b: Operand) -> Value:
        """Return `b` if either operand is NaN, as the x86 instruction does."""
        x, y = self.unify_types(a, b)
        return self.select(x < y, x, y)

    def maximum(self, a: Operand, b: Operand) -> Value:
        """Return `b` if either operand is NaN, as the x86 instruction does."""
        x, y = self.unify_types(a, b)
        return self.select(x > y, x, y)

    def ceil_divide(self, a: Operand, b: Operand) -> Value:
        return (self.to_value(a) + b - 1) // b

    def call_intrinsic(self, name: str, *operands: Operand) -> Value:
        """Call an LLVM intrinsic whose operands and result have one type."""
        first, *rest = self.unify_types(*operands)
        symbol = f"llvm.{name}.{get_intrinsic_suffix(first.dtype, first.lanes)}"
        return Value(self, self.call_external(symbol, first.type, first, *rest), first.dtype, first.lanes)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Compute a * b + c, fused if the target supports it."""
        return self.call_intrinsic("fmuladd", a, b, c)

    def call_external(self, name: str, result: str, *operands: object) -> str:
        """Call a function by name, with operands that print as `type value`."""
        texts = list(map(str, operands))
        parameter_types = (t[: t.index(">") + 1] if t.startswith("<") else t.split()[0] for t in texts)
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(parameter_types)})"
        instruction = f"call {result} @{name}({', '.join(texts)})"
        if result == "void":
            self.emit_instruction(instruction)
            return ""
        return self.emit_assignment(instruction)

    def emit_call(self, callee: Value | FunctionBuilder, *operands: Operand | Pointer) -> Value:
        """Call a function of 64-bit words, by address or within the module."""
        words = [o.address if isinstance(o, Pointer) else self.to_value(o) for o in operands]
        name = f"@{callee.name}" if isinstance(callee, FunctionBuilder) else self.to_pointer(callee).ref
        return Value(self, self.emit_assignment(f"call i64 {name}({', '.join(map(str, words))})"), INT64)

    def emit_return(self, result: Operand = 0) -> None:
        self.emit_instruction(f"ret {self.to_value(result)}")
        self.emit_instruction(f"{self._generate_name()}:")

    @contextlib.contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        then_label, end_label = self._generate_name(), self._generate_name()
        self._instructions += f"br {condition}, label %{then_label}, label %{end_label}", f"{then_label}:"
        with self._enter_scope():
            yield
        self._instructions += f"br label %{end_label}", f"{end_label}:"

    @contextlib.contextmanager
    def emit_loop(self) -> Iterator[Any]:
        """Emit an infinite loop. Yield a function that breaks out of it unless its condition is true."""
        loop_label, end_label = self._generate_name(), self._generate_name()

        def break_unless(condition: Value) -> None:
            continue_label = self._generate_name()
            self._instructions += f"br {condition}, label %{continue_label}, label %{end_label}", f"{continue_label}:"

        self._instructions += f"br label %{loop_label}", f"{loop_label}:"
        with self._enter_scope():
            yield break_unless
        self._instructions += f"br label %{loop_label}", f"{end_label}:"

    @contextlib.contextmanager
    def emit_for(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = self.new_variable(start)
        with self.emit_loop() as break_unless:
            index = counter.value
            break_unless(index < stop)
            yield index
            counter.value = index.emit_binary("", "add nsw", index, step)
