"""The frame: an array of 64-bit words with the addresses and sizes that differ between calls."""

from collections.abc import Sequence

from partita.ir.dims import Symbol
from partita_compiler.ir.buffers import Buffer, InputBuffer
from partita_compiler.ir.kernel_ops import Program
from partita_compiler.passes.memory_planning import MemoryPlan


class FrameLayout:
    """In order: `header_size` words of the back end's, slot addresses, sizes, input addresses, output addresses."""

    def __init__(self, program: Program, plan: MemoryPlan, symbols: Sequence[Symbol], header_size: int = 0) -> None:
        first_symbol = header_size + plan.slot_count
        self._first_input = first_symbol + len(symbols)
        first_output = self._first_input + program.input_count
        self.word_count = first_output + len(program.outputs)
        self.symbol_indices = {symbol: index for index, symbol in enumerate(symbols, first_symbol)}
        self._buffer_indices = {buffer: header_size + slot for buffer, slot in plan.slot_indices.items()}
        self._buffer_indices.update((buffer, index) for index, buffer in enumerate(program.outputs, first_output))

    def encode_argument(self, argument: Buffer | Symbol) -> int:
        """Return the complement of the frame index of `argument`. A nonnegative word is an immediate address."""
        if isinstance(argument, InputBuffer):
            return ~(self._first_input + argument.input_index)
        return ~(self.symbol_indices[argument] if isinstance(argument, Symbol) else self._buffer_indices[argument])
