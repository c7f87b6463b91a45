"""Reads the arrays of an .npz file, whole or some rows at a time. It never loads a pickle."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from beam_envlog._formats._segment import episode_memory_limit, too_long
from beam_envlog._formats._shared._pointers import refuse_pointer
from beam_envlog._model._columns import Array
from beam_envlog._system import _files, _pages
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import is_access_error
from beam_envlog.errors import DamageError, Error, _MalformedError

_PIECE_BYTES = 1 << 20


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    start: int  # Its values start here in its member of the archive.

    @property
    def rows(self) -> int | None:
        return self.shape[0] if self.shape else None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_readable(self) -> bool:
        return self.dtype.kind in "US" or (self.dtype.kind in "biuf" and self.dtype.itemsize <= 8)


@contextlib.contextmanager
def naming_damage(stamp: Stamp) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (
        _MalformedError,
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        LookupError,
        ValueError,
        RuntimeError,
    ) as error:
        if is_access_error(error):
            raise
        refuse_pointer(stamp.location, stamp.size)
        cause = error if isinstance(error, _MalformedError) else f"the archive is damaged: {str(error).rstrip('.')}"
        raise DamageError(f"{_files.shown(stamp.location)}: {cause}") from None


class Archive:
    """It keeps its place in each array, so rows that are read in order are unpacked once."""

    def __init__(self, stamp: Stamp) -> None:
        self._name, self._file = _files.shown(stamp.location), _pages.open_file(stamp)
        self._members: dict[str, IO[bytes]] = {}
        self._zip = zipfile.ZipFile(self._file)  # type: ignore[call-overload]

    def __del__(self) -> None:
        if "_file" in vars(self):
            self._file.close()

    def _member(self, name: str) -> IO[bytes]:
        if name not in self._members:
            self._members[name] = self._zip.open(f"{name}.npy")
        return self._members[name]

    def headers(self) -> dict[str, Header]:
        found = {}
        for entry in (entry for entry in self._zip.infolist() if entry.filename.endswith(".npy")):
            with self._zip.open(entry) as member:
                is_first_version = np.lib.format.read_magic(member) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
                header = found[entry.filename.removesuffix(".npy")] = Header(*read(member), member.tell())
            if header.is_readable and header.start + header.nbytes != entry.file_size:
                raise _MalformedError(f"{entry.filename} has another size than its shape needs")
        return found

    def read(self, name: str, header: Header, rows: range | None = None) -> Array:
        if rows is not None and header.is_fortran:
            return self.read(name, header)[rows.start : rows.stop]
        shape = header.shape if rows is None else (len(rows), *header.shape[1:])
        if (size := math.prod(shape) * header.dtype.itemsize) > episode_memory_limit():
            raise too_long(f"{self._name}: {name}", size, shape[0])
        member, content = self._member(name), np.empty(size, np.uint8)
        member.seek(header.start + (rows.start if rows else 0) * header.row_bytes)
        for start in range(0, size, _PIECE_BYTES):
            piece = content[start : start + _PIECE_BYTES]
            piece[:] = np.frombuffer(member.read(len(piece)), np.uint8, len(piece))
        return content.view(header.dtype).reshape(shape, order="F" if header.is_fortran else "C")


def path_of(name: str) -> tuple[str, ...]:
    """Where an array goes that is no action, reward, discount or flag."""
    return ("observation", *filter(None, name.split("/")))


def unreadable_note(folder: str, headers: Mapping[str, Header]) -> list[str]:
    names = ", ".join(sorted(name for name, header in headers.items() if not header.is_readable))
    cause = "these arrays hold pickled objects, or numbers of a kind that cannot be stored, and are left out"
    return [f"{_files.shown(folder)}: {cause}: {names}. If you trust the files, load them with `reader=`."] * bool(
        names
    )
