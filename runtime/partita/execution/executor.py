"""Execute a flat list of calls over numbered slots. Each run has its own slots."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from partita.provider import Executable

SlotGetter = Callable[[list[Any]], Sequence[Any]]


class Call(NamedTuple):
    function: Executable
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]


def _make_slot_getter(indices: Sequence[int]) -> SlotGetter:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class SequentialExecutor:
    """Runs calls in order, and frees each intermediate after its last use."""

    def __init__(
        self,
        inputs: Sequence[Hashable],
        calls: Sequence[Call],
        outputs: Sequence[Hashable],
        constants: Mapping[Any, Any],
    ) -> None:
        written = (key for call in calls for key in call.writes)
        slots = {key: slot for slot, key in enumerate([*inputs, *constants, *written])}
        self._initial_slots = [*constants.values(), *(None for call in calls for _ in call.writes)]
        results = [slots[key] for key in outputs]
        self._calls: list[tuple[Executable, SlotGetter, slice, list[int]]] = []
        self._get_outputs, live_slots = _make_slot_getter(results), set(results)
        for call in reversed(calls):
            reads, writes = ([slots[key] for key in keys] for keys in (call.reads, call.writes))
            dead_slots = list({*reads, *writes} - live_slots)
            live_slots.update(reads)
            write_slice = slice(writes[0], writes[-1] + 1) if writes else slice(0, 0)
            self._calls.append((call.function, _make_slot_getter(reads), write_slice, dead_slots))
        self._calls.reverse()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        slots = [*inputs, *self._initial_slots]
        for function, reads, writes, dead_slots in self._calls:
            slots[writes] = function(reads(slots))
            for slot in dead_slots:
                slots[slot] = None
        return [*self._get_outputs(slots)]


def make_executable(
    inputs: Sequence[Hashable], calls: Sequence[Call], outputs: Sequence[Hashable], constants: Mapping[Any, Any]
) -> Executable:
    """Return an executor for `calls`, or the only call itself if it maps exactly `inputs` to `outputs`."""
    match calls:
        case [call] if [*call.reads] == [*inputs] and [*call.writes] == [*outputs]:
            return call.function
    return SequentialExecutor(inputs, calls, outputs, constants).run
