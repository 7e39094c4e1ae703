"""The GEMM kernel that uses `PairedMicrokernel` for the rows that pass the error check, and direct sums for the rest.

A thread scales a block of rows into its scratch memory once for all its panels. Panels are scaled into a float32
copy at run time, so that direct sums read unscaled weights and underflow or overflow no earlier than usual.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.dtypes import FLOAT32, INT32, INT64
from partita_compiler.ir import scalars
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.scalars import Read, Scalar
from partita_compiler.ir.tensors import get_extent
from partita_cpu.codegen.builder import Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.codegen.functions import reduce_lanes
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.gemm.blocked import MIN_ROWS_FOR_PANEL_COPY, Gemm, GemmTask
from partita_cpu.kernels.gemm.error_bounds import emit_contract_check
from partita_cpu.kernels.gemm.paired_weights import SCALED_MAGNITUDE, MetadataOffsets
from partita_cpu.kernels.microkernels.base import Microkernel, MicrokernelArguments
from partita_cpu.kernels.microkernels.paired import PairedMicrokernel, PrescaledPairedMicrokernel
from partita_cpu.runtime.abi import L2_SCRATCH_BYTES, SCRATCH_BYTES, SCRATCH_TAG

_MIN_COLUMNS, _MIN_K = 128, 128  # Below these, scaling costs more than pairing saves.
_BLOCK_ROWS = range(60, 201)
_ROW_BUFFER_CAPACITY = (SCRATCH_BYTES - L2_SCRATCH_BYTES) // FLOAT32.itemsize - 1024  # Elements of scaled rows.


class _Scratch(NamedTuple):
    """The paired rows come first in `order`, and have the same indices in the other arrays."""

    paired_count: Pointer
    order: Pointer
    corrections: Pointer  # The sum of a scaled row's terms x0*x1.
    inverse_scales: Pointer
    rows: Pointer

    @classmethod
    def from_task(cls, task: GemmTask) -> "_Scratch":
        # The column scales precede the panel copy. Arrays with a word for each row precede those.
        count, order, *floats = (task.panel_copy + -(task.width + 2 * _BLOCK_ROWS.stop * n) for n in (1, 2, 3, 4))
        rows = task.context.scratch + L2_SCRATCH_BYTES // FLOAT32.itemsize
        return cls._make((count.cast(INT64), order.cast(INT64), *floats, rows))


def can_pair(weight_shape: tuple[int, ...], left: Read, k: Symbol, vector_count: int, target: Target) -> bool:
    batch_size, k_size, column_count = weight_shape
    microkernel = PairedMicrokernel.find_entry(target, left.dtype, FLOAT32)
    return (
        microkernel is not None
        and vector_count in microkernel.list_vector_counts(target)
        and batch_size == dims.get_coefficient(left.address, k) == 1
        and int(get_extent(k)) >= target.lanes
        and column_count >= _MIN_COLUMNS
        and _MIN_K <= k_size < _ROW_BUFFER_CAPACITY // (_BLOCK_ROWS.start + 1)
    )


@dataclass(frozen=True)
class PairedGemm(Kernel):
    gemm: Gemm
    microkernel: PairedMicrokernel
    metadata: Buffer

    @property
    def microkernels(self) -> tuple[Microkernel, ...]:
        """For direct sums, for paired sums, and for paired sums over a float32 copy of the panel."""
        return self.gemm.microkernel, self.microkernel, PrescaledPairedMicrokernel(FLOAT32, FLOAT32)

    @property
    def streamed_weights(self) -> Buffer:
        return self.gemm.panels

    @property
    def _k_size(self) -> int:
        return int(get_extent(self.gemm.segment) * get_extent(self.gemm.k))

    def _get_row_stride(self, target: Target) -> int:
        """Return the stride of the scaled rows, which are padded with zeros."""
        width = self.gemm.get_panel_width(target)
        return -(-self._k_size // width) * width + target.lanes

    def _get_metadata(self, task: GemmTask) -> tuple[Pointer, MetadataOffsets]:
        offsets = MetadataOffsets.from_shape(self._k_size, int(get_extent(self.gemm.column)), task.width)
        return task.scope.pointers[self.metadata], offsets

    def emit_body(self, context: KernelContext) -> None:
        builder, gemm, target = context.builder, self.gemm, context.builder.target
        has_min_rows = context.scope.emit_extent(gemm.row) >= MIN_ROWS_FOR_PANEL_COPY
        direct_height, height = (entry.get_tile_height(target, gemm.vector_count) for entry in self.microkernels[:2])
        tiles_per_block = min(_ROW_BUFFER_CAPACITY // self._get_row_stride(target), _BLOCK_ROWS[-1]) // height
        with gemm.emit_task_loop(context, builder.select(has_min_rows, height, direct_height), tiles_per_block) as task:
            if isinstance(gemm.row.extent, int) and gemm.row.extent < MIN_ROWS_FOR_PANEL_COPY:
                task.emit_tiles(gemm.microkernel)
                return
            scratch, tag = _Scratch.from_task(task), context.scratch.cast(INT64) + SCRATCH_TAG
            first_row = task.get_row(builder.to_value(0))
            with builder.emit_if(has_min_rows & tag[0].compare("ne", first_row + 1)):
                self._scale_rows(task, scratch)
                tag[0] = first_row + 1
            paired_count = builder.select(has_min_rows, scratch.paired_count[0], 0)
            with builder.emit_if(paired_count > 0):
                paired = replace(
                    task,
                    get_row=scratch.order.load,
                    row_count=paired_count,
                    packed_rows=(scratch.rows, self._get_row_stride(target)),
                    correct_sums=partial(self._correct_paired_sums, task),
                )
                paired.emit_tiles(self.microkernel, partial(self._call_with_scaled_panel, task))

            def get_direct_row(index: Value) -> Value:
                return builder.select(has_min_rows, scratch.order[paired_count + index], first_row + index)

            with builder.emit_if(paired_count < task.row_count):
                direct = replace(task, get_row=get_direct_row, row_count=task.row_count - paired_count)
                direct.emit_tiles(gemm.microkernel)

    def _call_with_scaled_panel(
        self, task: GemmTask, tile: Value, row_count: Value, args: MicrokernelArguments
    ) -> None:
        """Scale the panel into the panel copy during the first tile. Later tiles read the copy."""
        builder, copy, (metadata, offsets) = task.context.builder, task.panel_copy, self._get_metadata(task)
        with builder.emit_if(tile < 1):
            copy.store(-task.width, metadata.load(task.first_column + offsets.scales, task.width))
            task.call_microkernel(self.microkernel, row_count, args._replace(panel_copy=copy))
        with builder.emit_if(tile > 0):
            task.call_microkernel(self.microkernels[-1], row_count, args._replace(panel=copy))

    def _correct_paired_sums(self, task: GemmTask, sums: Value, row: Value, column: Value) -> Value:
        scratch, (metadata, offsets) = _Scratch.from_task(task), self._get_metadata(task)
        sums -= metadata.load(column + offsets.corrections, sums.lanes) + scratch.corrections[row]
        inverse_scales = metadata.load(column + offsets.inverse_scales, sums.lanes)
        return sums.builder.fma(sums * scratch.inverse_scales[row], inverse_scales, 0.0)  # A column of zeros gives +0.

    def _scale_rows(self, task: GemmTask, scratch: _Scratch) -> None:
        builder, width, (metadata, offsets) = task.context.builder, task.width, self._get_metadata(task)
        paired_count = builder.new_variable(0)
        with builder.emit_for(0, task.row_count) as index:
            row, copy = task.get_row(index), scratch.rows + paired_count.value * self._get_row_stride(builder.target)
            self._copy_row(task.scope.create_child({self.gemm.row: row}), copy)
            accumulators = [builder.new_variable(0, FLOAT32, width) for _ in range(4)]
            squares, scaled_magnitudes, scaled_squares, pair_products = accumulators
            with builder.emit_for(0, self._k_size, width) as k:
                x = copy.load(k, width)
                scaled = builder.call_intrinsic("fabs", x) * metadata.load(k + offsets.input_scales, width)
                squares.value = builder.fma(x, x, squares.value)
                scaled_magnitudes.value += scaled
                scaled_squares.value = builder.fma(scaled, scaled, scaled_squares.value)
                signed = x * metadata.load(k + offsets.signs, width)
                pair_products.value = builder.fma(signed, copy.load(k + 1, width), pair_products.value)
            squared_norm, magnitude_sum, square_sum, correction = (reduce_lanes("add", a.value) for a in accumulators)
            is_paired = emit_contract_check(metadata + offsets.coefficients, magnitude_sum, square_sum, squared_norm)
            with builder.emit_if(~is_paired):
                scratch.order[task.row_count - 1 - (index - paired_count.value)] = row
            with builder.emit_if(is_paired):
                exponent = ((squared_norm * (2 / self._k_size / SCALED_MAGNITUDE**2)).bitcast(INT32) >> 23) - 127 >> 1
                scale, inverse_scale = ((power + 127 << 23).bitcast(FLOAT32) for power in (-exponent, exponent))
                with builder.emit_for(0, self._k_size, width) as k:
                    copy.store(k, copy.load(k, width) * scale)
                scratch.inverse_scales[paired_count.value] = inverse_scale
                scratch.corrections[paired_count.value] = correction * scale * scale
                scratch.order[paired_count.value] = row
                paired_count.value += 1
        scratch.paired_count[0] = paired_count.value

    def _copy_row(self, scope: Emitter, copy: Pointer) -> None:
        gemm, builder, lanes = self.gemm, scope.builder, scope.builder.target.lanes
        for start in range(self._k_size // lanes * lanes, self._get_row_stride(builder.target), lanes):
            copy.store(start, builder.to_value(0, FLOAT32).splat(lanes))
        padded: Scalar = gemm.left
        for check in gemm.bounds_checks:
            padded = scalars.make_branch(check, padded, scalars.make_literal(0, FLOAT32))

        def copy_vector(inner: Emitter) -> None:
            offset = inner.emit_index(gemm.segment.dim * get_extent(gemm.k)) + inner.first_lane_index
            copy.store(offset, inner.emit_value(padded), inner.mask)

        with scope.emit_loops([gemm.segment], [padded]) as segment_scope:
            segment_scope.emit_vector_loop(gemm.k, [padded], gemm.vector_count * lanes, copy_vector)
