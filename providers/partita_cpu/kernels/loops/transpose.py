"""Kernels for loop nests that read along one axis and write along another.

The generic kernel would gather or use scalar loads. These load whole vectors, and shuffle them in registers.
"""

from dataclasses import dataclass

from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.dtypes import INT64
from partita_compiler.ir import scalars
from partita_compiler.ir.kernel_ops import LoopNest, Store
from partita_compiler.ir.scalars import Branch, Read, Reduce, Rewriter, Scalar
from partita_compiler.ir.tensors import Axes, SizeEstimator, get_extent, get_extents
from partita_compiler.passes.loop_transforms import split_axes
from partita_cpu.codegen import functions
from partita_cpu.codegen.builder import Value
from partita_cpu.codegen.emitter import Emitter, choose_lane_count, count_strided_reads
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.loops.loop_nest import emit_parallel_loops

_MAX_INTERLEAVED = 7
_MAX_UNROLLED_NODES = 32
_MAX_TRANSPOSED_READS = 3
_MIN_BLOCK_SIDE = 6  # Scalar code is as fast for a narrower block.


def _find_transposing_store(loop_nest: LoopNest) -> Store | None:
    """Return the only store if it has no reduction, is contiguous along the last axis, and has strided reads."""
    if len(loop_nest.axes) < 2 or len(loop_nest.stores) != 1:
        return None
    store, last = loop_nest.stores[0], loop_nest.axes[-1]
    is_map = not any(isinstance(part, Reduce) for part in scalars.iterate_subexpressions(store.value))
    is_dense = dims.get_coefficient(store.target.address, last) == 1 and not store.target.children
    return store if is_map and is_dense and count_strided_reads([store.value], last) else None


@dataclass(frozen=True)
class InterleaveKernel(Kernel):
    """For a last axis of a few elements, such as colour channels or repeats of an element."""

    axes: Axes  # Without that axis.
    values: tuple[Scalar, ...]  # One per index of that axis.
    target: Read  # The destination at index 0.

    @classmethod
    def match_loop_nest(cls, loop_nest: LoopNest) -> "InterleaveKernel | None":
        if not (store := _find_transposing_store(loop_nest)):
            return None
        axes, store = split_axes(loop_nest.axes, store, shortest=2)
        vector_axis, last = axes[-2:]
        count, nodes = last.extent, list(scalars.iterate_subexpressions(store.value))
        if not isinstance(count, int) or count > _MAX_INTERLEAVED:
            return None
        if dims.get_coefficient(store.target.address, vector_axis) != count:
            return None
        if len(nodes) > _MAX_UNROLLED_NODES or count_strided_reads([store.value], vector_axis):
            return None
        if choose_lane_count(vector_axis, [store.value], 4) < 4:
            return None
        values = tuple(Rewriter({last: index})(store.value) for index in range(count))
        start = dims.substitute_symbols(store.target.address, {last: 0})
        return cls(axes[:-1], values, Read(store.target.buffer, start))

    def emit_body(self, context: KernelContext) -> None:
        lanes, count = context.builder.target.lanes, len(self.values)

        def emit_vectors(inner: Emitter) -> None:
            vectors = [inner.emit_value(value).splat(lanes) for value in self.values]
            while len(vectors) > 1:  # Concatenate pairwise; an unpaired vector is duplicated.
                pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
                vectors = [a.shuffle(b, range(2 * a.lanes)) for a, b in pairs]
            positions = [divmod(index, count) for index in range(lanes * count)]
            interleaved = vectors[0].shuffle(vectors[0], [part * lanes + lane for lane, part in positions])
            mask = inner.mask
            if mask is not None:
                mask = mask.shuffle(mask, [lane for lane, _ in positions])
            first = inner.emit_index(self.target.address).extract_lane(0)
            inner.pointers[self.target.buffer].store(first, interleaved, mask)

        operation_count = 2 * count * dims.multiply_dims(get_extents(self.axes))
        with emit_parallel_loops(context, self.axes, lanes, operation_count) as (row, bounds):
            row.emit_vector_loop(self.axes[-1], self.values, lanes, emit_vectors, bounds)


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """Transposes square blocks that are one vector wide."""

    axes: Axes  # The last two are `read_axis` and `write_axis`, with the shorter innermost for locality.
    read_axis: Symbol
    write_axis: Symbol
    reads: tuple[Read, ...]  # The reads that are contiguous along `read_axis`.
    store: Store

    @classmethod
    def match_loop_nest(cls, loop_nest: LoopNest, estimate_size: SizeEstimator) -> "TransposeKernel | None":
        if not (store := _find_transposing_store(loop_nest)):
            return None
        last, nodes = loop_nest.axes[-1], list(scalars.iterate_subexpressions(store.value))
        reads = [p for p in nodes if isinstance(p, Read) and count_strided_reads([p], last)]
        if len(reads) > _MAX_TRANSPOSED_READS or any(read.children for read in reads):
            return None
        if any(isinstance(part, Branch) for part in nodes):
            return None  # A conditional read must not be hoisted.
        for axis in loop_nest.axes[:-1]:
            is_narrow = min(map(estimate_size, get_extents((axis, last)))) < _MIN_BLOCK_SIDE
            if not is_narrow and all(dims.get_coefficient(r.address, axis) == 1 for r in reads):
                outer = tuple(other for other in loop_nest.axes[:-1] if other is not axis)
                sides = sorted((axis, last), key=lambda side: -estimate_size(get_extent(side)))
                return cls((*outer, *sides), axis, last, tuple(reads), store)
        return None

    def emit_body(self, context: KernelContext) -> None:
        builder, lanes, axes = context.builder, context.builder.target.lanes, self.axes
        operation_count = 2 * dims.multiply_dims(get_extents(axes))
        with (
            emit_parallel_loops(context, axes[:-1], lanes, operation_count) as (scope, bounds),
            builder.emit_for(*bounds, lanes) as outer,
            builder.emit_for(0, scope.emit_extent(axes[-1]), lanes) as inner,
        ):
            corner = dict(zip(axes[-2:], (outer, inner), strict=True))
            self._emit_block(context, scope, corner[self.read_axis], corner[self.write_axis])

    def _emit_block(self, context: KernelContext, scope: Emitter, row: Value, column: Value) -> None:
        builder, lanes = context.builder, context.builder.target.lanes
        rows, columns = scope.emit_extent(self.read_axis), scope.emit_extent(self.write_axis)
        staged = {}
        for read_index, read in enumerate(self.reads):
            source = scope.vectorize_axis(self.read_axis, row, lanes, rows)
            vectors = [
                source.create_child({self.write_axis: builder.minimum(column + k, columns - 1)}).emit_value(read)
                for k in range(lanes)
            ]
            staged[read] = (context.scratch.cast(INT64) + read_index * lanes * lanes).cast(read.dtype)
            for k, vector in enumerate(functions.transpose_vectors(vectors)):
                staged[read].store(k * lanes, vector)
        target = scope.vectorize_axis(self.write_axis, column, lanes, columns)
        with builder.emit_for(0, builder.minimum(rows - row, lanes)) as index:
            loaded = {read: block.load(index * lanes, lanes) for read, block in staged.items()}
            target.create_child({self.read_axis: row + index, **loaded}).emit_store(self.store)
