"""What a recording is, whichever container holds it."""

import abc
import dataclasses
import heapq
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from beam_envlog._system import _files
from beam_envlog.errors import UsageError

_NEVER = 2**64


@dataclasses.dataclass(frozen=True)
class Topic:
    name: str
    type: str  # As the file spells it: sensor_msgs/Image in ROS 1, and sensor_msgs/msg/Image in ROS 2.
    encoding: str  # cdr, ros1, protobuf or json.
    schema_encoding: str  # ros1msg, ros2msg, ros2idl, protobuf or jsonschema. It is empty without a definition.
    definition: bytes
    count: int
    other_types: tuple[str, ...] = ()  # A topic that has any cannot be read.
    digest: str = ""  # In ROS 1, the MD5 sum of the type.

    def joined(self, other: "Topic") -> "Topic":
        """One topic of what two publishers, or two parts of a recording, have under one name."""
        if not (self.count and other.count):
            return other if other.count else self
        is_same = self.digest and self.digest == other.digest
        types = [*self.other_types, *other.other_types]
        if (other.type, other.encoding) != (self.type, self.encoding):
            types.append(other.type if other.type != self.type else f"{other.type} in {other.encoding}")
        elif self.definition and other.definition and not is_same and _substance(self) != _substance(other):
            types.append(f"another definition of {other.type}")
        defined = self if self.definition else other
        return dataclasses.replace(defined, count=self.count + other.count, other_types=tuple(dict.fromkeys(types)))


def _substance(topic: Topic) -> list[bytes]:
    """Publishers of one type differ in comments, spaces and the order of the types that it uses."""
    if topic.schema_encoding not in ("ros1msg", "ros2msg"):
        return [topic.definition]
    lines = (b" ".join(line.partition(b"#")[0].split()) for line in topic.definition.splitlines())
    own, *used = b"\n".join(line for line in lines if line.strip(b"=")).split(b"\nMSG: ")
    return [own, *sorted(set(used))]


class Message(NamedTuple):
    topic: str
    arrival: int  # In nanoseconds.
    data: memoryview  # It may keep a whole chunk in memory, so copy what is kept for long.


def by_name(topics: Iterable[Topic]) -> dict[str, Topic]:
    found: dict[str, Topic] = {}
    for topic in topics:
        found[topic.name] = found[topic.name].joined(topic) if topic.name in found else topic
    return dict(sorted(found.items()))


@dataclasses.dataclass(frozen=True)
class Part(abc.ABC):
    """One file of a recording. It holds no index, which each reading fetches anew."""

    topics: Mapping[str, Topic]
    metadata: Mapping[str, Mapping[str, str]]
    start: int
    end: int
    is_cut_off: bool
    is_indexed: bool

    @abc.abstractmethod
    def messages(self, topics: frozenset[str], start: int, end: int) -> Iterator[Message]:
        """In order of arrival, from `start` to before `end`."""


@dataclasses.dataclass(frozen=True)
class Recording:
    location: str
    files: tuple[str, ...]
    size: int  # This is that of its parts.
    topics: Mapping[str, Topic]
    metadata: Mapping[str, Mapping[str, str]]  # MCAP's records by their names, and rosbag2's custom_data.
    start: int  # The first arrival in nanoseconds, or 0 without messages.
    end: int  # The last arrival.
    is_cut_off: bool
    is_indexed: bool
    parts: tuple[Part, ...]

    def messages(self, topics: Collection[str], start: int | None = None, end: int | None = None) -> Iterator[Message]:
        """The messages that arrived from `start` to before `end`, in order of arrival."""
        names = frozenset(topics)
        for name in names:
            self._check(name)
        return self._merged(names, 0 if start is None else start, _NEVER if end is None else end)

    def sample(self, topic: str, most: int) -> list[Message]:
        """A topic's first messages. They are consecutive, so that they show its rate."""
        found = []
        for _, message in zip(range(most), self.messages([topic]), strict=False):
            found.append(message._replace(data=memoryview(bytes(message.data))))
        return found

    def _check(self, name: str) -> None:
        where = _files.shown(self.location)
        if name not in self.topics:
            raise UsageError(f"{where}: there is no topic {name}. Choose among {', '.join(self.topics)}.")
        if (topic := self.topics[name]).other_types:
            types = " and ".join((topic.type, *topic.other_types))
            raise UsageError(f"{where}: the topic {name} mixes {types}, so it cannot be read. Choose another.")

    def _merged(self, names: frozenset[str], start: int, end: int) -> Iterator[Message]:
        # Only parts that overlap in time are open together.
        runs: list[list[Part]] = []
        reached = -1
        for part in sorted(self.parts, key=lambda part: part.start):
            has_any = any(part.topics[name].count for name in names if name in part.topics)
            if has_any and part.start < end and part.end >= start:
                if part.start >= reached:
                    runs.append([])
                runs[-1].append(part)
                reached = max(reached, part.end)
        for run in runs:
            streams = [part.messages(names, start, end) for part in run]
            yield from streams[0] if len(run) == 1 else heapq.merge(*streams, key=operator.itemgetter(1))
