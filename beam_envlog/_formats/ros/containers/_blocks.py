"""Every container is read as blocks of messages, each with a known span of time and known counts."""

import abc
import bisect
import collections
import contextlib
import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from beam_envlog._formats.ros.containers._bytes import ZSTD_MAGIC, File, decompress_message
from beam_envlog._formats.ros.containers._recording import Message, Part, Topic, by_name
from beam_envlog._system import _cache, _files, _limits
from beam_envlog.errors import DamageError, _MalformedError

Row = tuple[int, int, memoryview]  # A message's channel, arrival and data.
_BLOCK_BYTES = 1 << 20
_INDEX_BYTES_A_BLOCK, _INDEX_BYTES_A_COUNT = 400, 80
_arrival = operator.itemgetter(1)
_new_message = functools.partial(tuple.__new__, Message)  # This takes half the time of a named tuple's own.


class Block(NamedTuple):
    first: int  # The earliest arrival.
    last: int
    start: int  # This is a byte of the file, or a row in SQLite.
    stop: int
    counts: Mapping[int, int]  # By channel.
    is_chunk: bool = True  # Otherwise it is a run of loose messages.


@dataclasses.dataclass
class Index:
    channels: dict[int, Topic] = dataclasses.field(default_factory=dict)  # Their counts are in the blocks.
    blocks: list[Block] = dataclasses.field(default_factory=list)
    metadata: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    is_cut_off: bool = False
    is_stored: bool = False  # Otherwise the whole file was read to make it.
    _loose_bytes: int = 0
    _loose: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    _loose_span: tuple[int, int] = (0, 0)

    def add_block(self, start: int, stop: int, found: Iterable[tuple[int, int]], is_chunk: bool = True) -> None:
        """`found` has each message's channel and arrival."""
        if pairs := list(found):
            channels, times = zip(*pairs, strict=True)
            self.blocks.append(Block(min(times), max(times), start, stop, collections.Counter(channels), is_chunk))

    def add_loose(self, start: int, stop: int, channel: int, arrival: int, size: int) -> None:
        self._loose_span = (self._loose_span[0] if self._loose else start, stop)
        self._loose.append((channel, arrival))
        self._loose_bytes += size + 64
        if self._loose_bytes >= _BLOCK_BYTES:
            self.end_loose()

    def end_loose(self) -> None:
        self.add_block(*self._loose_span, self._loose, is_chunk=False)
        self._loose, self._loose_bytes = [], 0

    def counts(self) -> collections.Counter[int]:
        total = collections.Counter[int]()
        for block in self.blocks:
            total.update(block.counts)
        return +total

    def topics(self) -> dict[str, Topic]:
        counts = self.counts()
        if unknown := counts.keys() - self.channels.keys():
            raise _MalformedError(f"there are messages of channel {min(unknown)}, which is not declared")
        return by_name(dataclasses.replace(topic, count=counts[key]) for key, topic in self.channels.items())


class Container(abc.ABC):
    """One file, while it is open."""

    @abc.abstractmethod
    def __init__(self, file: File) -> None: ...

    @abc.abstractmethod
    def index(self) -> Index: ...

    @abc.abstractmethod
    def rows(self, block: Block, channels: frozenset[int]) -> list[Row]:
        """In the file's order."""


@contextlib.contextmanager
def blaming(file: File) -> Iterator[None]:
    try:
        yield
    except (_MalformedError, struct.error, UnicodeDecodeError) as error:
        cause = error if isinstance(error, _MalformedError) else f"a record cannot be parsed ({error})"
        raise DamageError(f"{_files.shown(file.location)}: {cause}. Copy the file again, or leave it out.") from None


@dataclasses.dataclass(frozen=True)
class BlockPart(Part):
    file: File
    container: Callable[[File], Container]

    @classmethod
    def open(cls, file: File, container: Callable[[File], Container]) -> "BlockPart":
        with blaming(file):
            index = container(file).index()
            topics = index.topics()
        _keep(file, index)
        start = min((block.first for block in index.blocks), default=0)
        end = max((block.last for block in index.blocks), default=0)
        return cls(topics, index.metadata, start, end, index.is_cut_off, index.is_stored, file, container)

    def messages(self, topics: frozenset[str], start: int, end: int) -> Iterator[Message]:
        with blaming(self.file):
            container = self.container(self.file)
            index = self._index(container)
            names = {key: topic.name for key, topic in index.channels.items() if topic.name in topics}
            # rosbag2 may compress each message, and no CDR starts as zstd does.
            in_cdr = {key for key in names if index.channels[key].encoding == "cdr"}
            blocks = [
                block
                for block in index.blocks
                if block.first < end and block.last >= start and any(map(block.counts.get, names))
            ]
            for rows in _in_order(container, blocks, frozenset(names)):
                for key, arrival, data in rows:
                    if start <= arrival < end:
                        is_packed = key in in_cdr and data and data[0] and data[:4] == ZSTD_MAGIC  # CDR starts with 0.
                        yield _new_message((names[key], arrival, decompress_message(data) if is_packed else data))

    def _index(self, container: Container) -> Index:
        index: Index | None = _cache.indexes.get(("ros", self.file))
        if index is None:
            index = container.index()
            if index.topics() != self.topics:
                raise DamageError(f"{_files.shown(self.file.location)}: it changed since it was opened. Open it again.")
            _keep(self.file, index)
        return index


def _keep(file: File, index: Index) -> None:
    size = sum(_INDEX_BYTES_A_BLOCK + _INDEX_BYTES_A_COUNT * len(block.counts) for block in index.blocks)
    _cache.indexes.put(("ros", file), index, size + sum(len(topic.definition) for topic in index.channels.values()))


def _in_order(container: Container, blocks: list[Block], channels: frozenset[int]) -> Iterator[list[Row]]:
    """Blocks may overlap in time, so a message waits until no block that is left can hold an earlier one."""
    blocks = sorted(blocks, key=lambda block: (block.first, block.start))
    waiting: list[Row] = []
    for number, block in enumerate(blocks, 1):
        waiting += _checked_rows(container, block, channels)
        waiting.sort(key=_arrival)
        ready = (
            bisect.bisect_right(waiting, blocks[number].first, key=_arrival) if number < len(blocks) else len(waiting)
        )
        yield waiting[:ready]
        del waiting[:ready]
        if sum(len(row[2]) for row in waiting) > _limits.MAX_CHUNK_BYTES:
            raise _MalformedError(f"more than {_limits.MAX_CHUNK_BYTES:,} bytes of messages are out of order")


def _checked_rows(container: Container, block: Block, channels: frozenset[int]) -> list[Row]:
    rows = container.rows(block, channels)
    listed = {key: count for key, count in block.counts.items() if count and key in channels}
    if collections.Counter(map(operator.itemgetter(0), rows)) != listed:
        raise _MalformedError(f"the chunk at {block.start:,} does not hold the messages that the index lists")
    if min(map(_arrival, rows)) < block.first or max(map(_arrival, rows)) > block.last:
        raise _MalformedError(f"the chunk at {block.start:,} holds other times than the index says")
    return rows
