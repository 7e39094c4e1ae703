"""The GEMM kernel for many rows and a small weight, as in the first layers of an image network.

For these shapes, `Gemm` spends as long filling its indirection buffer as multiplying, and leaves lanes unused. This
kernel is specialized to the weight's shape. If the columns do not fill whole vectors, each column occupies `k_group`
adjacent lanes, which accumulate consecutive elements of K.
"""

import math
from dataclasses import dataclass

from partita.ir import dims
from partita.ir.dims import Dim, Symbol
from partita.ir.dtypes import FLOAT32
from partita_compiler.backend.weight_cache import WeightView
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.kernel_ops import MatmulOp, Store
from partita_compiler.ir.scalars import Accumulator, Index, Read
from partita_compiler.ir.tensors import Axes, SizeEstimator, get_extent, get_extents, get_indices, linearize_index
from partita_compiler.passes.loop_transforms import merge_axes
from partita_cpu.codegen.builder import Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.codegen.target import Target
from partita_cpu.kernels.base import Kernel, KernelContext, PrepackFunction
from partita_cpu.kernels.gemm.blocked import emit_padded_address
from partita_cpu.kernels.gemm.planning import split_padding
from partita_cpu.kernels.loops.loop_nest import emit_parallel_loops
from partita_cpu.kernels.microkernels.base import RegisterTile
from partita_cpu.kernels.microkernels.floats import FLOAT32_MICROKERNEL
from partita_cpu.kernels.microkernels.packing import pack_panels
from partita_cpu.runtime.abi import ZERO_COUNT

_MIN_ROWS = 512
_MAX_WEIGHT_ELEMENTS = 1 << 14  # About the capacity of L1 cache.
_PREFETCH_DISTANCE_TILES = 4
_MAX_UNROLL = 4


