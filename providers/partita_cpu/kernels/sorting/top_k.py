"""The kernel for TopK."""

from dataclasses import dataclass

from partita.ir import dims
from partita_compiler.ir.buffers import Buffer
from partita_compiler.ir.scalars import Read
from partita_compiler.ir.templates import TopK
from partita_compiler.ir.tensors import get_extent, get_extents
from partita_cpu.codegen.builder import Value
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.loops.loop_nest import declare_tasks_by_cost
from partita_cpu.kernels.sorting.tournament_tree import (
    FAN_OUT,
    TournamentTree,
    emit_sort_key,
    get_key_dtype,
    get_tree_capacity,
)

_OPERATIONS_PER_POP = 256  # The cost, in scalar operations of a vectorised loop.


@dataclass(frozen=True)
class TopKKernel(Kernel):
    top_k: TopK
    target: Read
    tree_storage: Buffer  # One tree per row. A task uses only that of its first row.

    @classmethod
    def from_template(cls, top_k: TopK, target: Read) -> "TopKKernel":
        size = dims.multiply_dims(get_extents(top_k.rows)) * get_tree_capacity(get_extent(top_k.candidate_axis))
        return cls(top_k, target, Buffer(get_key_dtype(top_k.value.dtype), size))

    def emit_body(self, context: KernelContext) -> None:
        builder, top_k = context.builder, self.top_k
        rows = context.scope.emit_index(dims.multiply_dims(get_extents(top_k.rows)))
        count, k = (context.scope.emit_extent(top_k.candidate_axis), context.scope.emit_extent(top_k.rank_axis))
        task_count = declare_tasks_by_cost(context, rows, rows * (count * 4 + k * _OPERATIONS_PER_POP))
        start, stop = context.split_range(rows, context.task, task_count)
        storage = context.scope.pointers[self.tree_storage] + start * get_tree_capacity(count)
        tree = TournamentTree(builder, storage, count)
        with builder.emit_for(start, stop) as row:
            scope = context.scope.bind_linear_index(top_k.rows, row)
            scope.hoist_invariants([top_k.value])

            def load_keys(first: Value, end: Value | None) -> Value:
                values = scope.vectorize_axis(top_k.candidate_axis, first, FAN_OUT, end).emit_value(top_k.value)
                keys = emit_sort_key(values.splat(FAN_OUT), nan_sign=1)
                return keys if top_k.is_descending else -keys

            tree.insert_keys(load_keys)
            with builder.emit_for(0, k) as rank:
                scope.create_child({top_k.rank_axis: rank}).store_value(self.target, tree.pop_max())
