"""Walks the chunks of a Riegeli file."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from beam_envlog._formats.envlogger.riegeli._chunks import decode_simple, decode_transposed
from beam_envlog._formats.envlogger.riegeli._framing import Header, header_end, read_data, read_header
from beam_envlog._formats.envlogger.riegeli._hash import highway_hash
from beam_envlog._system._files import Window
from beam_envlog.errors import _MalformedError

_BLOCK = 65536
_BLOCK_HEADER = struct.Struct("<QQQ")
_DECODERS = {ord("r"): decode_simple, ord("t"): decode_transposed}


class ChunkError(Exception):
    """The chunk at `position` cannot be read."""

    def __init__(self, position: int, cause: object) -> None:
        super().__init__(f"the chunk at byte {position} {cause}")
        self.position = position


class Records(NamedTuple):
    """One chunk's records, end to end. Record `i` is `data[bounds[i]:bounds[i + 1]]`."""

    data: Any
    bounds: npt.NDArray[np.int64]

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
            data = read_data(*self._window.around(header.data_start, header.data_end), header)
            if not header.records:
                return Records(b"", np.zeros(1, np.int64))
            if header.kind not in _DECODERS:
                raise _MalformedError(f"is of an unknown type ({header.kind})")
            return Records(*_DECODERS[header.kind](data, header.records, header.decoded_size))
        except _MalformedError as error:
            raise ChunkError(header.start, error) from None

    def __iter__(self) -> Iterator[memoryview]:
        for header in self.headers():
            records = self.records(header)
            yield from map(records.record, range(header.records))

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
