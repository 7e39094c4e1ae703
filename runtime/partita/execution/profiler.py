"""Record the timing of a session's runs.

Timers wrap functions when a plan is built, so a session without a profiler executes none of this code.
"""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from partita.errors import InvalidArgument
from partita.ir.graph import Node
from partita.utils.signals import reraise_signal_exception

MAX_EVENTS = 1_000_000  # Later events are dropped, so that a profiler left running cannot exhaust memory.

EventKind = Literal["Session", "Region", "Node", "Transfer"]
Argument = TypeVar("Argument")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Activity:
    """A timed unit of work: a run, a region, a kernel or node, or a transfer."""

    kind: EventKind
    detail: str = ""
    provider: str = ""
    tier: str | None = None
    nodes: tuple[str, ...] = ()  # Paths of the model's nodes that it computes, in order.
    operators: tuple[str, ...] = ()  # The operator of each of `nodes`.
    flops: int = 0  # Counts matrix multiplications only.
    byte_count: int = 0  # The size of a transfer.


@dataclass(frozen=True, slots=True)
class Event:
    activity: Activity
    start: float  # From `time.perf_counter`.
    seconds: float
    self_seconds: float  # Excluding nested events.
    thread_id: int


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.inner_seconds: list[float] = []  # For each active event, the time of its nested events.


class Profiler:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.is_recording = True
        self.start_time_ns, self._start = time.time_ns(), time.perf_counter()
        self._operators: dict[str, str] = {}
        self._thread_state = _ThreadState()

    def register_nodes(self, user_nodes: Iterable[Node]) -> None:
        """Record the operators of the model's nodes, so that their expansions are reported under those names."""
        self._operators.update((node.path, node.op_type) for node in user_nodes)

    def attach_nodes(self, activity: Activity, nodes: Iterable[Node]) -> Activity:
        operators = {node.origin or node.path: node.op_type for node in nodes}
        op_types = (self._operators.get(*item) for item in operators.items())
        return replace(activity, nodes=tuple(operators), operators=tuple(op_types))

    def add_event(self, activity: Activity, start: float, seconds: float, inner_seconds: float = 0) -> None:
        if enclosing := self._thread_state.inner_seconds:
            enclosing[-1] += seconds
        if self.is_recording and len(self.events) < MAX_EVENTS:
            thread = threading.get_native_id()
            self.events.append(Event(activity, start, seconds, seconds - inner_seconds, thread))

    def wrap_timer(
        self, function: Callable[[Argument], Result], activity: Activity, synchronize: Callable[[], None] = lambda: None
    ) -> Callable[[Argument], Result]:
        """Return `function` with timing. `synchronize` waits for the device work that `function` has queued."""

        def call_with_timer(argument: Argument) -> Result:
            enclosing = self._thread_state.inner_seconds
            # A nested plan does not count as a run of the session.
            if not self.is_recording or (activity.kind == "Session" and enclosing):
                return function(argument)
            enclosing.append(0)
            start = time.perf_counter()
            try:
                result = function(argument)
                synchronize()
            finally:
                seconds, inner_seconds = time.perf_counter() - start, enclosing.pop()
            recorded = activity
            if activity.kind == "Transfer":
                recorded = replace(activity, byte_count=_count_bytes(argument, result))
            elif activity.kind == "Region" and not inner_seconds:  # The provider recorded no nested events.
                recorded = replace(activity, kind="Node")
            self.add_event(recorded, start, seconds, inner_seconds)
            return result

        return call_with_timer

    def format_chrome_trace(self) -> str:
        """Return the events as JSON, with the fields of onnxruntime's profiles."""
        entries = (
            {
                "cat": event.activity.kind,
                "name": _get_event_name(event.activity),
                "ph": "X",
                "pid": os.getpid(),
                "tid": event.thread_id,
                "ts": round((event.start - self._start) * 1e6, 3),
                "dur": round(event.seconds * 1e6, 3),
                "args": _get_event_arguments(event.activity),
            }
            for event in sorted(self.events, key=lambda event: event.start)
        )
        return "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"

    def write_trace(self, prefix: str) -> str:
        """Write the trace to a new file, stop recording, and return the file's name."""
        stem = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
        names = (f"{stem}_{number}.json" for number in itertools.count(2))
        name = f"{stem}.json"
        while True:
            try:
                with open(name, "x", encoding="utf-8") as file:
                    file.write(self.format_chrome_trace())
            except FileExistsError as error:
                reraise_signal_exception(error)
                name = next(names)
            except OSError as error:
                reraise_signal_exception(error)
                raise InvalidArgument(f"cannot write the profile '{name}': {error.strerror}") from None
            else:
                self.is_recording, self.events = False, []
                return name


def find_main_node(activity: Activity) -> int:
    """Return the index of the node that names `activity`: the last matmul-like node, else the last node."""
    keywords = ("MatMul", "Gemm", "Conv", "Attention", "Einsum")
    indices = [i for i, name in enumerate(activity.operators) if any(word in name for word in keywords)]
    return indices[-1] if indices else len(activity.nodes) - 1


def _get_event_name(activity: Activity) -> str:
    if activity.kind != "Node":
        return activity.detail
    return f"{activity.nodes[find_main_node(activity)] if activity.nodes else activity.detail}_kernel_time"


def _get_event_arguments(activity: Activity) -> dict[str, Any]:
    if activity.kind == "Transfer":
        return {"bytes": activity.byte_count}
    provider_fields = {"provider": activity.provider, "tier": activity.tier} if activity.provider else {}
    if activity.kind != "Node":
        return provider_fields
    operator = activity.operators[find_main_node(activity)] if activity.nodes else "Identity"
    details = {"nodes": activity.nodes, "detail": activity.detail, "flops": activity.flops}
    return {"op_name": operator, **provider_fields, **details}


def _count_bytes(*value_lists: Any) -> int:
    """Return the size of a transfer, whose source or destination is a NumPy array."""
    values: Sequence[Any] = [value for value_list in value_lists for value in value_list]
    return max(getattr(value, "nbytes", 0) for value in values)
