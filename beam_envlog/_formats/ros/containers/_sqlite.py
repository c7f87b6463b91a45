"""The SQLite parts of rosbag2."""

import contextlib
import functools
import os
import sqlite3
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from beam_envlog._formats.ros.containers._blocks import Block, Container, Index, Row
from beam_envlog._formats.ros.containers._bytes import File, copy_into
from beam_envlog._formats.ros.containers._recording import Topic
from beam_envlog._system import _files
from beam_envlog._system._scratch import PerProcess
from beam_envlog.errors import _MalformedError

MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 100


def journals(location: str) -> list[str]:
    """A recorder that was killed leaves its last messages in one of these."""
    places = (_files.child(_files.parent(location), _files.basename(location) + end) for end in ("-wal", "-journal"))
    return [place for place in places if _files.kind(place) == "file" and _files.size(place)]


def _whole_pages(path: str) -> int | None:
    """The bytes of the whole pages of a file that was cut off, or None for a whole file."""
    header, size = _files.read(path, 0, _HEADER_BYTES), os.path.getsize(path)
    if len(header) < _HEADER_BYTES:
        return 0
    if not header.startswith(MAGIC):
        raise _MalformedError("it does not start as an SQLite file does")
    page = int.from_bytes(header[16:18], "big")
    page = 1 << 16 if page <= 1 else page
    return size - size % page if size % page or size < page * int.from_bytes(header[28:32], "big") else None


@contextlib.contextmanager
def _querying() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise _MalformedError(f"SQLite cannot read it as a recording ({error})") from None


class _Database:
    """A connection that never writes to the recording, or beside it."""

    def __init__(self, file: File) -> None:
        left = journals(file.location)
        self.is_cut_off, self.lacks_pages = bool(left), False
        is_plain = _files.store_of(file.location).opens_by_path and not file.is_packed
        if is_plain and not left and _whole_pages(file.location) is None:
            self._connect(file.location)
            return
        # The copy loses its name once it is open, so that no killed worker leaves it behind.
        with tempfile.TemporaryDirectory(prefix="beam_envlog-", ignore_cleanup_errors=True) as folder:
            path = os.path.join(folder, "part")
            for own in (file, *map(File.at, left)):
                end = _files.basename(own.location).removeprefix(_files.basename(file.location))
                with open(path + end, "wb") as target:
                    copy_into(target, own)
            if left:
                with contextlib.closing(sqlite3.connect(path)) as connection:
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if (size := _whole_pages(path)) is not None:
                os.truncate(path, size)  # SQLite would fill a part of a page with zeros.
                self.is_cut_off = self.lacks_pages = True
            self._connect(path)

    def _connect(self, path: str) -> None:
        uri = f"{Path(path).as_uri()}?mode=ro&immutable=1"
        self.connection = sqlite3.connect(uri, uri=True, check_same_thread=False, cached_statements=0)
        weakref.finalize(self, self.connection.close)
        if self.lacks_pages:
            self.connection.execute("PRAGMA writable_schema = ON")  # This lets it open a file that is too short.
        found = self.connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables = {name for (name,) in found}


def _recent_databases() -> Callable[[File], _Database]:
    return functools.lru_cache(2)(_Database)


_databases = PerProcess(_recent_databases)


class Sqlite(Container):
    def __init__(self, file: File) -> None:
        with _querying():
            self._database = _databases.value(file)
        self._execute = self._database.connection.execute

    def index(self) -> Index:
        database = self._database
        index = Index(is_cut_off=database.is_cut_off, is_stored=not database.lacks_pages)
        if not {"topics", "messages"} <= database.tables:
            if database.is_cut_off:
                return index
            raise _MalformedError("this SQLite file lacks the tables of a recording")
        with _querying():
            index.channels = self._channels()
            for row, channel, arrival, size in self._listing():
                if not (isinstance(channel, int) and isinstance(arrival, int) and isinstance(size, int)):
                    raise _MalformedError(f"message {row} is invalid")
                index.add_loose(row, row + 1, channel, arrival, size)
        index.end_loose()
        return index

    def _channels(self) -> dict[int, Topic]:
        definitions = {}
        if "message_definitions" in self._database.tables:
            query = "SELECT topic_type, encoding, CAST(encoded_message_definition AS BLOB) FROM message_definitions"
            definitions = {name: (str(encoding), text) for name, encoding, text in self._execute(query) if text}
        channels = {}
        for key, name, kind, encoding in self._execute("SELECT id, name, type, serialization_format FROM topics"):
            schema_encoding, definition = definitions.get(kind, ("", b""))
            channels[key] = Topic(str(name), str(kind), str(encoding), schema_encoding, definition, 0)
        return channels

    def _listing(self) -> Iterator[tuple[Any, ...]]:
        """SQLite knows the length of a picture without reading it."""
        if not self._database.lacks_pages:
            yield from self._execute("SELECT id, topic_id, timestamp, length(data) FROM messages ORDER BY id")
            return
        # Only reading a message shows whether all of its pages are there.
        with contextlib.suppress(sqlite3.DatabaseError):
            for *head, data in self._execute("SELECT id, topic_id, timestamp, data FROM messages ORDER BY id"):
                yield (*head, data and len(data))

    def rows(self, block: Block, channels: frozenset[int]) -> list[Row]:
        keys = [key for key in channels if key in block.counts]
        query = (
            "SELECT topic_id, timestamp, CAST(data AS BLOB) FROM messages WHERE id >= ? AND id < ? "
            f"AND topic_id IN ({', '.join('?' * len(keys))}) ORDER BY id LIMIT ?"
        )
        # The limit keeps SQLite from stepping on into a page that is missing.
        arguments = (block.start, block.stop, *keys, sum(block.counts[key] for key in keys))
        with _querying():
            return [(key, arrival, memoryview(data)) for key, arrival, data in self._execute(query, arguments)]
