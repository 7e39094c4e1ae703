"""The kernel for scatters and cumulative sums."""

from dataclasses import dataclass

from partita.ir import dims
from partita_compiler.ir import scalars
from partita_compiler.ir.kernel_ops import LoopNest, Store
from partita_compiler.ir.scalars import Index, Read, Rewriter, Scalar
from partita_compiler.ir.templates import Scatter
from partita_compiler.ir.tensors import Axes, drop_unit_axes
from partita_compiler.passes.loop_transforms import merge_axes, simplify_loop_nest
from partita_cpu.codegen import functions
from partita_cpu.codegen.emitter import Emitter, choose_lane_count
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.loops.loop_nest import LoopNestKernel


def create_scatter_kernels(scatter: Scatter, target: Read) -> list[Kernel]:
    def compute_target_index(coordinates: tuple[Scalar, ...]) -> Scalar:
        indices = [part.index for part in coordinates if isinstance(part, Index)]
        return Rewriter(dict(zip(scatter.axes, indices, strict=True)))(target)

    copy = LoopNest(drop_unit_axes(scatter.axes), (Store(target, scatter.initial),))
    destination, source = compute_target_index(scatter.target_indices), compute_target_index(scatter.source_indices)
    assert isinstance(destination, Read) and isinstance(source, Read)
    loops, (store, source) = merge_axes(drop_unit_axes(scatter.loops), (Store(destination, scatter.value), source))
    return [LoopNestKernel(simplify_loop_nest(copy)), ScatterKernel(loops, store, source, scatter.function)]


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    """Runs as one task, because any update may depend on an earlier one."""

    loops: Axes
    store: Store
    source: Read
    function: str | None

    def emit_body(self, context: KernelContext) -> None:
        context.declare_tasks(1)
        if not self.loops:
            self._emit_update(context.scope)
            return
        # The source is excluded, because updates change it and its reads must not be hoisted.
        expressions = [self.store.value, Index(self.store.target.address)]
        *outer, inner = self.loops
        lanes = choose_lane_count(inner, expressions[:1], context.builder.target.lanes) if self._is_vectorizable else 1
        with context.scope.emit_loops(outer, expressions) as scope:
            scope.emit_vector_loop(inner, expressions, lanes, self._emit_update)

    @property
    def _is_vectorizable(self) -> bool:
        """Whether the innermost loop updates consecutive elements that are independent."""
        inner, address = self.loops[-1], self.store.target.address
        if dims.get_coefficient(address, inner) != 1 or any(
            inner in index.symbols for index in scalars.find_indirect_indices(address)
        ):
            return False
        distance = address - self.source.address
        return distance == 0 or dims.proves_nonnegative(distance - (inner.extent or 0))

    def _emit_update(self, scope: Emitter) -> None:
        value = scope.emit_value(self.store.value)
        if self.function:
            previous = scope.create_child().emit_value(self.source)
            value = functions.emit_function(self.function, scope.builder.unify_types(previous, value), value.dtype)
        scope.store_value(self.store.target, value)
