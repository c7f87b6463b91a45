"""Reads the episodes in one TFRecord file, or single pictures of them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import google_crc32c
import numpy as np

from beam_envlog._formats._abilities import KeepsState, Lister, Listing, Locator, OpenFiles, RandomAccess
from beam_envlog._formats._segment import EpisodesDamageError, ReadOptions
from beam_envlog._formats._segment_reading import read_episodes
from beam_envlog._formats.rlds import _decoding, _mapping, _tfrecord
from beam_envlog._formats.rlds._decoding import Example
from beam_envlog._formats.rlds._features import Feature
from beam_envlog._formats.rlds._mapping import Stored
from beam_envlog._formats.rlds._schemes import ForeignScheme, OwnScheme, unpacked_ids
from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._system import _cache, _files
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError, UsageError, _MalformedError

_MOST_HEADER_BYTES = 64  # No more than this lies between two items of a list.
_NULL = -1  # This is the size of a row that has no value.
T = TypeVar("T")
_LOCATOR_ROW_BYTES = 24


def has_an_item_for_each_row(feature: Feature) -> bool:
    is_packed = feature.kind == "tensor" and feature.encoding in ("bytes", "zlib") and None not in feature.shape
    return feature.depth == 1 and (feature.kind == "image" or is_packed)


@dataclass(frozen=True)
class ItemLocator(Locator):
    stamp: Stamp
    feature: Feature
    stored: Stored | None  # A dataset of ours has this to restore the values.
    items: Array  # For each row, it has the start in the file, the size and the checksum.

    @classmethod
    def of(
        cls, stamp: Stamp, example: Example, position: int, rows: int, feature: Feature, stored: Stored | None
    ) -> "ItemLocator":
        """The example's bytes start at `position` in the file."""
        found, record = [], example.record.obj
        assert isinstance(record, bytes)
        items, (at, _) = example.items(feature.name), example.places[feature.name]
        if len(items) != rows or not isinstance(items, list):
            raise _MalformedError(f"has {len(items)} values for {feature.name} where {rows} are due")
        for item in items:
            at = record.index(item, at, at + _MOST_HEADER_BYTES + len(item)) + len(item)
            found.append((position + at - len(item), len(item), google_crc32c.value(item)))
        table = np.array(found, np.int64)
        if stored and stored.nulls:
            table[example.column(stored.nulls), 1] = _NULL
        return cls(stamp, feature, stored, table)

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        self.stamp.check_if_cheap()
        return [self._value(*self.items[row].tolist()) for row in rows]

    def _value(self, start: int, size: int, checksum: int) -> Any:
        if size == _NULL:
            return None
        item = _files.read(self.stamp.location, start, start + size)
        try:
            if google_crc32c.value(item) != checksum:
                raise _MalformedError("fails its checksum")
            column = _decoding.column_of_items([item], self.feature)
        except _MalformedError as error:
            raise DamageError(f"{_files.shown(self.stamp.location)}: the value at byte {start} {error}") from None
        return (_mapping.restore_column(column, None, self.stored) if self.stored else column)[0]


class _Positions:
    """Where a file's records start. TFRecord has no index, so headers are walked, and only as far as needed."""

    def __init__(self) -> None:
        self._known = {0: 0}  # Threads may add the same entry twice, which does no harm.

    def span(self, window: _files.Window, number: int, count: int) -> tuple[int, int]:
        for at in range(min(number + 1, len(self._known) - 1), number + 1):
            try:
                self._known[at + 1] = _tfrecord.record_end(window, self._known[at])
            except _MalformedError as error:
                # The way to all later records is lost with this header.
                cause = f"{_files.shown(window.location)}: the record at byte {self._known[at]} {error}"
                raise EpisodesDamageError(cause, at, count - 1) from None
        return self._known[number], self._known[number + 1]


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordFile(KeepsState, RandomAccess):
    scheme: OwnScheme | ForeignScheme
    plan_id: str
    packed_ids: str | None = None  # The manifest has these, unless an earlier release wrote it.
    may_list_by_reading: bool = False

    least_episode_bytes = 2048  # That is what the objects around a parsed record take.
    lists_by_reading = True

    def stored_ids(self) -> list[str] | None:
        if not isinstance(self.scheme, OwnScheme):
            return None
        if self.packed_ids or not self.may_list_by_reading:
            return unpacked_ids(self.packed_ids or "", self.num_episodes)
        with contextlib.suppress(DamageError):  # Reading will say so, or skip it.
            items = read_episodes(self, 0, self.num_episodes, 0, ReadOptions())
            return [id for item in items if isinstance(item, Block) for id in item.values("id")]
        return []

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        return _RecordDecoder(self, options, cached).listing

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        reader = _RecordDecoder(self, ReadOptions(located=names), cached=True)
        return [reader.locators(number) for number in numbers]


