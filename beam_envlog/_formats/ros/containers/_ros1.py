"""ROS 1 bags of version 2.0. The reader of rosbags loads an entry for every message, and refuses a bag that was cut
off.
"""

import re
import struct
from collections.abc import Iterator

from beam_envlog._formats.ros.containers._blocks import Block, Container, Index, Row
from beam_envlog._formats.ros.containers._bytes import SMALL_BYTES, Bytes, File, decompress
from beam_envlog._formats.ros.containers._recording import Topic
from beam_envlog._system import _files
from beam_envlog.errors import UsageError, _MalformedError

MAGIC = b"#ROSBAG V"
_VERSION = MAGIC + b"2.0\n"
_MESSAGE, _CHUNK, _CHUNK_INFO, _CONNECTION = 2, 5, 6, 7
_LENGTH, _PAIR = struct.Struct("<I"), struct.Struct("<II")
# A message's head as the recorders in C++ and in Python write it. Any other takes the slow way.
_OP = rb"(?:\x04\0\0\0op=\x02)"
_PLAIN_RECORD = re.compile(
    rb"\x26\0\0\0(?=%b|.{13}%b)%b?\x09\0\0\0conn=(.{4})%b?\x0d\0\0\0time=(.{8})(.{4})" % ((_OP,) * 4), re.DOTALL
)
_PLAIN_RECORD_BYTES, _PLAIN_VALUES = 46, struct.Struct("<IIII")
_LARGEST_OPEN_CHUNK = 256 << 20


class _Fields(dict[bytes, bytes]):
    def __init__(self, content: bytes) -> None:
        position = 0
        while position < len(content):
            start, position = position + 4, position + 4 + _LENGTH.unpack_from(content, position)[0]
            name, equals, value = content[start:position].partition(b"=")
            if not equals or position > len(content):
                raise _MalformedError("a record has an invalid header")
            self[name] = value

    def __missing__(self, name: bytes) -> bytes:
        raise _MalformedError(f"a record lacks its field {name.decode()!r}")

    def number(self, name: bytes) -> int:
        return int.from_bytes(self[name], "little")

    def time(self, name: bytes) -> int:
        seconds, nanoseconds = _PAIR.unpack(self[name])
        return int(seconds * 10**9 + nanoseconds)


def _records(source: Bytes, position: int, stop: int) -> Iterator[tuple[bytes, int, int]]:
    """Each record's header, and the start and end of its data. The last one's end may lie past `stop`."""
    while position + 4 <= stop:
        start = position + 8 + int.from_bytes(source.read(position, position + 4), "little")
        if start > stop:
            return
        head = source.read(position + 4, start)
        position = start + int.from_bytes(head[-4:], "little")
        yield head[:-4], start, position


def _message(header: bytes) -> tuple[int, int] | None:
    """A message's connection and arrival, or None for another record."""
    fields = _Fields(header)
    return (fields.number(b"conn"), fields.time(b"time")) if fields.number(b"op") == _MESSAGE else None


def _declare(index: Index, header: _Fields, content: bytes) -> None:
    fields = _Fields(content)
    name, definition = header[b"topic"].decode(), fields.get(b"message_definition", b"")
    digest = fields.get(b"md5sum", b"").decode().strip("*")
    topic = Topic(name, fields[b"type"].decode(), "ros1", "ros1msg", definition, 0, digest=digest)
    index.channels[header.number(b"conn")] = topic


