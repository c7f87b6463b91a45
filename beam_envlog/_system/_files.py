"""Files on any store, behind one set of functions. `stores/_store.py` says what each of them does."""

import contextlib
import hashlib
import itertools
import os
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote

from beam_envlog._system import _meter
from beam_envlog._system.stores import _uris
from beam_envlog._system.stores._buckets import Buckets
from beam_envlog._system.stores._disk import Disk
from beam_envlog._system.stores._hub import Hub
from beam_envlog._system.stores._store import FileInfo, Revision, Store
from beam_envlog._system.stores._uris import UriStore
from beam_envlog.errors import DamageError, UsageError

T = TypeVar("T")
R = TypeVar("R")
PathLike = str | os.PathLike[str]
_FEW_FILES = 16

_DISK = Disk()
_BY_SCHEME: dict[str, UriStore] = {"gs": Buckets(), "s3": Buckets(), "hf": Hub()}
_HASHED_BYTES = 16 << 20
_SMALL_BYTES = 16 << 20


def store_of(location: str) -> Store:
    if "://" not in location[:12]:
        return _DISK
    return _BY_SCHEME.get(location.partition("://")[0], _DISK)


def locate(path: PathLike) -> str:
    """Turns what a user typed into a location that means the same on every worker."""
    text = os.fspath(path)
    if text[:7].lower() == "file://":
        text = text[7:].removeprefix("localhost")
        text = text if os.path.lexists(text) else unquote(text, errors="surrogateescape")
    if not text:
        raise UsageError("The path is empty.")
    if not (uri := _uris.URI.fullmatch(text)):
        return os.path.abspath(text if os.path.lexists(text) else os.path.expanduser(text))
    if (scheme := uri["scheme"].lower()) not in _BY_SCHEME:
        known = ", ".join(f"{name}://" for name in _BY_SCHEME)
        raise UsageError(
            f"{scheme}://{uri['path']}: {scheme}:// is not supported. Use a local path, or one of {known}."
        )
    return _BY_SCHEME[scheme].normalised(uri)


def locate_from(folder: str, path: str) -> str:
    """As `locate`, for a path that is relative to a folder on any store."""
    if _uris.URI.fullmatch(path) or os.path.isabs(os.path.expanduser(path)):
        return locate(path)
    return store_of(folder).with_path(folder, os.path.normpath(os.path.join(path_of(folder), path)))


def at_commit(location: str, commit: str | None) -> str:
    return store_of(location).pinned(location, commit) if commit else location


def revisions(locations: Iterable[str]) -> dict[str, Revision]:
    """Of those that are on a store with versions, by their names."""
    return {shown(own): revision for own in locations if (revision := store_of(own).revision_of(own))}


def path_of(location: str) -> str:
    return store_of(location).path_of(location)


def shown(location: str) -> str:
    return store_of(location).shown(location)


def join(location: str, *names: str) -> str:
    """The names may hold slashes, and may be empty."""
    store, parts = store_of(location), [part for name in names for part in name.split("/") if part]
    return store.child(location, store.separator.join(parts)) if parts else location


def child(folder: str, name: str) -> str:
    """As `join`, and quicker, for a plain name."""
    return store_of(folder).child(folder, name)


def parent(location: str) -> str:
    return store_of(location).with_path(location, os.path.dirname(path_of(location)))


def basename(location: str) -> str:
    return os.path.basename(path_of(location))


def relative(location: str, folder: str) -> str:
    """The path, with slashes, of something inside a folder."""
    return path_of(location)[len(path_of(folder)) :].replace(os.sep, "/").lstrip("/")


def resolved(location: str, folders: dict[str, str] | None = None) -> str:
    return store_of(location).resolved(location, folders)


def contains(folder: str, location: str) -> bool:
    """Whether `location` is `folder` or lies in it. Both are already resolved."""
    separator = store_of(folder).separator
    return (location + separator).startswith(folder.rstrip(separator) + separator)


def kind(location: str) -> str | None:
    return store_of(location).kind(location)


def is_stream(location: str) -> bool:
    return store_of(location).is_stream(location)


def size(location: str) -> int:
    return store_of(location).size(location)


def entry(location: str) -> FileInfo:
    return store_of(location).entry(location)


def walk(root: str) -> Iterator[tuple[str, dict[str, FileInfo]]]:
    return store_of(root).walk(root)


def list_files(root: str) -> dict[str, FileInfo]:
    return {f"{folder}/{name}".lstrip("/"): item for folder, files in walk(root) for name, item in files.items()}


