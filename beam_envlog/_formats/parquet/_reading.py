"""Reads the Parquet datasets that this package writes."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats import _segment
from beam_envlog._formats._format import DATA, StoredFile, Types
from beam_envlog._formats._segment import BLOCK_BYTES, Damaged, ReadOptions
from beam_envlog._formats.parquet import _arrow, _tables
from beam_envlog._formats.parquet._tables import EPISODE_FIELDS, EPISODES
from beam_envlog._model import _batch, _columns, _tree, _types
from beam_envlog._model._batch import Batch
from beam_envlog._model._columns import Array
from beam_envlog._model._content import Block, Decoded, filler_rows
from beam_envlog._model._episode import Episode, Provenance, view
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files, _meter
from beam_envlog.errors import DamageError


class _RowsError(DamageError):
    """Rows `start` to `stop` of the table of steps cannot be read."""

    start = stop = 0


@contextlib.contextmanager
def _opened(location: str, footer: Any = None) -> Iterator[Any]:
    try:
        with _files.open_for_reading(location) as source:
            remote = _files.is_remote(location)
            yield pq.ParquetFile(source, metadata=footer, page_checksum_verification=True, pre_buffer=remote)
    except (OSError, pa.ArrowException, KeyError, ValueError) as error:
        if _files.is_access_error(error):  # which --skip-damaged must not pass over
            raise
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise DamageError(f"{_files.shown(location)}: the file is damaged: {cause}") from None


class PartReader:
    """Reads one file of steps with its file of episodes. With a `cache_key`, what it decodes is shared."""

    def __init__(self, data: str, episodes: StoredFile, types: Types, options: ReadOptions, cache_key: object) -> None:
        self._data, self._episodes, self._types, self._cache_key = data, episodes, types, cache_key
        self._columns = [column for column in _tables.step_columns(types) if options.enters(column.path)]
        self._type = _types.map_types(lambda path, leaf: leaf if options.enters(path) else _types.NONE, types.steps)
        self._last_group: tuple[int, Tree] = (-1, None)

    def _cached(self, name: object, load: Any) -> Any:
        key = self._cache_key, self._data, name
        if self._cache_key is None or (value := _cache.chunks.get(key)) is None:
            value, size = load()
            if self._cache_key is not None:
                _cache.chunks.put(key, value, size)
        return value

    @functools.cached_property
    def table(self) -> Any:
        def load() -> tuple[Any, int]:
            content = _files.read(self._episodes.location)
            if hashlib.sha256(content).hexdigest() != self._episodes.sha256:
                raise DamageError(f"{_files.shown(self._episodes.location)}: the file fails its checksum")
            table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).combine_chunks()
            lengths = _arrow.to_numpy(table["num_steps"].chunk(0))
            return (table, np.concatenate([[0], np.cumsum(lengths)])), table.nbytes

        return self._cached("episodes", load)

    @property
    def bounds(self) -> Array:
        return np.asarray(self.table[1])

    @functools.cached_property
    def _footer(self) -> Any:
        def load() -> tuple[Any, int]:
            with _opened(self._data) as file:
                footer = file.metadata
                ends = np.cumsum([0, *(footer.row_group(number).num_rows for number in range(footer.num_row_groups))])
                if ends[-1] != self.bounds[-1]:
                    raise ValueError(f"it has {ends[-1]} rows, and its episodes have {self.bounds[-1]}")
            return (footer, ends), footer.serialized_size

        return self._cached("footer", load)

    def about(self, start: int, stop: int) -> dict[str, Array]:
        rows = self.table[0].slice(start, stop - start)
        about = {name: _arrow.to_numpy(rows[field.name].chunk(0)) for name, field in EPISODE_FIELDS.items()}
        names = {column.path: column.field.name for column in _tables.metadata_columns(self._types)}
        metadata = _types.build_tree(
            self._types.metadata, lambda path, leaf: _arrow.from_arrow(rows[names[path]], leaf)
        )
        return about | {"metadata": _batch.metadata_values(metadata, stop - start)}

    def batch(self, start: int, stop: int, with_steps: bool = True, about: dict[str, Array] | None = None) -> Batch:
        about = dict(about or self.about(start, stop))
        lengths = about.pop("num_steps")
        columns = self._rows(int(self.bounds[start]), int(self.bounds[stop])) if with_steps else None
        aligned = columns is not None and self._types.rows == "rlds"
        about["padded"] = filler_rows(columns, np.cumsum(lengths) - 1) if aligned else np.zeros(len(lengths), bool)
        return Batch(columns, self._type if with_steps else _types.NONE, self._types.rows, lengths, about)

    def _rows(self, start: int, stop: int) -> Tree:
        ends, parts = self._footer[1], []
        for number in range(int(ends.searchsorted(start, "right")) - 1, int(ends.searchsorted(stop))):
            rows = slice(max(start - ends[number], 0), stop - ends[number])
            parts.append(_tree.map_leaves(lambda column, rows=rows: column[rows], self._row_group(number)))  # type: ignore[misc]
        return parts[0] if len(parts) == 1 else _columns.concatenate(parts)

    def _row_group(self, number: int) -> Tree:
        def load() -> tuple[Tree, int]:
            footer, ends = self._footer
            try:
                with _opened(self._data, footer) as file:
                    # By position: pyarrow takes a dot in a name for a path into a struct.
                    wanted = {column.field.name for column in self._columns}
                    owners = [
                        field.name for field in file.schema_arrow for _ in range(1 + pa.types.is_struct(field.type))
                    ]
                    places = [place for place, name in enumerate(owners) if name in wanted]
                    table = file.reader.read_row_group(number, column_indices=places, use_threads=False)
                    arrays = {c.path: _arrow.from_arrow(table[c.field.name], c.leaf) for c in self._columns}
            except DamageError as error:
                failure = _RowsError(f"{error}, in row group {number}")
                failure.start, failure.stop = ends[number : number + 2]
                raise failure from None
            return _types.build_tree(self._type, lambda path, _: arrays[path]), table.nbytes

        last, tree = self._last_group
        if last != number:
            tree = self._cached((number, self._type), load)
            self._last_group = number, tree
        return tree


@dataclass(frozen=True, slots=True, eq=False)
class ParquetPart:
    location: str
    episodes: StoredFile
    split: str
    types: Types
    plan_id: str
    num_episodes: int
    num_steps: int
    stored_bytes: int
    decoded_bytes: int

    @property
    def largest_episode_bytes(self) -> int:
        return self.decoded_bytes // max(self.num_episodes, 1)

    def episode_bytes(self) -> Array:
        try:
            bounds = PartReader(self.location, self.episodes, self.types, ReadOptions(), self.plan_id).bounds
        except DamageError:  # reading will say so, or skip it
            return np.full(self.num_episodes, self.largest_episode_bytes)
        return np.diff(bounds) * (self.decoded_bytes / self.num_steps)

    def read(
        self, start: int, stop: int, first_index: int, options: ReadOptions, run: object
    ) -> Iterator[Episode | Damaged]:
        reader = PartReader(self.location, self.episodes, self.types, options, self.plan_id if run is None else None)

        def decode(low: int, high: int, about: dict[str, Array]) -> Decoded:
            try:
                with _meter.timing("decoding"):
                    return reader.batch(low, high, about=about).decoded()
            except _RowsError as error:
                first, last = reader.bounds.searchsorted([error.start, error.stop - 1], "right") - 1
                raise _segment.damage(error, first_index + first, first_index + last) from None
            except DamageError as error:
                raise _segment.damage(error, first_index, first_index + self.num_episodes - 1) from None

        def group(low: int, high: int) -> Iterator[Episode]:
            try:
                about = reader.about(low, high)
            except DamageError as error:
                raise _segment.damage(error, first_index, first_index + self.num_episodes - 1) from None
            block = Block(functools.partial(decode, low, high, about), run)
            rows = zip(about["id"], about["metadata"], about["num_steps"].tolist(), about["source"])
            for slot, (name, metadata, length, source) in enumerate(rows):
                provenance = Provenance(source, self.split, self.types.rows)
                yield view(first_index + low + slot, name, metadata, length, provenance, block, slot)

        def id_of(number: int) -> str:
            with contextlib.suppress(DamageError):
                return str(reader.about(number, number + 1)["id"][0])
            return f"{_files.basename(self.location)}/{number}"

        sizes = self.episode_bytes()[start:stop] if stop - start > 1 else [0]
        groups = _segment.group_by_size(sizes, BLOCK_BYTES, start)
        return _segment.cut_long(
            _segment.read_groups(group, groups, first_index, options, id_of), options.max_episode_steps
        )


def plan_parquet(folder: str, manifest: Mapping[str, Any], plan_id: str) -> list[ParquetPart]:
    types = Types.from_manifest(manifest)
    data, episodes = ([file for file in manifest["files"] if file.get("table") == name] for name in (DATA, EPISODES))
    return [
        ParquetPart(
            _files.join(folder, steps["path"]),
            StoredFile(_files.join(folder, facts["path"]), facts["size"], facts["sha256"]),
            steps["split"],
            types,
            plan_id,
            int(steps["episodes"]),
            int(steps["steps"]),
            steps["size"] + facts["size"],
            int(steps["decoded_bytes"]),
        )
        for steps, facts in zip(data, episodes, strict=True)
    ]
