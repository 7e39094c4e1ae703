"""The kernel for a loop nest that is a float64 GEMM with an epilogue.

For each block of rows, a panel of the right operand is packed into the thread's scratch memory. The terms are summed
in the same order as by `LoopNestKernel`.
"""

from dataclasses import dataclass

from partita.ir import dims
from partita.ir.dtypes import FLOAT64
from partita_compiler.ir import kernel_ops, scalars
from partita_compiler.ir.kernel_ops import LoopNest
from partita_compiler.ir.scalars import Apply, Branch, Reduce, Scalar
from partita_compiler.ir.tensors import get_extent, get_extents
from partita_cpu.codegen.builder import Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.loops.loop_nest import LoopNestKernel, emit_parallel_loops
from partita_cpu.kernels.microkernels.base import RegisterTile
from partita_cpu.kernels.microkernels.floats import FLOAT64_MICROKERNEL

_MIN_ROWS = 12  # Amortizes packing the panels.
_MIN_COLUMNS = 8
_MAX_K = 8192  # A panel must fit in the scratch memory.
_TILES_PER_BLOCK = 24


@dataclass(frozen=True)
class Float64Gemm(Kernel):
    loop_nest: LoopNest
    reduction: Reduce
    left: Scalar
    right: Scalar

    @classmethod
    def from_loop_nest(cls, loop_nest: LoopNest) -> "Float64Gemm | None":
        if len(loop_nest.axes) < 2:
            return None
        row, column = loop_nest.axes[-2:]
        nodes = list(scalars.iterate_subexpressions(*kernel_ops.iterate_expressions(loop_nest.stores)))
        if any(isinstance(node, Branch) for node in nodes):
            return None
        match [node for node in nodes if isinstance(node, Reduce) and column in node.symbols]:
            case [Reduce("add", (k,), Apply("mul", (left, right))) as reduction] if reduction.dtype == FLOAT64:
                margins = _MAX_K - get_extent(k), get_extent(column) - _MIN_COLUMNS
                is_in_range = all(isinstance(margin, int) and margin >= 0 for margin in margins)
                if is_in_range and column not in left.symbols and row not in right.symbols:
                    return cls(loop_nest, reduction, left, right)
        return None

    def emit_body(self, context: KernelContext) -> None:
        has_min_rows = context.scope.emit_extent(self.loop_nest.axes[-2]) >= _MIN_ROWS
        with context.builder.emit_if(~has_min_rows):
            LoopNestKernel(self.loop_nest).emit_body(context)
        with context.builder.emit_if(has_min_rows):
            self._emit_tiles(context)

    def _emit_tiles(self, context: KernelContext) -> None:
        builder, (*rows, column), [k_axis] = context.builder, self.loop_nest.axes, self.reduction.axes
        lanes, column_count = FLOAT64_MICROKERNEL.get_lanes(builder.target), int(get_extent(column))
        panel_count = -(-column_count // (FLOAT64_MICROKERNEL.list_vector_counts(builder.target)[-1] * lanes))
        vector_count = -(-column_count // (panel_count * lanes))
        width, height = vector_count * lanes, FLOAT64_MICROKERNEL.get_tile_height(builder.target, vector_count)
        sums, block_size = context.scratch.cast(FLOAT64), height * _TILES_PER_BLOCK
        panel, work = sums + height * width, dims.multiply_dims(get_extents((*self.loop_nest.axes, k_axis)))
        with (
            emit_parallel_loops(context, tuple(rows), height, work) as (scope, (start, stop)),
            builder.emit_for(start, stop, block_size) as block_start,
            builder.emit_for(0, column_count, width) as first_column,
        ):
            with builder.emit_for(0, scope.emit_extent(k_axis)) as k:
                for offset in range(0, width, lanes):
                    inner = scope.create_child({k_axis: k})
                    inner = inner.vectorize_axis(column, first_column + offset, lanes, column_count)
                    panel.store(k * width + offset, inner.emit_value(self.right).splat(lanes))
            with builder.emit_for(block_start, builder.minimum(block_start + block_size, stop), height) as first:
                # A tile that extends past the end repeats the last row.
                scopes = [scope.create_child({rows[-1]: builder.minimum(first + n, stop - 1)}) for n in range(height)]
                tile = RegisterTile(builder, FLOAT64_MICROKERNEL, height, vector_count)
                with builder.emit_for(0, scope.emit_extent(k_axis)) as k:
                    panel_row = FLOAT64_MICROKERNEL.load_panel_row(panel + k * width, vector_count)
                    left_values = (row.create_child({k_axis: k}).emit_value(self.left) for row in scopes)
                    tile.accumulate_step(left_values, panel_row)
                tile.store_sums(sums, width)
                with builder.emit_for(0, builder.minimum(stop - first, height)) as row:
                    row_scope = scope.create_child({rows[-1]: first + row})
                    self._emit_epilogue(row_scope, sums + row * width, first_column, tile)

    def _emit_epilogue(self, scope: Emitter, sums: Pointer, first: Value, tile: RegisterTile) -> None:
        builder, axis, lanes = scope.builder, self.loop_nest.axes[-1], tile.lanes
        column_count = int(get_extent(axis))
        scope.hoist_invariants([store.value for store in self.loop_nest.stores])
        with builder.emit_for(first, builder.minimum(first + tile.width, column_count), lanes) as column:
            inner = scope.vectorize_axis(axis, column, lanes, column_count if column_count % lanes else None)
            inner = inner.create_child({self.reduction: sums.load(column - first, lanes)})
            for store in self.loop_nest.stores:
                inner.emit_store(store)
