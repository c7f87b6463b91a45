"""The files of a part while they are written. Each is counted, hashed and synced."""

import contextlib
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from beam_envlog._system import _files, _meter


class StoredFile(NamedTuple):
    location: str
    size: int
    sha256: str


class Output(io.RawIOBase):
    """A new file, written from start to end. Without a location it only counts."""

    def __init__(self, location: str | None) -> None:
        self._location, self._file = location or "", _files.create(location) if location else None
        self._digest, self.size = hashlib.sha256(), 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, content: Any) -> int:
        if self._file:
            with _meter.timing("writing"), _files.naming(self._location):
                self._digest.update(content)
                self._file.write(content)
        self.size += len(content)
        return len(content)

    def finish(self) -> StoredFile:
        if file := self._file:
            self._file = None
            with _meter.timing("writing"), _files.naming(self._location):
                _files.close_durably(self._location, file)
        return StoredFile(self._location, self.size, self._digest.hexdigest())


class Outputs:
    """Files by a key of the writer's choice. Without `new_location` they are only counted."""

    def __init__(self, new_location: Callable[[], str] | None) -> None:
        self._new_location = new_location
        self._files: dict[str, Output | StoredFile] = {}

    def sibling(self) -> "Outputs":
        """Another set of files in the same place."""
        return Outputs(self._new_location)

    def stream(self, key: str) -> Output:
        output = self._files[key] = Output(self._new_location and self._new_location())
        return output

    def put(self, key: str, content: bytes) -> None:
        output = self.stream(key)
        output.write(content)
        self._files[key] = output.finish()

    @contextlib.contextmanager
    def seekable(self, key: str) -> Iterator[str]:
        """A path on this machine, for a library that wants to open the file itself."""
        location = self._new_location and self._new_location()
        if location and _files.store_of(location).opens_by_path:
            os.makedirs(os.path.dirname(location), exist_ok=True)
            with _files.naming(location):
                yield location
                with _meter.timing("writing"), open(location, "r+b") as file:
                    digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
                    _files.close_durably(location, file)
            self._files[key] = StoredFile(location, size, digest)
            return
        with tempfile.TemporaryDirectory() as folder:
            yield os.path.join(folder, "draft")
            with open(os.path.join(folder, "draft"), "rb") as draft:
                output = Output(location or None)
                shutil.copyfileobj(draft, output, 1 << 20)
                self._files[key] = output.finish()

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files.values())

    def finish(self) -> dict[str, StoredFile]:
        return {key: file.finish() if isinstance(file, Output) else file for key, file in self._files.items()}
