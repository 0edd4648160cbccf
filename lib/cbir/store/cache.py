"""A least-recently-used cache with a size limit in bytes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

_ENTRY_OVERHEAD_BYTES = 500
_ABSENT = object()


class Cache:
    """A thread-safe cache of up to `max_bytes`. Each value is None or has an `nbytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = self._free_bytes = max_bytes
        self._reserved_bytes = 0
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def find(self, key: Hashable, default: Any = None) -> Any:
        """Return the value of `key`, or on a miss `default`."""
        try:  # each operation is atomic, so a hit needs no lock
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return default

    def get[Value](self, key: Hashable, load: Callable[[], Value]) -> Value:
        """Return the value of `key`. On a miss, call `load` and cache its result."""
        value: Value = self.find(key, _ABSENT)
        if value is _ABSENT:
            self.put(key, value := load())
        return value

    def put(self, key: Hashable, value: Any) -> None:
        byte_count = getattr(value, "nbytes", 0) + _ENTRY_OVERHEAD_BYTES
        with self._lock:
            self._free_bytes += self._entries.pop(key, (None, 0))[1] - byte_count
            self._entries[key] = value, byte_count
            self._evict_entries()

    def remove(self, key: Hashable) -> None:
        with self._lock:
            self._free_bytes += self._entries.pop(key, (None, 0))[1]

    def list_entries(self) -> list[tuple[Hashable, Any]]:
        """Return the keys and values, least recently used first."""
        with self._lock:  # `find` takes no lock, so the entries are copied in one operation
            return [(key, value) for key, (value, _) in list(self._entries.items())]

    @property
    def used_bytes(self) -> int:
        return self.max_bytes - self._free_bytes

    def reserve_bytes(self, byte_count: int) -> bool:
        """Count `byte_count` bytes that are held elsewhere against `max_bytes`, until released.

        Returns False, and reserves nothing, if the reservations would exceed half of `max_bytes`.
        """
        with self._lock:
            if 2 * (self._reserved_bytes + byte_count) > self.max_bytes:
                return False
            self._reserved_bytes += byte_count
            self._evict_entries()
            return True

    def release_bytes(self, byte_count: int) -> None:
        with self._lock:
            self._reserved_bytes -= byte_count

    def _evict_entries(self) -> None:
        while self._free_bytes < self._reserved_bytes and self._entries:
            self._free_bytes += self._entries.popitem(last=False)[1][1]
