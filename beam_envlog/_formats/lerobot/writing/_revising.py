"""Writes the tables of a published part again, and keeps its videos and what is known of their colours."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._output import Outputs, StoredFile
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats._writer import Part, Place
from beam_envlog._formats.lerobot import _features, _layouts, _statistics
from beam_envlog._formats.lerobot._depth import TIFF_STARTS, StoredTiff
from beam_envlog._formats.lerobot._features import Feature
from beam_envlog._formats.lerobot._layouts import LAYOUTS
from beam_envlog._formats.lerobot._statistics import MEASURES, Pooled, Statistics
from beam_envlog._formats.lerobot.reading import _rows
from beam_envlog._formats.lerobot.reading._meta import about
from beam_envlog._formats.lerobot.writing import _joining
from beam_envlog._formats.lerobot.writing._parts import COLOURS, GROUP_EPISODES, LINES, TOTALS, LeRobotPart
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._model import _columns, _types
from beam_envlog._model._block import Block, group_by_size, spans
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files, _stamps
from beam_envlog._system._stamps import Stamp
from beam_envlog._video import _clips, _encoding
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import _MalformedError

_WINDOW_BYTES = 32 << 20
_FAILS_CHECKSUM = "it fails its checksum"


class Cut(NamedTuple):
    """A video, and the runs of its packets that stay."""

    video: StoredFile
    firsts: Array
    lengths: Array


class PartRevision(NamedTuple):
    """The first five fields say how the part was published. `lengths` and `stays` have a value for each episode."""

    folder: str
    schema: Schema
    version: str
    fps: float
    part: Part
    place: Place
    lengths: Array
    stays: Array
    kept: dict[str, StoredFile]
    cuts: dict[str, Cut]
    video_places: dict[str, Array]

    def read(self) -> Iterator[Block]:
        part, schema, paths = self.part, self.schema, dict(_types.leaf_types(self.schema.steps))
        stored = {own.path: own for own in _features.features_of(schema) if own.path in paths and own.dtype != VIDEO}
        type_ = _types.map_types(lambda path, leaf: leaf if path in stored else _types.NONE, schema.steps)
        file = part.files[_sidecar.TABLE]
        sidecar = _sidecar.Sidecar(file, schema.metadata, part.place.split, part.episodes, file.sha256, None)
        for start, stop, rows in rows_of(part, self.version, self.lengths, [own.key for own in stored.values()]):
            if len(slots := np.flatnonzero(self.stays[start:stop])):
                columns = {path: _column(rows[feature.key], feature) for path, feature in stored.items()}
                tree = _types.build_tree(type_, lambda path, _: columns[path])  # noqa: B023
                yield Block(sidecar.facts(start, stop), _columns.as_columns(tree), schema.legend).take(slots)

    def open(self, outputs: Outputs, schema: Schema) -> "_RevisedPart":
        return _RevisedPart(outputs, schema, self)

    def own_file(self, name: str) -> StoredFile:
        return self.part.files[_layouts.own_file(self.part.place.serial, name)]


def rows_of(part: Part, version: str, lengths: Array, keys: Sequence[str]) -> Iterator[tuple[int, int, Any]]:
    """Runs of a published part's episodes, each with these columns of their rows."""
    sizes = np.maximum(lengths * (part.decoded_bytes / part.steps), _WINDOW_BYTES / GROUP_EPISODES)
    if version == "2.1":
        paths = map(LAYOUTS[version].data_path, range(first := part.place.first_episode, first + part.episodes))
        files = [part.files[path] for path in paths]
        is_slow = _files.store_of(files[0].location).requests_are_slow
        contents = (_files.ahead if is_slow else map)(_checked_content, files)
        for start, stop in group_by_size(sizes, _WINDOW_BYTES):
            tables = (_table(content, keys) for content in itertools.islice(contents, stop - start))
            yield start, stop, pa.concat_tables(tables)
        return
    file, bounds = part.files[LAYOUTS[version].data_path(part.place.serial)], [0, *np.cumsum(lengths).tolist()]
    for start, stop in group_by_size(sizes, _WINDOW_BYTES):
        with about(file.location):
            rows, _ = _rows.read(_stamp(file), keys, bounds[start], bounds[stop], may_return=False)
        yield start, stop, rows


def _stamp(file: StoredFile) -> Stamp:
    return Stamp(file.location, file.size, 0, file.sha256)


def _checked_content(file: StoredFile) -> bytes:
    """What is written again gets a new checksum, which must not vouch for damage."""
    with about(file.location):
        if hashlib.sha256(content := _files.read(file.location)).hexdigest() != file.sha256:
            raise _MalformedError(_FAILS_CHECKSUM)
    return content


def _table(content: bytes, keys: Sequence[str]) -> Any:
    reader = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).reader
    return reader.read_all([n for n, path in enumerate(reader.column_paths) if path[0] in keys], use_threads=False)


def _column(chunks: Any, feature: Feature) -> Array:
    if feature.is_language:
        return _rows.messages(chunks)
    column = _arrow.from_arrow(chunks, feature.leaf)
    if feature.dtype == "image" and column[0].data.startswith(TIFF_STARTS):
        return _columns.object_array([StoredTiff(own.data, own.shape, own.dtype) for own in column])
    return column


