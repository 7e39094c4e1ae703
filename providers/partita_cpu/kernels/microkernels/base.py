"""The microkernel interface, its registry, and the register tile that every microkernel accumulates into.

A microkernel multiplies a few rows of the left operand by a *panel* of the right operand that is a few vectors wide.
It owns the tile shape, the packed format of the panel and the multiply-add instruction. To add one, subclass
`DenseMicrokernel` in this package, override what differs, and decorate the class with `register_microkernel`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from partita.ir.dims import Dim
from partita.ir.dtypes import FLOAT32, INT32
from partita_cpu.codegen.builder import FunctionBuilder, Operand, Pointer, Value, Variable
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.microkernels.packing import pack_panels

CACHE_LINE_BYTES = 64
MAX_TILE_ROWS = 8  # Each row's pointer occupies a general-purpose register.
_TABLE_STRIDE = 64  # Entries of the function table for each microkernel.

_REGISTRY: list["Microkernel"] = []
_Class = TypeVar("_Class", bound=type["Microkernel"])


class MicrokernelArguments(NamedTuple):
    """The parameters of a library function. K is counted in steps of `k_group` elements."""

    indirection_buffer: Pointer  # For each segment, `MAX_TILE_ROWS` addresses: the start of each row's segment.
    segment_count: Operand  # K consists of segments, such as the taps of a convolution.
    segment_length: Operand
    k_stride: Operand  # Between consecutive steps of a left row.
    panel: Pointer
    width: Operand  # The number of columns in a row of `panel`, and of `sums`.
    sums: Pointer
    k_offset: Operand  # If it is positive, the result is added to `sums`.
    prefetch_pointer: Pointer  # Advances by `prefetch_stride` bytes at each step.
    prefetch_stride: Operand
    panel_copy: Any = 0  # A pointer for `PairedMicrokernel` only.


@dataclass(frozen=True)
class Microkernel(ABC):
    """The defaults describe panels that store one 32-bit word, or one float, for each step of K and each column."""

    left_dtype: np.dtype
    right_dtype: np.dtype
    priority: ClassVar[int] = 0  # The highest is selected, among entries for the same dtypes that support the target.
    panel_registers: ClassVar[int] = 1  # For each vector of a panel row.
    temporary_registers: ClassVar[int] = 1  # For the broadcast left operand and for intermediate results.

    @classmethod
    def find_entry(cls, target: Target, left_dtype: np.dtype, right_dtype: np.dtype) -> Self | None:
        """Return the best registered instance of this class for the dtypes and the CPU features."""
        entries = (entry for entry in _REGISTRY if (entry.left_dtype, entry.right_dtype) == (left_dtype, right_dtype))
        supported = (entry for entry in entries if isinstance(entry, cls) and entry.supports_target(target))
        return max(supported, key=lambda entry: entry.priority, default=None)

    @classmethod
    def get_entry(cls, target: Target, left_dtype: np.dtype, right_dtype: np.dtype) -> Self:
        if entry := cls.find_entry(target, left_dtype, right_dtype):
            return entry
        raise LookupError(f"no {cls.__name__} multiplies {left_dtype} by {right_dtype} on CPU {target.cpu!r}")

    def supports_target(self, target: Target) -> bool:
        return True

    @property
    def name(self) -> str:
        return f"{type(self).__name__}_{self.left_dtype}_{self.right_dtype}"

    @property
    def packed_left_dtype(self) -> np.dtype:
        """If it differs from `left_dtype`, the left operand is converted to it first."""
        return self.left_dtype

    @property
    def k_group(self) -> int:
        """The number of consecutive elements of K that one step reads, as one 32-bit word if they are narrower."""
        return max(4 // self.packed_left_dtype.itemsize, 1)

    @property
    def panel_dtype(self) -> np.dtype:
        """The unit in which panels are addressed."""
        return self.right_dtype if self.k_group == 1 else INT32

    @property
    def accumulator_dtype(self) -> np.dtype:
        return INT32 if self.left_dtype.kind in "iu" else np.promote_types(self.left_dtype, FLOAT32)

    def get_lanes(self, target: Target) -> int:
        return target.lanes * FLOAT32.itemsize // self.accumulator_dtype.itemsize

    def list_vector_counts(self, target: Target) -> range:
        """Return the supported tile widths, in vectors and in increasing order."""
        return range(1, target.registers // 8 + 1)

    def choose_vector_count(self, target: Target, column_count: Dim) -> int:
        """Return the tile width that minimizes padding, with a penalty for the lower throughput of narrow tiles."""

        def estimate_cost(vector_count: int) -> float:
            width = vector_count * self.get_lanes(target)
            return -(-int(column_count) // width) * width * (1 + 0.3 / vector_count**2)

        widest_first = self.list_vector_counts(target)[::-1]
        return min(widest_first, key=estimate_cost) if isinstance(column_count, int) else widest_first[0]

    def get_tile_height(self, target: Target, vector_count: int) -> int:
        free_registers = target.registers - self.panel_registers * vector_count - self.temporary_registers
        return min(free_registers // vector_count, MAX_TILE_ROWS)

    def count_panel_words(self, step_count: Any, width: Any) -> Any:
        """Return the size of `step_count` steps of a panel, in units of `panel_dtype`. Either may be a `Value`."""
        return step_count * width

    def load_panel_row(self, row: Pointer, vector_count: int) -> list[Any]:
        """Return the `right` operand of `multiply_add` for each vector of columns."""
        lanes = self.get_lanes(row.builder.target)
        return [row.load(index * lanes, lanes) for index in range(vector_count)]

    def broadcast_left(self, row: Pointer, step: Operand) -> Any:
        """Return the `left` operand of `multiply_add`."""
        words = row.cast(self.packed_left_dtype if self.k_group == 1 else INT32)
        return words[step].splat(self.get_lanes(row.builder.target))

    @abstractmethod
    def multiply_add(self, left: Any, right: Any, accumulator: Value) -> Value: ...

    def emit_k_loop(self, tile: "RegisterTile", arguments: MicrokernelArguments) -> None:
        """Emit the loop over K of a library function."""
        builder, table = tile.builder, arguments.indirection_buffer
        row_bytes = self.count_panel_words(1, tile.width) * self.panel_dtype.itemsize
        prefetch_count = -(-row_bytes // CACHE_LINE_BYTES)
        prefetch_stride = arguments.prefetch_stride // prefetch_count
        with builder.emit_for(0, arguments.segment_count) as segment:
            rows = [builder.to_pointer(table[segment * MAX_TILE_ROWS + row]) for row in range(tile.height)]
            with builder.emit_for(0, arguments.segment_length) as k:
                step = segment * arguments.segment_length + k
                offset = self.count_panel_words(step, arguments.width)
                panel_row = self.load_panel_row(arguments.panel + offset, tile.vector_count)
                for index in range(prefetch_count):
                    arguments.prefetch_pointer.prefetch((step * prefetch_count + index) * prefetch_stride, level=2)
                tile.accumulate_step((self.broadcast_left(row, k * arguments.k_stride) for row in rows), panel_row)

    def get_table_index(self, vector_count: Any, row_count: Any) -> Any:
        """Return a library function's index in the function table. Either count may be a `Value`."""
        return _REGISTRY.index(self) * _TABLE_STRIDE + vector_count * MAX_TILE_ROWS + row_count

    def emit_call(self, table: Pointer, vector_count: Operand, row_count: Value, args: MicrokernelArguments) -> None:
        """Call the library function for a tile shape. The kernel must list `self` in `Kernel.microkernels`."""
        table.builder.emit_call(table[self.get_table_index(vector_count, row_count)], *args)


