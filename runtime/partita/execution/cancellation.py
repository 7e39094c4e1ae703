"""Cooperative cancellation of a run from another thread. Runs without `RunOptions` bypass this module."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from partita.errors import Terminated
from partita.provider import Executable
from partita.utils.locks import create_lock

Result = TypeVar("Result")

# Called with whether any active run is cancelled. A provider whose native code loops registers a listener, and while
# the argument is true makes that code poll `is_requested` on the calling thread.
listeners: list[Callable[[bool], None]] = []


class CancellationToken:
    """While `is_cancelled` is set, every run that uses this token terminates."""

    def __init__(self) -> None:
        self.is_cancelled = False

    def set_cancelled(self, is_cancelled: bool) -> None:
        self.is_cancelled = is_cancelled
        _notify_listeners()

    def run_with_cancellation(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` as a run that this token can cancel."""
        context_token = _current_run.set(_RunState(self))
        _active_tokens.append(self)
        try:
            raise_if_cancelled()
            return function(*arguments)
        finally:
            _active_tokens.remove(self)
            _current_run.reset(context_token)
            if self.is_cancelled:
                _notify_listeners()


class _RunState:
    def __init__(self, token: CancellationToken) -> None:
        self.token = token
        self.is_cancelled = False  # Latched: aborted native code cannot resume if the token is reset.


_current_run: ContextVar[_RunState | None] = ContextVar("run", default=None)
_active_tokens: list[CancellationToken] = []
_lock = create_lock()  # Reentrant, because a signal handler may cancel a token.


def _notify_listeners() -> None:
    with _lock:
        is_any_cancelled = any(token.is_cancelled for token in _active_tokens.copy())
        for listener in listeners:
            listener(is_any_cancelled)


def is_cancellable() -> bool:
    """Return whether this thread's run has a cancellation token."""
    return _current_run.get() is not None


def is_requested() -> bool:
    if (run := _current_run.get()) is None:
        return False
    run.is_cancelled |= run.token.is_cancelled
    return run.is_cancelled


def raise_if_cancelled() -> None:
    if is_requested():
        raise Terminated("the run was cancelled, because the terminate flag of its RunOptions is set")


def add_cancellation_check(executable: Executable) -> Executable:
    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        raise_if_cancelled()
        return executable(inputs)

    return run
