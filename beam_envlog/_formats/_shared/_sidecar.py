"""Ids, endings and metadata for formats that have no place for them: a Parquet table of episodes beside each part."""

import itertools
import uuid
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats import _manifest, _registry
from beam_envlog._formats._output import Outputs, StoredFile
from beam_envlog._formats._range import EpisodeRange, Span
from beam_envlog._formats._reader import Found, Planning
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._writer import Part, PartWriter, Writer
from beam_envlog._formats.parquet._reading import PartReader
from beam_envlog._formats.parquet._tables import EPISODES
from beam_envlog._formats.parquet._writing import ParquetWriter
from beam_envlog._model import _types
from beam_envlog._model._block import Block
from beam_envlog._model._facts import Facts
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files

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

    def facts(self, start: int, stop: int) -> Facts:
        schema = Schema(_types.NONE, self.metadata, Legend())
        return PartReader(self.file.location, self.file, schema, ReadOptions(), self.plan_id, True).facts(start, stop)


def listed(folder: str, manifest: Mapping[str, Any], plan_id: str) -> list[Sidecar]:
    metadata = _manifest.schema_of(manifest).metadata
    return [
        Sidecar(stored_file(folder, file), metadata, file["split"], file["episodes"], plan_id)
        for file in manifest["files"]
        if file.get("table") == TABLE
    ]


def stored_file(folder: str, entry: Mapping[str, Any]) -> StoredFile:
    return StoredFile(_files.join(folder, entry["path"]), entry["size"], entry["sha256"])


def read_back(writer: Writer, folder: str, part: Part) -> Callable[[int, int], list[Block]]:
    """For `Writer.read_part`: reads a part of the published dataset, and prepares it again as the writer does."""
    planning, manifest = Planning(uuid.uuid4().hex), _manifest.read_checked_manifest(folder)
    source = _registry.reader(_registry.outputs()[writer.name]).plan(Found(folder, manifest=manifest), planning)
    firsts = itertools.accumulate((segment.num_episodes for segment in source.segments), initial=0)
    spans = (Span(segment, first, 0, segment.num_episodes) for segment, first in zip(source.segments, firsts))
    episodes, first = EpisodeRange(tuple(spans), source.legend), part.place.first_episode
    indices = listed(folder, manifest, planning.id)[part.place.serial].facts(0, part.episodes)["index"]

    def read(start: int, stop: int) -> list[Block]:
        items = episodes.part(first + start, first + stop).read(ReadOptions())
        blocks = [
            item.replace(index=np.asarray(indices[item.fact("index") - first]))
            for item in items
            if isinstance(item, Block)
        ]
        for step in writer.steps():
            blocks = [result for block in blocks for result in step.apply(block)]
        return blocks

    return read
