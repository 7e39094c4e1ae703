"""A barrier that takes several tasks of one kernel through a sequence of stages.

No task depends on another being scheduled: each runs its own part of a stage, then any unclaimed part, and the task
that finishes the last part completes the stage. A single thread can therefore run everything.
"""

from collections.abc import Callable
from dataclasses import dataclass

from partita_cpu.codegen import driver
from partita_cpu.codegen.builder import Operand, Pointer, Value

MAX_PARTS = 16
_PADDING_WORDS = 16  # Words that different threads write are 128 bytes apart, to avoid false sharing.
_COMPLETED_STAGES, _COMPLETED_PARTS, _FIRST_CLAIM = 0, _PADDING_WORDS, 2 * _PADDING_WORDS
STATE_WORDS = _FIRST_CLAIM + MAX_PARTS * _PADDING_WORDS


@dataclass(frozen=True)
class CooperativeBarrier:
    state: Pointer  # `STATE_WORDS` words, initially zero.
    own_part: Value
    part_count: Value

    @staticmethod
    def reset_private_state(state: Pointer) -> None:
        """Initialize the state of a barrier that has only one part."""
        for word in (_COMPLETED_STAGES, _COMPLETED_PARTS, _FIRST_CLAIM):
            state[word] = 0

    def emit_stage(
        self, stage: Operand, emit_part: Callable[[Value], None], emit_completion: Callable[[], None]
    ) -> None:
        """Emit one stage. Every task must pass stages 0, 1, 2 and so on. `emit_part` takes a part's index."""
        state, builder = self.state, self.state.builder
        with builder.emit_loop() as break_unless:
            break_unless(state.load_acquire(_COMPLETED_STAGES) < stage)
            driver.emit_pause(builder)
        with builder.emit_for(0, self.part_count) as offset:
            part = self.own_part + offset
            part = builder.select(part < self.part_count, part, part - self.part_count)
            claim = part * _PADDING_WORDS + _FIRST_CLAIM
            with (
                builder.emit_if(state.load_acquire(claim) <= stage),
                builder.emit_if(state.update_atomic("max", claim, stage + 1) <= stage),
            ):
                emit_part(part)
                completed_count = state.update_atomic("add", _COMPLETED_PARTS, 1) + 1
                with builder.emit_if(completed_count >= self.part_count * (stage + 1)):
                    emit_completion()
                    state.store_release(_COMPLETED_STAGES, stage + 1)
