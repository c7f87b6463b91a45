"""Gathers the values of some samples, with their pictures still encoded."""

import dataclasses
from collections.abc import Sequence
from typing import Any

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


class Gatherer:
    def __init__(self, loader: Loader | ResultLoader, fields: Fields, frames: FrameCache) -> None:
        self._frames = frames
        self._loader, self._fields, self._files = loader, fields, PerProcess(OpenFiles)
        self._last_rows = _last_rows(loader, fields.each)
        self._options = dataclasses.replace(fields.options, unused=(), located=())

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
                slot = int(slots[sample])
                own = {field.name: rows[field.name][sample : sample + 1].ravel() for field in others}
                found: dict[str, Any] = self._frames.held(slot, own)
                if len(found) == len(others):
                    return list(found.values())
                rest, extras = [field for field in others if field.name not in found], loader.extras(slot)
                unlocated = self._unlocated(slot, own, [f.name for f in rest if not f.is_kept and f.name not in extras])
                for field in rest:
                    if (name := field.name) in unlocated:
                        found[name] = self._frames.passed(name, slot, own[name], unlocated[name])
                    elif (extra := extras.get(name)) is not None and field.is_kept:
                        found[name] = self._frames.passed(name, slot, own[name], extra.take(own[name], 0, mode="clip"))
                    elif extra is not None:
                        found[name] = self._frames.fetched(name, slot, own[name], extra, self._files.value)
                    elif name in taken:
                        found[name] = taken[name][sample] if field.offsets.ndim else taken[name][sample : sample + 1]
                for field in rest:
                    _check_unit(field, found[field.name][0], int(loader.indices[slot]))
                return [found[field.name] for field in others]

            by_sample = _files.in_parallel(fetch, range(len(slots)), 16 if loader.is_remote else 1)
            values |= {field.name: list(own) for field, own in zip(others, zip(*by_sample))}
        return values | masks | {EPISODE_INDEX: loader.indices[slots], STEP_INDEX: steps}

    def _rows(self, field: AskedField, slots: Array, steps: Array) -> tuple[Array, Array | None]:
        """The nearest rows that exist, and for a list of offsets which of them stand in for others."""
        offsets = field.offsets
        if not offsets.ndim:
            if not offsets:
                return steps, None
            return np.minimum(np.maximum(steps + offsets, 0), self._last_rows[field.name][slots]), None
        wanted = steps[:, None] + offsets
        rows = np.minimum(np.maximum(wanted, 0), self._last_rows[field.name][slots][:, None])
        return rows, rows != wanted

    def _unlocated(self, slot: int, rows: dict[str, Array], names: list[str]) -> dict[str, Any]:
        """Large fields that have no locator are read with all the rows in between, or more."""
        if not names:
            return {}
        every = np.concatenate([rows[name] for name in names])
        start, stop = int(every.min()), int(every.max()) + 1
        index, options = int(self._loader.indices[slot]), reading(self._options, names)
        tree = self._loader.episodes.read_rows(index, start, stop, options)
        columns = {name: _tree.get(tree, path) for path, name in _tree.column_names(tree).items()}
        return {
            name: list(columns[name][rows[name] - start]) if name in columns else [None] * len(rows[name])
            for name in names
        }


def _check_unit(field: AskedField, value: Any, index: int) -> None:
    """Only the first episode of each source has been looked at."""
    if field.picture and field.picture.is_depth and field.stored_frame and hasattr(value, "dtype"):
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
