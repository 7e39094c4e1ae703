"""The kernel for a loop nest: elementwise operators, gathers, pooling, reductions and normalizations."""

from dataclasses import dataclass

from partita.ir import dims
from partita.utils.properties import cached_property
from partita_compiler.ir import scalars
from partita_compiler.ir.kernel_ops import LoopNest
from partita_compiler.ir.scalars import Reduce
from partita_compiler.ir.tensors import get_extents
from partita_cuda.codegen.writer import DimEvaluator, Kernel, SourceWriter

_MAX_BLOCKS_PER_MULTIPROCESSOR = 32  # Blocks process further work in a grid-stride loop.
_MAX_SERIAL_REDUCTION_LENGTH = 32  # Up to this length, one thread is faster than a block reduction.


@dataclass(frozen=True)
class LoopNestKernel(Kernel):
    """A thread for each element or, where rows are reduced, a block for each row."""

    loop_nest: LoopNest
    max_threads = 1024

    @cached_property
    def _long_reductions(self) -> list[Reduce]:
        def is_long(node: Reduce) -> bool:
            terms = dims.multiply_dims(get_extents(node.axes))
            return not isinstance(terms, int) or terms > _MAX_SERIAL_REDUCTION_LENGTH

        nodes = scalars.iterate_subexpressions(*(store.value for store in self.loop_nest.stores))
        return [node for node in nodes if isinstance(node, Reduce) and is_long(node)]

    @cached_property
    def _row_axis_count(self) -> int | None:
        """The number of outer axes that index a row; None if each thread computes its elements independently."""
        axes = list(enumerate(self.loop_nest.axes, 1))
        loop_levels = [max((n for n, a in axes if a in r.symbols), default=0) for r in self._long_reductions]
        if not loop_levels:
            return None
        if (
            min(loop_levels) == len(axes)
            and axes
            and not any(map(self._prefers_block_reduction, self._long_reductions))
        ):
            return None
        return min(loop_levels)

    def _prefers_block_reduction(self, reduction: Reduce) -> bool:
        """Return whether per-thread reductions would be uncoalesced, or too few and long to occupy the GPU."""
        reads = [node for node in scalars.iterate_subexpressions(reduction) if isinstance(node, scalars.Read)]
        strides = [dims.get_coefficient(read.address, self.loop_nest.axes[-1]) for read in reads]
        outputs, terms = (dims.multiply_dims(get_extents(a)) for a in (self.loop_nest.axes, reduction.axes))
        has_few_outputs = isinstance(outputs, int) and outputs < 4096
        is_very_long = not isinstance(terms, int) or terms > 512
        return any(stride not in (0, 1) for stride in strides) or (has_few_outputs and is_very_long)

    def get_thread_count(self, evaluate_dim: DimEvaluator) -> int:
        if self._row_axis_count is None:
            return 256
        spans = [*(r.axes for r in self._long_reductions), self.loop_nest.axes[self._row_axis_count :]]
        longest = max(evaluate_dim(dims.multiply_dims(get_extents(axes))) for axes in spans)
        # With few rows, latency dominates.
        terms_per_thread = 4 if self._count_rows(evaluate_dim) > 256 else 1
        warp_count = max(-(-longest // (32 * terms_per_thread)), 1)
        return min(32 * warp_count, 256 if terms_per_thread > 1 else self.max_threads)

    def _count_rows(self, evaluate_dim: DimEvaluator) -> int:
        return evaluate_dim(dims.multiply_dims(get_extents(self.loop_nest.axes[: self._row_axis_count])))

    def get_block_count(self, evaluate_dim: DimEvaluator, multiprocessor_count: int) -> int:
        count = self._count_rows(evaluate_dim)
        block_count = -(-count // self.get_thread_count(evaluate_dim)) if self._row_axis_count is None else count
        return min(block_count, multiprocessor_count * _MAX_BLOCKS_PER_MULTIPROCESSOR)

    def write_body(self, writer: SourceWriter) -> None:
        axes, count = self.loop_nest.axes, self._row_axis_count
        if count is None:
            first, step = "blockIdx.x * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x"
            with writer.open_loop(axes, first, step) as inner:
                self._write_stores(inner)
            return
        with writer.open_loop(axes[:count], "blockIdx.x", "gridDim.x") as row:
            row.is_block_uniform = True
            row.emit_block_reductions([store.value for store in self.loop_nest.stores])
            with row.open_loop(axes[count:], "threadIdx.x", "blockDim.x") as inner:
                self._write_stores(inner)

    def _write_stores(self, writer: SourceWriter) -> None:
        for store in self.loop_nest.stores:
            writer.emit_store(store.target, writer.emit_value(store.value))