class _RecordDecoder:
    def __init__(self, file: RecordFile, options: ReadOptions, cached: bool) -> None:
        self._file, self._options = file, options
        # Passing over large records on a disk takes only their headers. On a store, that would be a request each.
        skims = not file.requests_are_slow and (cached or file.stored_bytes > file.num_episodes << 16)
        self._window = _files.Window(file.location, file.stored_bytes, 0 if skims else None)
        self._positions: _Positions = _cache.indexes.get((file.plan_id, file.location)) or _Positions()
        _cache.indexes.put((file.plan_id, file.location), self._positions, 100 * file.num_episodes)
        features = file.scheme.step_features() if options.located else []
        named = [(_tree.name_of(path), feature, stored) for path, feature, stored in features]
        names = [name for name, *_ in named]
        self._located = [
            (name, feature, stored)
            for name, feature, stored in named
            if name in options.located and names.count(name) == 1 and has_an_item_for_each_row(feature)
        ]

    def _open(self, number: int) -> Example:
        file = self._file
        try:
            start, end = self._positions.span(self._window, number, file.num_episodes)
            if number == file.num_episodes - 1 and end != file.stored_bytes:
                raise UsageError(
                    f"{_files.shown(file.location)}: it holds more than the {file.num_episodes} episodes that "
                    "dataset_info.json lists. Correct its shardLengths, or remove them to have the records counted."
                )
            return Example(_tfrecord.read_record(self._window, start, end))
        except _MalformedError as error:
            raise self._damage(number, error) from None

    def _damage(self, number: int, cause: object) -> DamageError:
        position = self._positions.span(self._window, number, self._file.num_episodes)[0]
        name = _files.shown(self._file.location)
        return EpisodesDamageError(f"{name}: the record at byte {position} {cause}", number, number)

    def _blaming(self, work: Callable[[int, int], T], start: int, stop: int) -> T:
        """Works on some records together. If that fails, it finds the one at fault."""
        try:
            return work(start, stop)
        except _MalformedError as error:
            for number in range(start, stop) if stop - start > 1 else ():
                self._blaming(work, number, number + 1)
            raise self._damage(start, error) from None

    def listing(self, start: int, stop: int) -> Listing:
        scheme, examples = self._file.scheme, [self._open(number) for number in range(start, stop)]
        facts = self._blaming(lambda low, high: scheme.facts(examples[low - start : high - start]), start, stop)
        lengths = np.asarray(facts["num_steps"], np.int64)
        for number in range(start, stop) if self._located else ():  # This spares a second reading of the records.
            if rows := int(lengths[number - start]):
                found = self._locate(number, examples[number - start], rows)
                _cache.chunks.put(self._key_of(number), found, _LOCATOR_ROW_BYTES * rows * len(found))

        def decode(low: int, high: int) -> Block:
            own = slice(low - start, high - start)
            return scheme.block(examples[own], lengths[own], self._options)

        return Listing(facts, functools.partial(self._blaming, decode))

    def _key_of(self, number: int) -> Hashable:
        return self._file.plan_id, self._file.location, number, self._options.located

    def _locate(self, number: int, example: Example, rows: int) -> dict[str, Locator]:
        position = self._positions.span(self._window, number, self._file.num_episodes)[0] + _tfrecord.HEADER.size
        try:
            return {
                name: ItemLocator.of(self._file.stamps[0], example, position, rows, feature, stored)
                for name, feature, stored in self._located
            }
        except _MalformedError as error:
            raise self._damage(number, error) from None

    def locators(self, number: int) -> dict[str, Locator]:
        found: dict[str, Locator] | None = _cache.chunks.get(self._key_of(number)) if self._located else {}
        _cache.chunks.discard(self._key_of(number))
        if found is None:
            example = self._open(number)
            facts = self._blaming(lambda *_: self._file.scheme.facts([example]), number, number + 1)
            found = self._locate(number, example, int(facts["num_steps"][0]))
        return found
