"""Files on disk and on object stores, behind one set of functions. No file stays open between calls.

A location is an absolute path, or a URI whose query holds pyarrow's options for that store.
"""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import unquote

from beam_envlog._system import _meter
from beam_envlog._system.stores import _connections
from beam_envlog._system.stores._connections import URI
from beam_envlog.errors import DamageError, Error, UsageError

T = TypeVar("T")
R = TypeVar("R")
PathLike = str | os.PathLike[str]

_LOCAL_READ_AHEAD = 1 << 20
_REMOTE_READ_AHEAD = 16 << 20
_LARGEST_SERVER_COPY = 5 * 10**9
_LARGEST_WHOLE_UPLOAD = 4 << 20  # a larger one may go in parts, and pyarrow publishes those before one that fails


class Entry(NamedTuple):
    size: int
    modified: float


def locate(path: PathLike) -> str:
    """Turns what a user typed into a location that means the same on every worker."""
    text = os.fspath(path)
    if text[:7].lower() == "file://":
        text = text[7:].removeprefix("localhost")
        text = text if os.path.lexists(text) else unquote(text, errors="surrogateescape")
    if not text:
        raise UsageError("The path is empty.")
    if uri := URI.fullmatch(text):
        return _connections.normalised(uri)
    return os.path.abspath(text if os.path.lexists(text) else os.path.expanduser(text))


def is_remote(location: str) -> bool:
    return "://" in location[:12]


def path_of(location: str) -> str:
    return uri["path"] if is_remote(location) and (uri := URI.fullmatch(location)) else location


def with_path(location: str, path: str) -> str:
    """The location of `path` on the same store."""
    if is_remote(location) and (uri := URI.fullmatch(location)):
        return f"{uri['scheme']}://{uri['user'] or ''}{path}{uri['query'] or ''}"
    return path


def shown(location: str) -> str:
    """The location without credentials or options, for messages and for the output."""
    return f"{location.partition('://')[0]}://{path_of(location)}" if is_remote(location) else location


def join(location: str, *names: str) -> str:
    if is_remote(location):
        return with_path(location, "/".join([path_of(location), *filter(None, names)]))
    parts = [part for name in names for part in name.split("/") if part]
    return child(location, os.sep.join(parts)) if parts else location


def child(folder: str, name: str) -> str:
    """As `join`, and quicker, for a plain name."""
    return join(folder, name) if is_remote(folder) else f"{folder.rstrip(os.sep)}{os.sep}{name}"


def parent(location: str) -> str:
    return with_path(location, os.path.dirname(path_of(location)))


def basename(location: str) -> str:
    return os.path.basename(path_of(location))


def relative(location: str, folder: str) -> str:
    """The path, with slashes, of something inside a folder."""
    return path_of(location)[len(path_of(folder)) :].replace(os.sep, "/").lstrip("/")


def resolved(location: str, folders: dict[str, str] | None = None) -> str:
    """One name for all the ways of reaching a place. `folders` keeps what is found out about those above it."""
    if is_remote(location):
        return shown(location)
    if folders is None or os.name != "posix" or os.path.islink(location):
        return os.path.realpath(location)
    folder, name = os.path.split(location)
    if folder not in folders:
        folders[folder] = os.path.realpath(folder)
    return child(folders[folder], name) if name else folders[folder]


def contains(folder: str, location: str) -> bool:
    """Whether `location` is `folder` or lies in it. Both are already resolved."""
    separator = "/" if is_remote(folder) else os.sep
    return (location + separator).startswith(folder.rstrip(separator) + separator)


def _store(location: str, copies: bool = False) -> tuple[Any, str]:
    path = path_of(location)
    bucket = with_path(location, path.partition("/")[0])
    return _connections.connect(bucket, shown(bucket), copies), path


def _ask(location: str, call: Callable[[Any, str], T], copies: bool = False) -> T:
    """`call` gets the store and the path there."""
    with naming(location):
        return _connections.waiting_for(shown(location), lambda: call(*_store(location, copies)))


def kind(location: str) -> str | None:
    """Returns "file", "folder" or None."""
    if not is_remote(location):
        return "folder" if os.path.isdir(location) else "file" if os.path.exists(location) else None
    return _ask(location, _connections.kind)


def size(location: str) -> int:
    return entry(location).size


def entry(location: str) -> Entry:
    if not is_remote(location):
        status = os.stat(location)
        return Entry(status.st_size, status.st_mtime)
    if not (info := _ask(location, lambda store, path: store.get_file_info(path))).is_file:
        raise FileNotFoundError(2, "No such file", shown(location))
    return Entry(info.size, (info.mtime_ns or 0) / 1e9)


