"""What a message holds, whatever its encoding."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from beam_envlog._formats.ros.messages._decoder import Data
from beam_envlog._system._limits import MAX_FIELDS, MAX_NESTING
from beam_envlog.errors import _MalformedError

STRING = "string"
_SECONDS, _NANOSECONDS = ("sec", "secs", "seconds"), ("nanosec", "nsec", "nsecs", "nanos")
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Type:
    """A plain value, an array or a structure. One that is none of these cannot be read.

    Attributes:
        name: A structure's, without its package.
        plain: A NumPy dtype's name, or `STRING`.
        length: An array's, if its definition says.
    """

    name: str = ""
    plain: str = ""
    item: "Type | None" = None
    length: int | None = None
    fields: Mapping[str, "Type"] = field(default_factory=dict)

    @property
    def is_number(self) -> bool:
        return self.plain not in ("", STRING)

    @property
    def time_fields(self) -> tuple[str, str] | None:
        """The names of its seconds and nanoseconds, if it is a time."""
        seconds, rest = ([name for name in names if name in self.fields] for names in (_SECONDS, _NANOSECONDS))
        return (seconds[0], rest[0]) if seconds and rest and len(self.fields) == 2 else None

    def part(self, name: str) -> "Type":
        return self.fields.get(name, Type())

    def has_texts(self, name: str) -> bool:
        return self.part(name).item == Type(plain=STRING)


class Budget:
    """Counts the fields of a definition, since a few lines can describe billions."""

    def __init__(self) -> None:
        self._count = 0

    def spend(self, depth: int, count: int = 1) -> None:
        self._count += count
        if depth > MAX_NESTING or self._count > MAX_FIELDS:
            raise _MalformedError(f"it is past the limit of {MAX_FIELDS:,} fields or {MAX_NESTING} levels")


class Codec(abc.ABC):
    """Reads the messages of one type in one encoding."""

    def __init__(self, root: Type) -> None:
        self.root = root
        self.stamp_path: tuple[str, ...] = ()
        self._time_fields = None
        for path in (("header", "stamp"), ("timestamp",), ("stamp",)):
            holder = root.part(path[0]) if len(path) > 1 else root
            if found := holder.part(path[-1]).time_fields:
                self.stamp_path, self._time_fields = path, found
                break

    @abc.abstractmethod
    def read(self, data: Data) -> Any:
        """The message, whose structures are indexed by name. Its arrays may share the memory of `data`."""

    def stamp(self, data: Data) -> int | None:
        if not self._time_fields:
            return None
        time = self.read(data)
        for name in self.stamp_path:
            time = time[name]
        seconds, nanoseconds = self._time_fields
        return int(time[seconds]) * 10**9 + int(time[nanoseconds])

    def by_layout(self, find: Callable[[Any, Data], _Found]) -> Callable[[Data], _Found]:
        """Applies a function of a message and its bytes. It may look only at texts and lengths, so it can be cached."""
        return lambda data: find(self.read(data), data)
