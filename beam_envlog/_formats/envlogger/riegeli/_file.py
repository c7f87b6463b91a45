"""Walks the chunks of a Riegeli file."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from beam_envlog._formats.envlogger.riegeli._framing import (
    Header,
    header_end,
    read_header,
    read_records,
    read_run,
    scan_headers,
)
from beam_envlog._formats.envlogger.riegeli._hash import highway_hash
from beam_envlog._system._files import Window
from beam_envlog.errors import _MalformedError

_BLOCK = 65536
_BLOCK_HEADER = struct.Struct("<QQQ")


class ChunkError(Exception):
    """The chunk at `position` cannot be read."""

    def __init__(self, position: int, cause: object) -> None:
        super().__init__(f"the chunk at byte {position} {cause}")
        self.position = position


class Records(NamedTuple):
    """One chunk's records, end to end. Record `i` is `data[bounds[i]:bounds[i + 1]]`."""

    data: Any
    bounds: npt.NDArray[np.int64]

    @property
    def size(self) -> int:
        return len(self.bounds) - 1

    def record(self, number: int) -> memoryview:
        return memoryview(self.data)[self.bounds[number] : self.bounds[number + 1]]


class RiegeliFile:
    """Reads chunks by position. It keeps no file open, and one thread uses it at a time."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self.size = window.size

    def header(self, position: int) -> Header | None:
        """Returns the header of the chunk at `position`, or None if the file ends before that chunk's data does."""
        if (end := header_end(position)) > self.size:
            return None
        try:
            header = read_header(*self._window.around(position, end), position)
        except _MalformedError as error:
            raise ChunkError(position, error) from None
        return header if header.data_end <= self.size else None

    def headers(self, position: int = 0) -> Iterator[Header]:
        """Yields the whole chunks from `position` on."""
        while header := self.header(position):
            yield header
            position = header.end

    def end_of_chunks(self) -> int:
        return max((header.end for header in self.headers()), default=0)

    def records(self, header: Header) -> Records:
        try:
            return Records(*read_records(*self._window.around(header.data_start, header.data_end), header))
        except _MalformedError as error:
            raise ChunkError(header.start, error) from None

    def run(self, position: int, wanted: int = 1 << 30) -> tuple[Records, int]:
        """The records of the small, sound chunks from `position` on, if any are at hand, and where those end."""
        data, bounds, end = read_run(*self._window.around(position, position + 1), position, wanted)
        return Records(data, bounds), end

    def scan(self, position: int) -> tuple[list[int], list[int], int]:
        """The starts and record counts of some whole chunks with sound headers from `position` on, and their end."""
        return scan_headers(*self._window.around(position, position + 1), position)

    def pieces(self) -> Iterator[Records]:
        """All records, as many at a time as is quickest."""
        position = 0
        while position < self.size:
            records, end = self.run(position)
            if end == position:
                if not (header := self.header(position)):
                    return
                records, end = self.records(header), header.end
            yield records
            position = end

    def __iter__(self) -> Iterator[memoryview]:
        return (records.record(number) for records in self.pieces() for number in range(records.size))

    def blocks(self, start: int = 0) -> range:
        """The positions of the block headers from `start` on."""
        return range(-(-start // _BLOCK) * _BLOCK, self.size - _BLOCK_HEADER.size + 1, _BLOCK)

    def interrupted_chunk(self, block: int) -> tuple[int, int] | None:
        """The start and end of the chunk around a block header, or None if that header is damaged."""
        raw = self._window.read(block, block + _BLOCK_HEADER.size)
        checksum, back, ahead = _BLOCK_HEADER.unpack(raw)
        return (block - back, block + ahead) if checksum == highway_hash(raw[8:]) else None

    def next_chunk_after(self, position: int) -> int:
        """Finds the first chunk past a damaged header at `position`. Returns the file's size if there is none."""
        # A block header gives a safe place to resume, but only a search finds the chunks before that place.
        limit = self.size
        for block in self.blocks(position + 1):
            if span := self.interrupted_chunk(block):
                if span[0] <= position:
                    return min(max(span[1], block), self.size)
                limit = span[0]
                break
        for candidate in range(position + 40, limit):
            try:
                if self.header(candidate):
                    return candidate
            except ChunkError:
                continue
        return limit
