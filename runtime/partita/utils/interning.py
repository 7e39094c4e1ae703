"""Keep one object for each key, for as long as the object is in use."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from partita.utils.locks import create_lock

Item = TypeVar("Item")

_MIN_SWEEP_SIZE = 1 << 10


class InternTable:
    """Interns objects weakly. Unlike a `WeakValueDictionary`, it runs no callback when an object is freed.

    Python discards an exception that a signal handler raises inside such a callback. The table holds only hashes and
    weak references; each object holds its own key, as `intern_key`.
    """

    def __init__(self) -> None:
        # Linear probing: an object's slot is the first free one from its key's hash upwards.
        self._slots: dict[int, weakref.ref[Any]] = {}
        self._sweep_size = _MIN_SWEEP_SIZE
        self._lock = create_lock()

    def get(self, key: Hashable) -> Any:
        """Return the live object for `key`, or None."""
        return self._find_item(key, hash(key))

    def get_or_create(self, key: Hashable, create: Callable[..., Item], *arguments: Any) -> Item:
        slot = hash(key)
        with self._lock:
            if (item := self._find_item(key, slot)) is not None:
                return item
            created: Any = create(*arguments)
            created.intern_key = key
            while (reference := self._slots.get(slot)) is not None and reference() is not None:
                slot += 1
            self._slots[slot] = weakref.ref(created)
            if len(self._slots) > self._sweep_size:
                self._remove_dead_slots()
            return created

    def _find_item(self, key: Hashable, slot: int) -> Any:
        while (reference := self._slots.get(slot)) is not None:
            if (item := reference()) is not None and item.intern_key == key:
                return item
            slot += 1
        return None

    def _remove_dead_slots(self) -> None:
        """Remove dead slots, except those that a probe sequence must pass through."""
        self._slots = {
            slot: reference
            for slot, reference in self._slots.items()
            if reference() is not None or slot + 1 in self._slots
        }
        self._sweep_size = max(2 * len(self._slots), _MIN_SWEEP_SIZE)