def walk(root: str) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Yields each folder that holds files, as a path from `root` with slashes. Links are followed once."""
    yield from _walk_store(root) if is_remote(root) else _walk_disk(root)


def list_files(root: str) -> dict[str, Entry]:
    return {f"{folder}/{name}".lstrip("/"): item for folder, files in walk(root) for name, item in files.items()}


def _walk_store(root: str) -> Iterator[tuple[str, dict[str, Entry]]]:
    import pyarrow.fs

    path = path_of(root)
    selector = pyarrow.fs.FileSelector(path, allow_not_found=True, recursive=True)
    folders: dict[str, dict[str, Entry]] = {}
    for info in _ask(root, lambda store, _: store.get_file_info(selector)):
        if info.is_file:
            folder, _, name = info.path[len(path) + 1 :].rpartition("/")
            folders.setdefault(folder, {})[name] = Entry(info.size, (info.mtime_ns or 0) / 1e9)
    yield from folders.items()


def _walk_disk(root: str) -> Iterator[tuple[str, dict[str, Entry]]]:
    pending, followed = [""], {os.path.realpath(root)}
    while pending:
        folder, files = pending.pop(), {}
        try:
            with os.scandir(join(root, folder)) as scan:
                items = list(scan)
        except (FileNotFoundError, NotADirectoryError):
            continue
        for item in items:
            if not item.is_dir():
                try:
                    status = item.stat()
                except FileNotFoundError:  # a dangling link, or just deleted
                    continue
                files[item.name] = Entry(status.st_size, status.st_mtime)
            elif item.name != "lost+found":
                if item.is_symlink():
                    target = os.path.realpath(item.path)
                    if target in followed or contains(target, os.path.realpath(os.path.dirname(item.path))):
                        continue
                    followed.add(target)
                pending.append(f"{folder}/{item.name}".lstrip("/"))
        if files:
            yield folder, files


def read(location: str, start: int = 0, stop: int | None = None) -> bytes:
    with _meter.timing("reading"):
        if is_remote(location):
            return _ask(location, functools.partial(_connections.read, start=start, stop=stop))
        if stop is not None and 0 <= stop - start <= _LOCAL_READ_AHEAD and hasattr(os, "pread"):
            descriptor = os.open(location, os.O_RDONLY)  # three system calls in all
            try:
                if len(content := os.pread(descriptor, stop - start, start)) == stop - start:
                    return content
            finally:
                os.close(descriptor)
        with open(location, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)


@contextlib.contextmanager
def open_for_reading(location: str) -> Iterator[Any]:
    """Opens a pyarrow file with ranged reads."""
    import pyarrow as pa

    file = _ask(location, _connections.open_file) if is_remote(location) else pa.OSFile(os.fsencode(location))
    with naming(location), file:
        yield file


def is_store_error(error: BaseException) -> bool:
    return "AWS Error" in str(error) or "google::cloud" in str(error)


def is_access_error(error: BaseException) -> bool:
    """Whether a file could not be reached, as opposed to parsed. pyarrow raises the same classes for both."""
    return bool(getattr(error, "errno", None)) or is_store_error(error)


def create(location: str) -> BinaryIO:
    if is_remote(location):
        stream: BinaryIO = _ask(location, lambda store, path: store.open_output_stream(path, compression=None))
        return stream
    os.makedirs(os.path.dirname(location), exist_ok=True)
    return open(location, "wb")


def close_durably(location: str, file: BinaryIO) -> None:
    """Once this returns, a power cut leaves the file whole."""
    with file:
        if not is_remote(location):
            file.flush()
            os.fsync(file.fileno())


def sync_folder(folder: str) -> None:
    """Makes the names in a folder survive a power cut."""
    if not is_remote(folder) and os.name == "posix":
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as on some network file systems
                    raise
            finally:
                os.close(descriptor)


def write(location: str, content: bytes) -> None:
    if is_remote(location):  # in one call, or Ctrl-C between opening and writing would publish an empty file
        _ask(location, functools.partial(_connections.write, content=content))
        return
    with naming(location), create(location) as file:
        file.write(content)


def write_atomically(location: str, content: bytes, scratch: str) -> None:
    """Whenever this stops, the file is as it was, or whole. `scratch` is a folder on the same disk."""
    if is_remote(location) and len(content) <= _LARGEST_WHOLE_UPLOAD:
        write(location, content)
        return
    draft = join(scratch, f"{uuid.uuid4().hex}.draft")
    with naming(location), create(draft) as file:
        file.write(content)
        close_durably(draft, file)
    move(draft, location)
    sync_folder(parent(location))


def sha256(location: str, size: int) -> str:
    digest = hashlib.sha256()
    for start in range(0, size, _REMOTE_READ_AHEAD):
        digest.update(read(location, start, min(size, start + _REMOTE_READ_AHEAD)))
    return digest.hexdigest()


@contextlib.contextmanager
def naming(location: str) -> Iterator[None]:
    """An error from a store or in writing, such as a full disk, does not say by itself which file it is about."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or not is_access_error(error):
            raise
        known = error if isinstance(error, OSError) else OSError(error)  # pyarrow has other classes for some
        number, cause = known.errno or errno.EIO, known.strerror or str(known)
        raise OSError(number, cause, known.filename or shown(location)) from None


def move(source: str, target: str, size: int = 0) -> None:
    if not is_remote(source):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)
        return
    if size < _LARGEST_SERVER_COPY:
        _ask(source, lambda store, path: store.copy_file(path, path_of(target)), copies=True)
    else:
        with open_for_reading(source) as old, create(target) as new:
            shutil.copyfileobj(old, new, _REMOTE_READ_AHEAD)
    delete(source)


def delete(location: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if is_remote(location):
            _ask(location, lambda store, path: store.delete_file(path))
        else:
            os.remove(location)


def delete_tree(location: str) -> None:
    if not is_remote(location):
        shutil.rmtree(location, ignore_errors=True)
    elif kind(location):
        with contextlib.suppress(FileNotFoundError):
            _ask(location, lambda store, path: store.delete_dir(path))


def delete_if_empty(folder: str) -> None:
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    elif not list_files(folder):
        delete_tree(folder)


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    work = list(items)
    if threads < 2 or len(work) < 2:
        return [function(item) for item in work]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, work))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> Iterator[R]:
    """As `map`, with the next few results under way."""
    pool = ThreadPoolExecutor(threads)
    try:
        futures = (pool.submit(function, item) for item in items)
        pending = deque(itertools.islice(futures, 2 * threads))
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
        self._ahead = _REMOTE_READ_AHEAD if is_remote(location) else _LOCAL_READ_AHEAD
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
