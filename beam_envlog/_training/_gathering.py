"""Gathers the values of some samples, with their pictures still encoded."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import OpenFiles
from beam_envlog._model import _tree
from beam_envlog._model._columns import Array
from beam_envlog._passes import _depths
from beam_envlog._system import _files
from beam_envlog._system._scratch import PerProcess
from beam_envlog._training._fields import EPISODE_INDEX, PAD_SUFFIX, STEP_INDEX, AskedField, Fields, reading
from beam_envlog._training._frame_cache import FrameCache
from beam_envlog._training._loading import Loader
from beam_envlog._training._results import ResultLoader
from beam_envlog._training._store import READ, UNUSUAL

# By name, it has either one array for all samples, or a list with each sample's values at the field's offsets.
Gathered = dict[str, Array | list[Sequence[Any]]]


class _Reach(NamedTuple):
    """Which rows around a sample's own one field takes."""

    name: str
    mask_name: str
    is_in_table: bool
    last_rows: Array
    low: int
    high: int
    offsets: Array | None  # A list of them has an axis for the sample before it here.
    is_run: bool  # It takes each row from `low` to `high` once, in order.

    @classmethod
    def of(cls, field: AskedField, is_in_table: bool, last_rows: Array) -> "_Reach":
        name, own = field.name, field.offsets
        offsets, is_run = own[np.newaxis] if own.ndim else None, bool((np.diff(own.ravel()) == 1).all())
        return cls(name, name + PAD_SUFFIX, is_in_table, last_rows, int(own.min()), int(own.max()), offsets, is_run)


