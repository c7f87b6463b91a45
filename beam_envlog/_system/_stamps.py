"""Tells whether a file is still the one that was planned."""

import hashlib
from typing import NamedTuple

from beam_envlog._system import _files
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import Error

_SAMPLE_BYTES = 64 << 10
WHOLE_BYTES = 3 * _SAMPLE_BYTES  # Up to here, a digest covers every byte.


class Stamp(NamedTuple):
    location: str
    size: int
    modified: float
    digest: str  # It covers the start, the middle and the end, which in every format here hold checksums or counts.

    @classmethod
    def of(cls, location: str, entry: Entry) -> "Stamp":
        return cls(location, *entry, digest(location, entry.size))

    @classmethod
    def unread(cls, location: str, entry: Entry) -> "Stamp":
        """Costs no request, but takes a file that was only touched for another."""
        return cls(location, *entry, f"at {entry.modified}")

    @property
    def is_read(self) -> bool:
        return not self.digest.startswith("at ")

    @property
    def covers_every_byte(self) -> bool:
        return self.is_read and self.size <= WHOLE_BYTES

    def check(self, may_grow: bool) -> None:
        try:
            now = _files.entry(self.location)
            if now == (self.size, self.modified):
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
    return _files.sha256(location, size)[:24]


def digest(location: str, size: int, content: bytes = b"") -> str:
    """Of the file's first `size` bytes, which are `content` if that is given."""
    starts = (0, size // 2, size - _SAMPLE_BYTES)
    spans = [(start, start + _SAMPLE_BYTES) for start in starts] if size > WHOLE_BYTES else [(0, size)]
    samples = (content[start:stop] if content else _files.read(location, start, stop) for start, stop in spans if stop)
    return hashlib.sha256(b"".join(samples)).hexdigest()[:24]
