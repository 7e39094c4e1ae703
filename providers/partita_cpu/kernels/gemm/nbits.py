"""The GEMM kernel for N-bit weights that have a scale for each block of a column.

Weights are unpacked on use, so memory traffic equals their size in the model file. With few rows or an int8 left
operand, a tile accumulates each block with integer weights, and then scales the result.
"""

from dataclasses import dataclass, replace
from functools import partial

from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.dtypes import FLOAT32, INT32
from partita_compiler.ir import kernel_ops
from partita_compiler.ir.buffers import Buffer, WeightBuffer
from partita_compiler.ir.kernel_ops import MatmulOp
from partita_compiler.ir.scalars import Read, Reduce, Rewriter, Scalar, apply_function, make_cast, make_select
from partita_compiler.ir.tensors import NBitsWeight, drop_unit_axes, get_extent, make_axes
from partita_cpu.codegen.builder import BYTE, Pointer, Value
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, KernelContext, PrepackFunction
from partita_cpu.kernels.gemm.blocked import MIN_ROWS_FOR_PANEL_COPY, PREFETCH_DISTANCE_BYTES, Gemm, GemmTask
from partita_cpu.kernels.gemm.planning import append_copy_kernel, collapse_gemm_axes
from partita_cpu.kernels.microkernels.base import CACHE_LINE_BYTES, MicrokernelArguments, RegisterTile
from partita_cpu.kernels.microkernels.floats import FLOAT32_MICROKERNEL
from partita_cpu.kernels.microkernels.int8 import INT8
from partita_cpu.kernels.microkernels.nbits import NBITS_DTYPES, NBitsFloatMicrokernel, NBitsMicrokernel


def build_nbits_kernels(
    matmul: MatmulOp, weight: NBitsWeight, target: Target, prepack: PrepackFunction
) -> list[Kernel]:
    assert isinstance(matmul.right, Read) and isinstance(matmul.right.buffer, WeightBuffer)
    buffer, (k,), dtype = matmul.right.buffer, matmul.reduction_axes, NBITS_DTYPES[weight.bits]
    block_count = int(get_extent(k)) // weight.block_size
    block, element = make_axes((block_count, weight.block_size))
    block_axes = drop_unit_axes((*matmul.rows, block))
    kernels: list[Kernel] = []

    def reduce_block(function: str, value: Scalar) -> Scalar:
        [axis] = make_axes((weight.block_size,))
        return Reduce(function, (axis,), Rewriter({element: axis.dim})(value))

    int8_entry = NBitsMicrokernel.find_entry(target, INT8, dtype) if weight.quantizes_left else None
    entry = int8_entry or NBitsMicrokernel.get_entry(target, FLOAT32, dtype)
    microkernel = replace(entry, block_size=weight.block_size, has_zero_points=weight.zero_points is not None)
    left, row_scale, row_sum = matmul.left, None, None
    if weight.quantizes_left:
        value = Rewriter({k: (block.dim if block_count > 1 else 0) * weight.block_size + element.dim})(left)
        max_magnitude = reduce_block("max", apply_function("abs", value))
        scale = append_copy_kernel(kernels, max_magnitude / 127 + (max_magnitude - max_magnitude), block_axes)
        rounded = apply_function("round", make_select(scale > 0, value / scale, 0))
        clamped = apply_function("min", apply_function("max", rounded, -127), 127)
        value = make_cast(clamped, INT8) if int8_entry else clamped * scale
        quantized = append_copy_kernel(kernels, value, (*block_axes, element))
        left = Rewriter({block: 0, element: k.dim})(quantized)
        if int8_entry:
            factor = -1 if microkernel.has_zero_points else -(1 << weight.bits - 1)
            block_sum = reduce_block("add", make_cast(quantized, INT32)) * factor
            row_scale, row_sum = scale, append_copy_kernel(kernels, block_sum, block_axes)
    elif not isinstance(left, Read) or dims.get_coefficient(left.address, k) != 1:
        left = append_copy_kernel(kernels, left, (*matmul.rows, k))

    (batch, row, column, segment), rewriter = collapse_gemm_axes(matmul, ())
    left_read, store, *block_reads = kernel_ops.rewrite_expressions((left, matmul.store, row_scale, row_sum), rewriter)
    column_count = int(get_extent(column))
    vector_count = microkernel.choose_vector_count(target, column_count)
    panels = prepack(
        buffer,
        (microkernel, column_count, id(weight.scales), id(weight.zero_points)),
        lambda: microkernel.pack_weights(buffer.to_flat_array(), weight, column_count, vector_count * target.lanes),
    )
    gemm = Gemm(batch, row, column, segment, k, left_read, (), panels, vector_count, store, microkernel)
    return [*kernels, NBitsGemm(gemm, microkernel, block, *block_reads)]


