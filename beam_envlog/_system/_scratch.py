"""What the processes of one machine share, which is nameless temporary files, and what each must have of its own."""

import contextlib
import mmap
import os
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from beam_envlog.errors import UsageError

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Each process has a `value` of its own, which `make` gives it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make, self.value = make, make()
        _every.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self.make,)


_every: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()


def _renew() -> None:
    for holder in _every:
        holder.value = holder.make()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)


_thread_lock = PerProcess(threading.Lock)  # The system's locks do not tell one thread of a process from another.


class Address(NamedTuple):
    """How a process that is no fork finds the file, on Linux."""

    path: str
    name: str  # The file had this random name, which the link at `path` still shows.


class ScratchFile:
    def __init__(self, address: Address | None = None) -> None:
        if not hasattr(os, "pwrite"):
            raise UsageError("Samples need shared files without names, which Windows lacks. Run this under WSL.")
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

    @property
    def free_bytes(self) -> int:
        """Of its file system."""
        status = os.fstatvfs(self._descriptor)
        return status.f_bavail * status.f_frsize

    @property
    def is_in_memory(self) -> bool:
        """Whether its file system has no disk behind it."""
        device = os.fstat(self._descriptor).st_dev
        with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
            own = (line for line in mounts if line.split()[2] == f"{os.major(device)}:{os.minor(device)}")
            return any(line.partition(" - ")[2].startswith(("tmpfs ", "ramfs ")) for line in own)
        return False

    def read_into(self, start: int, buffer: Any) -> int:
        return os.preadv(self._descriptor, [buffer], start)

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

    def cut_to(self, size: int) -> None:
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
