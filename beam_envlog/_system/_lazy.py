"""A cached property for values that take a request to a store."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class fetched_property(Generic[T]):
    """Before Python 3.12, functools.cached_property has one lock for all instances, so threads would wait in turn."""

    def __init__(self, fetch: Callable[[Any], T]) -> None:
        self._fetch = fetch

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._fetch.__name__, self._fetch(instance))
        return value
