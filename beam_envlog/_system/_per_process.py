"""Things that must not cross a fork or a pickle, such as locks, open files and caches."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Each process has a `value` of its own, which `make` gives it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make, self.value = make, make()
        _every.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self.make,)


_every: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()


def _renew() -> None:
    for holder in _every:
        holder.value = holder.make()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