@dataclass(frozen=True)
class SkinnyGemm(Kernel):
    rows: Axes
    column: Symbol
    reduction_axes: Axes  # The last is contiguous.
    left: Read
    bounds_checks: tuple[Dim, ...]  # `left` is zero padding unless all of these are nonnegative.
    panels: Buffer  # [panel, K / k_group, column within the panel, k_group]
    vector_count: int  # In a row of a panel.
    k_group: int
    store: Store

    @classmethod
    def from_matmul(
        cls, matmul: MatmulOp, target: Target, prepack: PrepackFunction, estimate: SizeEstimator
    ) -> "SkinnyGemm | None":
        left, bounds_checks = split_padding(matmul.left)
        view = WeightView.from_read(matmul.right, (*matmul.reduction_axes, *matmul.columns))
        if not view or matmul.batch or len(matmul.columns) != 1:
            return None
        if not isinstance(left, Read) or left.children or left.dtype != FLOAT32:
            return None
        shape, (column,) = view.layout[1], matmul.columns
        if view.buffer.dtype != FLOAT32 or math.prod(shape) > _MAX_WEIGHT_ELEMENTS:
            return None
        if estimate(dims.multiply_dims(get_extents(matmul.rows))) < _MIN_ROWS:
            return None
        k_axes, merged = merge_axes(matmul.reduction_axes, (left, tuple(map(Index, bounds_checks)), matmul.store))
        rows, (left, checks, store) = merge_axes(matmul.rows, merged)
        k, length = k_axes[-1], int(get_extent(k_axes[-1]))
        if dims.get_coefficient(left.address, k) != 1 or any(k in check.symbols for check in checks):
            return None
        if (checks and length > ZERO_COUNT) or estimate(get_extent(rows[-1])) < target.lanes:
            return None

        vector_count, k_group = _choose_panel_shape(shape[-1], length, target)
        width = vector_count * target.lanes // k_group
        panels = prepack(
            view.buffer,
            (cls, view.layout, width, k_group),
            lambda: pack_panels(view.to_array().reshape(1, -1, shape[-1]), width, FLOAT32, k_group),
        )
        check_indices = tuple(check.index for check in checks)
        return cls(rows, column, k_axes, left, check_indices, panels, vector_count, k_group, store)

    def emit_body(self, context: KernelContext) -> None:
        builder, column_count = context.builder, int(get_extent(self.column))
        row_stride = self.vector_count * builder.target.lanes
        width = row_stride // self.k_group
        height = FLOAT32_MICROKERNEL.get_tile_height(builder.target, self.vector_count)
        k_size = int(dims.multiply_dims(get_extents(self.reduction_axes)))
        work = dims.multiply_dims(get_extents(self.rows)) * (column_count * (k_size // 8 + 2))
        with (
            emit_parallel_loops(context, self.rows, height, work) as (scope, (start, end)),
            builder.emit_for(start, end, height) as first,
            builder.emit_for(0, column_count, width) as column,
        ):
            panel = scope.pointers[self.panels] + column * k_size
            # A tile that extends past the end repeats the last row.
            rows = [builder.minimum(first + row, end - 1) for row in range(height)]
            for row, accumulators in enumerate(self._multiply_tile(context, scope, rows, panel).rows):
                for index, vector in enumerate(self._reduce_groups([item.value for item in accumulators])):
                    context.scratch.store(row * row_stride + index * vector.lanes, vector)
            with builder.emit_for(0, builder.minimum(end - first, height)) as offset:
                sums = context.scratch + offset * row_stride
                self._prefetch_row(scope, first + offset + _PREFETCH_DISTANCE_TILES * height, column, width)
                self._emit_epilogue(scope.create_child({self.rows[-1]: first + offset}), sums, column, width)

    def _multiply_tile(self, context: KernelContext, scope: Emitter, rows: list[Value], panel: Pointer) -> RegisterTile:
        builder, k_group, (*segment_axes, k_axis) = context.builder, self.k_group, self.reduction_axes
        tile = RegisterTile(builder, FLOAT32_MICROKERNEL, len(rows), self.vector_count)
        step_count = int(get_extent(k_axis)) // k_group
        vector_offsets = range(0, tile.width, tile.lanes)
        unroll = max(factor for factor in range(1, _MAX_UNROLL + 1) if step_count % factor == 0)

        def broadcast_group(row: Pointer, step: Value) -> Value:
            group = row.load(step * k_group, k_group)
            return group.shuffle(group, [lane % k_group for lane in range(tile.lanes)]) if k_group > 1 else group

        with scope.create_child().emit_loops(segment_axes, []) as segment:
            row_scopes = (segment.create_child({self.rows[-1]: row, k_axis: 0}) for row in rows)
            addresses = (emit_padded_address(context, row, self.left, self.bounds_checks) for row in row_scopes)
            left_rows = [builder.to_pointer(address, FLOAT32) for address in addresses]
            segment_index = linearize_index(get_indices(segment_axes), get_extents(segment_axes))
            panel += segment.emit_index(segment_index * step_count * tile.width)
            with builder.emit_for(0, step_count, unroll) as first_step:
                for step in (first_step + offset for offset in range(unroll)):
                    panel_row = [panel.load(step * tile.width + lane, tile.lanes) for lane in vector_offsets]
                    tile.accumulate_step((broadcast_group(row, step) for row in left_rows), panel_row)
        return tile

    def _reduce_groups(self, vectors: list[Value]) -> list[Value]:
        """Sum the `k_group` lanes of each column."""
        evens, odds = (range(start, 2 * vectors[0].lanes, 2) for start in (0, 1))
        for _ in range(self.k_group.bit_length() - 1):
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in pairs]
        return vectors

    def _prefetch_row(self, scope: Emitter, row: Value, column: Value, width: int) -> None:
        *segment_axes, k = self.reduction_axes
        last_segment = {axis: scope.emit_extent(axis) - 1 for axis in segment_axes}  # Earlier rows read the others.
        row_scope = scope.create_child({self.rows[-1]: row, self.column: column, k: 0, **last_segment})
        with scope.builder.emit_if(column < 1):
            row_scope.create_child().prefetch_read(self.left, int(get_extent(k)))
        row_scope.prefetch_operands(self.store, self.rows, width)

    def _emit_epilogue(self, scope: Emitter, sums: Pointer, first: Value, width: int) -> None:
        builder, column_count = scope.builder, int(get_extent(self.column))
        lanes = min(builder.target.lanes, 1 << (column_count - 1).bit_length())
        if width > lanes and column_count % width == 0:
            lanes = width  # Several independent vectors hide the latency of a long activation.
        scope.hoist_invariants([self.store.value])
        with builder.emit_for(first, builder.minimum(first + width, column_count), lanes) as column:
            inner = scope.vectorize_axis(self.column, column, lanes, column_count if column_count % lanes else None)
            inner.create_child({Accumulator(): sums.load(column - first, lanes)}).emit_store(self.store)


def _choose_panel_shape(column_count: int, segment_length: int, target: Target) -> tuple[int, int]:
    """Return `vector_count` and `k_group`."""
    max_width = FLOAT32_MICROKERNEL.list_vector_counts(target)[-1] * target.lanes
    shapes = [
        (-(-column_count * k_group // target.lanes), k_group)
        for k_group in (1, 2, 4)
        if segment_length % k_group == 0 and column_count * k_group <= max_width
    ]
    default = FLOAT32_MICROKERNEL.choose_vector_count(target, column_count), 1
    # A width of one vector is penalized, because it needs a load for each multiplication.
    return min(shapes, key=lambda shape: max(shape[0], 1.2) / shape[1], default=default)
