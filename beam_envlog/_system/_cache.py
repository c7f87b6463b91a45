"""Caches that threads may share."""

import operator
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")
_OVERHEAD_BYTES = 4096  # The objects around a value's bytes take about this much.


class Cache:
    """Holds the values that were used last, up to `capacity` bytes. A value that is larger than that is held alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = max(capacity, 1)
        self.reset()

    def _empty(self) -> "LRUCache[Hashable, tuple[Any, int]]":
        return LRUCache(self._capacity, operator.itemgetter(1))

    def reset(self) -> None:
        self._items, self._lock = self._empty(), threading.Lock()

    def unlock(self) -> None:
        """For a fork. If a thread of the parent held the lock, it may have left a change half made."""
        if self._lock.locked():
            self.reset()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            try:
                return self._items[key][0]
            except KeyError:
                return None

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            try:
                self._items.pop(key, None)  # Otherwise cachetools would make room for the old value and the new.
                self._items[key] = value, min(size + _OVERHEAD_BYTES, self._capacity)
            except BaseException:  # After Ctrl-C, its sizes and its order may no longer fit its values.
                self._items = self._empty()
                raise

    def clear(self) -> None:
        with self._lock:
            self._items = self._empty()

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._items.pop(key, None)


chunks = Cache(128 << 20)
indexes = Cache(64 << 20)

if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at the moment of a fork.
    os.register_at_fork(after_in_child=chunks.reset)
    os.register_at_fork(after_in_child=indexes.unlock)


class fetched_property(Generic[T]):
    """Before Python 3.12, functools.cached_property has one lock for all instances, so threads would wait in turn."""

    def __init__(self, fetch: Callable[[Any], T]) -> None:
        self._fetch = fetch

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._fetch.__name__, self._fetch(instance))
        return value
