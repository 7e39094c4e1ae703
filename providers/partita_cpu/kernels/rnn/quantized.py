"""The kernel for a recurrence whose state is quantized at each time step.

The quantization range covers the whole batch, so the threads of a direction synchronize at every step. They split the
batch or, if it is small, the weights.
"""

from dataclasses import dataclass, replace

from partita.ir.dtypes import FLOAT32, INT32
from partita_compiler.ir import scalars
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.templates import Phase, QuantizedStateSum, RecurrentState, StateExtremum
from partita_compiler.ir.tensors import get_extent
from partita_cpu.codegen.builder import Operand, Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.codegen.functions import reduce_lanes
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.microkernels.base import Microkernel
from partita_cpu.kernels.rnn import barrier
from partita_cpu.kernels.rnn.barrier import CooperativeBarrier
from partita_cpu.kernels.rnn.recurrence import BLOCK_ROWS, MAX_COOPERATIVE_ROWS, BatchBlock, RnnKernel, WeightLayout

_PADDING_WORDS = 32  # Separates data that different threads write.
_MINIMUM, _MAXIMUM, _QUANTIZED_SUM, _STATISTICS_WORDS = range(4)  # The statistics of one row of the batch.
_QUANTIZED_STATE_OFFSET = 2 * (barrier.STATE_WORDS + 2 * BLOCK_ROWS)  # In scratch, after the indirection buffer.


