"""A file object over a function that fetches a range of bytes."""

import io
from collections.abc import Callable, Hashable
from typing import Any

from beam_envlog._system import _cache

PAGE_BYTES = 1 << 20


class PagedBytes(io.RawIOBase):
    """For a library that makes many small reads. They share requests here, also between openings."""

    def __init__(self, key: Hashable, size: int, fetch: Callable[[int, int], bytes], most_ahead: int) -> None:
        self._key, self._size, self._fetch, self._most_ahead = key, size, fetch, most_ahead
        self._position, self._fetched = 0, range(-1, -1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if stop - start > PAGE_BYTES:
            content = self._fetch(start, stop)
        else:
            bases = range(start - start % PAGE_BYTES, stop, PAGE_BYTES)
            content = b"".join(self.page(base)[max(start - base, 0) : stop - base] for base in bases)
        memoryview(buffer)[: len(content)] = content
        self._position += len(content)
        return len(content)

    def page(self, base: int) -> bytes:
        page: bytes | None = _cache.chunks.get((self._key, base))
        if page is None:
            # While the file is read straight through, each request is twice as large as the one before.
            size = min(2 * len(self._fetched), self._most_ahead) if base == self._fetched.stop else PAGE_BYTES
            self._fetched = range(base, min(base + max(size, PAGE_BYTES), self._size))
            content = self._fetch(base, self._fetched.stop)
            for start in reversed(range(PAGE_BYTES, len(content), PAGE_BYTES)):
                _cache.chunks.put((self._key, base + start), later := content[start : start + PAGE_BYTES], len(later))
            _cache.chunks.put((self._key, base), page := content[:PAGE_BYTES], len(page))
        return page
