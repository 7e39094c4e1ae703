"""The kernel for rows that are scaled by their own reductions: softmax and normalisations.

Each pass over a row depends on the previous one, which stalls the processor unless the row is long. So each pass runs
over a block of rows before the next pass starts.
"""

from dataclasses import dataclass

from partita.ir import dims
from partita.ir.dims import Symbol
from partita.ir.dtypes import INT64
from partita_compiler.ir import scalars
from partita_compiler.ir.kernel_ops import LoopNest, Store
from partita_compiler.ir.scalars import Apply, Reduce, Rewriter, Scalar
from partita_compiler.ir.tensors import Axes, get_extents
from partita_cpu.codegen import transcendental
from partita_cpu.codegen.builder import Pointer
from partita_cpu.codegen.emitter import Emitter, choose_lane_count
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.loops.loop_nest import (
    emit_parallel_loops,
    find_reductions,
    get_loop_axes,
    has_conditional_reduction,
)

_MAX_BLOCK_ROWS = 16
_BLOCK_ELEMENTS = 2048  # A block of this size fits the L1 cache.


@dataclass(frozen=True)
class RowKernel(Kernel):
    axes: Axes  # The last two are the rows and columns of a block.
    passes: tuple[Reduce | Store, ...]

    @classmethod
    def match_loop_nest(cls, loop_nest: LoopNest) -> "RowKernel | None":
        if not loop_nest.axes or len(loop_nest.stores) != 1:
            return None
        (*outer, column), (store,) = loop_nest.axes, loop_nest.stores
        reductions = find_reductions(loop_nest)
        if (
            not reductions
            or has_conditional_reduction(loop_nest)
            or any(get_loop_axes(r) != set(outer) for r in reductions)
        ):
            return None
        axes = loop_nest.axes if outer else (Symbol("i", extent=1), column)
        return cls(axes, _plan_passes(store, reductions, column))

    def emit_body(self, context: KernelContext) -> None:
        builder, (*_, row, column) = context.builder, self.axes
        cached_rows = builder.ceil_divide(_BLOCK_ELEMENTS, context.scope.emit_extent(column))
        block_rows = builder.minimum(cached_rows, _MAX_BLOCK_ROWS)
        nodes = list(scalars.iterate_subexpressions(*(p.value for p in self.passes if isinstance(p, Store))))
        operation_count = dims.multiply_dims(get_extents(self.axes)) * len(nodes)
        with (
            emit_parallel_loops(context, self.axes[:-1], 1, operation_count) as (scope, (start, stop)),
            builder.emit_for(start, stop, block_rows) as first,
        ):
            results: dict[Reduce, Pointer] = {}
            for item in self.passes:
                storage = context.scratch.cast(INT64) + len(results) * _MAX_BLOCK_ROWS
                with builder.emit_for(0, builder.minimum(stop - first, block_rows)) as index:
                    reduced_values = {reduction: values[index] for reduction, values in results.items()}
                    row_scope = scope.create_child({row: first + index, **reduced_values})
                    if isinstance(item, Store):
                        _emit_store(row_scope, item, column)
                    else:
                        results[item] = storage.cast(item.dtype)
                        results[item][index] = row_scope.emit_value(item)


def _emit_store(scope: Emitter, store: Store, column: Symbol) -> None:
    lanes = choose_lane_count(column, [store.value, store.target], scope.builder.target.lanes)
    scope.emit_vector_loop(column, [store.value], lanes, lambda inner: inner.emit_store(store))


def _plan_passes(store: Store, reductions: list[Reduce], column: Symbol) -> tuple[Reduce | Store, ...]:
    """Order the passes by dependence. Compute an expensive term only once if the output needs it too."""
    ordered = sorted(reductions, key=lambda reduction: reduction.height)
    needed = set(scalars.iterate_subexpressions(store.value))
    for index, reduction in enumerate(ordered):
        if get_extents(reduction.axes) == (column.extent,) and reduction.dtype == store.target.dtype:
            term = Rewriter({reduction.axes[0]: column.dim})(reduction.body)
            if term in needed and _is_expensive(term, column):
                return *ordered[:index], *_cache_term_in_output(term, ordered[index:], store, column)
    return *ordered, store


def _cache_term_in_output(term: Scalar, reductions: list[Reduce], store: Store, column: Symbol) -> list[Reduce | Store]:
    """Return passes that store `term` in the output row, and read it from there afterwards."""
    first, target = reductions[0], store.target
    replacements = {term: target, first.body: Rewriter({column: first.axes[0].dim})(target)}
    read_back = Rewriter(change=lambda node: replacements.get(node, node))
    later = [Reduce(item.function, item.axes, read_back(item.body)) for item in reductions]
    return [Store(target, term), *later, Store(target, read_back(store.value))]


def _is_expensive(term: Scalar, column: Symbol) -> bool:
    return any(
        isinstance(node, Apply) and node.function in transcendental.FUNCTIONS and column in node.symbols
        for node in scalars.iterate_subexpressions(term)
    )
