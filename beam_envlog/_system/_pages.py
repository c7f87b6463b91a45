"""A file on a store, as a file object."""

import io
from typing import Any

from beam_envlog._system import _cache, _files
from beam_envlog._system._stamps import Stamp

_PAGE_BYTES = 1 << 20


class PagedFile(io.RawIOBase):
    """For a library that makes many small reads. They share requests here, also between openings."""

    def __init__(self, stamp: Stamp) -> None:
        self._stamp, self._position = stamp, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._stamp.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._stamp.size)
        if stop - start > _PAGE_BYTES:
            content = _files.read(self._stamp.location, start, stop)
        else:
            pages = map(self._page, range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES))
            content = b"".join(page[max(start - base, 0) : stop - base] for base, page in pages)
        memoryview(buffer)[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _page(self, base: int) -> tuple[int, bytes]:
        if (page := _cache.chunks.get((self._stamp, base))) is None:
            page = _files.read(self._stamp.location, base, min(base + _PAGE_BYTES, self._stamp.size))
            _cache.chunks.put((self._stamp, base), page, len(page))
        return base, page


def open_file(stamp: Stamp) -> io.IOBase:
    return open(stamp.location, "rb") if _files.store_of(stamp.location).opens_by_path else PagedFile(stamp)
