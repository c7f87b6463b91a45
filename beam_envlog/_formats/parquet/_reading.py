"""Reads the Parquet datasets that this package writes."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats import _arrow, _manifest, _segment
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import Item, LostSegment, ReadOptions, Segment
from beam_envlog._formats._writer import DATA
from beam_envlog._formats.parquet import _tables
from beam_envlog._formats.parquet._tables import EPISODES
from beam_envlog._model import _block, _columns, _facts, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import Facts
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files
from beam_envlog._system._files import Entry
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError

_PART = re.compile(r"(data|episodes)/[\w-]+/part-\d{5,}-of-\d{5,}\.parquet")
_MOST_FINAL_ROWS = 64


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


def _leaf_count(type_: Any) -> int:
    return int(type_.num_fields) if pa.types.is_struct(type_) else 1


class PartReader:
    """Reads one file of steps with its file of episodes. With a `cache_key`, what it decodes is shared."""

    def __init__(
        self, data: str, episodes: StoredFile, schema: Schema, options: ReadOptions, cache_key: object
    ) -> None:
        self._data, self._episodes, self._schema, self._cache_key = data, episodes, schema, cache_key
        self._columns = [column for column in _tables.columns_of(DATA, schema) if options.enters(column.path)]
        self._type = _types.map_types(lambda path, leaf: leaf if options.enters(path) else _types.NONE, schema.steps)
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

    def facts(self, start: int, stop: int) -> Facts:
        rows = self.table[0].slice(start, stop - start)
        stored = {
            field.name: _arrow.to_numpy(rows[field.name].chunk(0))
            for field in _tables.EPISODE_FIELDS
            if field.name in rows.schema.names
        }
        ids, first_steps = stored.pop("episode_id").tolist(), stored.pop("first_step", None)
        if first_steps is None:
            first_steps = np.array(list(map(_manifest.first_step_in_format_1, ids)))
        if (first_steps != _facts.WHOLE).any():
            ids = list(map(_facts.whole_id, ids, first_steps.tolist()))
        names = {column.path: column.field.name for column in _tables.columns_of(EPISODES, self._schema)}
        metadata = _types.build_tree(
            self._schema.metadata, lambda path, leaf: _arrow.from_arrow(rows[names[path]], leaf)
        )
        return _facts.new_facts(
            stop - start,
            index=stored.pop("episode_index"),
            id=ids,
            first_step=first_steps,
            metadata=_block.metadata_values(metadata, stop - start),
            **({"has_filler": stored.pop("final_step") == "filler"} if "final_step" in stored else {}),
            **stored,
        )

    def block(self, start: int, stop: int, facts: Facts, with_steps: bool = True) -> Block:
        columns = self._rows(int(self.bounds[start]), int(self.bounds[stop])) if with_steps else None
        return Block(facts, _columns.as_columns(columns or {}), self._schema.legend)

    def _rows(self, start: int, stop: int) -> Tree:
        ends, parts = self._footer[1], []
        for number in range(int(ends.searchsorted(start, "right")) - 1, int(ends.searchsorted(stop))):
            rows = slice(max(start - ends[number], 0), stop - ends[number])
            parts.append(_tree.sliced(self._row_group(number), rows))
        return parts[0] if len(parts) == 1 else _columns.concatenate(parts)

    def _row_group(self, number: int) -> Tree:
        def load() -> tuple[Tree, int]:
            footer, ends = self._footer
            try:
                with _opened(self._data, footer) as file:
                    # By position: pyarrow takes a dot in a name for a path into a struct.
                    wanted = {column.field.name for column in self._columns}
                    owners = [field.name for field in file.schema_arrow for _ in range(_leaf_count(field.type))]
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


@dataclass(frozen=True, eq=False, kw_only=True)
class ParquetPart(Segment):
    episodes: StoredFile
    schema: Schema
    plan_id: str
    num_steps: int
    ends_in_filler: bool = False  # for format 1, which did not store it

    def _reader(self, options: ReadOptions, cached: bool) -> PartReader:
        return PartReader(self.location, self.episodes, self.schema, options, self.plan_id if cached else None)

    def episode_bytes(self) -> Array:
        try:
            bounds = self._reader(ReadOptions(), True).bounds
        except DamageError:  # reading will say so, or skip it
            return super().episode_bytes()
        return np.diff(bounds) * (self.decoded_bytes / self.num_steps)

    def read(self, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool) -> Iterator[Item]:
        reader = self._reader(options, cached)

        def decode(low: int, high: int) -> Block:
            try:
                block = reader.block(low, high, {"num_steps": np.diff(reader.bounds[low : high + 1])})
            except _RowsError as error:
                first, last = reader.bounds.searchsorted([error.start, error.stop - 1], "right") - 1
                raise _segment.damage(error, first_index + first, first_index + last) from None
            except DamageError as error:
                raise _segment.damage(error, first_index, first_index + self.num_episodes - 1) from None
            return block.replace(
                has_filler=_facts.flag_at(block.columns, "is_last", block.last_rows) & self.ends_in_filler
            )

        def group(low: int, high: int) -> Iterator[Block]:
            try:
                facts = reader.facts(low, high)
            except DamageError as error:
                raise _segment.damage(error, first_index, first_index + self.num_episodes - 1) from None
            indices = np.arange(low, high) + first_index
            facts |= _facts.as_facts(high - low, {"index": indices, "origin": indices, "split": self.split})
            yield Block.lazy(facts, self.schema.legend, _segment.loader(decode, low, high))

        def id_of(number: int) -> str:
            with contextlib.suppress(DamageError):
                return str(reader.table[0]["episode_id"][number])
            return self.episode_id(number)

        sizes = self.episode_bytes()[start:stop] if stop - start > 1 else np.zeros(1)
        return self.read_groups(group, sizes, start, first_index, options, id_of)


class ParquetReader(Reader):
    def plan(self, found: Found, planning: Planning) -> Source:
        assert found.manifest
        folder, schema, present = found.location, _manifest.schema_of(found.manifest), _files.list_files(found.location)

        def plan(files: tuple[dict[str, Any], dict[str, Any]]) -> Segment:
            steps, facts = files
            for file in files:
                if file["path"] not in present:
                    cause = "missing. Restore it from a copy"
                    return LostSegment.of(
                        _files.join(folder, file["path"]), int(steps["episodes"]), steps["split"], cause
                    )
            return ParquetPart(
                location=_files.join(folder, steps["path"]),
                stamps=tuple(Stamp.of(_files.join(folder, file["path"]), present[file["path"]]) for file in files),
                num_episodes=int(steps["episodes"]),
                num_steps=int(steps["steps"]),
                stored_bytes=steps["size"] + facts["size"],
                decoded_bytes=int(steps["decoded_bytes"]),
                split=steps["split"],
                episodes=StoredFile(_files.join(folder, facts["path"]), facts["size"], facts["sha256"]),
                schema=schema,
                plan_id=planning.id,
            )

        tables = ([file for file in found.manifest["files"] if file.get("table") == name] for name in (DATA, EPISODES))
        parts = _files.in_parallel(plan, zip(*tables, strict=True))
        final_step = found.manifest.get("final_step")
        if found.manifest["format_version"] == 1 and schema.legend.rows == "rlds":
            final_step = _final_step_in_format_1(parts) if planning.final_step == "auto" else planning.final_step
            parts = [
                replace(part, ends_in_filler=final_step == "filler") if isinstance(part, ParquetPart) else part
                for part in parts
            ]
        return Source(folder, parts, schema.legend, final_step)

    def remains(self, folder: str, files: Mapping[str, Entry]) -> set[str]:
        parts = set(filter(_PART.fullmatch, files))
        return parts if {path.partition("/")[0] for path in parts} == {DATA, EPISODES} else set()


def _final_step_in_format_1(parts: list[Segment]) -> str:
    """Filler only if every final row that is looked at is blank."""
    options = ReadOptions(("action",), skip_damaged=True)
    for part in [part for part in parts if part.num_episodes][:: max(1, len(parts) // 4)]:
        for block in part.read(0, min(part.num_episodes, _MOST_FINAL_ROWS), 0, options, False):
            if isinstance(block, Block):
                ends = block.last_rows[_facts.flag_at(block.columns, "is_last", block.last_rows)]
                if not _facts.blank_rows(block.columns, ends).all():
                    return "action"
    return "filler"
