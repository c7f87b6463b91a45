"""Finds the episodes' lengths, and puts episodes into the store: a file or a run at a time, when a sample needs one."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from beam_envlog._formats._abilities import RandomAccess, known_lengths
from beam_envlog._formats._range import EpisodeRange, Span
from beam_envlog._formats._segment import Damaged
from beam_envlog._model import _columns, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._system import _files
from beam_envlog._system._scratch import PerProcess
from beam_envlog._training._fields import Fields, columns_by_name
from beam_envlog._training._store import UNREAD, RowStore
from beam_envlog.errors import DamageError, Error, UsageError

_SURVEY_THREADS = 4
_READ_ALONE, _READ_TOGETHER = 8, 64


class Loader:
    """Its arrays have a value for each slot. An episode without steps has the length 0."""

    def __init__(self, episodes: EpisodeRange, fields: Fields) -> None:
        self.episodes, self._fields, self.indices = episodes, fields, episodes.indices()
        self.lengths, self.first_rows = np.zeros((2, len(self.indices)), np.int64)
        self.has_filler = np.zeros(len(self.indices), bool)
        dtypes = {field.name: field.dtype for field in fields.each if field.dtype and field.dtype.itemsize}
        self.store = RowStore(dtypes, len(self.indices), fields.cache_bytes)
        by_file = itertools.groupby(episodes.spans, lambda span: span.segment.location)
        self._file_bounds = np.array([*(next(spans).indices.start for _, spans in by_file), episodes.stop])
        self._file_locks: PerProcess[dict[int, threading.Lock]] = PerProcess(dict)
        self._damaged_files: set[int] = set()
        self._known_names = {field.name for field in fields.each}
        self._num_rows = 0
        for _, spans in itertools.groupby(episodes.spans, lambda span: type(span.segment)):
            self._survey(list(spans))
        self.store.open(self._num_rows)

    def _survey(self, spans: list[Span]) -> None:
        """What must be read for the lengths goes into the store, so that it is read only once."""
        segment = spans[0].segment
        if known_lengths(segment) is not None:
            indices = np.concatenate([np.arange(span.indices.start, span.indices.stop) for span in spans])
            lengths = np.concatenate(
                [np.asarray(known_lengths(span.segment))[span.start : span.stop] for span in spans]
            )
            is_wanted = np.isin(indices, self.indices)
            self._note(indices[is_wanted], lengths[is_wanted], False)
            return
        start, stop = spans[0].indices.start, spans[-1].indices.stop
        blocks: Iterable[Block] = self._blocks(start, stop)
        if segment.lists_by_reading and segment.requests_are_slow:
            blocks = itertools.chain.from_iterable(_files.ahead(self._loaded, spans, _SURVEY_THREADS))
        try:
            for block in blocks:
                self._enter(block.load() if segment.lists_by_reading else block)
                start = int(block.fact("index")[-1]) + 1
        except DamageError:
            self._survey_around_damage(start, stop)

    def _enter(self, block: Block) -> None:
        self._note(block.fact("index"), block.lengths, block.fact("has_filler") & (block.legend.rows == "rlds"))
        if block.is_loaded:
            with contextlib.suppress(DamageError):  # It stays unread, so its samples meet the damage again.
                self._put(block)

    def _survey_around_damage(self, start: int, stop: int) -> None:
        """A damaged episode stays unread. If even its length is lost it gets one sample, so that it is not missed."""
        options = dataclasses.replace(self._fields.options, skip_damaged=True, checks_pictures=False)
        damaged = []
        for item in self.episodes.part(start, stop).read(options):
            if isinstance(item, Block):
                self._enter(item)
            elif isinstance(item, Damaged):
                damaged.append(item.episode_index)
        # Only decoding shows some final steps, so a damaged episode is taken to end as most others do.
        has_filler = 2 * self.has_filler.sum() > np.count_nonzero(self.lengths)
        for index in damaged:
            length = 1
            with contextlib.suppress(DamageError):
                length = sum(block.num_rows for block in self._blocks(index, index + 1))
            self._note(np.array([index]), np.array([length]), has_filler and length > 1)

    def _blocks(self, start: int, stop: int) -> Iterator[Block]:
        return (item for item in self.episodes.part(start, stop).read(self._fields.options) if isinstance(item, Block))

    def _loaded(self, span: Span) -> list[Block]:
        return [block.load() for block in self._blocks(span.indices.start, span.indices.stop)]

    def _note(self, indices: Array, lengths: Array, has_filler: Array | bool) -> None:
        slots = self.indices.searchsorted(indices)
        self.lengths[slots], self.has_filler[slots] = lengths, has_filler
        self.first_rows[slots] = self._num_rows + lengths.cumsum() - lengths
        self._num_rows += int(lengths.sum())

    def action_fields(self) -> tuple[list[tuple[str, ...]], Array]:
        """Those of some legends, and for each slot which of them is its own."""
        spans = self.episodes.spans
        numbers = np.array([span.indices.stop for span in spans]).searchsorted(self.indices, "right")
        return [span.segment.legend.action_fields for span in spans], numbers

    def extras(self, slot: int) -> dict[str, Any]:
        return self.store.extras(slot)

    def load(self, slots: Array) -> None:
        """Afterwards these episodes are in the store."""
        unread = np.unique(slots[self.store.states[slots] == UNREAD]).tolist()
        _files.in_parallel(self._load, unread, 16 if self.is_remote else 1)

    @functools.cached_property
    def is_remote(self) -> bool:
        return any(span.segment.requests_are_slow for span in self.episodes.spans)

    def _load(self, slot: int) -> None:
        index = int(self.indices[slot])
        file = int(self._file_bounds.searchsorted(index, "right")) - 1
        with self._file_locks.value.setdefault(file, threading.Lock()):
            if self.store.states[slot] == UNREAD and file not in self._damaged_files:
                try:
                    self._put_unread(*self._run_around(index, *self._file_bounds[file : file + 2].tolist()))
                except DamageError:  # Only the samples of the episodes that it touches fail.
                    self._damaged_files.add(file)
            if self.store.states[slot] == UNREAD:
                self._put_unread(index, index + 1)

    def _run_around(self, index: int, start: int, stop: int) -> tuple[int, int]:
        """The episodes of a file that are read with this one. The first few come alone, so that no start is slow."""
        ((segment, *_),) = self.episodes.part(index, index + 1).spans
        is_long = stop - start > _READ_TOGETHER
        if not (is_long and isinstance(segment, RandomAccess) and (size := segment.least_episodes_read())):
            return start, stop
        states = self.store.states[slice(*self.indices.searchsorted([start, stop]))]
        if np.count_nonzero(states != UNREAD) >= _READ_ALONE:
            size *= -(-_READ_TOGETHER // size)
        first = index - (index - start) % size
        return first, min(first + size, stop)

    def _put_unread(self, start: int, stop: int) -> None:
        for block in self._blocks(start, stop):
            slots = self.indices.searchsorted(block.fact("index"))
            if (block.lengths != self.lengths[slots]).any():
                raise Error(f"{block.values('source')[0]}: it has changed since it was opened. Start again.")
            if (self.store.states[slots] == UNREAD).any():
                self._put(block)

    def _put(self, block: Block) -> None:
        located, dtypes = self._fields.options.located, self.store.dtypes
        locators = iter(self.episodes.locators(block.fact("index"), located) if located else itertools.repeat({}))
        for run in block.runs():
            columns, slots = (
                columns_by_name(run, self._fields.asked),
                self.indices.searchsorted(run.fact("index")),
            )
            self._refuse_others(run, columns)
            kept = {field.name: columns.get(field.name) for field in self._fields.each if field.is_kept}
            fitting = {name: own for name, own in kept.items() if own is not None and is_of(own, dtypes.get(name))}
            others, extras = {name: own for name, own in kept.items() if name not in fitting}, None
            if others or located:
                extras = [
                    {name: compact(own, start, stop) for name, own in others.items()} | next(locators)
                    for start, stop in itertools.pairwise(run.bounds.tolist())
                ]
            first = int(self.first_rows[slots[0]])
            self.store.put(slots, range(first, first + run.num_rows), fitting, extras)

    def _refuse_others(self, run: Block, names: Iterable[str]) -> None:
        """All samples have the same keys, so a member of a group that turns up late cannot be added."""
        for name in names:
            if name not in self._known_names and _tree.is_within(name, self._fields.asked):
                raise UsageError(
                    f"{run.values('source')[0]}: episode {run.ids[0]} has {name}, and the first has not. Ask for it "
                    "by its own name too, or name only the members of its group that you want."
                )


def is_of(column: Array, dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and (column.dtype, column.shape[1:]) == (dtype.base, dtype.shape)


def compact(column: Array | None, start: int, stop: int) -> Array:
    """These rows, or just one row if they all have the same text or no value."""
    if column is None:
        return _columns.object_array([None])
    own = column[start:stop]
    is_constant = own.dtype == object and own.ndim == 1 and _columns.text_kind(own) and len(set(own)) == 1
    return own[:1] if is_constant else own
