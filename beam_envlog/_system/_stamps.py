"""Tells whether a file is still the one that was planned."""

import functools
import hashlib
import io
from collections.abc import Mapping
from typing import NamedTuple

from beam_envlog._system import _files
from beam_envlog._system.stores._paging import PagedBytes
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import Error

_SAMPLE_BYTES = 64 << 10
WHOLE_BYTES = 3 * _SAMPLE_BYTES  # Up to here, a digest covers every byte.
_OF_FILES = ", with files: "
_MOST_LISTED_AGAIN = 2000  # A larger folder would take longer to list than a range of it to read.


class Stamp(NamedTuple):
    location: str
    size: int
    modified: float
    digest: str  # It covers the start, the middle and the end, which in every format here hold checksums or counts.

    @classmethod
    def of(cls, location: str, entry: FileInfo) -> "Stamp":
        return cls(location, *entry, digest(location, entry.size))

    @classmethod
    def unread(cls, location: str, entry: FileInfo) -> "Stamp":
        """Costs no request, but takes a file that was only touched for another."""
        return cls(location, *entry, f"at {entry.modified}")

    @classmethod
    def of_folder(cls, location: str, files: Mapping[str, FileInfo]) -> "Stamp":
        """One for all its files. A number that is drawn from their names, sizes and times stands for its time."""
        drawn = hashlib.sha256(repr(sorted(files.items())).encode(errors="surrogatepass")).hexdigest()[:12]
        size = sum(entry.size for entry in files.values())
        return cls(location, size, float(int(drawn, 16)), f"at {drawn}{_OF_FILES}{len(files)}")

    @property
    def is_of_folder(self) -> bool:
        return _OF_FILES in self.digest

    @property
    def is_read(self) -> bool:
        return not self.digest.startswith("at ")

    @property
    def covers_every_byte(self) -> bool:
        return self.is_read and self.size <= WHOLE_BYTES

    def check(self, may_grow: bool) -> None:
        store, (_, is_folder, count) = _files.store_of(self.location), self.digest.partition(_OF_FILES)
        if store.never_changes or (is_folder and (store.requests_are_slow or int(count) > _MOST_LISTED_AGAIN)):
            return
        if is_folder:
            if self != Stamp.of_folder(self.location, _files.list_files(self.location)):
                raise Error(f"{_files.shown(self.location)}: a file here changed after it was opened. Start again.")
            return
        try:
            now = _files.entry(self.location)
            # S3's protocol lists a time with its milliseconds, and gives that of a single file in whole seconds.
            times = (self.modified, self.modified // 1) if store.requests_are_slow else (self.modified,)
            if now.size == self.size and now.modified in times:
                return
            fits = now.size == self.size or (may_grow and now.size > self.size)
            cause = None if fits and digest(self.location, self.size) == self.digest else "replaced"
            # A sample cannot show an edit. A log is only added to, and each of its chunks has a checksum.
            cause = cause or (None if self.covers_every_byte or may_grow else "changed or touched")
        except FileNotFoundError:
            cause = "deleted"
        if cause:
            raise Error(f"{_files.shown(self.location)}: the file was {cause} after it was opened. Start again.")

    def check_if_cheap(self) -> None:
        """For reads so small that one more request to a store would double their cost."""
        if not _files.store_of(self.location).requests_are_slow:
            self.check(may_grow=False)


def whole_digest(location: str, size: int) -> str:
    """For a small file, it is the same as `digest`."""
    if _files.kind(location) == "folder":
        files = sorted(_files.list_files(location).items())
        digests = [(path, whole_digest(_files.join(location, path), entry.size)) for path, entry in files]
        return hashlib.sha256(repr(digests).encode(errors="surrogatepass")).hexdigest()[:24]
    return _files.store_of(location).known_digest(location) or _files.sha256(location, size)[:24]


def digest(location: str, size: int, content: bytes = b"") -> str:
    """Of the file's first `size` bytes, which are `content` if that is given."""
    if known := _files.store_of(location).known_digest(location):
        return known
    starts = (0, size // 2, size - _SAMPLE_BYTES)
    spans = [(start, start + _SAMPLE_BYTES) for start in starts] if size > WHOLE_BYTES else [(0, size)]
    samples = (content[start:stop] if content else _files.read(location, start, stop) for start, stop in spans if stop)
    return hashlib.sha256(b"".join(samples)).hexdigest()[:24]


def paged_file(stamp: Stamp) -> PagedBytes:
    most_ahead = _files.store_of(stamp.location).read_ahead_bytes
    return PagedBytes(stamp, stamp.size, functools.partial(_files.read, stamp.location), most_ahead)


def open_file(stamp: Stamp) -> io.IOBase:
    return open(stamp.location, "rb") if _files.store_of(stamp.location).opens_by_path else paged_file(stamp)
