"""The bytes of a recording's file: read in ranges, and decompressed within the limits."""

import bz2
import contextlib
import functools
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from beam_envlog._system import _files, _limits
from beam_envlog._system._scratch import PerProcess
from beam_envlog._system.stores._store import is_access_error
from beam_envlog.errors import _MalformedError

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
PIECE_BYTES = 4 << 20
SMALL_BYTES = 4096  # A smaller message is copied, so that keeping it does not keep the pictures around it.
_SKIPPING_BYTES = 16 << 10  # Reading this little at a time passes over the pictures between small messages.
_LEAST_ZEROS = 512


class File(NamedTuple):
    location: str
    size: int
    modified: float

    @classmethod
    def at(cls, location: str) -> "File":
        return cls(location, *_files.entry(location))

    @property
    def is_packed(self) -> bool:
        """Whether rosbag2 compressed it as a whole."""
        return _files.path_of(self.location).endswith(".zstd")


class Bytes:
    """Reads ranges of something, `ahead` bytes or more at a time."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, ahead: int, held: bytes = b"") -> None:
        self._read, self.size, self._ahead, self._held = read, size, ahead, (held, 0)

    @classmethod
    def of_file(cls, file: File) -> "Bytes":
        if file.is_packed:
            copy = _unpacked.value(file)
            return cls(copy.read, copy.size, _SKIPPING_BYTES)
        is_local = _files.store_of(file.location).opens_by_path
        ahead = _SKIPPING_BYTES if is_local else PIECE_BYTES
        return cls(functools.partial(_files.read, file.location), file.size, ahead)

    @classmethod
    def in_memory(cls, content: bytes) -> "Bytes":
        return cls(lambda start, stop: content[start:stop], len(content), 0, content)

    def around(self, start: int, stop: int) -> tuple[bytes, int]:
        """Returns bytes that cover `start` to `stop`, and the position of their first."""
        content, base = self._held
        if not base <= start <= stop <= base + len(content):
            check_size(stop - start)
            if not 0 <= start <= stop <= self.size:
                raise _MalformedError("a record reaches past the end")
            content, base = self._held = self._read(start, min(self.size, max(stop, start + self._ahead))), start
            if len(content) < stop - start:
                raise _MalformedError("the file has shrunk since it was opened")
        return content, base

    def expect(self, start: int, stop: int, records: int) -> None:
        """A range with many records is read at once, which costs less than passing over its pictures."""
        if stop - start <= min(PIECE_BYTES, records * _SKIPPING_BYTES // 2):
            self.around(start, stop)

    def read(self, start: int, stop: int) -> bytes:
        content, base = self.around(start, stop)
        return content[start - base : stop - base]

    def view(self, start: int, stop: int) -> memoryview:
        content, base = self.around(start, stop)
        return memoryview(content)[start - base : stop - base]

    def message(self, start: int, stop: int) -> memoryview:
        return memoryview(self.read(start, stop)) if stop - start < SMALL_BYTES else self.view(start, stop)

    def pieces(self, stop: int) -> Iterator[bytes]:
        for start in range(0, stop, PIECE_BYTES):
            yield self.read(start, min(stop, start + PIECE_BYTES))

    def written_size(self) -> int:
        """After a power cut a file may end in zeros that nobody wrote, which must not pass for values."""
        stop = self.size
        while stop:
            start = max(0, stop - PIECE_BYTES)
            stop = start + len(self.read(start, stop).rstrip(b"\0"))
            if stop > start:
                break
        return stop if self.size - stop >= _LEAST_ZEROS else self.size


def check_size(size: int) -> None:
    if size > _limits.MAX_CHUNK_BYTES:
        raise _MalformedError(f"a record claims {size:,} bytes, and the limit is {_limits.MAX_CHUNK_BYTES:,}")


@contextlib.contextmanager
def _decompressing() -> Iterator[None]:
    import zstandard

    try:
        yield
    except (zstandard.ZstdError, RuntimeError, OSError) as error:  # lz4 raises the second, and bz2 the third.
        if is_access_error(error):
            raise
        raise _MalformedError(f"compressed data cannot be unpacked ({error})") from None


def decompress(content: memoryview, codec: str, size: int, is_whole: bool) -> bytes:
    """Of a chunk that is not whole, it gives as much as there is, up to `size`."""
    import lz4.frame
    import zstandard

    check_size(size)
    with _decompressing():
        # Asking for a byte more makes each library go on to its checksum.
        if codec == "zstd":
            found = zstandard.ZstdDecompressor().stream_reader(content, read_across_frames=True).read(size + 1)
        elif codec == "lz4":
            found = lz4.frame.decompress_chunk(lz4.frame.create_decompression_context(), content, size + 1)[0]
        elif codec == "bz2":
            found = bz2.BZ2Decompressor().decompress(content, size + 1)
        else:
            raise _MalformedError(f"a chunk has the unknown compression {codec!r}")
    if is_whole and len(found) != size:
        raise _MalformedError(f"a chunk does not hold the {size:,} bytes that it claims")
    return found


def decompress_message(content: memoryview) -> memoryview:
    import zstandard

    with _decompressing():
        check_size(zstandard.frame_content_size(content))
        return memoryview(zstandard.decompress(content, _limits.MAX_CHUNK_BYTES))


def copy_into(target: IO[bytes], file: File) -> None:
    """Writes the file's content, unpacked."""
    import zstandard

    with _files.open_for_reading(file.location) as stored, _decompressing():
        source: Any = stored
        if file.is_packed:
            source = zstandard.ZstdDecompressor().stream_reader(stored, PIECE_BYTES, read_across_frames=True)
        while piece := source.read(PIECE_BYTES):
            with _files.naming(tempfile.gettempdir()):
                target.write(piece)


class _Unpacked:
    """A copy without a name, so that no killed worker leaves it behind."""

    def __init__(self, file: File) -> None:
        self._file, self._lock = tempfile.TemporaryFile(buffering=0), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with open(self._file.fileno(), "wb", closefd=False) as target:
            copy_into(target, file)
        self.size = self._file.tell()

    def read(self, start: int, stop: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(stop - start)


def _recent_copies() -> Callable[[File], _Unpacked]:
    return functools.lru_cache(2)(_Unpacked)


_unpacked = PerProcess(_recent_copies)