class _RevisedPart(LeRobotPart):
    def __init__(self, outputs: Outputs, schema: Schema, revision: PartRevision) -> None:
        super().__init__(outputs, schema, revision.place, revision.version, revision.fps)
        self._revision, self._is_whole = revision, bool(revision.stays.all())
        self._scores = {}  # Those of published episodes are taken from the dataset's files.
        # Nothing is kept of the single episodes of image files, so their totals need them all once one is gone.
        kinds = (VIDEO, "image") if self._is_whole else (VIDEO,)
        self._pictures = [feature.key for feature in self._features if feature.dtype in kinds]

    @functools.cached_property
    def _listed(self) -> dict[str, Statistics]:
        """The published statistics of the pictures, for the episodes that stay."""
        revision, first = self._revision, self._revision.part.place.first_episode
        if self._version == "2.1":
            lines = itertools.compress(_checked_content(revision.own_file(LINES)).splitlines()[1::2], revision.stays)
            every = [{key: own["stats"][key] for key in self._pictures} for own in map(json.loads, lines)]
            return {
                key: {name: np.array([own[key][name] for own in every]) for name in every[0][key]}
                for key in self._pictures
            }
        names = {f"stats/{key}/{name}": (key, name) for key in self._pictures for name in (*MEASURES, "count")}
        episodes = range(first, first + revision.part.episodes)
        table = pa.concat_tables(_joining.published_rows(revision.folder, episodes, names.__contains__))
        found: dict[str, Statistics] = {key: {} for key in self._pictures}
        for column, (key, name) in names.items():
            found[key][name] = _rows.values(table[column])[revision.stays]
        return found

    def _slots(self, block: Block) -> slice:
        return slice(first := self._episode - self._place.first_episode, first + len(block))

    def _measure(self, feature: Feature, column: Array, block: Block) -> Statistics:
        if feature.key not in self._pictures:
            return super()._measure(feature, column, block)
        return {name: values[self._slots(block)] for name, values in self._listed[feature.key].items()}

    def _add_videos(self, columns: Mapping[str, Array], block: Block) -> tuple[dict[str, Array], dict[str, Any]]:
        return {key: places[self._slots(block)] for key, places in self._revision.video_places.items()}, {}

    def _write_rows(self, path: str, rows: Any) -> None:
        if path not in self._revision.kept:
            super()._write_rows(path, rows)

    def close(self) -> Any:
        for path, cut in self._revision.cuts.items():
            self._cut(path, cut)
        if self._is_whole:
            self._add_published(self._totals)
        elif self._cameras:
            self._count_colours()
        super().close()
        return self._revision.part.summary

    def _add_published(self, totals: _statistics.Totals) -> None:
        content = _checked_content(self._revision.own_file(TOTALS))
        totals.add_bytes(content, (feature.key for feature in self._features), only=self._pictures)

    def _cut(self, path: str, cut: Cut) -> None:
        kept = np.zeros(cut.firsts[-1] + cut.lengths[-1], bool)
        kept[spans(cut.firsts, cut.lengths)] = True
        with about(cut.video.location):
            if _files.sha256(cut.video.location, cut.video.size) != cut.video.sha256:
                raise _MalformedError(_FAILS_CHECKSUM)
        with (
            self._outputs.seekable(path) as draft,
            open(draft, "wb") as target,
            _stamps.open_file(_stamp(cut.video)) as source,
            _clips.open_video(source) as stream,
        ):
            _clips.copy_frames(stream, target, _encoding.rate_of(self._fps), kept)

    def _count_colours(self) -> None:
        """Copies the table of colours without the removed episodes, and adds up what is left."""
        file = pq.ParquetFile(pa.BufferReader(_checked_content(self._revision.own_file(COLOURS))))
        read = written = 0
        for batch in file.iter_batches(GROUP_EPISODES, use_threads=False):
            stays, read = self._revision.stays[read : read + len(batch)], read + len(batch)
            if len(rows := pa.Table.from_batches([batch]).filter(_arrow.primitives(stays, pa.bool_()))):
                self._table(_layouts.own_file(self._place.serial, COLOURS)).add(rows)
            for key in self._cameras:
                for slot, content in enumerate(rows[key].to_pylist(), written):
                    self._add_episode(key, slot, content)
            written += len(rows)

    def _add_episode(self, key: str, slot: int, content: bytes) -> None:
        listed = self._listed[key]
        frames = int(listed["count"][slot, 0])
        if (colours := _statistics.stored_colours(content)) is not None:
            self._totals.add_colours(key, colours, frames)
            return
        if (measures := _statistics.stored_measures(content)) is None:
            # Earlier releases kept no stated measures. Those of the whole part stand in for any that v2.1 lacks.
            pooled = zip(MEASURES, self._published_totals.stated(key).measures)
            measures = np.array([listed[name][slot].ravel() if name in listed else own for name, own in pooled])
        self._totals.add_stated(key, Pooled(measures, frames))

    @functools.cached_property
    def _published_totals(self) -> _statistics.Totals:
        self._add_published(totals := _statistics.Totals())
        return totals