class Gatherer:
    def __init__(self, loader: Loader | ResultLoader, fields: Fields, frames: FrameCache) -> None:
        self._frames = frames
        self._loader, self._fields, self._files = loader, fields, PerProcess(OpenFiles)
        self._last_rows = _last_rows(loader, fields.each)
        self._options = dataclasses.replace(fields.options, unused=(), located=())
        self._reaches = [_Reach.of(f, f.name in loader.store.dtypes, self._last_rows[f.name]) for f in fields.each]
        self._keys = dict.fromkeys(field.name for field in fields.each)  # The fields come before their masks.
        self._others = [field for field in fields.each if field.name not in loader.store.dtypes]
        tabled = [own for own in self._reaches if own.is_in_table]
        self._low, self._high = min([0, *(own.low for own in tabled)]), max([0, *(own.high for own in tabled)])

    def gather(self, slots: Array, steps: Array) -> Gathered:
        """For the samples at these steps of these episodes."""
        loader, store = self._loader, self._loader.store
        is_usual = not (store.states[slots] != READ).any()
        if not is_usual:
            loader.load(slots)
            is_usual = not (store.states[slots] == UNUSUAL).any()
        rows, masks = {}, {}
        for field in self._fields.each:
            rows[field.name], mask = self._rows(field, slots, steps)
            if mask is not None:
                masks[field.name + PAD_SUFFIX] = mask
        taken = store.take(loader.first_rows[slots], {name: rows[name] for name in store.dtypes if name in rows})
        others = [field for field in self._fields.each if not (is_usual and field.name in taken)]
        values: Gathered = {**dict.fromkeys(rows, steps), **taken}
        if others:

            def fetch(sample: int) -> list[Sequence[Any]]:
                own = {field.name: rows[field.name][sample : sample + 1].ravel() for field in others}
                return self._fetched(int(slots[sample]), others, own, taken, sample)

            by_sample = _files.in_parallel(fetch, range(len(slots)), 16 if loader.is_remote else 1)
            values |= {field.name: list(own) for field, own in zip(others, zip(*by_sample))}
        return values | masks | {EPISODE_INDEX: loader.indices[slots], STEP_INDEX: steps}

    def gather_one(self, slot: int, step: int) -> Gathered:
        """As `gather`. For one sample NumPy's calls cost more than their work, so this counts in plain numbers."""
        loader, store = self._loader, self._loader.store
        if store.states.item(slot) != READ:
            return self.gather(np.array([slot]), np.array([step]))
        first, start = loader.first_rows.item(slot), max(step + self._low, 0)
        records = store.records(first + start, first + min(step + self._high + 1, loader.lengths.item(slot)))
        values: dict[str, Any] = self._keys.copy()
        other_rows = {}
        for name, mask_name, is_in_table, last_rows, low, high, offsets, is_run in self._reaches:
            if offsets is None:
                row = min(max(step + low, 0), last_rows.item(slot)) if low else step
                if is_in_table:
                    values[name] = records[name][row - start : row - start + 1].copy()
                else:
                    other_rows[name] = np.array([row])
            elif is_in_table and is_run and step + low >= 0 and step + high <= last_rows.item(slot):
                values[name] = records[name][np.newaxis, step + low - start : step + high + 1 - start].copy()
                values[mask_name] = np.zeros(offsets.shape, bool)
            else:
                rows, values[mask_name] = _nearest(step + offsets, last_rows.item(slot))
                if is_in_table:
                    values[name] = records[name][rows - start]
                else:
                    other_rows[name] = rows[0]
        if other_rows:
            for name, window in zip(other_rows, self._fetched(slot, self._others, other_rows, {}, 0)):
                values[name] = [window]
        values[EPISODE_INDEX], values[STEP_INDEX] = loader.indices[slot : slot + 1], np.array([step])
        return values

    def _fetched(
        self, slot: int, fields: Sequence[AskedField], rows: dict[str, Array], taken: Mapping[str, Array], sample: int
    ) -> list[Sequence[Any]]:
        """One sample's values of these fields. `taken` has what the table gave for all samples."""
        found: dict[str, Any] = self._frames.held(slot, rows)
        if len(found) == len(fields):
            return list(found.values())
        rest = [field for field in fields if field.name not in found] if found else fields
        extras = self._loader.extras(slot)
        names = [field.name for field in rest if not field.is_kept and field.name not in extras]
        unlocated = self._unlocated(slot, rows, names) if names else {}
        for field in rest:
            if (name := field.name) in unlocated:
                found[name] = self._frames.passed(name, slot, rows[name], unlocated[name])
            elif (extra := extras.get(name)) is not None and field.is_kept:
                found[name] = self._frames.passed(name, slot, rows[name], extra.take(rows[name], 0, mode="clip"))
            elif extra is not None:
                found[name] = self._frames.fetched(name, slot, rows[name], extra, self._files.value)
            elif name in taken:
                found[name] = taken[name][sample] if field.offsets.ndim else taken[name][sample : sample + 1]
            if field.picture and field.picture.is_depth:
                _check_unit(field, found[name][0], self._loader.indices.item(slot))
        return [found[field.name] for field in fields]

    def _rows(self, field: AskedField, slots: Array, steps: Array) -> tuple[Array, Array | None]:
        """The nearest rows that exist, and for a list of offsets which of them stand in for others."""
        offsets = field.offsets
        if not offsets.ndim:
            if not offsets:
                return steps, None
            return np.minimum(np.maximum(steps + offsets, 0), self._last_rows[field.name][slots]), None
        return _nearest(steps[:, None] + offsets, self._last_rows[field.name][slots][:, None])

    def _unlocated(self, slot: int, rows: dict[str, Array], names: list[str]) -> dict[str, Any]:
        """Large fields that have no locator are read with all the rows in between, or more."""
        every = np.concatenate([rows[name] for name in names])
        start, stop = int(every.min()), int(every.max()) + 1
        index, options = int(self._loader.indices[slot]), reading(self._options, names)
        tree = self._loader.episodes.read_rows(index, start, stop, options)
        columns = {name: _tree.get(tree, path) for path, name in _tree.column_names(tree).items()}
        return {
            name: list(columns[name][rows[name] - start]) if name in columns else [None] * len(rows[name])
            for name in names
        }


def _nearest(wanted: Array, last: Array | int) -> tuple[Array, Array]:
    rows = np.minimum(np.maximum(wanted, 0), last)
    return rows, rows != wanted


def _check_unit(field: AskedField, value: Any, index: int) -> None:
    """For depth. Only the first episode of each source has been looked at."""
    if field.stored_frame and hasattr(value, "dtype"):
        places = {field.stored_frame.base.name: "the first episode", np.dtype(value.dtype).name: f"episode {index}"}
        _depths.refuse(field.name, places)


def _last_rows(loader: Loader | ResultLoader, fields: Sequence[AskedField]) -> dict[str, Array]:
    """For each field and slot, the last row with a value. Filler is none."""
    groups, numbers = loader.action_fields()
    by_pattern: dict[tuple[bool, ...], Array] = {}
    found = {}
    for field in fields:
        is_within = {own: _tree.is_within(field.name, own) for own in set(groups)}
        if (pattern := tuple(is_within[own] for own in groups)) not in by_pattern:
            by_pattern[pattern] = loader.lengths - 1 - (loader.has_filler & np.array(pattern, bool)[numbers])
        found[field.name] = by_pattern[pattern]
    return found
