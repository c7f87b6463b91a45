"""TFRecord framing: a length, its checksum, the record, its checksum."""

import struct

import google_crc32c

from beam_envlog._system._files import Window
from beam_envlog._system._limits import MAX_CHUNK_BYTES
from beam_envlog.errors import _MalformedError

HEADER = struct.Struct("<QI")
OVERHEAD = HEADER.size + 4


def _checksum(content: bytes) -> int:
    crc = int(google_crc32c.value(content))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(record: bytes) -> tuple[bytes, bytes, bytes]:
    length = len(record).to_bytes(8, "little")
    return HEADER.pack(len(record), _checksum(length)), record, _checksum(record).to_bytes(4, "little")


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
