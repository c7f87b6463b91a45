"""Reads the episodes of one shard."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_envlog._formats import _segment
from beam_envlog._formats._abilities import KnowsSizes, LogShard, RunReader
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._segment_reading import loader
from beam_envlog._formats.envlogger import _alignment, _index
from beam_envlog._formats.envlogger._index import METADATA, STEPS, ShardFiles, ShardIndex
from beam_envlog._formats.envlogger._records import Chunk, RecordReader, UnreadableError
from beam_envlog._formats.envlogger._steps import StepColumns
from beam_envlog._formats.envlogger._values import decode_record
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import BLOCK_BYTES, Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files, _meter, _stamps
from beam_envlog.errors import DamageError, _MalformedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Shard(LogShard, KnowsSizes):
    """A shard as it stood when it was planned. The index is read again wherever the shard is used."""

    files: ShardFiles
    name: str
    log: str
    plan_id: str
    num_steps: int
    shortest: int
    longest: int
    step_bytes: int
    indexed: int | None  # If its index has faults, this is how many episodes it lists.
    metadata_in_steps: bool
    filler: dict[str, Tree] | None = None

    @property
    def settled_episodes(self) -> int:
        return self.num_episodes if self.indexed is None else self.indexed

    @property
    def largest_episode_bytes(self) -> int:
        return self.longest * self.step_bytes

    def episode_id(self, number: int) -> str:
        return f"{self.name}/{number}"

    def episode_bytes(self) -> Array:
        return np.diff(self.index().bounds) * self.step_bytes

    def fetched(self) -> Self:
        if not self.files.is_small or not self.stamps:
            return self
        try:
            files = self.files.fetched()
        except FileNotFoundError:
            return self  # The check of its stamps will say so.
        stamp = self.stamps[0]
        is_fixed = _files.store_of(stamp.location).never_changes
        is_same = is_fixed or _stamps.digest(stamp.location, stamp.size, files.contents[0]) == stamp.digest
        return dataclasses.replace(self, files=files, stamps=()) if is_same else self

    def index(self) -> ShardIndex:
        key = self.plan_id, self.files.folder
        index: ShardIndex | None = _cache.indexes.get(key)
        if index is None:
            with _meter.timing("decoding"):
                index = (_index.read_trusted_index if self.indexed is None else _index.read_index)(self.files)
            if (len(index.bounds) - 1, index.bounds[-1]) != (self.num_episodes, self.num_steps):
                raise DamageError(f"{_files.shown(self.files.folder)}: rewritten since it was opened. Open it again.")
            _cache.indexes.put(key, index, index.nbytes)
        return index

    def grouper(
        self, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool
    ) -> tuple[RunReader, Array]:
        reader = ShardReader(self, stop, first_index, options, cached)
        lengths = np.diff(self.index().bounds[start : stop + 1])
        sizes = lengths * self.step_bytes + self.files.size(METADATA) // self.num_episodes
        # An episode that is to be cut is made to look large, so that it gets a group of its own.
        sizes[lengths > (options.max_episode_steps or np.inf)] = self.block_bytes
        return reader.group, sizes

    def read_rows(self, number: int, start: int, stop: int, first_index: int, options: ReadOptions) -> Tree:
        reader = ShardReader(self, number + 1, first_index, options, cached=True)
        if np.diff(self.index().bounds[number : number + 2]) == 1:
            return None  # Its filler takes its type from other episodes.
        return reader.decode_piece(number, start, stop - start).trees[0]

    def bundle_key(self, options: ReadOptions) -> Hashable:
        is_whole = self.longest <= (options.max_episode_steps or self.longest)
        is_small = self.decoded_bytes + self.stored_bytes <= BLOCK_BYTES // 8
        return (self.plan_id, self.log) if is_small and is_whole and not self.metadata_in_steps else None

    @staticmethod
    def read_together(spans: Sequence[tuple["Shard", int, int, int]], options: ReadOptions) -> Block:
        episodes: list[tuple[ShardReader, int, int]] = []  # Each has its reader, its first step and its end.
        indices, ids, metadata = [], [], []
        for shard, first_index, start, stop in spans:
            reader, bounds = ShardReader(shard, stop, first_index, options, False), shard.index().bounds.tolist()
            for number in range(start, stop):
                episodes.append((reader, bounds[number], bounds[number + 1]))
                indices.append(first_index + number)
                ids.append(shard.episode_id(number))
                metadata.append(reader.metadata(number))
        log, lengths = spans[0][0].log, [end - first for _, first, end in episodes]

        def decode(low: int, high: int) -> Block:
            by_shard = (list(own) for _, own in itertools.groupby(episodes[low:high], operator.itemgetter(0)))
            stretches = [(*own[0][:2], own[-1][2]) for own in by_shard]
            return stretches[-1][0].decode(stretches, np.cumsum([0, *lengths[low:high]]), log)

        facts = _facts.new_facts(len(ids), index=indices, id=ids, source=log, metadata=metadata, num_steps=lengths)
        return Block.lazy(facts, Legend(options.alignment), loader(decode, 0, len(ids)))


class ShardReader:
    """One pass over a shard that ends before episode `stop`."""

    def __init__(self, shard: Shard, stop: int, first_index: int, options: ReadOptions, cached: bool) -> None:
        self.shard, self._first_index, self._options, self._cached = shard, first_index, options, cached
        self._index = index = shard.index()
        self._metadata_count = index.metadata_count
        self._steps = self._open(STEPS, index.steps, shard.num_steps, int(index.bounds[stop]) - 1)

    @property
    def _legend(self) -> Legend:
        return Legend(self._options.alignment)

    def _open(self, name: str, anchors: Any, count: int, last_needed: int) -> RecordReader:
        files = self.shard.files
        key = (self.shard.plan_id, files.folder, name) if self._cached else None
        return RecordReader(functools.partial(files.window, name), anchors, count, last_needed, key)

    @functools.cached_property
    def _metadata(self) -> RecordReader:
        return self._open(METADATA, self._index.metadata, self._metadata_count, self._metadata_count)

    def group(self, start: int, stop: int) -> Iterator[Block]:
        shard, bounds = self.shard, self._index.bounds[start : stop + 1]
        metadata = list(map(self.metadata, range(start, stop))) if self._metadata_count else None
        if shard.metadata_in_steps:
            metadata = [_index.early_metadata(self.step(step)) for step in bounds[:-1].tolist()]
        facts = _facts.new_facts(
            stop - start,
            index=np.arange(start, stop) + self._first_index,
            id=[f"{shard.name}/{number}" for number in range(start, stop)],
            source=shard.log,
            metadata=metadata,
            num_steps=np.diff(bounds),
        )
        length = int(bounds[1] - bounds[0])
        limit = self._options.max_episode_steps or length
        if (size := min(length, limit) * shard.step_bytes) > _segment.episode_memory_limit():
            raise _segment.too_long(f"{_files.shown(shard.location)}: episode {start}", size, length)
        if length <= limit:
            yield Block.lazy(facts, self._legend, loader(self._decode_episodes, start, stop))
            return
        for offset in range(0, length, limit):
            own = facts | _facts.as_facts(1, {"first_step": offset, "num_steps": min(limit, length - offset)})
            yield Block.lazy(own, self._legend, functools.partial(self._load_piece, start, offset, limit))

    def _load_piece(self, episode: int, offset: int, limit: int, slots: Array) -> Block:
        return self.decode_piece(episode, offset, limit)

    def metadata(self, episode: int) -> Any:
        if not self._metadata_count or (number := int(self._index.metadata_numbers[episode])) < 0:
            return None
        try:
            return self._metadata.value(number)
        except UnreadableError as error:
            numbers = self._index.metadata_numbers
            hit = np.flatnonzero((numbers >= error.start) & (numbers < error.stop))
            raise self._damage(error, int(hit.min(initial=episode)), int(hit.max(initial=episode))) from None

    def step(self, number: int) -> Any:
        try:
            return self._steps.value(number)
        except UnreadableError as error:
            raise self._step_damage(error) from None

    def steps(self, start: int, stop: int) -> Iterator[Any]:
        try:
            for chunk, first, end in self._steps.chunks(start, stop):
                try:
                    yield from map(functools.partial(decode_record, *chunk.records), range(first, end))
                except _MalformedError as error:
                    raise self._steps.unreadable(chunk, error) from None
        except UnreadableError as error:
            raise self._step_damage(error) from None

    def _step_damage(self, error: UnreadableError) -> DamageError:
        steps = np.minimum([error.start, error.stop - 1], self.shard.num_steps - 1)
        return self._damage(error, *(self._index.bounds.searchsorted(steps, "right") - 1).tolist())

    def _damage(self, error: UnreadableError, first: int, last: int) -> DamageError:
        return _segment.damage(error, self._first_index + first, self._first_index + last)

    def _decode_episodes(self, start: int, stop: int) -> Block:
        return self._decode(self._index.bounds[start : stop + 1], starts_episodes=True)

    def _decode(self, bounds: Array, starts_episodes: bool) -> Block:
        return self.decode(
            [(self, int(bounds[0]), int(bounds[-1]))], bounds - bounds[0], self.shard.log, starts_episodes
        )

    def decode(
        self,
        stretches: Sequence[tuple["ShardReader", int, int]],
        bounds: Array,
        log: str | None,
        starts_episodes: bool = True,
    ) -> Block:
        """Steps `start` to `stop` of each reader, of which this is the last, as episodes with these bounds."""
        size = sum((stop - start) * reader.shard.step_bytes for reader, start, stop in stretches)
        steps = StepColumns(int(bounds[-1]), size, functools.partial(_alignment.is_needed, self._options))
        filler = next((reader.shard.filler for reader, *_ in stretches if reader.shard.filler), {})
        chunks = [reader.add_steps(steps, start, stop) for reader, start, stop in stretches]
        try:
            columns, facts = _alignment.align(steps.finish(), bounds, self._options, filler, log, starts_episodes)
        except _MalformedError as error:
            for other in stretches[:-1]:  # One of them may be to blame.
                other[0].decode([other], np.array([0, other[2] - other[1]]), None)
            raise self._step_damage(self._steps.unreadable(chunks[-1], error)) from None
        return Block(_facts.as_facts(len(bounds) - 1, facts | {"num_steps": np.diff(bounds)}), columns, self._legend)

    def add_steps(self, columns: StepColumns, start: int, stop: int) -> Chunk:
        """Returns the last chunk."""
        try:
            for chunk, first, end in self._steps.chunks(start, stop):
                columns.add(chunk.records.data, chunk.records.bounds, first, end)
        except _MalformedError as error:
            raise self._step_damage(self._steps.unreadable(chunk, error)) from None
        except UnreadableError as error:
            raise self._step_damage(error) from None
        return chunk

    def decode_piece(self, episode: int, offset: int, limit: int) -> Block:
        """Decodes one step more than the piece, which holds its last row's action, or gives filler its type."""
        first, end = self._index.bounds[episode : episode + 2].tolist()
        start, stop = first + offset, min(first + offset + limit, end)
        is_only_final_step = stop == end and stop - start == 1
        low = start - 1 if is_only_final_step else start
        with _meter.timing("decoding"):
            around = self._decode(np.array([low, min(stop + 1, end)]), starts_episodes=low == first)
        columns = _tree.map_leaves(lambda column: column[start - low : stop - low], around.trees[0])
        if "is_first" in columns:
            columns["is_first"] = np.arange(start, stop) == first
        facts = {
            "num_steps": stop - start,
            "total_reward": 0.0 if is_only_final_step else around.fact("total_reward"),
            "ending": around.fact("ending") if stop == end else "unfinished",
            "has_filler": around.fact("has_filler") & (stop == end),
        }
        return Block(_facts.as_facts(1, facts), _columns.as_columns(columns), self._legend)
