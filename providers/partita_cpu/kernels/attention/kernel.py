"""The attention kernel, which splits the work into tasks and selects `QueryRows` or `QueryBlock`."""

from dataclasses import dataclass, replace

from partita.ir.dims import Symbol
from partita_compiler.backend.attention import collapse_batch_axes, get_batch_axes
from partita_compiler.ir import attention_scores, kernel_ops
from partita_compiler.ir.kernel_ops import AttentionOp
from partita_compiler.ir.scalars import Read, Scalar
from partita_compiler.ir.tensors import Attention
from partita_cpu.codegen.builder import Value
from partita_cpu.kernels.attention.bfloat16 import Bfloat16QueryBlock
from partita_cpu.kernels.attention.blocks import QueryBlock
from partita_cpu.kernels.attention.rows import MAX_ROWS, QueryRows, can_vectorize_keys, is_contiguous
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.gemm.planning import append_copy_kernel
from partita_cpu.kernels.microkernels.base import Microkernel
from partita_cpu.kernels.microkernels.floats import BFLOAT16_MICROKERNEL, FLOAT32_MICROKERNEL

_MIN_PARALLEL_WORK = 1 << 16


def build_attention_kernels(op: AttentionOp) -> list[Kernel]:
    attention, kernels = attention_scores.move_scale_to_queries(op.attention), list[Kernel]()
    batch = get_batch_axes(attention)

    def materialize_operand(value: Scalar, inner: Symbol) -> Scalar:
        axes = attention.key_axis, inner
        if kernel_ops.is_strided(value, axes):
            return value
        return append_copy_kernel(kernels, value, (*(axis for axis in batch if axis in value.symbols), *axes))

    key = materialize_operand(attention.key, attention.head_dim_axis)
    value = materialize_operand(attention.value, attention.value_axis)
    return [*kernels, AttentionKernel(*collapse_batch_axes(replace(attention, key=key, value=value), op.target))]


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    attention: Attention  # Its first axis is the only batch axis.
    target: Read

    @property
    def microkernels(self) -> tuple[Microkernel, ...]:
        return (BFLOAT16_MICROKERNEL,) if self.attention.allows_bfloat16 else ()

    def emit_body(self, context: KernelContext) -> None:
        builder, attention = context.builder, self.attention
        # Up to this many queries, too many lanes of a `QueryBlock` would be unused.
        max_queries = builder.target.lanes // 4 + 1 if can_vectorize_keys(attention) else 0
        query_count = attention.query_axis.extent
        if not isinstance(query_count, int):
            if max_queries:
                with builder.emit_if(context.scope.emit_extent(attention.query_axis) <= max_queries):
                    self._emit_rows(context)
                    builder.emit_return(context.scope.failed.value.to(context.task.dtype))
            self._emit_blocks(context)
        elif query_count <= max_queries:
            self._emit_rows(context)
        else:
            self._emit_blocks(context)

    def _can_use_bfloat16(self, lanes: int) -> bool:
        attention = self.attention
        return attention.allows_bfloat16 and all(
            int(axis.extent or 0) % lanes == 0 and is_contiguous(read, axis)
            for read, axis in ((attention.key, attention.head_dim_axis), (attention.value, attention.value_axis))
        )

    def _is_small(self, context: KernelContext, row_count: Value) -> Value:
        key_count, head_size = map(context.scope.emit_extent, (self.attention.key_axis, self.attention.head_dim_axis))
        return row_count * key_count * head_size < _MIN_PARALLEL_WORK

    def _emit_rows(self, context: KernelContext) -> None:
        builder, attention = context.builder, self.attention
        row_count = context.scope.emit_extent(attention.axes[0]) * context.scope.emit_extent(attention.query_axis)
        # Each multiplication needs a load here, so a row costs twice as much as in a block.
        thread_count = builder.select(self._is_small(context, 2 * row_count), 1, context.thread_count)
        task_count = builder.minimum(builder.ceil_divide(row_count, MAX_ROWS * thread_count) * thread_count, row_count)
        context.declare_tasks(task_count)
        first, end = context.split_range(row_count, context.task, task_count)
        QueryRows(attention, self.target, context, first, end).emit_attention()

    def _emit_blocks(self, context: KernelContext) -> None:
        builder, attention, lanes = context.builder, self.attention, context.builder.target.lanes
        batch_size = context.scope.emit_extent(attention.axes[0])
        vector_count = builder.ceil_divide(context.scope.emit_extent(attention.query_axis), lanes)
        block_count = builder.ceil_divide(vector_count, FLOAT32_MICROKERNEL.list_vector_counts(builder.target)[-1])
        task_count = batch_size * block_count
        is_small = self._is_small(context, batch_size * vector_count * lanes)
        context.declare_tasks(builder.select(is_small, 1, task_count))
        with builder.emit_for(context.task, builder.select(is_small, task_count, context.task + 1)) as task:
            # With a causal mask the last block has the most work, so it is scheduled first.
            vectors = context.split_range(vector_count, block_count - 1 - task % block_count, block_count)
            scope = context.scope.create_child({attention.axes[0]: task // block_count})
            block_class = Bfloat16QueryBlock if self._can_use_bfloat16(lanes) else QueryBlock
            block_class(attention, self.target, context, scope, vectors).emit_attention()