@dataclass(frozen=True)
class NBitsGemm(Kernel):
    gemm: Gemm  # Has one contiguous segment. `left` is float32, or int8 with a scale for each block.
    microkernel: NBitsMicrokernel
    block: Symbol
    row_scale: Read | None
    row_sum: Read | None  # The negated sum of a block's int8 values, times the zero point if that is constant.

    @property
    def streamed_weights(self) -> Buffer:
        return self.gemm.panels

    def emit_body(self, context: KernelContext) -> None:
        builder, gemm, microkernel = context.builder, self.gemm, self.microkernel
        # Many rows amortize a float32 copy of the panel, which the float32 microkernel then reads.
        can_dequantize = isinstance(microkernel, NBitsFloatMicrokernel)
        dequantizes = (context.scope.emit_extent(gemm.row) >= MIN_ROWS_FOR_PANEL_COPY) & can_dequantize
        float32_height = FLOAT32_MICROKERNEL.get_tile_height(builder.target, gemm.vector_count)
        height = microkernel.get_tile_height(builder.target, gemm.vector_count)
        with gemm.emit_task_loop(context, builder.select(dequantizes, float32_height, height)) as task:
            if can_dequantize:
                with builder.emit_if(dequantizes):
                    task.emit_tiles(FLOAT32_MICROKERNEL, partial(self._call_with_dequantized_panel, task))
            with builder.emit_if(~dequantizes):
                self._emit_tiles(task, height)

    def _call_with_dequantized_panel(
        self, task: GemmTask, tile: Value, row_count: Value, args: MicrokernelArguments
    ) -> None:
        assert isinstance(self.microkernel, NBitsFloatMicrokernel)
        builder, copy = task.context.builder, task.panel_copy
        with builder.emit_if(tile < 1), builder.emit_for(0, args.segment_length) as k:
            weights = self.microkernel.dequantize_row(task.panel, k + args.k_offset, task.width)
            copy.store(k * task.width, weights)
        task.call_microkernel(FLOAT32_MICROKERNEL, row_count, args._replace(panel=copy))

    def _emit_tiles(self, task: GemmTask, max_height: int) -> None:
        builder, sums, heights = task.context.builder, task.context.scratch, sorted({1, 2, max_height})
        tile_count = builder.ceil_divide(task.row_count, max_height)
        with task.emit_tile_loop(tile_count) as (tile, first, row_count):
            task.prefetch_epilogue_operands(first, row_count)
            for previous_height, height in zip([0, *heights], heights, strict=False):
                with builder.emit_if((row_count > previous_height) & (row_count <= height)):
                    # Unused rows repeat the last row.
                    rows = [task.get_row(first + builder.minimum(index, row_count - 1)) for index in range(height)]
                    self._multiply_tile(task, rows, sums, tile, tile_count)
            task.emit_epilogue(sums, first, row_count)

    def _multiply_tile(self, task: GemmTask, rows: list[Value], sums: Pointer, index: Value, tile_count: Value) -> None:
        gemm, microkernel, builder, width = self.gemm, self.microkernel, task.context.builder, task.width
        lanes, block_count = builder.target.lanes, int(get_extent(self.block))
        block_words, word_count = microkernel.count_block_words(width), microkernel.words_per_column
        for row in range(len(rows)):
            sums.store(row * width, builder.to_value(0, FLOAT32).splat(width))
        # Several tiles each prefetch a part of the next panel. A single tile prefetches at a fixed distance.
        starts = task.next_panel.address, task.panel.address + PREFETCH_DISTANCE_BYTES
        prefetch_start = builder.select(tile_count > 1, *starts)
        prefetch_count = -(-4 * block_words // (word_count * CACHE_LINE_BYTES))
        prefetch_bytes = builder.ceil_divide(4 * block_words, tile_count)
        prefetch_stride = builder.ceil_divide(prefetch_bytes, word_count * prefetch_count)

        with builder.emit_for(0, block_count) as block:
            packed = task.panel + block * block_words
            block_indices = {self.block: block, gemm.k: block * microkernel.block_size}
            scopes = [task.scope.create_child({gemm.row: row, **block_indices}) for row in rows]
            zero_points = [microkernel.load_zero_points(packed, width, n, lanes) for n in range(0, width, lanes)]
            tile = RegisterTile(builder, microkernel, len(rows), gemm.vector_count)
            if self.row_sum:
                for row, column, accumulator in tile.iterate_accumulators():
                    row_sum, zero_point = scopes[row].emit_value(self.row_sum), zero_points[column // lanes]
                    accumulator.value = row_sum * zero_point if microkernel.has_zero_points else row_sum
            left_rows = [pointer + offset for pointer, offset, _ in (s.emit_address(gemm.left) for s in scopes)]
            prefetch = builder.to_pointer(prefetch_start + (index * block_count + block) * prefetch_bytes, BYTE)
            with builder.emit_for(0, word_count) as word:
                for line in range(prefetch_count):
                    prefetch.prefetch((word * prefetch_count + line) * prefetch_stride, level=2)
                words = microkernel.load_panel_row(packed + word * width, gemm.vector_count)
                pointers = [left_row + word * len(microkernel.shifts) for left_row in left_rows]
                microkernel.accumulate_words(tile, pointers, words, zero_points)
            for row, column, accumulator in tile.iterate_accumulators():
                scale = microkernel.load_scales(packed, width, column, lanes)
                if self.row_scale:
                    scale *= scopes[row].emit_value(self.row_scale)
                previous = sums.load(row * width + column, lanes)
                sums.store(row * width + column, builder.fma(accumulator.value.to(FLOAT32), scale, previous))
