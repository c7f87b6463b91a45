"""Caches that threads may share."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Cache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.reset()

    def reset(self) -> None:
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def unlock(self) -> None:
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        size += 4096  # The objects around the bytes take about this much.
        with self._lock:
            self._size += size - self._items.pop(key, (None, 0))[1]
            self._items[key] = value, size
            while self._size > self._capacity and len(self._items) > 1:
                self._size -= self._items.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._items, self._size = OrderedDict(), 0

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._size -= self._items.pop(key, (None, 0))[1]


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
