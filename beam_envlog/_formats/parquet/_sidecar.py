"""Ids, endings and metadata for formats that have no place for them: a Parquet table of episodes beside each part."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from beam_envlog._formats import _manifest
from beam_envlog._formats._output import Outputs, StoredFile
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._writer import PartWriter
from beam_envlog._formats.parquet._reading import PartReader
from beam_envlog._formats.parquet._tables import EPISODES
from beam_envlog._formats.parquet._writing import ParquetWriter
from beam_envlog._model import _types
from beam_envlog._model._facts import Facts
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog.errors import DamageError

TABLE = EPISODES


def open_writer(outputs: Outputs, schema: Schema) -> PartWriter:
    return ParquetWriter().open(outputs, [TABLE], schema, None)


def signature(schema: Schema) -> Hashable:
    return ParquetWriter().signature(TABLE, schema, None)


class Sidecar(NamedTuple):
    file: StoredFile
    metadata: _types.Type
    split: str
    episodes: int
    plan_id: str
    unpack: Callable[[], bytes] | None

    def _reader(self) -> PartReader:
        schema = Schema(_types.NONE, self.metadata, Legend())
        return PartReader(self.file.location, self.file, schema, ReadOptions(), self.plan_id, True, self.unpack)

    def ids(self, start: int, count: int) -> list[str]:
        return self._reader().ids(start, start + count)

    def facts(self, start: int, stop: int) -> Facts:
        try:
            return self._reader().facts(start, stop)
        except FileNotFoundError:
            raise DamageError(f"{_files.shown(self.file.location)}: missing. Restore it from a copy") from None


def listed(
    folder: str, manifest: Mapping[str, Any], plan_id: str, unpack: Callable[[str], bytes] | None = None
) -> list[Sidecar]:
    """For a dataset in an archive, `unpack` gives the file at a path."""
    metadata = _manifest.schema_of(manifest).metadata
    return [
        Sidecar(
            stored_file(folder, file),
            metadata,
            file["split"],
            file["episodes"],
            plan_id,
            functools.partial(unpack, file["path"]) if unpack else None,
        )
        for file in manifest["files"]
        if file.get("table") == TABLE
    ]


def stored_file(folder: str, entry: Mapping[str, Any]) -> StoredFile:
    return StoredFile(_files.join(folder, entry["path"]), entry["size"], entry["sha256"])
