"""Attention whose two GEMMs round their operands to bfloat16. The softmax stays in float32.

The instruction reads 32-bit words of two consecutive elements of K. Each block of operands is converted to that format
just before use, which costs about a tenth of the GEMM.
"""

from partita.ir.dtypes import BFLOAT16, FLOAT32, INT32
from partita_compiler.ir.scalars import Scalar
from partita_cpu.codegen import functions
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.kernels.attention.blocks import QueryBlock, Span
from partita_cpu.kernels.microkernels.floats import BFLOAT16_MICROKERNEL


class Bfloat16QueryBlock(QueryBlock):
    """The features of each key and of each value must be contiguous, and fill whole vectors."""

    microkernel = BFLOAT16_MICROKERNEL

    def _emit_gemm(
        self, left: Scalar, rows: Span, k_span: Span, panel: Pointer, sums: Pointer, k_offset: Operand
    ) -> None:
        builder, lanes, width, row_count, length = self.builder, self.lanes, self.width, rows[2], k_span[2]
        pair_count = builder.ceil_divide(length, 2)
        panel_words = self.free_scratch.cast(INT32)
        words = panel_words + pair_count * width
        self._interleave_rows(panel, width, length, width, panel_words)

        start, row_stride, k_stride = self._get_matrix(left, rows, k_span)
        if k_span[0] is self.attention.head_dim_axis:
            size = int(self.attention.head_dim_axis.extent or 0)
            matrix = words, -(-size // (2 * lanes)) * lanes, 1
            self._convert_rows(start, row_stride, row_count, size, words, matrix[1])
        else:
            size = int(self.attention.value_axis.extent or 0)
            matrix = words, 1, size
            self._interleave_rows(start, k_stride, length, size, words)
        self._emit_tiles(matrix, row_count, pair_count, panel_words, sums, k_offset)

    def _interleave_rows(
        self, source: Pointer, row_stride: Operand, count: Value, size: Operand, target: Pointer
    ) -> None:
        """Convert and interleave each pair of rows. The row length `size` must be a multiple of the lane count."""
        builder, lanes = self.builder, self.lanes
        interleaved = [lane + side for lane in range(lanes) for side in (0, lanes)]
        with builder.emit_for(0, count, 2) as row, builder.emit_for(0, size, lanes) as column:
            first = source.load(row * row_stride + column, lanes)
            second = source.load(builder.minimum(row + 1, count - 1) * row_stride + column, lanes)
            converted = _convert_to_bfloat16(first, builder.select(row + 1 < count, second, 0))
            start = target + (row // 2 * size + column)
            start.cast(BFLOAT16).store(0, converted.shuffle(converted, interleaved))

    def _convert_rows(
        self, source: Pointer, row_stride: Operand, count: Value, size: int, target: Pointer, target_stride: int
    ) -> None:
        """Convert rows whose length `size` is a multiple of the lane count."""
        builder, lanes = self.builder, self.lanes
        with builder.emit_for(0, count) as row:
            vectors = [source.load(row * row_stride + column, lanes) for column in range(0, size, lanes)]
            for index in range(0, len(vectors), 2):
                pair = vectors[index : index + 2]
                start = target + (row * target_stride + index // 2 * lanes)
                start.cast(BFLOAT16).store(0, _convert_to_bfloat16(pair[0], pair[-1]))


def _convert_to_bfloat16(first: Value, second: Value) -> Value:
    """Return the concatenation of both vectors, as bfloat16."""
    builder, lanes = first.builder, 2 * first.lanes
    if not builder.target.is_x86:
        return functions.emit_cast(first.shuffle(second, range(lanes)), BFLOAT16)
    vector_type = f"<{lanes} x bfloat>"
    name = f"llvm.x86.avx512bf16.cvtne2ps2bf16.{8 * FLOAT32.itemsize * first.lanes}"
    converted = builder.call_external(name, vector_type, second, first)
    bits = builder.emit_assignment(f"bitcast {vector_type} {converted} to <{lanes} x i16>")
    return Value(builder, bits, BFLOAT16, lanes)