def read(location: str, start: int = 0, stop: int | None = None) -> bytes:
    with _meter.timing("reading"):
        return store_of(location).read(location, start, stop)


def read_if_small(location: str, size: int, limit: int = _SMALL_BYTES) -> bytes:
    """All of a small file, which spares a request for each part of it. A larger one gives nothing."""
    return read(location) if size <= limit else b""


@contextlib.contextmanager
def open_for_reading(location: str) -> Iterator[Any]:
    file = store_of(location).open_for_reading(location)
    with naming(location), file:
        yield file


def sha256(location: str, size: int) -> str:
    digest = hashlib.sha256()
    for start in range(0, size, _HASHED_BYTES):
        digest.update(read(location, start, min(size, start + _HASHED_BYTES)))
    return digest.hexdigest()


def naming(location: str) -> contextlib.AbstractContextManager[None]:
    return store_of(location).naming(location)


def create(location: str) -> BinaryIO:
    return store_of(location).create(location)


def close_durably(location: str, file: BinaryIO) -> None:
    """Once this returns, a power cut leaves the file whole."""
    with file:
        store_of(location).sync_file(file)


def sync_folder(folder: str) -> None:
    store_of(folder).sync_folder(folder)


def write(location: str, content: bytes) -> None:
    store_of(location).write(location, content)


def write_atomically(location: str, content: bytes, scratch: str) -> None:
    """Whenever this stops, the file is as it was, or whole. `scratch` is a folder on the same disk."""
    if store_of(location).writes_atomically(len(content)):
        write(location, content)
        return
    draft = join(scratch, f"{uuid.uuid4().hex}.draft")
    with naming(location), create(draft) as file:
        file.write(content)
        close_durably(draft, file)
    move(draft, location)
    sync_folder(parent(location))


def replace(location: str, content: bytes) -> None:
    """Writes a file that a user has named. Whenever this stops, the file is as it was, or whole."""
    with naming(location):
        store_of(location).replace(location, content)


def move(source: str, target: str, size: int = 0) -> None:
    store_of(source).move(source, target, size)


def copy(source: str, target: str, size: int) -> None:
    """Within one store. Neither file may be changed afterwards, as a disk may give them the same bytes."""
    store_of(source).copy(source, target, size)


def touch(location: str) -> None:
    store_of(location).touch(location)


def delete(location: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        store_of(location).delete(location)


def delete_tree(location: str) -> None:
    store_of(location).delete_tree(location)


def delete_if_empty(folder: str) -> None:
    store_of(folder).delete_if_empty(folder)


def threads_to_look_at(locations: Collection[str]) -> int:
    """For a few files on a disk, starting threads takes longer than the work."""
    return 16 if len(locations) > _FEW_FILES or any(store_of(own).requests_are_slow for own in locations) else 1


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    work = list(items)
    if threads < 2 or len(work) < 2:
        return [function(item) for item in work]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, work))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int = 16, depth: int = 0) -> Iterator[R]:
    """As `map`, with the next `depth` results under way. By default that is two for each thread."""
    pool = ThreadPoolExecutor(threads)
    try:
        futures = (pool.submit(function, item) for item in items)
        pending = deque(itertools.islice(futures, depth or 2 * threads))
        while pending:
            yield pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Window:
    """Reads the first `size` bytes of a file in large pieces, so that neighbouring reads share one request."""

    def __init__(self, location: str, size: int, expected_end: int | None = None, content: bytes = b"") -> None:
        self.location, self.size = location, size
        self._expected_end = size if expected_end is None else min(size, expected_end)
        self._ahead = store_of(location).read_ahead_bytes
        self._held = (content, 0)

    def around(self, start: int, stop: int) -> tuple[bytes, int]:
        """Returns bytes that cover `start` to `stop`, and the position of their first."""
        content, base = self._held
        if not base <= start <= stop <= base + len(content):
            # What follows a large piece is likely as large, and would be cut off and read again.
            ahead = self._ahead if stop - start < self._ahead // 4 else stop - start + 4096
            end = max(stop, min(start + ahead, self._expected_end))
            content, base = self._held = read(self.location, start, end), start
            if len(content) < stop - start:
                raise DamageError(f"{shown(self.location)}: the file has shrunk since it was opened. Open it again.")
        return content, base

    def read(self, start: int, stop: int) -> bytes:
        content, base = self.around(start, stop)
        return content[start - base : stop - base]
