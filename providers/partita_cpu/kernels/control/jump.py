"""Conditional jumps between kernel calls, which implement loops."""

from dataclasses import dataclass

from partita_compiler.ir import scalars
from partita_compiler.ir.kernel_ops import WhileOp
from partita_compiler.ir.scalars import Read, Scalar
from partita_cpu.kernels.base import Kernel, KernelContext
from partita_cpu.runtime.abi import JUMP


@dataclass(frozen=True)
class Jump(Kernel):
    condition: Scalar
    distance: int  # In calls, relative to the next call.
    live_reads: tuple[Read, ...]  # Keeps the memory plan from reusing their buffers before this kernel.

    def emit_body(self, context: KernelContext) -> None:
        context.declare_tasks(context.builder.select(context.scope.emit_value(self.condition), JUMP + self.distance, 0))


def create_loop_jumps(loop: WhileOp, body_length: int) -> tuple[Jump, Jump]:
    """Return the jump that skips a body of `body_length` kernels, and the jump back to its start."""
    distance = body_length + 1
    entry_jump = Jump(scalars.apply_function("not", loop.condition), distance, ())
    return entry_jump, Jump(loop.condition, -distance, loop.loop_state)
