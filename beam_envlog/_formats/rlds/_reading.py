"""Reads the episodes in one TFRecord file."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from beam_envlog._formats import _segment
from beam_envlog._formats._segment import Empty, Item, ReadOptions, Segment
from beam_envlog._formats.rlds import _tfrecord
from beam_envlog._formats.rlds._decoding import Example
from beam_envlog._formats.rlds._schemes import ForeignScheme, OwnScheme
from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._system import _cache, _files, _meter
from beam_envlog.errors import DamageError, UsageError, _MalformedError

T = TypeVar("T")
_LEAST_EPISODE_BYTES = 2048  # the objects around a parsed record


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


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordFile(Segment):
    dataset: str
    scheme: OwnScheme | ForeignScheme
    plan_id: str
    keeps_indices: bool = False  # those that are stored, for reading back a part

    def read(self, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool) -> Iterator[Item]:
        reader = _Reader(self, first_index, options, cached)
        sizes = np.full(stop - start, max(self.largest_episode_bytes, _LEAST_EPISODE_BYTES))
        return self.read_groups(reader.group, sizes, start, first_index, options, self.episode_id)


class _Reader:
    def __init__(self, file: RecordFile, first_index: int, options: ReadOptions, cached: bool) -> None:
        self._file, self._first_index, self._options = file, first_index, options
        # Passing over large records on a disk takes only their headers. On a store, that would be a request each.
        skims = not file.requests_are_slow and (cached or file.stored_bytes > file.num_episodes << 16)
        self._window = _files.Window(file.location, file.stored_bytes, 0 if skims else None)
        self._positions: _Positions = _cache.indexes.get((file.plan_id, file.location)) or _Positions()
        _cache.indexes.put((file.plan_id, file.location), self._positions, 100 * file.num_episodes)

    def _open(self, number: int) -> Example:
        file = self._file
        try:
            start, end = self._positions.span(self._window, number)
            if number == file.num_episodes - 1 and end != file.stored_bytes:
                raise UsageError(
                    f"{_files.shown(file.location)}: it holds more than the {file.num_episodes} episodes that "
                    "dataset_info.json lists. Correct its shardLengths, or remove them to have the records counted."
                )
            return Example(_tfrecord.read_record(self._window, start, end))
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

    def _blaming(self, work: Callable[[int, int], T], start: int, stop: int) -> T:
        """Works on some records together. If that fails, it finds the one at fault."""
        try:
            return work(start, stop)
        except _MalformedError as error:
            for number in range(start, stop) if stop - start > 1 else ():
                self._blaming(work, number, number + 1)
            raise self._damage(start, error) from None

    def group(self, start: int, stop: int) -> Iterator[Block | Empty]:
        file = self._file
        with _meter.timing("decoding"):
            examples = [self._open(number) for number in range(start, stop)]
            stored = self._blaming(
                lambda low, high: file.scheme.facts(examples[low - start : high - start]), start, stop
            )
        known = {"source": file.dataset, "split": file.split} | stored
        if "id" not in known:
            known["id"] = list(map(file.episode_id, range(start, stop)))
        if not file.keeps_indices:
            known["index"] = np.arange(start, stop) + self._first_index
        facts = _facts.new_facts(stop - start, **known)
        load = _segment.loader(self._decoder(examples, facts["num_steps"], start), start, stop)
        block = Block.lazy(facts, file.scheme.legend, load)
        # Runs without the empty episodes, so that a run can be decoded in one piece.
        for has_steps, run in itertools.groupby(range(len(block)), block.lengths.astype(bool).tolist().__getitem__):
            slots = list(run)
            if has_steps:
                yield from block.filter(np.isin(np.arange(len(block)), slots))
            else:
                yield from (Empty(block.values("index")[slot], block.ids[slot]) for slot in slots)

    def _decoder(self, examples: Sequence[Example], lengths: Array, start: int) -> Callable[[int, int], Block]:
        def decode(low: int, high: int) -> Block:
            own = slice(low - start, high - start)
            return self._file.scheme.block(examples[own], lengths[own], self._options)

        return lambda low, high: self._blaming(decode, low, high)
