"""Reads the episodes of one shard."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats import _segment
from beam_envlog._formats._segment import BLOCK_BYTES, Damaged, ReadOptions
from beam_envlog._formats.envlogger import _alignment, _index
from beam_envlog._formats.envlogger._index import METADATA, STEPS, ShardFiles, ShardIndex
from beam_envlog._formats.envlogger._records import RecordReader, UnreadableError
from beam_envlog._formats.envlogger._steps import StepColumns
from beam_envlog._formats.envlogger._values import decode_record
from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._content import Block, Decoded
from beam_envlog._model._episode import Episode, Provenance, piece_id, view
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files, _meter
from beam_envlog.errors import DamageError, _MalformedError


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """A shard as it stood when it was planned. The index is read again wherever the shard is used."""

    files: ShardFiles
    name: str
    log: str
    plan_id: str  # keeps the caches of two openings of one folder apart
    num_episodes: int
    num_steps: int
    shortest: int
    longest: int
    step_bytes: int
    intact: bool
    metadata_in_steps: bool
    filler: dict[str, Tree] | None = None

    @property
    def location(self) -> str:
        return self.files.folder

    @property
    def stored_bytes(self) -> int:
        return sum(size or 0 for size in self.files.sizes)

    @property
    def decoded_bytes(self) -> int:
        return self.num_steps * self.step_bytes

    @property
    def largest_episode_bytes(self) -> int:
        return self.longest * self.step_bytes

    def episode_bytes(self) -> Array:
        return np.diff(self.index().bounds) * self.step_bytes

    def index(self) -> ShardIndex:
        key = self.plan_id, self.files.folder
        index: ShardIndex | None = _cache.indexes.get(key)
        if index is None:
            with _meter.timing("decoding"):
                index = _index.read_trusted_index(self.files) if self.intact else _index.read_index(self.files)
            if (len(index.bounds) - 1, index.bounds[-1]) != (self.num_episodes, self.num_steps):
                raise DamageError(f"{_files.shown(self.files.folder)}: rewritten since it was opened. Open it again.")
            _cache.indexes.put(key, index, index.nbytes)
        return index

    def read(
        self, start: int, stop: int, first_index: int, options: ReadOptions, run: object
    ) -> Iterator[Episode | Damaged]:
        return ShardReader(self, stop, first_index, options, run).episodes(start, stop)


class ShardReader:
    """One pass over a shard that ends before episode `stop`."""

    def __init__(self, shard: Shard, stop: int, first_index: int, options: ReadOptions, run: object) -> None:
        self._shard, self._first_index, self._options, self._run = shard, first_index, options, run
        self._index = index = shard.index()
        self._provenance = Provenance(shard.log, None, options.alignment)
        self._metadata_count = index.metadata_count
        self._steps = self._open(STEPS, index.steps, shard.num_steps, int(index.bounds[stop]) - 1)

    def _open(self, name: str, anchors: Any, count: int, last_needed: int) -> RecordReader:
        files = self._shard.files
        key = (self._shard.plan_id, files.folder, name) if self._run is None else None
        return RecordReader(files.location(name), files.size(name), anchors, count, last_needed, key)

    @functools.cached_property
    def _metadata(self) -> RecordReader:
        return self._open(METADATA, self._index.metadata, self._metadata_count, self._metadata_count)

    def episodes(self, start: int, stop: int) -> Iterator[Episode | Damaged]:
        lengths = np.diff(self._index.bounds[start : stop + 1])
        limit = self._options.max_episode_steps
        # An episode that is to be cut is made to look large, so that it gets a group of its own.
        sizes = lengths * self._shard.step_bytes + self._shard.files.size(METADATA) // self._shard.num_episodes
        sizes[lengths > (limit or np.inf)] = BLOCK_BYTES
        groups = _segment.group_by_size(sizes, BLOCK_BYTES, start)
        return _segment.read_groups(self._group, groups, self._first_index, self._options, self._id)

    def _id(self, episode: int) -> str:
        return f"{self._shard.name}/{episode}"

    def _group(self, start: int, stop: int) -> Iterator[Episode]:
        shard, bounds = self._shard, self._index.bounds[start : stop + 1]
        metadata = list(map(self.metadata, range(start, stop))) if self._metadata_count else [None] * (stop - start)
        if shard.metadata_in_steps:
            metadata = [_index.early_metadata(self.step(step)) for step in bounds[:-1].tolist()]
        lengths: list[int] = np.diff(bounds).tolist()
        limit = self._options.max_episode_steps or lengths[0]
        if (size := min(lengths[0], limit) * shard.step_bytes) > _segment.episode_memory_limit():
            raise _segment.too_long(f"{_files.shown(shard.files.folder)}: episode {start}", size, lengths[0])
        if lengths[0] > limit:
            for offset in range(0, lengths[0], limit):
                length = min(limit, lengths[0] - offset)
                block = Block(functools.partial(self._decode_piece, start, offset, length), self._run)
                name = piece_id(self._id(start), offset)
                yield view(self._first_index + start, name, metadata[0], length, self._provenance, block, 0)
            return
        block = Block(functools.partial(self._decode, bounds, True), self._run)
        for slot, number in enumerate(range(start, stop)):
            name = self._id(number)
            yield view(self._first_index + number, name, metadata[slot], lengths[slot], self._provenance, block, slot)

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
        steps = np.minimum([error.start, error.stop - 1], self._shard.num_steps - 1)
        return self._damage(error, *(self._index.bounds.searchsorted(steps, "right") - 1).tolist())

    def _damage(self, error: UnreadableError, first: int, last: int) -> DamageError:
        return _segment.damage(error, self._first_index + first, self._first_index + last)

    def _decode(self, bounds: Array, whole_episodes: bool) -> Decoded:
        start, stop = int(bounds[0]), int(bounds[-1])
        wanted = functools.partial(_alignment.is_needed, self._options)
        try:
            with _meter.timing("decoding"):
                columns = StepColumns(stop - start, (stop - start) * self._shard.step_bytes, wanted)
                try:
                    for chunk, first, end in self._steps.chunks(start, stop):
                        columns.add(chunk.records.data, chunk.records.bounds, first, end)
                    log = self._shard.log if whole_episodes else None
                    filler = self._shard.filler or {}
                    return _alignment.align(columns.finish(), bounds - start, self._options, filler, log)
                except _MalformedError as error:
                    raise self._steps.unreadable(chunk, error) from None
        except UnreadableError as error:
            raise self._step_damage(error) from None

    def _decode_piece(self, episode: int, offset: int, length: int) -> Decoded:
        """Decodes one step more than the piece, which holds its last row's action, or gives filler its type."""
        first, end = self._index.bounds[episode : episode + 2].tolist()
        start, stop = first + offset, first + offset + length
        before = int(stop == end and length == 1)
        content = self._decode(np.array([start - before, min(stop + 1, end)]), False).content(0)
        columns = _tree.map_leaves(lambda column: column[before : before + length], content.columns)
        if "is_first" in columns:
            columns["is_first"] = np.arange(offset, offset + length) == 0
        total, ending = 0.0 if before else content.total_reward, content.ending if stop == end else "unfinished"
        padded = content.padded and stop == end
        return Decoded(None, [_columns.as_columns(columns)], [0, length], [total], [ending], [padded])
