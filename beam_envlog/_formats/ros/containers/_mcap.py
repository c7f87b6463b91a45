"""MCAP files. The mcap library parses the records that describe them, and messages are sliced out here, uncopied."""

import io
import struct
from collections.abc import Iterator
from typing import Any

from isal import isal_zlib

from beam_envlog._formats.ros.containers._blocks import Block, Container, Index, Row
from beam_envlog._formats.ros.containers._bytes import SMALL_BYTES, Bytes, File, decompress
from beam_envlog._formats.ros.containers._recording import Topic
from beam_envlog.errors import _MalformedError

MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _CHUNK_INDEX = 2, 3, 4, 5, 6, 8
_STATISTICS, _METADATA, _METADATA_INDEX, _DATA_END = 11, 12, 13, 15
_NAMES = {
    _SCHEMA: "Schema",
    _CHANNEL: "Channel",
    _CHUNK_INDEX: "ChunkIndex",
    _STATISTICS: "Statistics",
    _METADATA: "Metadata",
    _METADATA_INDEX: "MetadataIndex",
}
_RECORD = struct.Struct("<BQ")  # The opcode and the length.
_MESSAGE_HEAD = struct.Struct("<H4xQ8x")  # The channel and the arrival.
_MESSAGE_RECORD = struct.Struct("<BQH4xQ8x")  # Both of those.
_CHUNK_HEAD = struct.Struct("<16xQII")  # The unpacked size, its checksum, and the length of the compression's name.
_FOOTER_RECORD = struct.Struct("<BQQ8xI")  # After the opcode and the length, the summary's start and its checksum.
_MESSAGE_INDEX_HEAD_BYTES, _MESSAGE_INDEX_ENTRY_BYTES = 15, 16
_LONGEST_CHUNK_HEAD = 64


class _Exact(io.BytesIO):
    """The library would take a short read for the whole value."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= len(self.getvalue()) - self.tell():
            raise _MalformedError("a record is shorter than its fields")
        return super().read(size)


def _parsed(opcode: int, content: bytes) -> Any:
    from mcap import data_stream, records

    return getattr(records, _NAMES[opcode]).read(data_stream.ReadDataStream(_Exact(content)))


def _records(source: Bytes, position: int, stop: int, is_whole: bool) -> Iterator[tuple[int, int, int]]:
    """Each whole record's opcode, and the start and stop of its content."""
    while position + _RECORD.size <= stop:
        content, base = source.around(position, position + _RECORD.size)
        opcode, length = _RECORD.unpack_from(content, position - base)
        if not opcode or (opcode == _MESSAGE and length < _MESSAGE_HEAD.size):
            raise _MalformedError("a record is invalid")
        if (end := position + _RECORD.size + length) > stop:
            break
        yield opcode, position + _RECORD.size, end
        position = end
    if is_whole and position != stop:
        raise _MalformedError("a record reaches past the end")


class _Declarations:
    """Gathers the records that say what a file holds."""

    def __init__(self) -> None:
        self.index = Index()
        self.found: dict[int, list[Any]] = {opcode: [] for opcode in _NAMES}
        self._seen: set[tuple[int, bytes]] = set()

    def add(self, opcode: int, source: Bytes, start: int, stop: int) -> None:
        if opcode in _NAMES and (key := (opcode, source.read(start, stop))) not in self._seen:
            self._seen.add(key)
            self.found[opcode].append(_parsed(*key))

    def has_all_schemas(self) -> bool:
        return {channel.schema_id for channel in self.found[_CHANNEL]} <= {0, *(own.id for own in self.found[_SCHEMA])}

    def agrees_with_statistics(self) -> bool:
        counts = self.index.counts()
        return all(
            stated.message_count == counts.total()
            and all(counts[key] == count for key, count in stated.channel_message_counts.items())
            for stated in self.found[_STATISTICS]
        )

    def finished(self) -> Index:
        if not self.has_all_schemas():
            raise _MalformedError("a channel's schema is missing")
        schemas = {own.id: (own.name, own.encoding if own.data else "", own.data) for own in self.found[_SCHEMA]}
        for channel in self.found[_CHANNEL]:
            name, encoding, definition = schemas.get(channel.schema_id, ("", "", b""))
            digest = channel.metadata.get("md5sum", "")
            topic = Topic(channel.topic, name, channel.message_encoding, encoding, definition, 0, digest=digest)
            if self.index.channels.setdefault(channel.id, topic) != topic:
                raise _MalformedError(f"channel {channel.id} is declared in two ways")
        for record in self.found[_METADATA]:
            # rosbag2 keeps a copy of its metadata.yaml here, which says nothing about the episode.
            if record.name != "rosbag2":
                self.index.metadata.setdefault(record.name, {}).update(record.metadata)
        return self.index


