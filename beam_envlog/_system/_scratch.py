"""A temporary file without a name, which the processes of one machine share. It is gone with the last of them."""

import contextlib
import mmap
import os
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from beam_envlog._system._per_process import PerProcess

_thread_lock = PerProcess(threading.Lock)  # The system's locks do not tell one thread of a process from another.


class Address(NamedTuple):
    """How a process that is no fork finds the file, on Linux."""

    path: str
    name: str  # The file had this random name, which the link at `path` still shows.


class ScratchFile:
    def __init__(self, address: Address | None = None) -> None:
        if address:
            self._name, self._descriptor = address.name, os.open(address.path, os.O_RDWR)
        else:
            self._name = f"beam_envlog-{uuid.uuid4().hex}"
            self._descriptor, path = tempfile.mkstemp(prefix=self._name)
            os.unlink(path)
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def address(self) -> Address:
        return Address(f"/proc/{os.getpid()}/fd/{self._descriptor}", self._name)

    @classmethod
    def at(cls, address: Address) -> "ScratchFile | None":
        """None if the process that had it has ended, or is on another machine."""
        with contextlib.suppress(OSError):
            if address.name in os.readlink(address.path):
                return cls(address)
        return None

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, start: int, size: int) -> bytes:
        content = os.pread(self._descriptor, size, start)
        while len(content) < size and (more := os.pread(self._descriptor, size - len(content), start + len(content))):
            content += more
        return content

    def write(self, start: int, content: Any) -> None:
        rest = memoryview(content).cast("B")
        try:
            while rest:
                written = os.pwrite(self._descriptor, rest, start)
                rest, start = rest[written:], start + written
        except OSError as error:
            cause = f"{error.strerror}. Set TMPDIR to a folder with more room"
            raise OSError(error.errno, cause, tempfile.gettempdir()) from None

    def extend_to(self, size: int) -> None:
        if self.size < size:
            os.ftruncate(self._descriptor, size)

    def mapped(self, size: int) -> mmap.mmap:
        """Its start, read-only. Later writes show in it."""
        return mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against other threads and processes."""
        with _thread_lock.value:
            os.lockf(self._descriptor, os.F_LOCK, 0)
            try:
                yield
            finally:
                os.lockf(self._descriptor, os.F_ULOCK, 0)
