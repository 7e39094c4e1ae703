"""Locks that `os.fork` waits for, so that a child inherits no held lock and no partial state.

They are the interpreter's own `RLock`s: a wrapper written in Python would be slower, and an
exception from a signal handler could leave it acquired.
"""

# These two hold a lock of their own during a fork, and code in a critical section may need it.
# Fork hooks run in reverse order of registration, so theirs must be registered first.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import time
import weakref
from _thread import RLock

_INITIAL_TIMEOUT_SECONDS = 0.05


class _LockRegistry:
    def __init__(self) -> None:
        self._lock = RLock()
        self._references: set[weakref.ref[RLock]] = set()

    def add_lock(self, lock: RLock) -> RLock:
        with self._lock:
            self._references.add(weakref.ref(lock, self._references.discard))
        return lock

    def acquire_locks(self, acquired: list[RLock], timeout: float) -> bool:
        """Acquire each lock and append it to `acquired`. Return False if one is busy for `timeout` seconds."""

        def acquire(lock: RLock) -> bool:
            if is_acquired := lock.acquire(timeout=timeout):
                acquired.append(lock)
            return is_acquired

        if not acquire(self._lock):
            return False
        locks = (reference() for reference in self._references.copy())
        return all(map(acquire, filter(None, locks)))


_section_locks, _shared_locks = _LockRegistry(), _LockRegistry()


class _ThreadState(threading.local):
    section_lock: RLock | None = None

    def __init__(self) -> None:
        self.acquired_for_fork: list[RLock] = []


_thread_state = _ThreadState()


def create_lock() -> RLock:
    """Create a reentrant lock that no other thread holds at the time of a fork."""
    return register_lock(RLock())


def register_lock(lock: RLock) -> RLock:
    """Make forks wait for a lock that another library created."""
    return _shared_locks.add_lock(lock)


def defer_fork() -> RLock:
    """Return a context manager that excludes no other thread, but that a fork waits for.

    Use it around code that acquires locks of the interpreter or of a library, as every import does.
    """
    if (lock := _thread_state.section_lock) is None:
        lock = _thread_state.section_lock = _section_locks.add_lock(RLock())
    return lock


def _acquire_before_fork() -> None:
    """Acquire every lock. Locks nest in no fixed order, so after a timeout release all of them and retry."""
    acquired, timeout = _thread_state.acquired_for_fork, _INITIAL_TIMEOUT_SECONDS
    # Sections come first, because a thread needs shared locks to finish its section.
    registries = _section_locks, _shared_locks
    while not all(registry.acquire_locks(acquired, timeout) for registry in registries):
        _release_acquired()
        time.sleep(_INITIAL_TIMEOUT_SECONDS)  # Locks are not fair, so let their waiters run first.
        timeout *= 2


def _release_acquired() -> None:
    acquired = _thread_state.acquired_for_fork
    while acquired:
        acquired.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_before_fork, after_in_parent=_release_acquired, after_in_child=_release_acquired
    )
