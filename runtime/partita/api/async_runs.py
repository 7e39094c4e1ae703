"""The thread pool that executes `InferenceSession.run_async`."""

import os
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from partita.errors import InvalidArgument
from partita.utils.signals import reraise_signal_exception

# Called with the results, `user_data`, and the error message or "".
Callback = Callable[[list[Any], Any, str], None]


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="partita-run")


if hasattr(os, "register_at_fork"):  # A forked child inherits none of the pool's threads.
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def submit_run(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    if not callable(callback):
        raise InvalidArgument(f"callback is {callback!r}; expected a function of (results, user_data, error_message)")

    def run_task() -> None:
        try:
            results, error_message = run(), ""
        except Exception as error:
            reraise_signal_exception(error)
            results, error_message = [], f"{type(error).__name__}: {error}"
        try:
            callback(results, user_data, error_message)
        except Exception as error:  # The future is never awaited, so it would discard the exception.
            reraise_signal_exception(error)
            traceback.print_exc()

    _get_thread_pool().submit(run_task)
