"""The main kernel of Winograd convolution.

For a block of patches, a task transforms the inputs, runs one GEMM per point with the transformed filters, and applies
the output transform. All intermediates stay in the thread's scratch memory. Patches that fail the check in
`winograd_check.py` are computed by direct convolution instead.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from partita.ir.dims import Symbol
from partita.ir.dtypes import FLOAT32, INT64
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import Store
from partita_compiler.ir.scalars import Accumulator
from partita_compiler.ir.tensors import Axes, get_extent, get_extents, linearize_index
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.convolution.toom_cook import Transform
from partita_cpu.kernels.convolution.winograd_inputs import CACHE_LINE_ELEMENTS, Patches
from partita_cpu.kernels.gemm.blocked import Gemm, GemmTask
from partita_cpu.kernels.microkernels.base import MAX_TILE_ROWS, Microkernel, MicrokernelArguments
from partita_cpu.kernels.microkernels.floats import FLOAT32_MICROKERNEL
from partita_cpu.runtime.abi import L2_SCRATCH_BYTES

_RESERVED_ELEMENTS = 4096  # Scratch memory for the indirection buffer and the outputs of one patch.
SCRATCH_ELEMENTS = L2_SCRATCH_BYTES // FLOAT32.itemsize - _RESERVED_ELEMENTS
_TASKS_PER_THREAD = 8
# Scratch offsets, beyond the part that stays in L2 cache, of arrays with an entry for each patch or output.
_FLAGS, _ACCEPTED_PATCHES, _REJECTED_ROWS = (n * L2_SCRATCH_BYTES // 4 for n in (1, 2, 3))


@dataclass(frozen=True)
class Winograd(Kernel):
    patches: Patches
    transformed: Buffer | None  # The output of `WinogradInputs`. Without it, each task transforms its own patches.
    panels: Buffer  # A header, then [panel, point, channel, column within the panel].
    vector_count: int  # The width of a panel.
    block_size: int  # The maximum number of patches in one GEMM.
    outputs: Axes  # Batch, then the spatial axes.
    column: Symbol
    store: Store
    direct: Gemm  # The same convolution, for the patches that fail the check.

    @property
    def microkernels(self) -> tuple[Microkernel, ...]:
        return self.direct.microkernels

    @property
    def streamed_weights(self) -> Buffer:
        return self.panels

    @property
    def _column_count(self) -> int:
        return int(get_extent(self.column))

    def emit_body(self, context: KernelContext) -> None:
        builder, scope, patches, thread_count = context.builder, context.scope, self.patches, context.thread_count
        width = self.vector_count * builder.target.lanes
        height = FLOAT32_MICROKERNEL.get_tile_height(builder.target, self.vector_count)
        patch_count, panel_count = scope.emit_index(patches.count), -(-self._column_count // width)
        sums = context.scratch + _RESERVED_ELEMENTS

        # Blocks consist of whole tiles, and their count is rounded up to balance the threads.
        tile_count = builder.ceil_divide(patch_count, height)
        splits = panel_count if self.transformed else 1
        block_count = builder.ceil_divide(tile_count, self.block_size // height)
        balanced = builder.ceil_divide(builder.ceil_divide(block_count * splits, thread_count) * thread_count, splits)
        block_count = builder.minimum(balanced, tile_count)
        task_count = builder.minimum(block_count * splits, thread_count * _TASKS_PER_THREAD)
        context.declare_tasks(task_count)

        with builder.emit_for(*context.split_range(block_count * splits, context.task, task_count)) as item:
            first, end = context.split_range(patch_count, item % block_count, block_count)
            stride: Operand
            if self.transformed:
                rows = scope.pointers[self.transformed] + first * patches.row_length
                stride, first_panel = scope.emit_index(patches.point_stride), item // block_count
                flags = scope.pointers[self.transformed] + (patches.point_count * stride + first)
                panel_range: tuple[Operand, Operand] = first_panel, first_panel + 1
            else:
                rows = sums + patches.point_count * (self.block_size * width + CACHE_LINE_ELEMENTS)
                stride = self.block_size * patches.row_length + CACHE_LINE_ELEMENTS
                flags, panel_range = context.scratch + _FLAGS, (0, panel_count)
                patches.transform_inputs(context, self.panels, first, end - first, rows, stride, flags)
            accepted_count, rejected_count = self._partition_patches(context, flags, first, end)
            accepted = (context.scratch + _ACCEPTED_PATCHES).cast(INT64)
            with builder.emit_if(accepted_count > 0), builder.emit_for(*panel_range) as panel:
                self._multiply_panel(context, rows, stride, first, accepted_count, panel)
                with builder.emit_for(0, accepted_count) as index:
                    self._emit_epilogue(context, sums + index * width, first + accepted[index], panel * width)
            with builder.emit_if(rejected_count > 0), builder.emit_for(*panel_range) as panel:
                self._emit_direct_fallback(context, rejected_count, panel)

    def _partition_patches(self, context: KernelContext, flags: Pointer, first: Value, end: Value) -> list[Value]:
        """List the accepted patches, and the output rows of the others. Return both counts."""
        builder = context.builder
        patches, rows = ((context.scratch + offset).cast(INT64) for offset in (_ACCEPTED_PATCHES, _REJECTED_ROWS))
        patch_count, row_count = builder.new_variable(0), builder.new_variable(0)
        row = linearize_index([axis.dim for axis in self.outputs], get_extents(self.outputs))
        with builder.emit_for(0, end - first) as patch:
            is_accepted = flags[patch] > 0
            patches[patch_count.value] = patch
            patch_count.value += is_accepted.to(INT64)
            with builder.emit_if(~is_accepted), self._iterate_outputs(context.scope, first + patch) as (scope, _):
                rows[row_count.value] = scope.emit_index(row)
                row_count.value += 1
        return [patch_count.value, row_count.value]

    def _emit_direct_fallback(self, context: KernelContext, row_count: Value, panel: Value) -> None:
        gemm, rows = self.direct, (context.scratch + _REJECTED_ROWS).cast(INT64)
        scope = context.scope.create_child({gemm.batch: 0})
        panel_size = gemm.count_panel_words(scope.emit_extent(gemm.segment) * scope.emit_extent(gemm.k))
        weights = scope.pointers[gemm.panels] + panel * panel_size
        first_column = panel * gemm.get_panel_width(context.builder.target)
        task = GemmTask(gemm, context, scope, rows.load, row_count, first_column, weights, weights + panel_size)
        task.emit_tiles(gemm.microkernel)

    def _multiply_panel(
        self, context: KernelContext, rows: Pointer, stride: Operand, first_patch: Value, count: Value, panel: Value
    ) -> None:
        """Multiply the `count` accepted patches of a block by one panel."""
        builder, patches, table = context.builder, self.patches, context.scratch.cast(INT64)
        width, k_size = self.vector_count * builder.target.lanes, patches.channel_count
        block_sums, accepted = context.scratch + _RESERVED_ELEMENTS, (context.scratch + _ACCEPTED_PATCHES).cast(INT64)
        tile_count = builder.ceil_divide(count, FLOAT32_MICROKERNEL.get_tile_height(builder.target, self.vector_count))
        min_height, remainder = count // tile_count, count % tile_count
        prefetch_stride = builder.ceil_divide(width, 4 * tile_count) * 4
        prefetched_count = builder.new_variable(0)
        with builder.emit_for(0, patches.point_count) as point, builder.emit_for(0, tile_count) as tile:
            with builder.emit_loop() as break_unless:  # Distribute the prefetches evenly, as a burst would stall.
                call_count = point * tile_count + tile + 1
                break_unless(prefetched_count.value * patches.point_count * tile_count < call_count * count)
                self._prefetch_patch(context, first_patch + accepted[prefetched_count.value], panel)
                prefetched_count.value += 1
            first = tile * min_height + builder.minimum(tile, remainder)
            offsets = accepted.load(first, MAX_TILE_ROWS) * (patches.row_length * FLOAT32.itemsize)
            table.store(0, (rows + point * stride).address + offsets)
            weight_offset = (panel * patches.point_count + point) * (k_size * width) + patches.header_length
            weights = context.scope.pointers[self.panels] + weight_offset
            sums = block_sums + (point * (self.block_size * width + CACHE_LINE_ELEMENTS) + first * width)
            prefetch = weights + (tile * prefetch_stride + width) * k_size, prefetch_stride * FLOAT32.itemsize
            arguments = MicrokernelArguments(table, 1, k_size, 1, weights, width, sums, 0, *prefetch)
            height = min_height + (tile < remainder).to(INT64)
            FLOAT32_MICROKERNEL.emit_call(context.microkernel_table, self.vector_count, height, arguments)

    def _emit_epilogue(self, context: KernelContext, sums: Pointer, patch: Value, first_column: Value) -> None:
        builder, patches, lanes = context.builder, self.patches, context.builder.target.lanes
        width, column_count = self.vector_count * lanes, self._column_count
        outputs, stride = context.scratch + 4 * CACHE_LINE_ELEMENTS, self.block_size * width + CACHE_LINE_ELEMENTS
        with builder.emit_for(0, width, lanes) as column:
            values = [sums.load(column + point * stride, lanes) for point in range(patches.point_count)]
            for position, output in enumerate(patches.apply_transforms(Transform.transform_outputs, values)):
                outputs.store(column + position * width, output)
        end = builder.minimum(first_column + width, column_count)
        lanes = width if column_count % width == 0 and width.bit_count() == 1 else lanes
        with self._iterate_outputs(context.scope, patch) as (scope, index):
            scope.hoist_invariants([self.store.value, self.store.target])
            with builder.emit_for(first_column, end, lanes) as column:
                inner = scope.vectorize_axis(self.column, column, lanes, end if column_count % lanes else None)
                output = outputs.load(index * width + column - first_column, lanes)
                inner.create_child({Accumulator(): output}).emit_store(self.store)

    @contextlib.contextmanager
    def _iterate_outputs(self, scope: Emitter, patch: Value) -> Iterator[tuple[Emitter, Value]]:
        """Loop over the outputs of a patch that are in bounds. Yield a scope and the index within the patch."""
        builder, patches, (image, *origin) = scope.builder, self.patches, self.patches.get_origin(scope, patch)
        scope, index = scope.create_child({self.outputs[0]: image}), builder.to_value(0)
        spatial_axes = zip(self.outputs[1:], origin, patches.windows, patches.transforms, strict=True)
        with contextlib.ExitStack() as stack:
            for axis, start, window, transform in spatial_axes:
                remaining = builder.maximum(scope.emit_extent(axis) - start, 0)
                count = builder.minimum(builder.ceil_divide(remaining, window.dilation), transform.output_count)
                offset = stack.enter_context(builder.emit_for(0, count))
                scope = scope.create_child({axis: start + offset * window.dilation})
                index = index * transform.output_count + offset
            yield scope, index

    def _prefetch_patch(self, context: KernelContext, patch: Value, panel: Value) -> None:
        """Prefetch the operands of a patch's epilogue, and the inputs of one patch in the next block."""
        patches, width = self.patches, self.vector_count * context.builder.target.lanes
        with self._iterate_outputs(context.scope, patch) as (scope, _):
            scope.create_child({self.column: panel * width}).prefetch_operands(self.store, self.outputs, width)
        if self.transformed:
            return
        batch, channel, *spatial_axes = patches.axes
        with self._iterate_outputs(context.scope, patch + self.block_size) as (scope, _):
            # Only the last input of each window has not been read by an earlier patch.
            indices = {batch: scope.emit_index(self.outputs[0].dim)}
            for axis, output, window in zip(spatial_axes, self.outputs[1:], patches.windows, strict=True):
                indices[axis] = scope.emit_index(output.dim + window.effective_kernel_size - 1 - window.pad_begin)
            padded_columns = -(-self._column_count // width) * width
            with context.builder.emit_for(panel * width, patches.channel_count, padded_columns) as start:
                scope.create_child(indices | {channel: start}).prefetch_read(patches.input, width)
