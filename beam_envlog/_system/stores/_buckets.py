"""Buckets on S3 and Google Cloud Storage, through pyarrow."""

import contextlib
import errno
import re
import shutil
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from beam_envlog._system.stores import _connections
from beam_envlog._system.stores._store import DeniedByStoreError, FileInfo, MissingInStoreError, StoreError
from beam_envlog._system.stores._uris import UriStore

T = TypeVar("T")
_LARGEST_SERVER_COPY = 5 * 10**9
# A larger file may go in parts, and pyarrow publishes the parts that came before one that fails.
_LARGEST_WHOLE_UPLOAD = 4 << 20
# pyarrow gives a store's own code for an error only in its text. Nothing but `translated` looks at that text.
_FROM_STORE = re.compile("AWS Error|google::cloud")
_DENIED = re.compile("ACCESS_DENIED|ACCESS_KEY|SIGNATURE|Token|PERMISSION_DENIED|UNAUTHENTICATED")
_NO_BUCKET = re.compile("NO_SUCH_BUCKET|bucket does not exist")


class Buckets(UriStore):
    def _ask(self, location: str, call: Callable[[Any, str], T], copies: bool = False) -> T:
        """`call` gets pyarrow's file system and the path in it."""
        path = self.path_of(location)
        bucket = self.with_path(location, path.partition("/")[0])

        def connect_and_call() -> T:
            return call(_connections.connect(bucket, self.shown(bucket), copies), path)

        with self.naming(location):
            return _connections.waiting_for(self.shown(location), connect_and_call)

    def translated(self, error: Exception, name: str) -> OSError | None:
        if not _FROM_STORE.search(text := str(error)):
            return super().translated(error, name)
        number = getattr(error, "errno", None) or errno.EIO
        kind = MissingInStoreError if number == errno.ENOENT else StoreError
        kind = DeniedByStoreError if _DENIED.search(text) else kind
        translated = kind(number, getattr(error, "strerror", None) or text, name)
        if _NO_BUCKET.search(text):
            translated.remedy = "Create the bucket, or check its name."
        return translated

    def kind(self, location: str) -> str | None:
        import pyarrow.fs

        def kind(system: Any, path: str) -> str | None:
            found = {"File": "file", "Directory": "folder"}.get(system.get_file_info(path).type.name)
            if found is None and system.type_name == "gcs":
                # pyarrow also finds nothing when its listing fails. This listing raises in that case.
                return "folder" if system.get_file_info(pyarrow.fs.FileSelector(path, allow_not_found=True)) else None
            return found

        return self._ask(location, kind)

    def entry(self, location: str) -> FileInfo:
        if not (info := self._ask(location, lambda system, path: system.get_file_info(path))).is_file:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.shown(location))
        return _entry_of(info)

    def walk(self, root: str) -> Iterator[tuple[str, dict[str, FileInfo]]]:
        import pyarrow.fs

        path = self.path_of(root)
        selector = pyarrow.fs.FileSelector(path, allow_not_found=True, recursive=True)
        folders: dict[str, dict[str, FileInfo]] = {}
        for info in self._ask(root, lambda system, _: system.get_file_info(selector)):
            if info.is_file:
                folder, _, name = info.path[len(path) + 1 :].rpartition("/")
                folders.setdefault(folder, {})[name] = _entry_of(info)
        yield from folders.items()

    def read(self, location: str, start: int, stop: int | None) -> bytes:
        def read(system: Any, path: str) -> bytes:
            if system.type_name == "gcs" and start == 0:  # Only in this case does pyarrow not first ask for the size.
                with system.open_input_stream(path, compression=None) as stream:
                    return bytes(stream.read(stop))
            with _open_file(system, path) as file:
                count = max(0, (file.size() if stop is None else stop) - start)
                return bytes(file.read_at(count, min(start, file.size())))

        return self._ask(location, read)

    def open_for_reading(self, location: str) -> Any:
        return self._ask(location, _open_file)

    def create(self, location: str) -> BinaryIO:
        stream: BinaryIO = self._ask(location, lambda system, path: system.open_output_stream(path, compression=None))
        return stream

    def write(self, location: str, content: bytes) -> None:
        # It is one call, as Ctrl-C between opening and writing would publish an empty file.
        def write(system: Any, path: str) -> None:
            with system.open_output_stream(path, compression=None) as stream:
                stream.write(content)

        self._ask(location, write)

    def writes_atomically(self, size: int) -> bool:
        return size <= _LARGEST_WHOLE_UPLOAD

    def copy(self, source: str, target: str, size: int) -> None:
        if size < _LARGEST_SERVER_COPY:
            self._ask(source, lambda system, path: system.copy_file(path, self.path_of(target)), copies=True)
        else:
            with self.naming(source), self.open_for_reading(source) as old, self.create(target) as new:
                shutil.copyfileobj(old, new, self.read_ahead_bytes)

    def move(self, source: str, target: str, size: int) -> None:
        self.copy(source, target, size)
        with contextlib.suppress(FileNotFoundError):
            self.delete(source)

    def delete(self, location: str) -> None:
        self._ask(location, lambda system, path: system.delete_file(path))

    def delete_tree(self, location: str) -> None:
        if self.kind(location):
            with contextlib.suppress(FileNotFoundError):
                self._ask(location, lambda system, path: system.delete_dir(path))

    def delete_if_empty(self, folder: str) -> None:
        if not any(self.walk(folder)):
            self.delete_tree(folder)


def _entry_of(info: Any) -> FileInfo:
    return FileInfo(info.size, (info.mtime_ns or 0) / 1e9)


def _open_file(system: Any, path: str) -> Any:
    file = system.open_input_file(path)
    if file.closed:  # That is how pyarrow says that a fetch from Google failed, which would be taken for damage.
        system.open_input_stream(path, compression=None).close()  # This call raises with the cause.
        raise OSError(errno.EAGAIN, "The store did not send the file")
    return file
