"""The process's worker threads. They run only native code, and never hold the GIL."""

import ctypes
import math
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from partita.execution import cancellation
from partita.utils.locks import create_lock
from partita.utils.signals import suppress_errors
from partita_cpu.runtime import abi
from partita_cpu.runtime.memory import allocate_aligned

MAX_THREADS = 256
_WORD = ctypes.c_void_p


def get_python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def leak_reference(item: object) -> None:
    """Keep `item` alive forever. Workers outlive interpreter shutdown, so the memory they access must too."""
    get_python_function("Py_IncRef", None, ctypes.py_object)(item)


def count_usable_processors() -> int:
    """Count the processors that the affinity mask and the cgroup's CPU quota allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress_errors(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def _create_acquired_lock() -> int:
    lock = get_python_function("PyThread_allocate_lock", _WORD)()
    get_python_function("PyThread_acquire_lock", ctypes.c_int, _WORD, ctypes.c_int)(lock, 0)
    return lock


class ThreadPool:
    def __init__(self) -> None:
        words = abi.FIRST_WORKER_STATE + MAX_THREADS * abi.WORKER_STATE_WORDS
        self._words = allocate_aligned((words,), np.dtype(np.int64))
        self.address = self._words.ctypes.data
        self._scratch: list[np.ndarray] = []
        self._worker_main = 0
        self._lock = create_lock()
        self._reset_state()
        self._cancel_callback = abi.CANCEL_CALLBACK_TYPE(cancellation.is_requested)
        cancellation.listeners.append(self._set_cancellation_polling)
        leak_reference(self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart_workers)

    def _reset_state(self) -> None:
        self._thread_count = 1  # The calling thread is worker 0.
        self._words[:] = 0
        self._words[abi.BACKOFF_LOCK] = _create_acquired_lock()
        python, is_windows = ctypes.pythonapi, os.name == "nt"
        functions = {
            abi.ACQUIRE: python.PyThread_acquire_lock_timed,
            abi.RELEASE: python.PyThread_release_lock,
            abi.CLOCK: ctypes.cdll.ucrtbase._time64 if is_windows else python.time,
            abi.YIELD: ctypes.cdll.kernel32.SwitchToThread if is_windows else python.sched_yield,
            abi.ACQUIRE_GIL: python.PyGILState_Ensure,
            abi.CHECK_SIGNALS: python.PyErr_CheckSignals,
            abi.RELEASE_GIL: python.PyGILState_Release,
        }
        for word, function in functions.items():
            self._words[word] = ctypes.cast(function, _WORD).value

    def _restart_workers(self) -> None:
        """Restart the workers in a forked child, which inherits no threads."""
        thread_count = self._thread_count
        self._reset_state()
        self._scratch.clear()
        self.start_workers(thread_count, self._worker_main)

    def set_observer(self, observer: Any) -> None:
        """Install an `abi.OBSERVER_TYPE` callback, or remove it if `observer` is None."""
        self._words[abi.OBSERVER] = ctypes.cast(observer, _WORD).value or 0

    def _set_cancellation_polling(self, is_enabled: bool) -> None:
        """Enable polling only while some run is being cancelled, because it acquires the GIL."""
        address = ctypes.cast(self._cancel_callback, _WORD).value
        self._words[abi.CANCEL_CALLBACK] = address if is_enabled else 0

    def start_workers(self, thread_count: int, worker_main: int) -> None:
        """Grow the pool to `thread_count`. If a worker cannot start, the others steal its tasks."""
        start_thread = get_python_function("PyThread_start_new_thread", ctypes.c_ulong, _WORD, _WORD)
        with self._lock:
            self._worker_main = worker_main
            for index in range(self._thread_count, thread_count):
                self._scratch.append(allocate_aligned((abi.SCRATCH_BYTES,), np.dtype(np.uint8)))
                worker_state = self._words[abi.FIRST_WORKER_STATE + index * abi.WORKER_STATE_WORDS :]
                fields = [abi.WAKE_LOCK, abi.WORKER_SCRATCH, abi.WORKER_POOL, abi.WORKER_INDEX]
                worker_state[fields] = _create_acquired_lock(), self._scratch[-1].ctypes.data, self.address, index
                self._thread_count = index + 1  # Set first, so that an interruption cannot start a worker twice.
                start_thread(worker_main, worker_state.ctypes.data)


get_thread_pool = cache(ThreadPool)