class Mcap(Container):
    def __init__(self, file: File) -> None:
        self._source = Bytes.of_file(file)

    def index(self) -> Index:
        source = self._source
        if not MAGIC.startswith(source.read(0, min(source.size, len(MAGIC)))):
            raise _MalformedError("it does not start as an MCAP file does")
        footer = source.size - len(MAGIC) - _FOOTER_RECORD.size
        if footer < len(MAGIC) or source.read(source.size - len(MAGIC), source.size) != MAGIC:
            return self._scanned(source.written_size(), is_whole=False)
        return self._summarised(footer) or self._scanned(footer, is_whole=True)

    def _summarised(self, footer: int) -> Index | None:
        """None unless the summary accounts for every message."""
        opcode, _, start, checksum = _FOOTER_RECORD.unpack(self._source.read(footer, footer + _FOOTER_RECORD.size))
        if opcode != _FOOTER or start > footer:
            raise _MalformedError("the footer is invalid")
        if not start:
            return None
        content = self._source.read(start, footer + _FOOTER_RECORD.size - 4)
        if checksum and isal_zlib.crc32(content) != checksum:
            raise _MalformedError("the summary fails its checksum")
        summary, declared = Bytes.in_memory(content), _Declarations()
        for opcode, begin, end in _records(summary, 0, footer - start, is_whole=True):
            declared.add(opcode, summary, begin, end)
        index, found = declared.index, declared.found
        index.blocks = [block for chunk in found[_CHUNK_INDEX] if any((block := _listed(chunk)).counts.values())]
        if not (
            found[_STATISTICS]
            and found[_STATISTICS][0].metadata_count == len(found[_METADATA_INDEX])
            and declared.agrees_with_statistics()
            and declared.has_all_schemas()
            and index.counts().keys() <= {channel.id for channel in found[_CHANNEL]}
        ):
            return None
        for entry in found[_METADATA_INDEX]:
            declared.add(_METADATA, self._source, entry.offset + _RECORD.size, entry.offset + entry.length)
        index.is_stored = True
        return declared.finished()

    def _scanned(self, stop: int, is_whole: bool) -> Index:
        source, declared, position = self._source, _Declarations(), len(MAGIC)
        index = declared.index
        index.is_cut_off = not is_whole
        for opcode, start, end in _records(source, position, stop, is_whole):
            if opcode == _MESSAGE:
                channel, arrival = _MESSAGE_HEAD.unpack(source.read(start, start + _MESSAGE_HEAD.size))
                index.add_loose(position, end, channel, arrival, end - start)
            elif opcode == _CHUNK:
                index.end_loose()
                index.add_block(position, end, self._scanned_chunk(position, end, declared))
            elif opcode == _DATA_END:
                self._check_data(position, int.from_bytes(source.read(start, start + 4), "little"))
            else:
                declared.add(opcode, source, start, end)
            position = end
            if opcode == _FOOTER:
                if stop - end > len(MAGIC):
                    raise _MalformedError("it goes on after its footer")
                break
        index.end_loose()
        if stop - position > _LONGEST_CHUNK_HEAD and source.read(position, position + 1)[0] == _CHUNK:
            index.add_block(position, stop, self._scanned_chunk(position, stop, declared))
        if not declared.agrees_with_statistics():
            raise _MalformedError("it does not hold the messages that its summary counts")
        return declared.finished()

    def _scanned_chunk(self, start: int, stop: int, declared: _Declarations) -> Iterator[tuple[int, int]]:
        source, first, last, is_whole = self._chunk(start, stop)
        for opcode, begin, end in _records(source, first, last, is_whole):
            if opcode == _MESSAGE:
                yield _MESSAGE_HEAD.unpack(source.read(begin, begin + _MESSAGE_HEAD.size))
            else:
                declared.add(opcode, source, begin, end)

    def _check_data(self, stop: int, stated: int) -> None:
        checksum = 0
        for piece in self._source.pieces(stop if stated else 0):
            checksum = isal_zlib.crc32(piece, checksum)
        if checksum != stated:
            raise _MalformedError("the data fails its checksum")

    def _chunk(self, start: int, stop: int) -> tuple[Bytes, int, int, bool]:
        """Where a chunk's records are, from where to where, and whether all of them are there."""
        source = self._source
        head = source.read(start, min(stop, start + _LONGEST_CHUNK_HEAD))
        opcode, length = _RECORD.unpack_from(head)
        size, checksum, name_length = _CHUNK_HEAD.unpack_from(head, _RECORD.size)
        name, stored = struct.unpack_from(f"<{name_length}sQ", head, _RECORD.size + _CHUNK_HEAD.size)
        begin, end = start + _RECORD.size + _CHUNK_HEAD.size + name_length + 8, start + _RECORD.size + length
        if opcode != _CHUNK or begin + stored != end or stop > end or (not name and stored != size):
            raise _MalformedError(f"the chunk at byte {start:,} has an invalid header")
        if name:
            source = Bytes.in_memory(decompress(source.view(begin, stop), name.decode(), size, stop == end))
        first, last = (0, source.size) if name else (begin, stop)
        if checksum and stop == end and isal_zlib.crc32(source.view(first, last)) != checksum:
            raise _MalformedError(f"the chunk at byte {start:,} fails its checksum")
        return source, first, last, stop == end

    def rows(self, block: Block, channels: frozenset[int]) -> list[Row]:
        self._source.expect(block.start, block.stop, sum(block.counts.values()))
        loose = (self._source, block.start, block.stop, True)
        source, position, last, is_whole = self._chunk(block.start, block.stop) if block.is_chunk else loose
        # This is `_records` again, without its calls, since it runs for every message.
        rows, unpack, head = [], _MESSAGE_RECORD.unpack_from, _MESSAGE_RECORD.size
        content, base, held = b"", 0, 0
        while position + head <= last:  # What is shorter is no message.
            if position + head > held:
                content, base = source.around(position, position + head)
                held = base + len(content)
            opcode, length, channel, arrival = unpack(content, position - base)
            start, position = position + head, position + _RECORD.size + length
            if opcode == _MESSAGE and channel in channels and start <= position <= last:
                if position <= held and length < SMALL_BYTES:
                    rows.append((channel, arrival, memoryview(content[start - base : position - base])))
                else:
                    rows.append((channel, arrival, source.message(start, position)))
        if is_whole and position > last:
            raise _MalformedError(f"a record reaches past the end of the chunk at byte {block.start:,}")
        return rows


def _listed(chunk: Any) -> Block:
    """The message indexes follow their chunk without gaps, so their places tell how many messages each lists."""
    start, stop = chunk.chunk_start_offset, chunk.chunk_start_offset + chunk.chunk_length
    counts, end = {}, stop + chunk.message_index_length
    for channel, offset in sorted(chunk.message_index_offsets.items(), key=lambda item: -item[1]):
        counts[channel], end = (end - offset - _MESSAGE_INDEX_HEAD_BYTES) // _MESSAGE_INDEX_ENTRY_BYTES, offset
    return Block(chunk.message_start_time, chunk.message_end_time, start, stop, counts)
