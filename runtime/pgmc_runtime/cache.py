"""The least-recently-used cache that holds plans, solvers and resolved names."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock


class LruCache[Value]:
    """A cache that is bounded in entries and in bytes, and safe to share between threads."""

    def __init__(self, max_count: int, max_bytes: int = 0) -> None:
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._max_count, self._free_bytes, self._lock = max_count, max_bytes, Lock()

    def get(self, key: Hashable) -> Value | None:
        """Return the value for `key` and mark it as recently used, or return None."""
        try:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
            return entry[0] if entry else None
        except KeyError, TypeError:  # another thread evicted it, or the key is unhashable
            return None

    def put(self, key: Hashable, value: Value, size_bytes: int = 0) -> Value:
        """Store and return `value`. Older entries are evicted to fit it; it is always stored."""
        with self._lock:
            self._free_bytes += (entries := self._entries).pop(key, (None, 0))[1] - size_bytes
            while entries and (len(entries) >= self._max_count or self._free_bytes < 0):
                self._free_bytes += entries.popitem(last=False)[1][1]
            entries[key] = value, size_bytes
        return value