@dataclass(frozen=True)
class QuantizedRnnKernel(Kernel):
    base: RnnKernel
    statistics: Buffer  # For each direction: the batch's range, then the statistics of each row.

    @classmethod
    def from_kernel(cls, base: RnnKernel) -> "QuantizedRnnKernel":
        _, direction_count, batch_size, _ = map(get_extent, base.recurrence.axes)
        return cls(base, Buffer(FLOAT32, direction_count * (batch_size * _STATISTICS_WORDS + 2 * _PADDING_WORDS)))

    @property
    def microkernels(self) -> tuple[Microkernel, ...]:
        return self.base.microkernels

    def emit_body(self, context: KernelContext) -> None:
        builder, scope, base = context.builder, context.scope, self.base
        direction_count, batch_size = len(base.recurrence.is_reversed), scope.emit_extent(base.recurrence.axes[2])
        thread_count = base.choose_thread_count(context)
        row_parts = builder.ceil_divide(batch_size, MAX_COOPERATIVE_ROWS)
        max_parts = builder.select(batch_size > MAX_COOPERATIVE_ROWS, row_parts, base.max_parts)
        part_count = builder.minimum(builder.minimum(thread_count // direction_count, max_parts), barrier.MAX_PARTS)
        part_count = builder.maximum(part_count, 1)
        task_count = part_count * direction_count
        context.declare_tasks(builder.select(thread_count > 1, task_count, 1))
        with builder.emit_for(context.task, builder.select(thread_count > 1, context.task + 1, task_count)) as task:
            direction = task // part_count
            state = scope.pointers[base.barriers] + direction * barrier.STATE_WORDS
            statistics_stride = batch_size * _STATISTICS_WORDS + 2 * _PADDING_WORDS
            statistics = scope.pointers[self.statistics] + direction * statistics_stride
            block = _QuantizedBlock(base, context, direction, builder.to_value(0), batch_size, statistics)
            block.emit_time_loop(CooperativeBarrier(state, task % part_count, part_count))


@dataclass(frozen=True)
class _QuantizedBlock(BatchBlock):
    statistics: Pointer

    def emit_time_loop(self, stages: CooperativeBarrier) -> None:
        """Emit the time loop. `self` must cover the whole batch."""
        context, builder = self.context, self.context.builder
        [phase], [layout] = self.kernel.recurrence.phases, self.kernel.layouts
        splits_rows = (self.count > MAX_COOPERATIVE_ROWS) | (stages.part_count < 2)

        def emit_part(step: Value, part: Value) -> None:
            row_part = builder.select(splits_rows, part, 0), builder.select(splits_rows, stages.part_count, 1)
            weight_part = builder.select(splits_rows, 1, stages.part_count), builder.select(splits_rows, 0, part)
            start, stop = context.split_range(self.count, *row_part)
            with builder.emit_for(start, stop, BLOCK_ROWS) as first:
                block = replace(self, first=first, count=builder.minimum(stop - first, BLOCK_ROWS))
                block.quantize_states(phase, layout)
                block.multiply_weights(phase, layout, step, *weight_part)
                with builder.emit_if(splits_rows):
                    block.emit_epilogue(phase, layout, step)

        def emit_completion(step: Value) -> None:
            with builder.emit_if(~splits_rows):
                self.emit_epilogue(phase, layout, step)
            self._merge_ranges()

        stages.emit_stage(0, lambda _: None, self.initialize_states)
        with builder.emit_for(0, self.get_max_length()) as step:
            stages.emit_stage(step + 1, lambda part: emit_part(step, part), lambda: emit_completion(step))

    def initialize_states(self) -> None:
        super().initialize_states()
        with self.context.builder.emit_for(0, self.count) as row:
            self._record_range(row, is_initial=True)
        self._merge_ranges()

    def emit_epilogue(self, phase: Phase, layout: WeightLayout, step: Value) -> None:
        builder = self.context.builder
        super().emit_epilogue(phase, layout, step)
        with builder.emit_for(0, self.count) as row:
            self._record_range(row, is_initial=False)
            with builder.emit_if(step >= self._get_scope(row).emit_value(self.kernel.recurrence.length)):
                self._get_statistics(row)[_MINIMUM] = self._get_statistics(row)[_MAXIMUM] = 0

    def quantize_states(self, phase: Phase, layout: WeightLayout) -> None:
        builder, lanes, expression = self.context.builder, layout.lanes, phase.quantized_state
        assert expression is not None
        with builder.emit_for(0, self.count) as row:
            scope, quantized_sum = self._get_scope(row), builder.new_variable(0, INT32, lanes)
            with builder.emit_for(0, layout.hidden_size, lanes) as unit:
                units = self._vectorize_units(scope, unit)
                state = self._get_state(0, row).load(unit, lanes, units.mask)
                quantized = units.create_child({RecurrentState(0): state}).emit_value(expression)
                quantized = quantized if units.mask is None else builder.select(units.mask, quantized, 0)
                self._get_left_row(phase, row).store(unit, quantized)
                quantized_sum.value += quantized.to(INT32)
            if QuantizedStateSum() in scalars.iterate_subexpressions(*(update for _, update in phase.state_updates)):
                self._get_statistics(row).cast(INT32)[_QUANTIZED_SUM] = reduce_lanes("add", quantized_sum.value)

    def _get_left_row(self, phase: Phase, row: Value) -> Pointer:
        layout, states = self.kernel.layouts[0], self.context.scratch + _QUANTIZED_STATE_OFFSET
        return states.cast(layout.microkernel.packed_left_dtype) + row * layout.gate_stride

    def _get_statistics(self, row: Operand) -> Pointer:
        return self.statistics + (_PADDING_WORDS + (self.first + row) * _STATISTICS_WORDS)

    def _get_scope(self, row: Value) -> Emitter:
        bindings = {
            StateExtremum(False): self.statistics[_MINIMUM],
            StateExtremum(True): self.statistics[_MAXIMUM],
            QuantizedStateSum(): self._get_statistics(row).cast(INT32)[_QUANTIZED_SUM],
        }
        return super()._get_scope(row).create_child(bindings)

    def _record_range(self, row: Value, is_initial: bool) -> None:
        """Store the range of a row's state. The initial state is included even if the sequence is empty."""
        builder, layout, scope = self.context.builder, self.kernel.layouts[0], self._get_scope(row)
        minimum, maximum = (builder.new_variable(0, FLOAT32, layout.lanes) for _ in range(2))
        with builder.emit_for(0, layout.hidden_size, layout.lanes) as unit:
            units = self._vectorize_units(scope, unit)
            if is_initial:
                state = units.emit_value(self.kernel.recurrence.initial[0])
            else:
                state = self._get_state(0, row).load(unit, layout.lanes, units.mask)
            minimum.value, maximum.value = builder.minimum(state, minimum.value), builder.maximum(state, maximum.value)
        self._get_statistics(row)[_MINIMUM] = reduce_lanes("min", minimum.value)
        self._get_statistics(row)[_MAXIMUM] = reduce_lanes("max", maximum.value)

    def _merge_ranges(self) -> None:
        builder = self.context.builder
        minimum, maximum = builder.new_variable(0, FLOAT32), builder.new_variable(0, FLOAT32)
        with builder.emit_for(0, self.count) as row:
            minimum.value = builder.minimum(self._get_statistics(row)[_MINIMUM], minimum.value)
            maximum.value = builder.maximum(self._get_statistics(row)[_MAXIMUM], maximum.value)
        self.statistics[_MINIMUM], self.statistics[_MAXIMUM] = minimum.value, maximum.value
