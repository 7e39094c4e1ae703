"""Microkernels for 2-, 4- and 8-bit weights that have a scale for each block of a column. `NBitsGemm` inlines them."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from partita.execution.paging import release_pages
from partita.ir.dtypes import FLOAT32, INT32
from partita_compiler.ir.tensors import NBitsWeight
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.microkernels.base import Microkernel, RegisterTile, register_microkernel
from partita_cpu.kernels.microkernels.int8 import INT8, UINT8, Int8DotMicrokernel
from partita_cpu.runtime.slabs import allocate_weight

NBITS_DTYPES = {2: np.dtype(ml_dtypes.uint2), 4: np.dtype(ml_dtypes.uint4), 8: UINT8}
_WORD = np.dtype("<u4")
_CHUNK_WORDS = 1 << 16  # Packed at once.
_MANTISSA_BITS = 23


@dataclass(frozen=True)
class NBitsMicrokernel(Microkernel):
    """For each block, a panel stores rows of 32-bit words of quantized values, then the scales and the zero points."""

    block_size: int = 0  # The planner sets this field and the next on a copy of the registry entry.
    has_zero_points: bool = False  # One byte per column. The default zero point is the middle of the range.

    k_group, panel_dtype = 1, INT32

    @property
    def bits(self) -> int:
        return ml_dtypes.iinfo(self.right_dtype).bits

    @property
    def words_per_column(self) -> int:
        return self.block_size * self.bits // 32

    @property
    def shifts(self) -> list[int]:
        """The bit offset of each value in a word, in the order of K."""
        return list(range(0, 32, self.bits))

    @property
    def headroom(self) -> int:
        """Quantized values are divided by this, and scales are multiplied by it, so that no block's sum overflows."""
        return 1

    def get_tile_height(self, target: Target, vector_count: int) -> int:
        return super().get_tile_height(target, vector_count) - 2  # Unpacking needs registers too.

    def count_block_words(self, width: int) -> int:
        return (self.words_per_column + 1) * width + self.has_zero_points * width // 4

    def count_panel_words(self, step_count: Any, width: int) -> Any:
        return step_count * self.count_block_words(width) // self.block_size

    def pack_weights(self, data: np.ndarray, weight: NBitsWeight, column_count: int, width: int) -> np.ndarray:
        """Pack `data`, which is the flat input B of MatMulNBits."""
        words, mask = data.view(_WORD).reshape(column_count, -1, self.words_per_column), (1 << self.bits) - 1
        block_count, panel_count = words.shape[1], -(-column_count // width)
        packed = allocate_weight((panel_count, block_count, self.count_block_words(width)), _WORD)
        ends = [self.words_per_column * width, (self.words_per_column + 1) * width]
        packed_words, packed_scales, packed_zero_points = np.split(packed, ends, axis=-1)
        chunk_size = max(_CHUNK_WORDS // (width * words[0].size), 1)
        for first in range(0, panel_count, chunk_size):
            chunk = words[first * width : (first + chunk_size) * width]
            packed_words[first : first + chunk_size] = _split_into_panels(self._permute_values(chunk), width)
            release_pages(chunk)
        scales = weight.scales.reshape(column_count, block_count, 1).astype(FLOAT32) * self.headroom
        packed_scales.view(FLOAT32)[...] = _split_into_panels(scales, width)
        if weight.zero_points is not None:
            unpacked = weight.zero_points.reshape(column_count, -1, 1) >> np.arange(0, 8, self.bits, dtype=UINT8) & mask
            zero_points = unpacked.reshape(column_count, -1, 1)[:, :block_count]
            packed_zero_points.view(UINT8)[...] = _split_into_panels(zero_points, width)
        release_pages(weight.scales)
        return packed[None]

    def _permute_values(self, words: np.ndarray) -> np.ndarray:
        if self.shifts == sorted(self.shifts):
            return words
        result, mask = np.zeros_like(words), (1 << self.bits) - 1
        for index, shift in enumerate(self.shifts):
            result |= (words >> self.bits * index & mask) << shift
        return result

    def load_scales(self, block: Pointer, width: int, column: Operand, lanes: int) -> Value:
        return block.cast(FLOAT32).load(column + self.words_per_column * width, lanes)

    def load_zero_points(self, block: Pointer, width: int, column: Operand, lanes: int) -> Value:
        if not self.has_zero_points:
            return block.builder.to_value(1 << self.bits - 1, INT32)
        return (block + (self.words_per_column + 1) * width).cast(UINT8).load(column, lanes).to(INT32)

    @abstractmethod
    def accumulate_words(
        self, tile: RegisterTile, rows: list[Pointer], words: list[Value], zero_points: list[Value]
    ) -> None:
        """Accumulate the steps of K in one row of `words`, without applying the scales."""


@register_microkernel(*((FLOAT32, dtype) for dtype in NBITS_DTYPES.values()))
class NBitsFloatMicrokernel(NBitsMicrokernel):
    @property
    def headroom(self) -> int:
        return self.block_size << self.bits

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        return accumulator.builder.fma(left, right, accumulator)

    def accumulate_words(
        self, tile: RegisterTile, rows: list[Pointer], words: list[Value], zero_points: list[Value]
    ) -> None:
        # Masking in place saves shifts, but each bit offset needs its own copy of the zero points.
        span = self.bits if self.has_zero_points else 16
        for k, shift in enumerate(self.shifts):
            offset = shift % span
            mask = (1 << self.bits) - 1 << offset
            panel_row = [
                self._subtract_as_floats((word >> shift - offset) & mask, zero_point << offset, offset)
                for word, zero_point in zip(words, zero_points, strict=True)
            ]
            tile.accumulate_step((row[k] for row in rows), panel_row)

    def dequantize_row(self, panel: Pointer, k: Value, width: int) -> Value:
        block = panel + k // self.block_size * self.count_block_words(width)
        bit = k % self.block_size * self.bits
        values = block.load(bit // 32 * width, width) >> (bit % 32).to(INT32) & (1 << self.bits) - 1
        centered = self._subtract_as_floats(values, self.load_zero_points(block, width, 0, width))
        return centered * self.load_scales(block, width, 0, width)

    def _subtract_as_floats(self, values: Value, zero_points: Value, bit_offset: int = 0) -> Value:
        """Return (values - zero_points) / headroom. Both are mantissas whose least significant bit is `bit_offset`."""
        exponent = 127 + _MANTISSA_BITS - bit_offset - (self.headroom.bit_length() - 1) << _MANTISSA_BITS
        return (values | exponent).bitcast(FLOAT32) - (zero_points | exponent).bitcast(FLOAT32)


@register_microkernel(*((INT8, dtype) for dtype in NBITS_DTYPES.values()))
class NBitsInt8Microkernel(NBitsMicrokernel):
    """The weights are the first operand of an int8 dot product. The accumulators start at the zero points' term."""

    def _find_dot_product(self, target: Target) -> Int8DotMicrokernel | None:
        # Values of fewer than 8 bits also fit in a signed operand.
        signed = Int8DotMicrokernel.find_entry(target, INT8, INT8) if self.bits < 8 else None
        return signed or Int8DotMicrokernel.find_entry(target, UINT8, INT8)

    def supports_target(self, target: Target) -> bool:
        return self._find_dot_product(target) is not None

    @property
    def shifts(self) -> list[int]:
        """Four consecutive values occupy the four bytes of a word."""
        return [8 * (index % 4) + self.bits * (index // 4) for index in range(32 // self.bits)]

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        dot_product = self._find_dot_product(accumulator.builder.target)
        assert dot_product
        return dot_product.multiply_add(right, left, accumulator)

    def accumulate_words(
        self, tile: RegisterTile, rows: list[Pointer], words: list[Value], zero_points: list[Value]
    ) -> None:
        mask = int(np.full(4, (1 << self.bits) - 1, UINT8).view(INT32)[0])
        for group in range(8 // self.bits):
            panel_row = [(word >> self.bits * group) & mask for word in words]
            tile.accumulate_step((row.cast(INT32)[group].splat(tile.lanes) for row in rows), panel_row)


def _split_into_panels(items: np.ndarray, width: int) -> np.ndarray:
    """Rearrange [column, block, item] to [panel, block, item * width + column within the panel]."""
    if padding := -len(items) % width:
        items = np.pad(items, [(0, padding), (0, 0), (0, 0)])
    panels = items.reshape(-1, width, *items.shape[1:]).transpose(0, 2, 3, 1)
    return panels.reshape(*panels.shape[:2], -1)
