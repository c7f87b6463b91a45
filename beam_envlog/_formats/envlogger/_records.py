"""Reaches a file's records by their number."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.envlogger._values import decode_record
from beam_envlog._formats.envlogger.riegeli._file import ChunkError, Records, RiegeliFile
from beam_envlog._formats.envlogger.riegeli._framing import SMALL_CHUNK_BYTES
from beam_envlog._model._columns import Array
from beam_envlog._system import _cache, _files
from beam_envlog.errors import _MalformedError


class Anchors(NamedTuple):
    """Places where a chunk is known to start, each with the number of its first record."""

    positions: Array
    numbers: Array

    @classmethod
    def from_record_positions(cls, positions: Array) -> "Anchors":
        # Positions count up by one inside a chunk, so each jump is a new chunk.
        is_first = np.ones(len(positions), bool)
        np.not_equal(positions[1:], positions[:-1] + 1, out=is_first[1:])
        numbers = np.flatnonzero(is_first)
        return cls(positions[numbers], numbers)

    def before(self, number: int) -> int:
        return int(self.numbers.searchsorted(number, "right")) - 1


class UnreadableError(Exception):
    """Records `start` to `stop` are in a damaged chunk."""

    def __init__(self, location: str, cause: object, start: int, stop: int) -> None:
        super().__init__(f"{_files.shown(location)}: {cause}")
        self.start, self.stop = start, stop


class Chunk(NamedTuple):
    """Or several small ones in a row."""

    position: int
    end: int
    first: int  # This is the number of its first record.
    stop: int
    records: Records


class RecordReader:
    """Reads records `0` to `count`. With a `cache_key`, chunks are shared with other readers of that key."""

    def __init__(
        self,
        window: Callable[[int | None], _files.Window],
        anchors: Anchors,
        count: int,
        last_needed: int,
        cache_key: Hashable = None,
    ) -> None:
        following = anchors.before(last_needed) + 1
        end = int(anchors.positions[following]) if following < len(anchors.positions) else None
        own = window(end)
        self._location, self._anchors, self._count, self._cache_key = own.location, anchors, count, cache_key
        self._file = RiegeliFile(own)
        self._last: Chunk | None = None

    def chunks(self, start: int, stop: int) -> Iterator[tuple[Chunk, int, int]]:
        """Yields the chunks that hold these records, each with the range of its own records that is asked for."""
        wanted = range(start, stop)
        while start < stop:
            chunk = self.chunk_of(start, wanted)
            yield chunk, start - chunk.first, min(stop, chunk.stop) - chunk.first
            start = chunk.stop

    def value(self, number: int) -> Any:
        chunk = self.chunk_of(number)
        try:
            return decode_record(chunk.records.data, chunk.records.bounds, number - chunk.first)
        except _MalformedError as error:
            raise self.unreadable(chunk, error) from None

    def unreadable(self, chunk: Chunk, cause: object) -> UnreadableError:
        return UnreadableError(self._location, ChunkError(chunk.position, cause), chunk.first, chunk.stop)

    def chunk_of(self, number: int, wanted: range = range(0)) -> Chunk:
        last = self._last
        if last and last.first <= number < last.stop:
            return last
        if last and number == last.stop:
            position, first = last.end, number
        else:
            anchor = self._anchors.before(number)
            position, first = int(self._anchors.positions[anchor]), int(self._anchors.numbers[anchor])
        chunk = self._last = self._walk(position, first, number, wanted)
        return chunk

    def _walk(self, position: int, first: int, number: int, wanted: range) -> Chunk:
        while True:
            chunk: Chunk | None = _cache.chunks.get((self._cache_key, position)) if self._cache_key else None
            if chunk:
                if number < chunk.stop:
                    return chunk
                position, first = chunk.end, chunk.stop
                continue
            try:
                header = self._file.header(position)
            except ChunkError as error:
                position, first = self._resume(error, first, number)
                continue
            if header is None:
                cause = ChunkError(position, "is missing or cut short")
                raise UnreadableError(self._location, cause, first, self._count)
            if number < first + header.records:
                break
            position, first = header.end, first + header.records
        if header.decoded_size <= SMALL_CHUNK_BYTES and first + header.records < wanted.stop:
            records, end = self._file.run(position, wanted.stop - first)
            if records.size:
                return Chunk(position, end, first, first + records.size, records)
        try:
            chunk = Chunk(position, header.end, first, first + header.records, self._file.records(header))
        except ChunkError as error:
            raise UnreadableError(self._location, error, first, first + header.records) from None
        # No neighbour needs a chunk that this read uses up, and the next one is quicker in memory that was just freed.
        if self._cache_key and not (chunk.first in wanted and chunk.stop - 1 in wanted):
            _cache.chunks.put((self._cache_key, position), chunk, header.decoded_size + 8 * header.records)
        return chunk

    def _resume(self, error: ChunkError, first: int, number: int) -> tuple[int, int]:
        """Finds the chunk after a damaged header, unless record `number` is lost with it."""
        following = self._anchors.before(first) + 1
        known = following < len(self._anchors.numbers)
        limit = int(self._anchors.numbers[following]) if known else self._count
        position = self._file.next_chunk_after(error.position)
        # Between two anchors, positions and numbers rise together.
        stop = min(limit, first + position - error.position)
        if number < stop:
            raise UnreadableError(self._location, error, first, stop) from None
        return (int(self._anchors.positions[following]), limit) if stop == limit else (position, stop)