class DenseMicrokernel(Microkernel):
    """A microkernel that computes the direct sum over an ordinary matrix. `Gemm` and RNN kernels accept any."""

    def pack_weights(self, matrix: np.ndarray, width: int) -> np.ndarray:
        """Pack [batch, K, N] into consecutive zero-padded panels of `width` columns."""
        return pack_panels(matrix, width, self.right_dtype, self.k_group)


def register_microkernel(*dtype_pairs: tuple[np.dtype, np.dtype]) -> Callable[[_Class], _Class]:
    """Register an instance of the decorated class for each (left dtype, right dtype)."""

    def register_class(cls: _Class) -> _Class:
        _REGISTRY.extend(cls(*dtypes) for dtypes in dtype_pairs)
        return cls

    return register_class


class RegisterTile:
    """`height` rows of `vector_count` accumulators, which start at zero and stay in registers."""

    def __init__(self, builder: FunctionBuilder, microkernel: Microkernel, height: int, vector_count: int) -> None:
        self.builder, self.microkernel, self.height, self.vector_count = builder, microkernel, height, vector_count
        self.lanes, dtype = microkernel.get_lanes(builder.target), microkernel.accumulator_dtype
        self.width = vector_count * self.lanes
        self.rows = [[builder.new_variable(0, dtype, self.lanes) for _ in range(vector_count)] for _ in range(height)]

    def accumulate_step(
        self, left_values: Iterable[Any], panel_row: Sequence[Any], multiply_add: Callable[..., Value] | None = None
    ) -> None:
        """Add an outer product. If `left_values` is lazy, only one broadcast is live at a time."""
        multiply_add = multiply_add or self.microkernel.multiply_add
        for left, row in zip(left_values, self.rows, strict=True):
            for right, accumulator in zip(panel_row, row, strict=True):
                accumulator.value = multiply_add(left, right, accumulator.value)

    def iterate_accumulators(self) -> Iterator[tuple[int, int, Variable]]:
        """Yield (row, first column, accumulator) for each accumulator."""
        for index, row in enumerate(self.rows):
            yield from ((index, vector * self.lanes, accumulator) for vector, accumulator in enumerate(row))

    def store_sums(self, sums: Pointer, row_stride: Operand) -> None:
        for row, column, accumulator in self.iterate_accumulators():
            sums.store(row_stride * row + column, accumulator.value)


def call_dot_intrinsic(name: str, operand_type: str, left: Value, right: Value, accumulator: Value) -> Value:
    """Call an accumulating dot-product intrinsic, with `left` and `right` bitcast to the LLVM type `operand_type`."""
    builder = accumulator.builder
    operands = [f"{operand_type} {builder.emit_assignment(f'bitcast {x} to {operand_type}')}" for x in (left, right)]
    result = builder.call_external(f"llvm.{name}", accumulator.type, accumulator, *operands)
    return Value(builder, result, accumulator.dtype, accumulator.lanes)
