"""The kernel that derives class probabilities from pairwise ones, with the same operations as the reference."""

from dataclasses import dataclass

from partita.ir.dtypes import BOOL, FLOAT64
from partita_compiler.ir.scalars import Read
from partita_compiler.ir.templates import PairwiseCoupling
from partita_compiler.ir.tensors import get_extent
from partita_cpu.codegen.builder import Pointer, Value
from partita_cpu.codegen.emitter import Emitter
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.kernels.loops.loop_nest import declare_tasks_by_cost
from partita_cpu.reference.ml.coupling import MAX_ITERATIONS, MIN_PROBABILITY, TOLERANCE

_OPERATIONS_PER_PAIR = 256  # The cost, in scalar operations of a vectorised loop.


@dataclass(frozen=True)
class CouplingKernel(Kernel):
    coupling: PairwiseCoupling
    target: Read

    @property
    def _class_count(self) -> int:
        return int(get_extent(self.coupling.axes[1]))

    def emit_body(self, context: KernelContext) -> None:
        builder, (row_axis, label), class_count = context.builder, self.coupling.axes, self._class_count
        rows, p = context.scope.emit_extent(row_axis), context.scratch.cast(FLOAT64)
        gradient, q = p + class_count, p + 2 * class_count
        task_count = declare_tasks_by_cost(context, rows, rows * (class_count**2 * _OPERATIONS_PER_PAIR))
        with builder.emit_for(*context.split_range(rows, context.task, task_count)) as row:
            scope, iteration = context.scope.create_child({row_axis: row}), builder.new_variable(0)
            self._initialize_state(scope, p, q)
            with builder.emit_loop() as break_unless:
                break_unless((iteration.value < MAX_ITERATIONS) & ~self._has_converged(p, q, gradient))
                self._emit_iteration(p, q, gradient)
                iteration.value += 1
            with builder.emit_for(0, class_count) as i:
                scope.create_child({label: i}).store_value(self.target, p[i].to(self.target.dtype))

    def _initialize_state(self, scope: Emitter, p: Pointer, q: Pointer) -> None:
        builder, class_count, pair = scope.builder, self._class_count, scope.builder.new_variable(0)
        with builder.emit_for(0, class_count) as i:
            p[i], q[i * (class_count + 1)] = 1 / class_count, 0
        with builder.emit_for(0, class_count) as i, builder.emit_for(i + 1, class_count) as j:
            pair_scope = scope.create_child({self.coupling.pair_axis: pair.value})
            raw_probability = pair_scope.emit_value(self.coupling.pair_probability)
            r_ij = builder.minimum(1 - MIN_PROBABILITY, builder.maximum(MIN_PROBABILITY, raw_probability)).to(FLOAT64)
            r_ji = 1 - r_ij
            q[i * class_count + j] = q[j * class_count + i] = -r_ij * r_ji
            q[i * (class_count + 1)] += r_ji * r_ji
            q[j * (class_count + 1)] += r_ij * r_ij
            pair.value += 1

    def _emit_dot(self, a: Pointer, b: Pointer) -> Value:
        accumulator = a.builder.new_variable(0, FLOAT64)
        with a.builder.emit_for(0, self._class_count) as i:
            accumulator.value += a[i] * b[i]
        return accumulator.value

    def _has_converged(self, p: Pointer, q: Pointer, gradient: Pointer) -> Value:
        """Test for convergence, and store the gradient at `p` in `gradient`."""
        builder, class_count = p.builder, self._class_count
        with builder.emit_for(0, class_count) as i:
            gradient[i] = self._emit_dot(q + i * class_count, p)
        mean, has_converged = self._emit_dot(p, gradient), builder.new_variable(True, BOOL)
        with builder.emit_for(0, class_count) as i:
            has_converged.value &= builder.call_intrinsic("fabs", gradient[i] - mean) < TOLERANCE / class_count
        return has_converged.value

    def _emit_iteration(self, p: Pointer, q: Pointer, gradient: Pointer) -> None:
        builder, class_count = p.builder, self._class_count
        with builder.emit_for(0, class_count) as i:
            step = (self._emit_dot(p, gradient) - gradient[i]) / q[i * (class_count + 1)]
            p[i] += step
            with builder.emit_for(0, class_count) as j:
                p[j] /= step + 1
                gradient[j] = (gradient[j] + step * q[i * class_count + j]) / (step + 1)
