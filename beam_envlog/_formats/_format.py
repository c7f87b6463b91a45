"""What the sink asks of an output format."""

import hashlib
import io
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from beam_envlog._model import _types
from beam_envlog._model._batch import Batch
from beam_envlog._model._types import Type
from beam_envlog._system import _files, _meter
from beam_envlog.errors import UsageError

DATA = "data"


class Types(NamedTuple):
    steps: Type
    metadata: Type
    rows: str  # as `Provenance.rows`

    def union(self, other: "Types") -> "Types":
        if self.rows != other.rows:
            raise UsageError(f"Rows of two kinds, {self.rows} and {other.rows}, cannot share a dataset. Write two.")
        return Types(_types.union(self.steps, other.steps), _types.union(self.metadata, other.metadata), self.rows)

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> "Types":
        structure = manifest["structure"]
        return cls(_types.from_json(structure["steps"]), _types.from_json(structure["metadata"]), manifest["rows"])


class StoredFile(NamedTuple):
    location: str
    size: int
    sha256: str


class Output(io.RawIOBase):
    """A new file that counts and hashes what goes into it. Without a location it only counts."""

    def __init__(self, location: str | None) -> None:
        self._location, self._file = location or "", location and _files.create(location)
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
        if self._file:
            with _meter.timing("writing"), _files.naming(self._location):
                self._file.close()
        return StoredFile(self._location, self.size, self._digest.hexdigest())


class Writer(Protocol):
    def write(self, batches: Sequence[Batch], types: Types) -> None:
        """Appends episodes whose steps have been brought to `types`, which has the signatures of the first ones."""

    def close(self) -> None:
        """Writes what is left. The outputs stay open."""


class Format(Protocol):
    """A part is one file for each of the format's tables."""

    @property
    def name(self) -> str: ...
    @property
    def tables(self) -> tuple[str, ...]: ...
    def signature(self, table: str, types: Types) -> Hashable:
        """Equal for types that give the same file."""

    def writer(self, outputs: Mapping[str, Output], types: Types) -> Writer: ...
    def part_reader(
        self, files: Mapping[str, StoredFile], types: Types, count: int, with_steps: bool
    ) -> Callable[[int, int], list[Batch]]:
        """Returns a function that reads back a range of a staged part's `count` episodes."""

    def file_name(self, table: str, split: str, number: int, count: int) -> str: ...
    def claims(self, path: str) -> bool:
        """Whether readers would take a file at this path for a piece of the dataset."""

    def describe(self, types: Types, manifest: dict[str, Any]) -> dict[str, bytes]:
        """Adds the format's own entries and warnings to the manifest, and returns the small files that go with it."""
