"""Propagate an exception from a signal handler to the caller, whatever its class.

Python runs a handler between any two instructions of the main thread. So an `except` clause cannot determine from the
class whether the guarded code failed or the application's timeout expired.
"""

import _signal  # The wrappers in `signal` take twenty times as long.
import _thread
import contextlib
import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

_SIGNAL_NUMBERS = frozenset(map(int, signal.valid_signals()))


def reraise_signal_exception(error: BaseException) -> None:
    """Raise `error`, or the exception that it wraps, if a signal handler raised that.

    Every `except` clause for a built-in class calls this first.
    """
    entry = error.__traceback__
    if entry is None or not (entry.tb_next or error.__cause__ or error.__context__):
        return  # No Python function was called, so no handler ran.
    if (found := _find_signal_exception(error, entry.tb_frame)) is not None:
        context = found.__context__
        try:
            raise found
        finally:
            found.__context__ = context


class suppress_errors(contextlib.suppress):  # noqa: TID251
    """`contextlib.suppress`, except for what a signal handler raises."""

    def __exit__(self, error_type: Any, error: BaseException | None, entry: Any) -> bool:
        if error is None:
            return False
        reraise_signal_exception(error)
        return super().__exit__(error_type, error, entry)


def call_uninterrupted(function: Callable[[], Result]) -> Result:
    """Call `function` on a thread that runs no signal handlers, and wait for it in any case.

    It is for short calls into code that would discard an exception at an arbitrary instruction,
    or be corrupted by it. The caller must hold no lock that `function` acquires.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return function()
    results: list[Result] = []
    errors: list[BaseException] = []
    running = _thread.allocate_lock()

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    running.acquire()
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError as error:  # No thread can start.
        reraise_signal_exception(error)
        return function()
    try:
        running.acquire()
    finally:
        if not (results or errors):
            running.acquire()
    if errors:
        raise errors.pop()
    return results[0]


def _find_signal_exception(error: BaseException, catching_frame: FrameType) -> BaseException | None:
    handlers = filter(callable, map(_signal.getsignal, _SIGNAL_NUMBERS))
    code_objects = list(map(_get_code, handlers))
    visited: set[int] = set()
    candidate: BaseException | None = error
    while candidate is not None and id(candidate) not in visited:
        visited.add(id(candidate))
        frames = [frame for frame, _ in traceback.walk_tb(candidate.__traceback__)]
        if candidate is not error and frames and frames[0] in _walk_callers(catching_frame):
            break  # The application had caught this one before it made the current call.
        # Reading the catching frame's variables would tie `error` into a reference cycle.
        callees = (frame for frame in frames if frame is not catching_frame)
        if any(_is_handler_frame(frame, code_objects) for frame in callees):
            return candidate
        candidate = candidate.__cause__ or candidate.__context__
    return None


def _walk_callers(frame: FrameType) -> Iterator[FrameType]:
    while (caller := frame.f_back) is not None:
        yield (frame := caller)


def _is_handler_frame(frame: FrameType, code_objects: Collection[CodeType | None]) -> bool:
    """Identify a handler by its arguments, a signal number and the interrupted frame, or else by its code.

    The arguments identify a handler that has uninstalled itself. The code identifies an installed one that has deleted
    or rebound its parameters.
    """
    code, variables = frame.f_code, frame.f_locals
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        extra = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += extra if type(extra) is tuple else (None, None)
    caller = frame.f_back
    has_caller_argument = caller is not None and any(item is caller for item in arguments[1:])
    return has_caller_argument or code in code_objects


def _get_code(handler: Any) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None)
