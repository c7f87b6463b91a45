"""Reads episodes from the arrays of a replay buffer, in which they follow each other."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import (
    HasCameraFiles,
    KeepsState,
    KnowsSizes,
    Lister,
    Listing,
    Locator,
    OpenFiles,
    RandomAccess,
)
from beam_envlog._formats._segment import ReadOptions, episode_memory_limit, too_long
from beam_envlog._formats._shared import _transitions
from beam_envlog._formats.parquet._sidecar import Sidecar
from beam_envlog._formats.zarr._store import Chunks, Group
from beam_envlog._formats.zarr._videos import Camera, Videos
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._types import Leaf
from beam_envlog._system import _cache, _files
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import _MalformedError

_SLOW_CHUNK_BYTES = 16 << 20
_ROW_BYTES = 16  # The flags and totals take about this much for each row.


class StoredArray(NamedTuple):
    key: str  # This is its array's path in the group.
    path: _tree.Path
    described: dict[str, Any]
    chunks: Chunks
    row_bytes: int
    chunk_rows: int
    tells_ending: bool  # Its last row in an episode says whether that terminated.

    def open(self, group: Group) -> Any:
        return group.array(self.key, self.described, self.chunks)


def read_rows(group: Group, field: StoredArray, array: Any, rows: slice) -> Array:
    with group.naming_damage(field.key):
        if array.shape[0] < rows.stop:
            raise _MalformedError(f"it has only {array.shape[0]:,} rows, and episode_ends goes on to {rows.stop:,}")
        return as_column(array[rows])


def as_column(values: Any) -> Array:
    return np.asarray(values if values.dtype.kind in "biuf" else values.astype(object))


def row_bytes(array: Any) -> int:
    return int(math.prod(array.shape[1:]) * max(array.dtype.itemsize, 1))


@dataclass(frozen=True)
class _RowLocator(Locator):
    group: Group
    field: StoredArray
    first_row: int

    @property
    def slowness(self) -> str:  # type: ignore[override]
        is_slow = self.field.chunk_rows > 1 and self.field.chunk_rows * self.field.row_bytes > _SLOW_CHUNK_BYTES
        return f"its frames are stored {self.field.chunk_rows:,} to a chunk" if is_slow else ""

    def neighbours(self, rows: Sequence[int]) -> Iterable[int]:
        size = self.field.chunk_rows
        starts = {row - (self.first_row + row) % size for row in rows}
        return (row for start in starts for row in range(start, start + size))

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        group, field = self.group, self.field
        array = files.get((group, field.key), functools.partial(field.open, group))
        with group.naming_damage(field.key):
            return list(_columns.as_columns(as_column(array.oindex[self.first_row + np.array(rows)])))


@dataclass(frozen=True, eq=False, kw_only=True)
class BufferEpisodes(KnowsSizes, KeepsState, HasCameraFiles, RandomAccess):
    group: Group
    name: str  # Ids start with this.
    fields: Sequence[StoredArray]
    bounds: Array  # These are among the rows of the arrays.
    first_number: int
    metadata: Mapping[str, Array]  # Each has a value for each episode.
    sidecar: Sidecar | None
    videos: Videos | None

    def _cameras(self, options: ReadOptions) -> dict[str, Camera]:
        cameras = self.videos.cameras if self.videos else {}
        return {name: camera for name, camera in cameras.items() if options.enters((name,))}

    def declared_cameras(self) -> dict[_tree.Path, Leaf]:
        return {
            (name,): Leaf("image", camera.shape, frozenset(["uint8"]), encoding=VIDEO)
            for name, camera in self._cameras(ReadOptions()).items()
        }

    def losses(self) -> Iterable[str]:
        return self.videos.losses() if self.videos else ()

    @property
    def largest_episode_bytes(self) -> int:
        """Videos count as they are stored, since only those who need the pixels decode them."""
        lengths, filmed = self.known_lengths(), self.videos.files.values() if self.videos else ()
        row_bytes = sum(own.row_bytes for own in self.fields) + sum(own.size for own in filmed) / max(lengths.sum(), 1)
        return int(lengths.max() * max(1, row_bytes))

    def episode_bytes(self) -> Array:
        return self.sizes_as_read(ReadOptions())

    def sizes_as_read(self, options: ReadOptions) -> Array:
        arrays = sum(own.row_bytes for own in self.fields if options.enters(own.path))
        return self.known_lengths() * max(1, arrays + sum(own.row_bytes for own in self._cameras(options).values()))

    def known_lengths(self) -> Array:
        return np.diff(self.bounds)

    def episode_id(self, number: int) -> str:
        return f"{self.name}/{self.first_number + number}"

    def stored_ids(self) -> list[str] | None:
        return self.sidecar.ids(self.first_number, self.num_episodes) if self.sidecar else None

    def facts(self, start: int, stop: int) -> Mapping[str, Any]:
        if self.sidecar:
            self._check_rewards(self.sidecar.plan_id, int(self.bounds[start]), int(self.bounds[stop]))
            return self.sidecar.facts(self.first_number + start, self.first_number + stop)
        columns = {name: values[start:stop].tolist() for name, values in self.metadata.items()}
        metadata = [dict(zip(columns, row)) for row in zip(*columns.values())] or None
        return {"num_steps": np.diff(self.bounds[start : stop + 1]), "has_filler": False, "metadata": metadata}

    def _check_rewards(self, plan_id: str, start: int, stop: int) -> None:
        """The side file has their totals, on which a filter may act without reading any row."""
        for field in (field for field in self.fields if field.path[0] == "reward" and start < stop):
            for number in range(start // field.chunk_rows, (stop - 1) // field.chunk_rows + 1):
                name = str(number) + ".0" * (len(field.described["shape"]) - 1)
                key = f"{field.key}/{name}"
                if not _cache.indexes.get(checked := (plan_id, self.location, key)):
                    with self.group.naming_damage(field.key):
                        field.chunks.check(key, name, self.group.read(key))
                    _cache.indexes.put(checked, True, 0)

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        opened = functools.cache(lambda place: self.fields[place].open(self.group))
        wanted = {place: own for place, own in enumerate(self.fields) if own.tells_ending or options.enters(own.path)}
        bytes_of_row = _ROW_BYTES + sum(field.row_bytes for field in wanted.values())

        def decode(start: int, stop: int) -> Block:
            rows, lengths = slice(*self.bounds[[start, stop]].tolist()), np.diff(self.bounds[start : stop + 1])
            if (size := (rows.stop - rows.start) * bytes_of_row) > episode_memory_limit():
                raise too_long(f"{_files.shown(self.location)}: an episode", size, rows.stop - rows.start)
            columns = {own.path: read_rows(self.group, own, opened(place), rows) for place, own in wanted.items()}
            if self.videos:
                columns |= {(name,): self.videos.column(start, stop, name) for name in self._cameras(options)}
            if self.sidecar:
                endings = self.facts(start, stop)["ending"]
            else:
                is_terminated = np.zeros(len(lengths), bool)
                for field in (field for field in wanted.values() if field.tells_ending):
                    is_terminated |= columns[field.path].ravel()[np.cumsum(lengths) - 1] != 0
                endings = _facts.endings_of(is_terminated, np.ones(len(lengths), bool))
            return _transitions.flagged(_tree.nested(columns), lengths, endings, False, self.legend)

        return lambda start, stop: Listing(self.facts(start, stop), decode)

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        wanted = {name: field for field in self.fields if (name := _tree.name_of(field.path)) in names}
        found: list[dict[str, Locator]] = []
        for number in numbers:
            found.append({name: _RowLocator(self.group, own, int(self.bounds[number])) for name, own in wanted.items()})
            for name in names:
                if self.videos and name in self.videos.cameras and (locator := self.videos.locator(number, name)):
                    found[-1][name] = locator
        return found