class Bag(Container):
    def __init__(self, file: File) -> None:
        self._source, self._name = Bytes.of_file(file), _files.shown(file.location)

    def index(self) -> Index:
        source = self._source
        if not _VERSION.startswith(source.read(0, min(source.size, len(_VERSION)))):
            raise UsageError(f"{self._name}: only bags of version 2.0 can be read. Upgrade it with rosbag fix.")
        content, _, first = next(_records(source, len(_VERSION), source.size), (b"", 0, 0))
        if not content:
            return Index(is_cut_off=True)
        header = _Fields(content)
        if header.get(b"encryptor"):
            raise UsageError(f"{self._name}: the bag is encrypted. Decrypt it with rosbag decrypt.")
        position = header.number(b"index_pos")
        if 0 < position <= source.size and (index := self._stored(header, position)):
            return index
        written = source.written_size()
        index, chunks = self._scanned(first, min(position or written, written))
        if 0 < position <= written and chunks != header.number(b"chunk_count"):
            raise _MalformedError("it does not hold the chunks that its header counts")
        return index

    def _stored(self, header: _Fields, position: int) -> Index | None:
        """None if the index is cut off."""
        source, index, starts = self._source, Index(is_stored=True), []
        for content, start, end in _records(source, position, source.size):
            if end > source.size or not content:
                break
            fields = _Fields(content)
            if fields.number(b"op") == _CONNECTION:
                _declare(index, fields, source.read(start, end))
            elif fields.number(b"op") == _CHUNK_INFO:
                counts = dict(_PAIR.iter_unpack(source.read(start, end)))
                if len(counts) != fields.number(b"count"):
                    raise _MalformedError("the index is invalid")
                starts.append(fields.number(b"chunk_pos"))
                if any(counts.values()):
                    span = fields.time(b"start_time"), fields.time(b"end_time")
                    index.blocks.append(Block(*span, starts[-1], position, counts))
        is_whole = (len(index.channels), len(set(starts))) == (
            header.number(b"conn_count"),
            header.number(b"chunk_count"),
        )
        return index if is_whole else None

    def _scanned(self, position: int, stop: int) -> tuple[Index, int]:
        """Also returns the number of chunks."""
        index, chunks = Index(is_cut_off=True), 0
        for content, start, end in _records(self._source, position, stop):
            if _Fields(content).number(b"op") == _CHUNK:
                chunks += 1
                is_open = end == start and not _Fields(content).number(b"size") and self._is_open(start, stop)
                limit = stop if is_open else min(end, stop)
                index.add_block(position, limit, self._scanned_chunk(position, limit, index))
                if is_open:
                    break
            position = end
        return index, chunks

    def _is_open(self, start: int, stop: int) -> bool:
        """A recorder fills in a chunk's sizes when it closes it. Until then it looks like an empty one."""
        return start < stop and b"op=\x05" not in self._source.read(start, min(stop, start + 48))

    def _scanned_chunk(self, start: int, stop: int, index: Index) -> Iterator[tuple[int, int]]:
        source, first, last, is_whole = self._chunk(start, stop)
        for header, begin, end in _records(source, first, last):
            if end > last:
                break
            first = end
            if found := _message(header):
                yield found
            elif (fields := _Fields(header)).number(b"op") == _CONNECTION:
                _declare(index, fields, source.read(begin, end))
        if is_whole and first != last:
            raise _MalformedError(f"a record reaches past the end of the chunk at byte {start:,}")

    def _chunk(self, position: int, stop: int) -> tuple[Bytes, int, int, bool]:
        """Where a chunk's records are, from where to where, and whether all of them are there."""
        content, start, end = next(_records(self._source, position, stop), (b"", 0, 0))
        header = _Fields(content)
        codec, size = header[b"compression"].decode(), header.number(b"size")
        if codec == "none" and size != end - start:
            raise _MalformedError(f"the chunk at byte {position:,} has an invalid header")
        is_whole = start < end <= stop
        end = end if is_whole else stop
        if codec == "none":
            return self._source, start, end, is_whole
        records = decompress(self._source.view(start, end), codec, size or _LARGEST_OPEN_CHUNK, is_whole and size > 0)
        return Bytes.in_memory(records), 0, len(records), is_whole

    def rows(self, block: Block, channels: frozenset[int]) -> list[Row]:
        self._source.expect(block.start, block.stop, sum(block.counts.values()))
        source, position, last, _ = self._chunk(block.start, block.stop)
        rows, content, base, held = [], b"", 0, 0
        while position + _PLAIN_RECORD_BYTES <= last:  # What is shorter is no message.
            if position + _PLAIN_RECORD_BYTES > held:
                content, base = source.around(position, position + _PLAIN_RECORD_BYTES)
                held = base + len(content)
            if plain := _PLAIN_RECORD.match(content, position - base):
                connection, seconds, nanoseconds, size = _PLAIN_VALUES.unpack(b"".join(plain.groups()))
                arrival, start = seconds * 10**9 + nanoseconds, position + _PLAIN_RECORD_BYTES
                position = start + size
            elif record := next(_records(source, position, last), None):
                header, start, position = record
                connection, arrival = _message(header) or (-1, 0)
            else:
                break
            if connection in channels and position <= last:
                if position <= held and position - start < SMALL_BYTES:
                    rows.append((connection, arrival, memoryview(content[start - base : position - base])))
                else:
                    rows.append((connection, arrival, source.message(start, position)))
        return rows
