"""Reads the Parquet datasets that this package writes."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats import _edits, _manifest, _upgrading
from beam_envlog._formats._abilities import KeepsState, KnowsSizes, Lister, Listing, RandomAccess, even_sizes
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import EpisodesDamageError, LostSegment, ReadOptions, Segment
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats._writer import DATA
from beam_envlog._formats.parquet import _row_groups, _tables
from beam_envlog._formats.parquet._row_groups import RowGroups, RowsError
from beam_envlog._formats.parquet._tables import EPISODES
from beam_envlog._model import _block, _columns, _facts, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import Facts
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files
from beam_envlog._system._cache import fetched_property
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError

_PART = re.compile(r"(data|episodes)/[\w-]+/part-\d{5,}-of-\d{5,}\.parquet")


class _HeldEpisodes(NamedTuple):
    table: Any  # The table of episodes is held without their metadata.
    bounds: Array
    content: bytes


class PartReader:
    """Reads one file of steps with its file of episodes. `opening` and `cached` are as for `RowGroups`.

    `unpack` gives the file of episodes, if that lies in an archive.
    """

    def __init__(
        self,
        data: str,
        episodes: StoredFile,
        schema: Schema,
        options: ReadOptions,
        opening: str | None,
        cached: bool,
        unpack: Callable[[], bytes] | None = None,
    ) -> None:
        self._data, self._episodes, self._schema, self._options = data, episodes, schema, options
        self._opening, self._cached, self._unpack = opening, cached, unpack

    @fetched_property
    def contents(self) -> _HeldEpisodes:
        def load() -> tuple[_HeldEpisodes, int]:
            location, size = self._episodes.location, self._episodes.size
            content = self._unpack() if self._unpack else _files.read_if_small(location, size)
            digest = hashlib.sha256(content).hexdigest() if content or self._unpack else _files.sha256(location, size)
            if digest != self._episodes.sha256:
                raise DamageError(f"{_files.shown(location)}: the file fails its checksum")
            with _row_groups.opened(location, content) as file:
                places = _row_groups.places_of(file, {field.name for field in _tables.EPISODE_FIELDS})
                table = file.reader.read_all(column_indices=places, use_threads=False).combine_chunks()
            bounds = np.concatenate([[0], np.cumsum(_arrow.to_numpy(table["num_steps"].chunk(0)))])
            return _HeldEpisodes(table, bounds, content), table.nbytes + bounds.nbytes + len(content)

        found: _HeldEpisodes = _row_groups.shared(
            _cache.chunks, self._opening, (self._episodes.location, "contents"), load
        )
        return found

    @property
    def bounds(self) -> Array:
        return self.contents.bounds

    @fetched_property
    def _steps(self) -> RowGroups:
        enters, schema = self._options.enters, self._schema
        columns = [column for column in _tables.columns_of(DATA, schema) if enters(column.path)]
        type_ = _types.map_types(lambda path, leaf: leaf if enters(path) else _types.NONE, schema.steps)
        return RowGroups(self._data, int(self.bounds[-1]), columns, type_, self._opening, self._cached)

    @fetched_property
    def _metadata(self) -> RowGroups:
        columns, count = _tables.columns_of(EPISODES, self._schema), len(self.bounds) - 1
        sharing = self._opening, self._cached, self.contents.content
        return RowGroups(self._episodes.location, count, columns, self._schema.metadata, *sharing)

    def facts(self, start: int, stop: int) -> Facts:
        rows = self.contents.table.slice(start, stop - start)
        stored = {
            field.name: _arrow.to_numpy(rows[field.name].chunk(0))
            for field in _tables.EPISODE_FIELDS
            if field.name in rows.schema.names
        }
        ids, first_steps = stored.pop("episode_id").tolist(), stored.pop("first_step", None)
        if first_steps is None:
            first_steps = np.array(_upgrading.first_steps_of(ids))
        if (first_steps != _facts.WHOLE).any():
            ids = list(map(_facts.whole_id, ids, first_steps.tolist()))
            if "key" not in stored:
                stored["key"] = _upgrading.keys_of_pieces(ids, stored["source"], first_steps)
        metadata = self._metadata.rows(start, stop) if _tables.columns_of(EPISODES, self._schema) else None
        return _facts.new_facts(
            stop - start,
            index=stored.pop("episode_index"),
            id=ids,
            first_step=first_steps,
            metadata=_block.metadata_values(metadata, stop - start),
            **({"has_filler": stored.pop("final_step") == "filler"} if "final_step" in stored else {}),
            **stored,
        )

    def ids(self, start: int, stop: int) -> list[str]:
        """It gives none from a damaged file, which reading will report, or skip."""
        with contextlib.suppress(DamageError, FileNotFoundError):
            return list(self.contents.table["episode_id"].slice(start, stop - start).to_pylist())
        return []

    def rows(self, number: int, start: int, stop: int) -> Tree:
        first = int(self.bounds[number])
        return self._steps.rows(first + start, first + stop)

    def block(self, start: int, stop: int, facts: Facts, with_steps: bool = True) -> Block:
        columns = self._steps.rows(int(self.bounds[start]), int(self.bounds[stop])) if with_steps else None
        return Block(facts, _columns.as_columns(columns or {}), self._schema.legend)


@dataclass(frozen=True, eq=False, kw_only=True)
class ParquetPart(KnowsSizes, KeepsState, RandomAccess):
    episodes: StoredFile
    schema: Schema
    plan_id: str
    num_steps: int
    ends_in_filler: bool = False  # This counts only where the table of episodes has no final step.

    def _reader(self, options: ReadOptions, cached: bool) -> PartReader:
        return PartReader(self.location, self.episodes, self.schema, options, self.plan_id, cached)

    @property
    def largest_episode_bytes(self) -> int:
        """The mean must do, as a plan reads no file of episodes."""
        return self.decoded_bytes // max(self.num_episodes, 1)

    def episode_bytes(self) -> Array:
        try:
            bounds = self._reader(ReadOptions(), True).bounds
        except DamageError:  # Reading will say so, or skip it.
            return even_sizes(self)
        return np.diff(bounds) * (self.decoded_bytes / self.num_steps)

    def episode_id(self, number: int) -> str:
        with contextlib.suppress(DamageError):
            return str(self._reader(ReadOptions(), True).contents.table["episode_id"][number])
        return super().episode_id(number)

    def stored_ids(self) -> list[str]:
        return self._reader(ReadOptions(), True).ids(0, self.num_episodes)

    @contextlib.contextmanager
    def _locating_damage(self, reader: PartReader | None = None) -> Iterator[None]:
        """A row group takes its episodes with it, and any other damage the whole part."""
        try:
            yield
        except DamageError as error:
            first, last = 0, self.num_episodes - 1
            if reader and isinstance(error, RowsError):
                first, last = reader.bounds.searchsorted([error.start, error.stop - 1], "right") - 1
            raise EpisodesDamageError(error, first, last) from None

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        reader = self._reader(options, cached)

        def decode(start: int, stop: int) -> Block:
            with self._locating_damage(reader):
                block = reader.block(start, stop, {"num_steps": np.diff(reader.bounds[start : stop + 1])})
            is_last = _facts.flag_at(block.columns, "is_last", block.last_rows)
            return block.replace(has_filler=is_last & self.ends_in_filler)

        def listing(start: int, stop: int) -> Listing:
            with self._locating_damage():
                return Listing(reader.facts(start, stop), decode)

        return listing

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> Tree:
        with self._locating_damage(reader := self._reader(options, cached=True)):
            return reader.rows(number, start, stop)


class ParquetReader(Reader):
    def plan(self, found: Found, planning: Planning) -> Source:
        assert found.manifest
        folder, schema, present = found.location, _manifest.schema_of(found.manifest), _files.list_files(found.location)

        data = (file for file in found.manifest["files"] if file.get("table") == DATA)
        changed = set(_edits.changed_or_damaged(folder, data, present))

        def plan(files: tuple[dict[str, Any], dict[str, Any]]) -> Segment:
            steps, facts = files
            for file in files:
                if file["path"] not in present:
                    cause = "missing. Restore it from a copy"
                    return LostSegment.of(
                        _files.join(folder, file["path"]), int(steps["episodes"]), steps["split"], cause
                    )
            # Other damage is found where it is read, and costs only its row group.
            if steps["path"] in changed and _edits.is_edit(folder, steps["path"]):
                cause = (
                    f"it was changed after it was written, so the ids, returns and endings in {facts['path']} may be "
                    "those of other rows. Restore it, and make the change in a conversion"
                )
                return LostSegment.of(_files.join(folder, steps["path"]), int(steps["episodes"]), steps["split"], cause)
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
                legend=schema.legend,
                source=folder,
                plan_id=planning.id,
            )

        tables = ([file for file in found.manifest["files"] if file.get("table") == name] for name in (DATA, EPISODES))
        pairs = list(zip(*tables, strict=True))
        parts = _files.in_parallel(plan, pairs, _files.threads_to_look_at([folder] * len(pairs)))
        final_step = found.manifest.get("final_step")
        if final_step == _upgrading.NOT_STORED:
            final_step = _upgrading.final_step_of(parts) if planning.final_step == "auto" else planning.final_step
            parts = [
                replace(part, ends_in_filler=final_step == "filler") if isinstance(part, ParquetPart) else part
                for part in parts
            ]
        return Source(folder, parts, schema.legend, final_step)

    def remains(self, folder: str, files: Mapping[str, FileInfo]) -> set[str]:
        parts = set(filter(_PART.fullmatch, files))
        return parts if {path.partition("/")[0] for path in parts} == {DATA, EPISODES} else set()
