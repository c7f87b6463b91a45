"""A Zarr group in a folder or a zip file, on any of our stores, as the zarr library wants to see it."""

import asyncio
import contextlib
import functools
import json
import os
import threading
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from beam_envlog._formats.zarr import _codecs
from beam_envlog._system import _extras, _files, _pages
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import is_access_error
from beam_envlog.errors import DamageError, Error, _MalformedError

ARRAY_FILES = (".zarray", "zarr.json")  # These are of formats 2 and 3.
_zip_lock = threading.Lock()


def library() -> Any:
    return _extras.require("zarr", "Zarr")


@functools.lru_cache(maxsize=4)
def _open_zip(stamp: Stamp, process: int) -> zipfile.ZipFile:  # A fork must not share a position in the file.
    return zipfile.ZipFile(_pages.open_file(stamp))  # type: ignore[call-overload,no-any-return]


class Group(NamedTuple):
    """For a zip file, `archive` is its stamp and `prefix` the folder in it."""

    location: str
    archive: Stamp | None = None
    prefix: str = ""
    has_every_chunk: bool = False  # A chunk that is missing is then damage, and does not stand for the fill value.

    def names(self) -> list[str]:
        """Those of a zip file's files."""
        assert self.archive
        return _open_zip(self.archive, os.getpid()).namelist()

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Gives None for a file that is not there. A negative `start` counts from its end."""
        try:
            if self.archive:
                with _zip_lock:
                    return _open_zip(self.archive, os.getpid()).read(self.prefix + key)[start:stop]
            location = _files.join(self.location, key)
            return _files.read(location, max(0, _files.size(location) + start) if start < 0 else start, stop)
        except (KeyError, FileNotFoundError, NotADirectoryError):
            if self.has_every_chunk and key.rpartition("/")[2][:1].isdigit():
                raise _MalformedError(f"the chunk {key} is missing") from None
            return None

    def attributes(self, path: str) -> dict[str, Any]:
        if content := self.read(f"{path}/.zattrs".lstrip("/")):
            return dict(json.loads(content))
        return dict(json.loads(self.read(f"{path}/zarr.json".lstrip("/")) or b"{}").get("attributes") or {})

    def array(self, path: str, described: dict[str, Any]) -> Any:
        """It is made from the metadata that is checked here, so zarr reads no other."""
        zarr = library()
        _codecs.prepare(described, f"{_files.shown(self.location)}: {path}")
        with warnings.catch_warnings(action="ignore"):  # They are about what other programs can read.
            return zarr.Array.from_dict(
                zarr.storage.StorePath(_store_class()(self, _codecs.ends_in_blosc(described)), path), dict(described)
            )

    @contextlib.contextmanager
    def naming_damage(self, path: str = "") -> Iterator[None]:
        name = ": ".join(filter(None, [_files.shown(self.location), path]))
        try:
            yield
        except Error:
            raise
        except _MalformedError as error:
            raise DamageError(f"{name}: {error}") from None
        except (
            OSError,
            EOFError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            if is_access_error(error):
                raise
            raise DamageError(f"{name}: it is damaged: {str(error).rstrip('.')}") from None


@functools.cache
def _store_class() -> Any:
    class Store(library().storage.MemoryStore):  # type: ignore[misc]
        def __init__(self, group: Group, has_blosc: bool) -> None:
            super().__init__(read_only=True)
            self._has_blosc = has_blosc
            self._group, self._is_slow = group, _files.store_of(group.location).requests_are_slow

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            start = getattr(byte_range, "start", getattr(byte_range, "offset", -getattr(byte_range, "suffix", 0)))
            read = functools.partial(self._group.read, key, start, getattr(byte_range, "end", None))
            content = await asyncio.to_thread(read) if self._is_slow else read()
            if content is not None and self._has_blosc:
                _codecs.check_blosc(content, key)
            return None if content is None else prototype.buffer.from_bytes(content)

    return Store
