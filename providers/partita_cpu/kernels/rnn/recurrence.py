"""The kernel for recurrent networks.

A task runs all time steps for one direction and one block of the batch. Each step multiplies the block's states by the
packed weights and applies the gate expressions. A small batch is memory-bound, so there the threads split the weights.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from partita.ir.dtypes import FLOAT32, INT64
from partita_compiler.backend.weight_cache import WeightView
from partita_compiler.ir import kernel_ops, scalars
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.scalars import Read, Rewriter
from partita_compiler.ir.templates import GateProjection, Phase, Recurrence, RecurrentState
from partita_compiler.ir.tensors import drop_unit_axes, get_extent, get_extents, get_indices, linearize_index, make_axes
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, KernelContext, PrepackFunction
from partita_cpu.kernels.gemm.planning import append_copy_kernel
from partita_cpu.kernels.loops.loop_nest import LoopNestKernel
from partita_cpu.kernels.microkernels.base import DenseMicrokernel, Microkernel, MicrokernelArguments, RegisterTile
from partita_cpu.kernels.microkernels.floats import FLOAT32_MICROKERNEL
from partita_cpu.kernels.rnn import barrier
from partita_cpu.kernels.rnn.barrier import CooperativeBarrier

BLOCK_ROWS = 48  # The rows of the batch in one task, whose sums must stay in cache.
MAX_COOPERATIVE_ROWS = 4
_GEMV_ACCUMULATOR_COUNT = 8
_MIN_WEIGHTS_PER_PART = 1 << 16  # Amortizes synchronizing at each time step.
_MIN_PARALLEL_WORK = 1 << 18  # Multiply-adds.


@dataclass(frozen=True)
class WeightLayout:
    """The panel layout of a phase's weights. Each gate starts at a vector boundary."""

    gate_count: int
    hidden_size: int
    lanes: int
    vector_count: int
    microkernel: DenseMicrokernel

    @property
    def k_steps(self) -> int:
        return -(-self.hidden_size // self.microkernel.k_group)

    @property
    def gate_stride(self) -> int:
        return -(-self.hidden_size // self.lanes) * self.lanes

    @property
    def width(self) -> int:
        return self.vector_count * self.lanes

    @property
    def panel_count(self) -> int:
        return -(-self.gate_count * self.gate_stride // self.width)

    @property
    def panel_size(self) -> int:
        return self.microkernel.count_panel_words(self.k_steps, self.width)

    def pack_weights(self, weights: np.ndarray) -> np.ndarray:
        """Pack [direction, K, gate, unit] into [direction, panel]."""
        k_size = self.k_steps * self.microkernel.k_group
        padding = (0, 0), (0, k_size - self.hidden_size), (0, 0), (0, self.gate_stride - self.hidden_size)
        return self.microkernel.pack_weights(np.pad(weights, padding).reshape(len(weights), k_size, -1), self.width)


def build_rnn_kernels(
    recurrence: Recurrence, rows: Read, target: Target, prepack: PrepackFunction
) -> tuple[list[Kernel], "RnnKernel"]:
    """Return the setup kernels, and the kernel for the time loop."""
    _, direction, batch, unit = recurrence.axes
    kernels: list[Kernel] = []
    phases, layouts = [], []
    for phase in recurrence.phases:
        gate_count, hidden_size = int(get_extent(phase.gate)), int(get_extent(unit))
        microkernel: DenseMicrokernel = FLOAT32_MICROKERNEL
        if phase.quantized_state is not None:
            microkernel = DenseMicrokernel.get_entry(target, phase.quantized_state.dtype, phase.weights.dtype)
        vector_count = min(microkernel.list_vector_counts(target)[-1], gate_count * -(-hidden_size // target.lanes))
        layout = WeightLayout(gate_count, hidden_size, target.lanes, vector_count, microkernel)
        panels = _pack_weights(kernels, recurrence, phase, layout, prepack)
        phases.append(replace(phase, weights=Read(panels, 0)))
        layouts.append(layout)
    column_count = max(layout.panel_count * layout.width for layout in layouts)
    sum_count = get_extent(direction) * get_extent(batch) * column_count
    sums = Buffer(layouts[0].microkernel.accumulator_dtype, sum_count)
    packed_recurrence = replace(recurrence, phases=tuple(phases))
    words = make_axes((get_extent(direction) * barrier.STATE_WORDS,))
    clear, barriers = kernel_ops.materialize_expression(scalars.make_literal(0, INT64), words)
    rnn_kernel = RnnKernel(packed_recurrence, tuple(layouts), rows.buffer, sums, column_count, barriers.buffer)
    return [*kernels, LoopNestKernel(clear)], rnn_kernel


def _pack_weights(
    kernels: list[Kernel], recurrence: Recurrence, phase: Phase, layout: WeightLayout, prepack: PrepackFunction
) -> Buffer:
    """Prepack constant weights, or else append a kernel that packs the weights at run time."""
    (_, direction, _, unit), k = recurrence.axes, recurrence.reduction_axis
    if view := WeightView.from_read(phase.weights, (direction, k, phase.gate, unit)):
        return prepack(view.buffer, (view.layout, layout), lambda: layout.pack_weights(view.to_array()))
    axes = panel, lane = make_axes((layout.panel_count, layout.width))
    column = linearize_index(get_indices(axes), get_extents(axes))
    gate, unit_index = column // layout.gate_stride, column % layout.gate_stride
    weight = Rewriter({phase.gate: gate, unit: unit_index})(phase.weights)
    value = scalars.make_bounds_check([(gate, layout.gate_count), (unit_index, layout.hidden_size)], weight, 0)
    return append_copy_kernel(kernels, value, drop_unit_axes((direction, panel, k, lane))).buffer


@dataclass(frozen=True)
class RnnKernel(Kernel):
    recurrence: Recurrence  # Each phase's weights are a read of the start of its panels.
    layouts: tuple[WeightLayout, ...]
    rows: Buffer
    sums: Buffer  # For each block: [panel, row, column within the panel].
    column_count: int  # The columns of `sums` for each row of the batch.
    barriers: Buffer  # The state of each direction's `CooperativeBarrier`.

    @property
    def microkernels(self) -> tuple[Microkernel, ...]:
        return tuple({layout.microkernel for layout in self.layouts})

    @property
    def weight_words(self) -> int:
        """The size of one direction's weights."""
        return self.column_count * self.layouts[0].k_steps

    @property
    def max_parts(self) -> int:
        """The maximum number of parts into which the weights are split."""
        return min(self.weight_words // _MIN_WEIGHTS_PER_PART, barrier.MAX_PARTS)

    def choose_thread_count(self, context: KernelContext) -> Value:
        _, direction, batch, _ = self.recurrence.axes
        steps = get_extent(self.recurrence.time) * get_extent(direction) * get_extent(batch)
        work = context.scope.emit_index(steps) * self.weight_words
        return context.builder.select(work < _MIN_PARALLEL_WORK, 1, context.thread_count)

    def emit_body(self, context: KernelContext) -> None:
        builder, scope, recurrence = context.builder, context.scope, self.recurrence
        direction_count, batch = len(recurrence.is_reversed), scope.emit_extent(recurrence.axes[2])
        thread_count = self.choose_thread_count(context)
        min_blocks = builder.ceil_divide(batch, BLOCK_ROWS) * direction_count
        balanced_count = builder.ceil_divide(min_blocks, thread_count) * thread_count
        block_count = builder.minimum(builder.ceil_divide(balanced_count, direction_count), batch)
        part_count = builder.minimum(thread_count // direction_count, self.max_parts)
        is_cooperative = (part_count > 1) & (batch <= MAX_COOPERATIVE_ROWS)
        part_count = builder.select(is_cooperative, part_count, 1)
        block_count = builder.select(is_cooperative, 1, block_count)
        task_count = part_count * block_count * direction_count
        context.declare_tasks(builder.select(thread_count > 1, task_count, 1))
        with builder.emit_for(context.task, builder.select(thread_count > 1, context.task + 1, task_count)) as task:
            direction, private_state = task // (part_count * block_count), context.scratch.cast(INT64)
            CooperativeBarrier.reset_private_state(private_state)
            shared_state = scope.pointers[self.barriers] + direction * barrier.STATE_WORDS
            state = builder.to_pointer(builder.select(is_cooperative, shared_state.address, private_state.address))
            first, end = context.split_range(batch, task % block_count, block_count)
            stages = CooperativeBarrier(state, task % part_count, part_count)
            BatchBlock(self, context, direction, first, end - first).emit_time_loop(stages)


@dataclass(frozen=True)
class BatchBlock:
    """Consecutive rows of the batch, in one direction."""

    kernel: RnnKernel
    context: KernelContext
    direction: Value
    first: Value
    count: Value

    def emit_time_loop(self, stages: CooperativeBarrier) -> None:
        stages.emit_stage(0, lambda _: None, self.initialize_states)
        phases = list(zip(self.kernel.recurrence.phases, self.kernel.layouts, strict=True))
        with self.context.builder.emit_for(0, self.get_max_length()) as step:
            for index, (phase, layout) in enumerate(phases, 1):
                stages.emit_stage(
                    step * len(phases) + index,
                    partial(self.multiply_weights, phase, layout, step, stages.part_count),
                    partial(self.emit_epilogue, phase, layout, step),
                )

    def get_max_length(self) -> Value:
        builder, length = self.context.builder, self.kernel.recurrence.length
        max_length = builder.new_variable(0)
        with builder.emit_for(0, self.count) as row:
            max_length.value = builder.maximum(max_length.value, self._get_scope(row).emit_value(length))
        return max_length.value

    def _get_scope(self, row: Value) -> Emitter:
        _, direction, batch, _ = self.kernel.recurrence.axes
        return self.context.scope.create_child({direction: self.direction, batch: self.first + row})

    def _get_time_index(self, step: Value, length: Value) -> Value:
        flags = sum(flag << index for index, flag in enumerate(self.kernel.recurrence.is_reversed))
        is_reversed = (self.context.builder.to_value(flags) >> self.direction) & 1
        return self.context.builder.select(is_reversed > 0, length - 1 - step, step)

    def _get_row(self, time: Operand, row: Value) -> Pointer:
        scope, axes = self.context.scope, self.kernel.recurrence.axes
        direction_count, batch, hidden_size = map(scope.emit_extent, axes[1:])
        row_index = (direction_count * time + self.direction) * batch + self.first + row
        return scope.pointers[self.kernel.rows] + row_index * hidden_size

    def _get_state(self, index: int, row: Value) -> Pointer:
        return self._get_row(self.context.scope.emit_extent(self.kernel.recurrence.time) + index, row)

    def _get_sums(self, layout: WeightLayout, panel: Value, row: Value) -> Pointer:
        scope = self.context.scope
        start = self.direction * scope.emit_extent(self.kernel.recurrence.axes[2]) + self.first
        offset = start * self.kernel.column_count + (panel * self.count + row) * layout.width
        return scope.pointers[self.kernel.sums] + offset

    def _vectorize_units(self, scope: Emitter, first: Value) -> Emitter:
        layout = self.kernel.layouts[0]
        limit = layout.hidden_size if layout.hidden_size % layout.lanes else None
        return scope.vectorize_axis(self.kernel.recurrence.axes[3], first, layout.lanes, limit)

    def initialize_states(self) -> None:
        builder, recurrence, layout = self.context.builder, self.kernel.recurrence, self.kernel.layouts[0]
        with builder.emit_for(0, self.count) as row, builder.emit_for(0, layout.hidden_size, layout.lanes) as unit:
            scope = self._get_scope(row)
            length, units = scope.emit_value(recurrence.length), self._vectorize_units(scope, unit)
            for index, initial in enumerate(recurrence.initial):
                value = builder.select(length > 0, units.emit_value(initial), 0).splat(layout.lanes)
                self._get_state(index, row).store(unit, value, units.mask)
            with builder.emit_for(length, scope.emit_extent(recurrence.time)) as time:
                zeros = builder.to_value(0, FLOAT32).splat(layout.lanes)
                self._get_row(time, row).store(unit, zeros, units.mask)

    def _get_left_row(self, phase: Phase, row: Value) -> Pointer:
        return self._get_state(phase.operand, row)

    def multiply_weights(self, phase: Phase, layout: WeightLayout, step: Value, part_count: Value, part: Value) -> None:
        context, builder = self.context, self.context.builder
        assert isinstance(phase.weights, Read)
        weights = context.scope.pointers[phase.weights.buffer].cast(layout.microkernel.panel_dtype)
        weights += self.direction * (layout.panel_count * layout.panel_size)
        start, stop = context.split_range(layout.panel_count, part, part_count)

        def get_panel(position: Value) -> Value:
            """Reverse the order on odd steps, so that each step starts with the panels that are still in cache."""
            return builder.select((step & 1) > 0, start + stop - 1 - position, position)

        group_size = min(_GEMV_ACCUMULATOR_COUNT // layout.vector_count, layout.panel_count)
        with builder.emit_if(self.count < 2), builder.emit_for(start, stop, group_size) as position:
            panels = [get_panel(builder.minimum(position + offset, stop - 1)) for offset in range(group_size)]
            self._multiply_single_row(phase, layout, weights, panels)
        with builder.emit_if(self.count > 1):
            table = context.scratch.cast(INT64) + barrier.STATE_WORDS
            with builder.emit_for(0, self.count) as row:
                table[row] = self._get_left_row(phase, row).address
            with builder.emit_for(start, stop) as position:
                self._multiply_tiles(layout, table, weights, get_panel(position))

    def _multiply_tiles(self, layout: WeightLayout, table: Pointer, weights: Pointer, panel: Value) -> None:
        context, builder, microkernel = self.context, self.context.builder, layout.microkernel
        weights += panel * layout.panel_size
        tile_count = builder.ceil_divide(self.count, microkernel.get_tile_height(builder.target, layout.vector_count))
        with builder.emit_for(0, tile_count) as tile:
            first, end = context.split_range(self.count, tile, tile_count)
            sums = self._get_sums(layout, panel, first)
            args = MicrokernelArguments(table + first, 1, layout.k_steps, 1, weights, layout.width, sums, 0, weights, 0)
            microkernel.emit_call(context.microkernel_table, layout.vector_count, end - first, args)

    def _multiply_single_row(self, phase: Phase, layout: WeightLayout, weights: Pointer, panels: list[Value]) -> None:
        """Multiply by several panels at once, as one tile of one row has too few accumulators to hide FMA latency."""
        builder, microkernel, row = self.context.builder, layout.microkernel, self.context.builder.to_value(0)
        left_row = self._get_left_row(phase, row)
        tiles = [(panel, RegisterTile(builder, microkernel, 1, layout.vector_count)) for panel in panels]
        with builder.emit_for(0, layout.k_steps) as k:
            left = microkernel.broadcast_left(left_row, k)
            first = weights + microkernel.count_panel_words(k, layout.width)
            for panel, tile in tiles:
                panel_row = microkernel.load_panel_row(first + panel * layout.panel_size, layout.vector_count)
                tile.accumulate_step([left], panel_row)
        for panel, tile in tiles:
            tile.store_sums(self._get_sums(layout, panel, row), layout.width)

    def emit_epilogue(self, phase: Phase, layout: WeightLayout, step: Value) -> None:
        builder = self.context.builder
        with builder.emit_for(0, self.count) as row:
            length = self._get_scope(row).emit_value(self.kernel.recurrence.length)
            with builder.emit_if(step < length):
                self._update_states(phase, layout, row, self._get_time_index(step, length))

    def _update_states(self, phase: Phase, layout: WeightLayout, row: Value, time: Value) -> None:
        builder, recurrence, lanes = self.context.builder, self.kernel.recurrence, layout.lanes
        scope = self._get_scope(row).create_child({recurrence.time: time})
        states = [self._get_state(index, row) for index in range(len(recurrence.initial))]
        with builder.emit_for(0, layout.hidden_size, lanes) as unit:
            units = self._vectorize_units(scope, unit)
            bindings: dict[scalars.Scalar, Value] = {
                RecurrentState(index): state.load(unit, lanes, units.mask) for index, state in enumerate(states)
            }
            for gate in range(layout.gate_count):
                column = unit + gate * layout.gate_stride
                sums = self._get_sums(layout, column // layout.width, row)
                bindings[GateProjection(gate, sums.dtype)] = sums.load(column % layout.width, lanes)
            units = units.create_child(bindings)
            for index, expression in phase.state_updates:
                states[index].store(unit, units.emit_value(expression), units.mask)
                if index == 0:
                    self._get_row(time, row).store(unit, units.emit_value(expression), units.mask)
