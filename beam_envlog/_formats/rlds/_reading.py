"""Reads the episodes in one TFRecord file."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from beam_envlog._formats import _segment
from beam_envlog._formats._format import StoredFile, Types
from beam_envlog._formats._segment import BLOCK_BYTES, Damaged, ReadOptions
from beam_envlog._formats.rlds import _mapping, _tfrecord
from beam_envlog._formats.rlds._decoding import Example
from beam_envlog._formats.rlds._schemes import FACT_NAMES, ForeignScheme, Heading, OwnScheme
from beam_envlog._model import _columns
from beam_envlog._model._batch import Batch
from beam_envlog._model._columns import Array
from beam_envlog._model._content import Block, Decoded
from beam_envlog._model._episode import Episode, Provenance, view
from beam_envlog._system import _cache, _files, _meter
from beam_envlog.errors import DamageError, UsageError, _MalformedError


class _Positions:
    """Where a file's records start. TFRecord has no index, so headers are walked, and only as far as needed."""

    def __init__(self) -> None:
        self._known = {0: 0}  # threads may add the same entry twice, which does no harm

    def span(self, window: _files.Window, number: int) -> tuple[int, int]:
        for at in range(min(number + 1, len(self._known) - 1), number + 1):
            try:
                self._known[at + 1] = _tfrecord.record_end(window, self._known[at])
            except _MalformedError as error:
                raise _LostError(self._known[at], error, at) from None
        return self._known[number], self._known[number + 1]


class _LostError(Exception):
    """A header is damaged, and with it the way to record `number` and all later ones."""

    def __init__(self, position: int, cause: object, number: int) -> None:
        super().__init__(f"the record at byte {position} {cause}")
        self.number = number


@dataclass(frozen=True, slots=True, eq=False)
class RecordFile:
    location: str
    stored_bytes: int
    dataset: str
    split: str
    scheme: OwnScheme | ForeignScheme
    plan_id: str
    num_episodes: int
    num_steps: int | None
    decoded_bytes: int

    @property
    def largest_episode_bytes(self) -> int:
        return self.decoded_bytes // max(self.num_episodes, 1)

    def episode_bytes(self) -> Array:
        return np.full(self.num_episodes, self.decoded_bytes / self.num_episodes)

    def read(
        self, start: int, stop: int, first_index: int, options: ReadOptions, run: object
    ) -> Iterator[Episode | Damaged]:
        reader = _Reader(self, first_index, options, run)
        size = max(1, BLOCK_BYTES // max(self.largest_episode_bytes, 2048))
        groups = ((low, min(low + size, stop)) for low in range(start, stop, size))
        episodes = _segment.read_groups(reader.group, groups, first_index, options, reader.id_of)
        return _segment.cut_long(episodes, options.max_episode_steps)


class _Reader:
    def __init__(self, file: RecordFile, first_index: int, options: ReadOptions, run: object) -> None:
        self._file, self._first_index, self._options, self._run = file, first_index, options, run
        # Passing over large records on a disk takes only their headers. On a store, that would be a request each.
        skims = not _files.is_remote(file.location) and (run is None or file.stored_bytes > file.num_episodes << 16)
        self._window = _files.Window(file.location, file.stored_bytes, 0 if skims else None)
        self._positions: _Positions = _cache.indexes.get((file.plan_id, file.location)) or _Positions()
        _cache.indexes.put((file.plan_id, file.location), self._positions, 100 * file.num_episodes)

    def id_of(self, number: int) -> str:
        return f"{_files.basename(self._file.location)}/{number}"

    def open(self, number: int) -> tuple[Example, Heading]:
        file = self._file
        try:
            start, end = self._positions.span(self._window, number)
            if number == file.num_episodes - 1 and end != file.stored_bytes:
                raise UsageError(
                    f"{_files.shown(file.location)}: it holds more than the {file.num_episodes} episodes that "
                    "dataset_info.json lists. Correct its shardLengths, or remove them to have the records counted."
                )
            example = Example(_tfrecord.read_record(self._window, start, end))
            return example, file.scheme.heading(example)
        except _LostError as error:
            first, last = self._first_index + error.number, self._first_index + file.num_episodes - 1
            raise _segment.damage(f"{_files.shown(file.location)}: {error}", first, last) from None
        except _MalformedError as error:
            raise self._damage(number, error) from None

    def _damage(self, number: int, cause: object) -> DamageError:
        position, index = self._positions.span(self._window, number)[0], self._first_index + number
        return _segment.damage(
            f"{_files.shown(self._file.location)}: the record at byte {position} {cause}", index, index
        )

    def group(self, start: int, stop: int) -> Iterator[Episode]:
        with _meter.timing("decoding"):
            opened = [self.open(number) for number in range(start, stop)]
        block = Block(functools.partial(self._decode, start, opened), self._run)
        for slot, (_, (num_steps, metadata, facts)) in enumerate(opened):
            name = facts.get("id") or self.id_of(start + slot)
            provenance = Provenance(facts.get("source", self._file.dataset), self._file.split, self._file.scheme.rows)
            yield view(self._first_index + start + slot, name, metadata, num_steps, provenance, block, slot)

    def _decode(self, start: int, opened: list[tuple[Example, Heading]]) -> Decoded:
        contents = []
        with _meter.timing("decoding"):
            for number, (example, heading) in enumerate(opened, start):
                try:
                    contents.append(self._file.scheme.content(example, heading, self._options))
                except _MalformedError as error:
                    raise self._damage(number, error) from None
        bounds = np.cumsum([0, *(heading.num_steps for _, heading in opened)]).tolist()
        trees, totals, endings, padded = map(list, zip(*contents))
        return Decoded(None, trees, bounds, totals, endings, padded)


def staged_part_reader(
    part: StoredFile, types: Types, mapping: _mapping.Mapping, count: int
) -> Callable[[int, int], list[Batch]]:
    scheme = OwnScheme(types, mapping)
    file = RecordFile(part.location, part.size, "", "", scheme, "staged", count, None, part.size)
    reader = _Reader(file, 0, ReadOptions(), file)

    def read(start: int, stop: int) -> list[Batch]:
        opened = [reader.open(number) for number in range(start, stop)]
        columns = _columns.concatenate([scheme.columns(*record, ReadOptions()) for record in opened])
        lengths, metadata, facts = zip(*(heading for _, heading in opened))
        kinds = (np.int64, object, object, float, object, bool)
        about = {name: np.array([fact[name] for fact in facts], kind) for name, kind in zip(FACT_NAMES, kinds)}
        about["metadata"] = _columns.object_array(metadata)
        return [Batch(columns, types.steps, types.rows, np.array(lengths), about)]

    return read
