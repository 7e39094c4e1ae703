"""The generic kernel for a loop nest: elementwise maps, gathers, pooling, reductions and normalisations."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from partita.ir import dims
from partita.ir.dims import Dim, Symbol
from partita_compiler.ir import scalars
from partita_compiler.ir.kernel_ops import LoopNest
from partita_compiler.ir.scalars import Branch, IndirectIndex, Reduce, Scalar
from partita_compiler.ir.tensors import Axes, get_extents
from partita_cpu.codegen.builder import Operand, Value
from partita_cpu.codegen.emitter import Emitter, choose_lane_count, count_gathers, count_strided_reads
from partita_cpu.kernels.base import Kernel, KernelContext

_MIN_OPERATIONS_PER_TASK = 1 << 15  # Scalar operations that amortize waking a thread.
_TASKS_PER_THREAD = 4
_MAX_UNSPLIT_ELEMENTS = 2048  # Inner loops up to this size are not split among tasks.
_UNKNOWN_EXTENT = 64
_MAX_SHORT_EXTENT = 7  # Vectorising a reduction this short would leave most lanes idle.


def find_reductions(loop_nest: LoopNest) -> list[Reduce]:
    return [node for node in scalars.iterate_subexpressions(*_list_expressions(loop_nest)) if isinstance(node, Reduce)]


def has_conditional_reduction(loop_nest: LoopNest) -> bool:
    branches = (
        node for node in scalars.iterate_subexpressions(*_list_expressions(loop_nest)) if isinstance(node, Branch)
    )
    return any(isinstance(node, Reduce) for node in scalars.iterate_subexpressions(*branches))


def get_loop_axes(node: Scalar) -> set[Symbol]:
    return {symbol for symbol in node.symbols if symbol.extent is not None and not isinstance(symbol, IndirectIndex)}


def _list_expressions(loop_nest: LoopNest) -> list[Scalar]:
    return [node for store in loop_nest.stores for node in (store.value, store.target)]


def declare_tasks_by_cost(context: KernelContext, max_tasks: Value, operation_count: Value) -> Value:
    """Declare and return a task count that suits `operation_count` scalar operations, up to `max_tasks`."""
    builder = context.builder
    amortized_tasks = builder.ceil_divide(operation_count, _MIN_OPERATIONS_PER_TASK)
    useful_tasks = builder.minimum(amortized_tasks, context.thread_count * _TASKS_PER_THREAD)
    task_count = builder.select(context.thread_count > 1, builder.minimum(useful_tasks, max_tasks), 1)
    context.declare_tasks(task_count)
    return task_count


@contextlib.contextmanager
def emit_parallel_loops(
    context: KernelContext, axes: Axes, unit: int, operation_count: Dim
) -> Iterator[tuple[Emitter, tuple[Value, Value]]]:
    """Split the flattened range of `axes` among tasks. `operation_count` is the total of scalar operations.

    Loop over this task's part of the outer axes, and yield its bounds on the last, split at multiples of `unit`.
    """
    builder, scope, (*outer, last) = context.builder, context.scope, axes
    length = builder.ceil_divide(scope.emit_extent(last), unit)
    unit_count = length * scope.emit_index(dims.multiply_dims(get_extents(outer)))
    task_count = declare_tasks_by_cost(context, unit_count, scope.emit_index(operation_count))
    start, stop = context.split_range(unit_count, context.task, task_count)
    with builder.emit_for(start // length, builder.ceil_divide(stop, length)) as row:
        first = builder.maximum(start - row * length, 0) * unit
        end = builder.minimum((stop - row * length) * unit, scope.emit_extent(last))
        yield scope.bind_linear_index(outer, row), (first, end)


@dataclass(frozen=True)
class LoopNestKernel(Kernel):
    loop_nest: LoopNest

    def emit_body(self, context: KernelContext) -> None:
        scope, axes = context.scope, self.loop_nest.axes
        parallel_axis_count = self._count_parallel_axes()
        if not parallel_axis_count:
            context.declare_tasks(1)
            self._emit_inner_loops(scope, 0)
            return

        # A vectorised axis is split at whole vectors.
        unit = self._choose_lane_count(scope) if parallel_axis_count == len(axes) else 1
        operation_count = dims.multiply_dims(get_extents(axes)) * self._estimate_cost()
        with emit_parallel_loops(context, axes[:parallel_axis_count], unit, operation_count) as (inner, bounds):
            self._emit_inner_loops(inner, parallel_axis_count - 1, bounds)

    def _emit_inner_loops(self, scope: Emitter, level: int, bounds: tuple[Operand, Operand] | None = None) -> None:
        axes, values = self.loop_nest.axes, [store.value for store in self.loop_nest.stores]

        def emit_stores(inner: Emitter) -> None:
            for store in self.loop_nest.stores:
                inner.emit_store(store)

        if level == len(axes):
            emit_stores(scope)
        elif level == len(axes) - 1:
            scope.emit_vector_loop(axes[level], values, self._choose_lane_count(scope), emit_stores, bounds)
        else:
            scope.hoist_invariants(values)
            with scope.builder.emit_for(*bounds or (0, scope.emit_extent(axes[level]))) as index:
                self._emit_inner_loops(scope.create_child({axes[level]: index}), level + 1)

    def _choose_lane_count(self, scope: Emitter) -> int:
        """Return 1 if it is better to vectorise a reduction inside the innermost loop."""
        axis, width = self.loop_nest.axes[-1], scope.builder.target.lanes
        for reduction in find_reductions(self.loop_nest):
            strided_count = min(count_strided_reads([reduction], inner) for inner in reduction.axes)
            is_short = all(dims.proves_nonnegative(_MAX_SHORT_EXTENT - n) for n in get_extents(reduction.axes))
            if strided_count < (count_gathers if is_short else count_strided_reads)([reduction], axis):
                return 1
        return choose_lane_count(axis, _list_expressions(self.loop_nest), width)

    def _count_parallel_axes(self) -> int:
        axes = self.loop_nest.axes
        sizes = [size if isinstance(size, int) else _UNKNOWN_EXTENT for size in get_extents(axes)]
        count = next(n for n in range(len(axes) + 1) if math.prod(sizes[n:]) <= _MAX_UNSPLIT_ELEMENTS)
        count = min(max(count, 1), len(axes))
        # Splitting a loop that a reduction is hoisted out of would repeat the reduction.
        for reduction in find_reductions(self.loop_nest):
            used = [level + 1 for level, axis in enumerate(axes) if axis in reduction.symbols]
            count = min(count, max(used, default=0))
        if any(axes and axes[-1] in reduction.symbols for reduction in find_reductions(self.loop_nest)):
            count = max(count, min(len(axes), 2))
        return count

    def _estimate_cost(self) -> Dim:
        """Estimate the scalar operations per element."""
        cost: Dim = 0
        for node in scalars.iterate_subexpressions(*_list_expressions(self.loop_nest)):
            cost += 1
            if isinstance(node, Reduce) and self.loop_nest.axes[-1] in node.symbols:
                cost += 2 * dims.multiply_dims(get_extents(node.axes))
        # The parts of a split reduction differ in length by one at most.
        return dims.substitute_symbols(cost, dict.fromkeys(self.loop_nest.axes, 0))
