"""The cache-blocked kernel for GEMM and convolution.

A task multiplies one block of rows by one panel of columns. Rows are read in place through an indirection buffer, so a
convolution needs no im2col copy. The fused epilogue (bias, activation and so on) runs while the tile is in L1 cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from partita.ir import dims
from partita.ir.dims import Dim, Symbol
from partita.ir.dtypes import INT64
from partita_compiler.ir import scalars
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import Store
from partita_compiler.ir.scalars import Read
from partita_compiler.ir.tensors import get_extent
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.codegen.emitter import Emitter, count_strided_reads
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.microkernels.base import CACHE_LINE_BYTES, MAX_TILE_ROWS, Microkernel, MicrokernelArguments
from partita_cpu.kernels.microkernels.paired import PAIRING_PERIOD
from partita_cpu.runtime import abi

K_BLOCK_SIZE = 768  # One K block of a panel and the next fit in L2 cache.
MIN_ROWS_FOR_PANEL_COPY = 40  # Amortizes converting each K block of a panel to float32.
PREFETCH_DISTANCE_BYTES = 4096  # Covers the latency of memory.
_TILES_PER_BLOCK = 32  # A panel is fetched once per block of rows.
_MIN_TILES_PER_BLOCK = 12  # When rows are split only for load balance, as each block reads all the weights.
_MAX_SEGMENTS = 256
_TASKS_PER_THREAD = 6
_MIN_PARALLEL_WORK = 1 << 18  # Multiply-adds.

assert K_BLOCK_SIZE <= abi.ZERO_COUNT and K_BLOCK_SIZE % PAIRING_PERIOD == 0


@dataclass(frozen=True)
class Gemm(Kernel):
    batch: Symbol
    row: Symbol
    column: Symbol
    segment: Symbol  # K consists of segments of evenly spaced elements.
    k: Symbol  # Within a segment.
    left: Read
    bounds_checks: tuple[Dim, ...]  # A segment is zero padding unless all of these are nonnegative.
    panels: Buffer  # [batch, panel], each panel in the format of `microkernel`.
    vector_count: int  # The width of a panel.
    store: Store
    microkernel: Microkernel

    @property
    def microkernels(self) -> tuple[Microkernel, ...]:
        return (self.microkernel,)

    @property
    def streamed_weights(self) -> Buffer:
        return self.panels

    def get_panel_width(self, target: Target) -> int:
        return self.vector_count * self.microkernel.get_lanes(target)

    def count_panel_words(self, step_count: Value) -> Value:
        return self.microkernel.count_panel_words(step_count, self.get_panel_width(step_count.builder.target))

    def emit_body(self, context: KernelContext) -> None:
        tile_height = self.microkernel.get_tile_height(context.builder.target, self.vector_count)
        with self.emit_task_loop(context, tile_height) as task:
            task.emit_tiles(self.microkernel)

    @contextmanager
    def emit_task_loop(
        self, context: KernelContext, tile_height: Operand, tiles_per_block: int = _TILES_PER_BLOCK
    ) -> Iterator["GemmTask"]:
        """Declare the tasks, and loop over those of this call."""
        builder, scope, width = context.builder, context.scope, self.get_panel_width(context.builder.target)
        axes = self.batch, self.row, self.column, self.segment, self.k
        batch_size, row_count, column_count, segment_count, length = map(scope.emit_extent, axes)
        length //= self.microkernel.k_group
        panel_count, tile_count = builder.ceil_divide(column_count, width), builder.ceil_divide(row_count, tile_height)

        tasks_per_block = batch_size * panel_count
        block_count = _count_row_blocks(context, tile_count, tiles_per_block, tasks_per_block)
        task_count = tasks_per_block * block_count
        work = batch_size * builder.maximum(row_count, 4) * column_count * segment_count * length
        is_single_threaded = work < _MIN_PARALLEL_WORK
        context.declare_tasks(builder.select(is_single_threaded, 1, task_count))

        with builder.emit_for(context.task, builder.select(is_single_threaded, task_count, context.task + 1)) as task:
            panel, block = task % panel_count, task // panel_count % block_count
            batch = task // (panel_count * block_count)
            panel_size = self.count_panel_words(segment_count * length)
            panels = scope.pointers[self.panels].cast(self.microkernel.panel_dtype) + batch * panel_count * panel_size
            wraps_around = (panel + 1 >= panel_count) & (block + 1 < block_count)
            next_panel = panels + builder.select(wraps_around, 0, panel + 1) * panel_size
            tile_range = context.split_range(tile_count, block, block_count)
            first, end = (get_first_row(tile, tile_count, row_count) for tile in tile_range)
            yield GemmTask(
                self,
                context,
                scope.create_child({self.batch: batch}),
                get_row=first.__add__,
                row_count=end - first,
                first_column=panel * width,
                panel=panels + panel * panel_size,
                next_panel=_select_prefetch_panel(context, next_panel, task, task_count, block_count),
            )


def _count_row_blocks(context: KernelContext, tile_count: Value, tiles_per_block: int, tasks_per_block: Value) -> Value:
    builder, thread_count = context.builder, context.thread_count
    for_cache = builder.ceil_divide(tile_count, tiles_per_block)
    for_balance = builder.ceil_divide(thread_count * _TASKS_PER_THREAD, tasks_per_block)
    for_balance = builder.minimum(for_balance, tile_count // _MIN_TILES_PER_BLOCK)
    count = builder.maximum(builder.maximum(for_cache, for_balance), builder.ceil_divide(thread_count, tasks_per_block))
    # With a whole number of blocks per thread, a thread's rows stay in its cache from one kernel to the next.
    rounded = builder.ceil_divide(count, thread_count) * thread_count
    is_uneven = (count * tasks_per_block % thread_count > 0) & (tile_count > 4)
    count = builder.select(is_uneven | ((for_cache > 1) & (rounded <= tile_count // 4)), rounded, count)
    return builder.select(thread_count > 1, builder.minimum(count, tile_count), for_cache)


def _select_prefetch_panel(
    context: KernelContext, panel: Pointer, task: Value, task_count: Value, block_count: Value
) -> Pointer:
    """Return `panel`, or this thread's likely first weights in the next GEMM if `task` is this thread's last."""
    builder, weights = context.builder, context.block[abi.NEXT_WEIGHTS]
    thread_count = builder.minimum(context.thread_count, task_count)
    thread = ((task + 1) * thread_count - 1) // task_count
    is_last = (task + 1 >= context.split_range(task_count, thread, thread_count)[1]) & (weights > 0)
    start = weights + builder.select(block_count > 1, 0, context.block[abi.NEXT_WEIGHT_BYTES] * thread // thread_count)
    return builder.to_pointer(builder.select(is_last, start, panel.address), panel.dtype)


def get_first_row(tile: Value, tile_count: Value, row_count: Value) -> Value:
    """Distribute the rows evenly, because a tile of very few rows is slow."""
    return tile * (row_count // tile_count) + tile.builder.minimum(tile, row_count % tile_count)


def emit_padded_address(context: KernelContext, scope: Emitter, left: Read, bounds_checks: tuple[Dim, ...]) -> Value:
    """Return the address of `left`, or that of zeros if any of `bounds_checks` is negative."""
    address = (scope.pointers[left.buffer] + scope.emit_index(left.address)).address
    for check in bounds_checks:
        address = scope.builder.select(scope.emit_index(check) >= 0, address, context.block[abi.ZEROS])
    return address


@dataclass(frozen=True)
class GemmTask:
    """The multiplication of a block of rows by one panel."""

    gemm: Gemm
    context: KernelContext
    scope: Emitter
    get_row: Callable[[Value], Value]  # Maps an index among this task's rows to a row of the GEMM.
    row_count: Value  # Positive.
    first_column: Value
    panel: Pointer
    next_panel: Pointer  # The panel that this thread is likely to read next.
    packed_rows: tuple[Pointer, int] | None = None  # A contiguous copy of the rows to read instead, and its stride.
    # Takes a vector of accumulated sums, its row index in this task and its column. Returns the true sums.
    correct_sums: Callable[[Value, Value, Value], Value] = lambda sums, _row, _column: sums

    @property
    def width(self) -> int:
        return self.gemm.get_panel_width(self.context.builder.target)

    @property
    def panel_copy(self) -> Pointer:
        """Scratch memory for one K block in float32. It ends at `L2_SCRATCH_BYTES`."""
        return self.context.scratch + (abi.L2_SCRATCH_BYTES // 4 - K_BLOCK_SIZE * self.width)

    @contextmanager
    def emit_tile_loop(self, tile_count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Yield a tile's index, first row and row count."""
        with self.context.builder.emit_for(0, tile_count) as tile:
            first = get_first_row(tile, tile_count, self.row_count)
            yield tile, first, get_first_row(tile + 1, tile_count, self.row_count) - first

    def call_microkernel(self, microkernel: Microkernel, row_count: Value, arguments: MicrokernelArguments) -> None:
        microkernel.emit_call(self.context.microkernel_table, self.gemm.vector_count, row_count, arguments)

    def emit_tiles(
        self, microkernel: Microkernel, emit_call: Callable[[Value, Value, MicrokernelArguments], None] | None = None
    ) -> None:
        """Loop over K blocks and tiles. `emit_call(tile, row_count, arguments)` replaces the call of `microkernel`."""
        gemm, scratch, builder, width = self.gemm, self.context.scratch, self.context.builder, self.width
        segment_count, length = map(self.scope.emit_extent, (gemm.segment, gemm.k))
        length //= microkernel.k_group
        if self.packed_rows:
            segment_count, length = builder.to_value(1), segment_count * length
        tile_count = builder.ceil_divide(self.row_count, microkernel.get_tile_height(builder.target, gemm.vector_count))
        table = scratch.cast(INT64)
        block_sums = scratch.cast(microkernel.accumulator_dtype) + 2 * MAX_TILE_ROWS * _MAX_SEGMENTS
        k_stride = self.scope.emit_index(dims.get_coefficient(gemm.left.address, gemm.k) or 0)
        panel_row_bytes = gemm.count_panel_words(builder.to_value(self.panel.dtype.itemsize))
        prefetch_stride = builder.ceil_divide(panel_row_bytes, 4 * tile_count) * 4

        # A K block is several short segments, or part of one long segment.
        max_segments = builder.minimum(builder.maximum(K_BLOCK_SIZE // length, 1), _MAX_SEGMENTS)
        block_segments = builder.ceil_divide(segment_count, builder.ceil_divide(segment_count, max_segments))
        period_count = builder.ceil_divide(length, builder.ceil_divide(length, K_BLOCK_SIZE) * PAIRING_PERIOD)
        block_length = period_count * PAIRING_PERIOD
        is_one_block = (block_segments >= segment_count) & (block_length >= length)
        with (
            builder.emit_for(0, segment_count, block_segments) as segment,
            builder.emit_for(0, length, block_length) as k,
        ):
            count = builder.minimum(block_segments, segment_count - segment)
            k_shape = count, builder.minimum(block_length, length - k)
            k_offset, step_count = segment * length + k, count * k_shape[1]
            is_final = k_offset + step_count >= segment_count * length
            panel = self.panel + gemm.count_panel_words(k_offset)
            # Several tiles each prefetch a part of the next K block. A single tile is memory-bound and prefetches at a
            # fixed distance, because the next block may belong to another thread.
            next_block = self.next_panel.address, (panel + gemm.count_panel_words(step_count)).address
            prefetch_start = builder.select(is_final, *next_block)
            prefetch_start = builder.select(tile_count > 1, prefetch_start, panel.address + PREFETCH_DISTANCE_BYTES)
            with self.emit_tile_loop(tile_count) as (tile, first, row_count):
                self._fill_indirection_buffer(table, first, row_count, segment, count, k)
                with builder.emit_if(is_final):
                    self.prefetch_epilogue_operands(first, row_count)
                sums = block_sums + builder.select(is_one_block, 0, first * width)
                prefetch = builder.to_pointer(prefetch_start + tile * step_count * prefetch_stride), prefetch_stride
                arguments = MicrokernelArguments(table, *k_shape, k_stride, panel, width, sums, k_offset, *prefetch)
                if emit_call:
                    emit_call(tile, row_count, arguments)
                else:
                    self.call_microkernel(microkernel, row_count, arguments)
                with builder.emit_if(is_final):
                    self.emit_epilogue(sums, first, row_count)

    def _fill_indirection_buffer(
        self, table: Pointer, first_row: Value, row_count: Value, first_segment: Value, segment_count: Value, k: Value
    ) -> None:
        gemm, builder = self.gemm, self.context.builder
        if self.packed_rows:
            rows, stride = self.packed_rows
            start = (rows + (first_row * stride + k)).address
            table.store(0, start + builder.iota(MAX_TILE_ROWS) * (stride * rows.dtype.itemsize))
            return
        with builder.emit_for(0, row_count) as row:
            indices = {gemm.row: self.get_row(first_row + row), gemm.k: k * gemm.microkernel.k_group}
            row_scope = self.scope.create_child(indices)
            row_scope.hoist_invariants(map(scalars.Index, (gemm.left.address, *gemm.bounds_checks)))
            with builder.emit_for(0, segment_count) as segment:
                scope = row_scope.create_child({gemm.segment: first_segment + segment})
                address = emit_padded_address(self.context, scope, gemm.left, gemm.bounds_checks)
                table[segment * MAX_TILE_ROWS + row] = address

    def prefetch_epilogue_operands(self, first_row: Value, row_count: Value) -> None:
        gemm = self.gemm
        reads = [
            node
            for node in scalars.iterate_subexpressions(gemm.store.value, gemm.store.target)
            if isinstance(node, Read) and not node.children and gemm.row in node.symbols
            if dims.get_coefficient(node.address, gemm.column) == 1
        ]
        with self.context.builder.emit_for(0, row_count) as row:
            scope = self.scope.create_child({gemm.row: self.get_row(first_row + row), gemm.column: self.first_column})
            for read in reads:
                pointer, offset, _ = scope.emit_address(read)
                for column in range(0, self.width, CACHE_LINE_BYTES // read.dtype.itemsize):
                    pointer.prefetch(offset + column)

    def emit_epilogue(self, sums: Pointer, first_row: Value, row_count: Value) -> None:
        gemm, builder, width = self.gemm, self.context.builder, self.width
        column_count = get_extent(gemm.column)

        def divides_columns(lanes: int) -> bool:
            return isinstance(column_count, int) and column_count % lanes == 0

        is_contiguous = not count_strided_reads([gemm.store.value, gemm.store.target], gemm.column)
        lanes = width if is_contiguous and width.bit_count() == 1 and divides_columns(width) else builder.target.lanes
        end = builder.minimum(self.first_column + width, self.scope.emit_index(column_count))
        with builder.emit_for(0, row_count) as row:
            row_scope = self.scope.create_child({gemm.row: self.get_row(first_row + row)})
            row_scope.hoist_invariants([gemm.store.value])
            with builder.emit_for(self.first_column, end, lanes) as column:
                scope = row_scope.vectorize_axis(gemm.column, column, lanes, None if divides_columns(lanes) else end)
                vector = sums.load(row * width + (column - self.first_column), lanes)
                vector = self.correct_sums(vector, first_row + row, column)
                scope.create_child({scalars.make_accumulator(vector.dtype): vector}).emit_store(gemm.store)
