"""A Zarr group in a folder or a zip file, on any of our stores, as the zarr library wants to see it."""

import asyncio
import contextlib
import functools
import hashlib
import math
import os
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from beam_envlog._formats.zarr import _codecs, _gaps
from beam_envlog._system import _files, _installation, _stamps
from beam_envlog._system._limits import MAX_CHUNK_BYTES
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import is_access_error
from beam_envlog.errors import DamageError, Error, _MalformedError

ARRAY_FILES = (".zarray", "zarr.json")  # These are of formats 2 and 3.
CHANGED = "fails the manifest's checksum, so it is damaged, or was edited in a way that looks the same"
IF_MEANT = "If you have changed the buffer, delete its manifest.json and beam_envlog/ to read it as it is"
_SPARE_BYTES = 64 << 20  # A chunk may unpack to this much more than its shape explains.
_zip_lock = threading.Lock()


def library() -> Any:
    return _installation.require("zarr", "Zarr")


@functools.lru_cache(maxsize=4)
def _open_zip(stamp: Stamp, process: int) -> zipfile.ZipFile:  # A fork must not share a position in the file.
    return zipfile.ZipFile(_stamps.open_file(stamp))  # type: ignore[call-overload,no-any-return]


def short_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big")


def chunk_bytes(array: Any) -> int:
    return int(math.prod(array.shards or array.chunks) * max(array.dtype.itemsize, 1))


class Chunks(NamedTuple):
    """What is expected of the chunks of one array."""

    digests: Mapping[str, int]  # These are of the chunks that we wrote, by their names.
    fillable: frozenset[_gaps.ChunkPosition] = frozenset()  # Here a chunk that is not stored stands for the fill value.

    def check(self, key: str, name: str, content: bytes | None) -> None:
        if name in self.digests:
            if content is None:
                raise _MalformedError(f"the chunk {key} is missing. Restore it from a copy. {IF_MEANT}")
            if short_digest(content) != self.digests[name]:
                raise _MalformedError(f"the chunk {key} {CHANGED}. {IF_MEANT}")
        elif content is None and (_gaps.place_of(name) or ())[1:] not in self.fillable:
            raise _MalformedError(
                f"the chunk {key} is missing, and no stored row was found to hold the fill value. Download or copy the "
                "buffer again. If the fill value is meant, save the array with Zarr's write_empty_chunks"
            )


class Group(NamedTuple):
    """For a zip file, `archive` is its stamp and `prefix` the folder in it."""

    location: str
    archive: Stamp | None = None
    prefix: str = ""

    def sizes(self) -> dict[str, int]:
        """Those of the group's files in a zip file."""
        assert self.archive
        entries = _open_zip(self.archive, os.getpid()).infolist()
        # The list of members has no checksum, and a wrong length in it hides those that follow.
        if any(b"PK\x01\x02" in entry.comment or entry.header_offset < 0 for entry in entries):
            raise _MalformedError("the list of its files is damaged")
        own = (
            entry for entry in entries if entry.filename.startswith(self.prefix) and not entry.filename.endswith("/")
        )
        return {entry.filename.removeprefix(self.prefix): entry.file_size for entry in own}

    def size(self, key: str) -> int | None:
        try:
            if self.archive:
                return _open_zip(self.archive, os.getpid()).getinfo(self.prefix + key).file_size
            return _files.size(_files.join(self.location, key))
        except (KeyError, FileNotFoundError, NotADirectoryError):
            return None

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Gives None for a file that is not there. A negative `start` counts from its end."""
        try:
            if self.archive:
                with _zip_lock:
                    return _open_zip(self.archive, os.getpid()).read(self.prefix + key)[start:stop]
            location = _files.join(self.location, key)
            return _files.read(location, max(0, _files.size(location) + start) if start < 0 else start, stop)
        except (KeyError, FileNotFoundError, NotADirectoryError):
            return None

    def unpack(self, key: str) -> bytes:
        """A file that must be there."""
        with self.naming_damage(key):
            if (content := self.read(key)) is None:
                raise _MalformedError("missing. Restore it from a copy")
            return content

    def array(self, path: str, described: dict[str, Any], chunks: Chunks) -> Any:
        """It is made from the metadata that is checked here, so zarr reads no other."""
        zarr = library()
        _codecs.prepare(described, f"{_files.shown(self.location)}: {path}")
        store = _store_class()(self, path, chunks, _codecs.ends_in_blosc(described))
        with warnings.catch_warnings(action="ignore"):  # They are about what other programs can read.
            array = zarr.Array.from_dict(zarr.storage.StorePath(store, path), dict(described))
        if array.dtype.kind not in "OT" or path.startswith("meta/"):  # The shape does not show how long texts are.
            store.most_bytes = 2 * chunk_bytes(array) + _SPARE_BYTES
        return array

    @contextlib.contextmanager
    def naming_damage(self, path: str = "") -> Iterator[None]:
        name = ": ".join(filter(None, [_files.shown(self.location), path]))
        try:
            yield
        except Error:
            raise
        except _MalformedError as error:
            raise DamageError(f"{name}: {error}") from None
        except _codecs.DECODING_ERRORS as error:
            if is_access_error(error):
                raise
            raise DamageError(f"{name}: it is damaged: {str(error).rstrip('.')}") from None


@functools.cache
def _store_class() -> Any:
    class Store(library().storage.MemoryStore):  # type: ignore[misc]
        most_bytes = MAX_CHUNK_BYTES

        def __init__(self, group: Group, path: str, chunks: Chunks, has_blosc: bool) -> None:
            super().__init__(read_only=True)
            self._path, self._chunks, self._has_blosc = path, chunks, has_blosc
            self._group, self._is_slow = group, _files.store_of(group.location).requests_are_slow

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            start = getattr(byte_range, "start", getattr(byte_range, "offset", -getattr(byte_range, "suffix", 0)))
            read = functools.partial(self._read, key, start, getattr(byte_range, "end", None))
            content = await asyncio.to_thread(read) if self._is_slow else read()
            return None if content is None else prototype.buffer.from_bytes(content)

        def _read(self, key: str, start: int, stop: int | None) -> bytes | None:
            if self._group.archive and (self._group.size(key) or 0) > self.most_bytes:
                raise _MalformedError(f"the chunk {key} is far larger than its shape needs")
            content = self._group.read(key, start, stop)
            self._chunks.check(key, key[len(self._path) + 1 :], content)
            if content is not None and self._has_blosc:
                _codecs.check_blosc(content, key, self.most_bytes)
            return content

    return Store
