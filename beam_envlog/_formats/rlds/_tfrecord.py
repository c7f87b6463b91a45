"""TFRecord framing: a length, its checksum, the record, its checksum."""

import functools
import struct
from typing import Any

import google_crc32c

from beam_envlog._system._files import Window
from beam_envlog._system._limits import MAX_CHUNK_BYTES
from beam_envlog.errors import _MalformedError

HEADER = struct.Struct("<QI")
OVERHEAD = HEADER.size + 4
_LARGE_RECORD_BYTES = 4 << 20


def _checksum(*pieces: bytes) -> int:
    crc = int(functools.reduce(google_crc32c.extend, pieces, 0))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(*pieces: Any) -> tuple[bytes, ...]:
    """For a record of these pieces. Those of a large one are not joined, which spares a copy."""
    size = sum(map(len, pieces))
    record = [b"".join(pieces)] if size < _LARGE_RECORD_BYTES else list(map(bytes, pieces))
    return HEADER.pack(size, _checksum(size.to_bytes(8, "little"))), *record, _checksum(*record).to_bytes(4, "little")


def record_end(window: Window, position: int) -> int:
    """Where the record at `position` ends, from its header alone."""
    if position + HEADER.size > window.size:
        raise _MalformedError("is missing or cut short")
    header = window.read(position, position + HEADER.size)
    length, checksum = HEADER.unpack(header)
    if checksum != _checksum(header[:8]):
        raise _MalformedError("has a length that fails its checksum")
    if length > MAX_CHUNK_BYTES:
        raise _MalformedError(f"claims more than the limit of {MAX_CHUNK_BYTES:,} bytes")
    if position + OVERHEAD + length > window.size:
        raise _MalformedError("is cut short")
    return int(position + OVERHEAD + length)


def read_record(window: Window, position: int, end: int) -> bytes:
    window.around(position + HEADER.size, end)
    record = window.read(position + HEADER.size, end - 4)
    if _checksum(record).to_bytes(4, "little") != window.read(end - 4, end):
        raise _MalformedError("fails its checksum")
    return record
