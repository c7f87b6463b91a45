"""Reads the arrays of an .npz file, whole or some rows at a time. It never loads a pickle.

An array has one checksum, so all of it is unpacked before any of its rows is given.
"""

import contextlib
import io
import math
import os
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from beam_envlog._formats._reader import refuse_pointer
from beam_envlog._formats._segment import ReadOptions, episode_memory_limit, too_long
from beam_envlog._model import _tree
from beam_envlog._model._columns import Array
from beam_envlog._system import _cache, _files, _stamps
from beam_envlog._system._limits import MAX_FIELDS
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import is_access_error
from beam_envlog.errors import DamageError, Error, UsageError, _MalformedError

_PIECE_BYTES = 1 << 18  # For larger pieces, malloc has the kernel clear new pages again and again.
_MOST_HEADER_BYTES = 1 << 16
_MOST_MARK_BYTES = 64 << 20  # This limits an array that marks the starts or ends of episodes.
_ROW_BYTES = 16  # The flags and totals take about this much for each row.
_HELD_BYTES = 192 << 20  # Up to here, the arrays that were unpacked for their checksums are kept.
_unpacked = _cache.Cache(_HELD_BYTES + (8 << 20))

if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at the moment of a fork.
    os.register_at_fork(after_in_child=_unpacked.unlock)


class ArrayHeader(NamedTuple):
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
        SyntaxError,
        TypeError,
        tokenize.TokenError,
    ) as error:
        if is_access_error(error):
            raise
        refuse_pointer(stamp.location, stamp.size)
        cause = error if isinstance(error, _MalformedError) else f"the archive is damaged: {str(error).rstrip('.')}"
        raise DamageError(f"{_files.shown(stamp.location)}: {cause}") from None


class Archive:
    """It keeps its place in each array, so rows that are read in order are not unpacked again and again.

    Archives of the same `opening` share what they have learnt of the checksums.
    """

    def __init__(self, stamp: Stamp, opening: str = "") -> None:
        self.opening = opening or uuid.uuid4().hex
        self._file = _stamps.open_file(stamp)
        self._members: dict[str, IO[bytes]] = {}
        self._held: dict[str, Array] = {}
        self._zip = zipfile.ZipFile(self._file)  # type: ignore[call-overload]

    def __del__(self) -> None:
        if "_file" in vars(self):
            self._file.close()

    def _member(self, name: str) -> IO[bytes]:
        if name not in self._members:
            self._members[name] = self._zip.open(f"{name}.npy")
        return self._members[name]

    def headers(self) -> dict[str, ArrayHeader]:
        found, entries = {}, self._zip.infolist()
        if len(entries) > MAX_FIELDS:
            raise _MalformedError(f"it is past the limit of {MAX_FIELDS:,} arrays")
        for entry in entries:
            # The list of members has no checksum, and a wrong length in it hides those that follow.
            if b"PK\x01\x02" in entry.comment or entry.header_offset < 0:
                raise _MalformedError("the list of its arrays is damaged")
            with self._zip.open(entry) as member:
                if entry.filename.endswith(".npy"):
                    header = found[entry.filename.removesuffix(".npy")] = _read_header(member)
                    if header.is_readable and header.start + header.nbytes != entry.file_size:
                        raise _MalformedError(f"{entry.filename} has another size than its shape needs")
                elif not entry.is_dir():
                    found.setdefault(entry.filename, ArrayHeader((), False, np.dtype(object), 0))
        return found

    def read(self, name: str, header: ArrayHeader, rows: range | None = None) -> Array:
        if rows is None or len(rows) == header.rows:
            # The checksum is checked with the last byte, but not after a seek.
            with self._zip.open(f"{name}.npy") as member:
                member.read(header.start)
                return _unpack(member, header, header.shape)
        if (whole := self._checked(name, header)) is not None:
            return whole[rows.start : rows.stop].copy()
        (member := self._member(name)).seek(header.start + rows.start * header.row_bytes)
        return _unpack(member, header, (len(rows), *header.shape[1:]))

    def marks(self, name: str, header: ArrayHeader) -> Array:
        """An array that says where episodes start or end."""
        if not header.is_readable or header.dtype.kind in "US" or math.prod(header.shape) != header.rows:
            raise _MalformedError(f"{name} does not have one number in each row")
        if header.nbytes > _MOST_MARK_BYTES:
            raise _MalformedError(f"{name} is past the limit of {_MOST_MARK_BYTES >> 20} MiB")
        return self.read(name, header).ravel()

    def _checked(self, name: str, header: ArrayHeader) -> Array | None:
        """Raises unless the array passes its checksum. Returns all of it, if that fits or is needed anyway."""
        key = self.opening, name
        if (whole := self._held.get(name)) is not None:
            return whole
        whole, fault = _unpacked.get(key), _cache.indexes.get(key)
        if fault:
            raise zipfile.BadZipFile(fault)
        fits = sum(own.nbytes for own in self._held.values()) + header.nbytes <= _HELD_BYTES
        try:
            if whole is None and (fits or header.is_fortran):
                _unpacked.put(key, whole := self.read(name, header), header.nbytes)
            elif whole is None and fault is None:
                with self._zip.open(f"{name}.npy") as member:
                    while member.read(_PIECE_BYTES):
                        pass
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            # Skipping damage asks for each episode in turn, and must not unpack the array for each.
            _cache.indexes.put(key, str(error) or f"{name} is cut short", 0)
            raise
        _cache.indexes.put(key, "", 0)
        if whole is not None:
            self._held[name] = whole
        return whole


def _unpack(member: IO[bytes], header: ArrayHeader, shape: tuple[int, ...]) -> Array:
    content = np.empty(math.prod(shape) * header.dtype.itemsize, np.uint8)
    for start in range(0, len(content), _PIECE_BYTES):
        piece = content[start : start + _PIECE_BYTES]
        piece[:] = np.frombuffer(member.read(len(piece)), np.uint8, len(piece))
    return content.view(header.dtype).reshape(shape, order="F" if header.is_fortran else "C")


def _read_header(member: IO[bytes]) -> ArrayHeader:
    if np.lib.format.read_magic(member) == (1, 0):
        return ArrayHeader(*np.lib.format.read_array_header_1_0(member), member.tell())
    start, head = member.tell(), io.BytesIO(member.read(_MOST_HEADER_BYTES))  # It may claim gigabytes.
    return ArrayHeader(*np.lib.format.read_array_header_2_0(head), start + head.tell())


def check_size(location: str, headers: Iterable[ArrayHeader], rows: int) -> None:
    """Raises unless so many rows of all these arrays fit into memory together."""
    sizes = (own.nbytes if own.is_fortran else rows * own.row_bytes for own in headers)
    if (size := sum(sizes) + rows * _ROW_BYTES) > episode_memory_limit():
        raise too_long(f"{_files.shown(location)}: an episode", size, rows)


def path_of(name: str) -> tuple[str, ...]:
    """Where an array goes that is no action, reward, discount or flag."""
    return ("observation", *(list(filter(None, name.split("/"))) or ["_"]))


def refuse_unreadable(location: str, paths: Collection[_tree.Path], options: ReadOptions) -> None:
    """The arrays with these paths cannot be read, so the user must have left them out."""
    if names := ", ".join(sorted(_tree.name_of(path) for path in paths if options.enters(path))):
        raise UsageError(
            f"{_files.shown(location)}: these arrays hold pickled objects, which can run code, or values of a kind "
            f"that cannot be stored: {names}. To go without them, name the other fields with `fields=`. If you trust "
            "the files, load them with `reader=`."
        )
