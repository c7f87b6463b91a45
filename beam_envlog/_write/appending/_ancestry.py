"""Finds which earlier unit a source is, although it may have been moved, copied, edited or added to."""

import functools
from collections.abc import Sequence

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._passes._fingerprints import UNKNOWN
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files, _stamps
from beam_envlog._write.appending import _by_episodes, _units
from beam_envlog._write.appending._ledger import Known, Ledger
from beam_envlog._write.appending._units import Mark, Unit

_TELLING_EPISODES = 3
_PROBES = 8  # This many episodes of a unit in a new place are read, to see whether it is an old one.


class Ancestry:
    def __init__(self, plan: Plan, ledger: Ledger, units: Sequence[Unit]) -> None:
        self._plan, self._ledger = plan, ledger
        self.earlier = {known.location: known for known in ledger.known}
        self.current = {_files.shown(unit.location) for unit in units}
        self._shards = {seen.location: seen for seen in ledger.seen}
        self._by_clue: dict[str, list[Known]] = {}
        for known in ledger.known:
            for clue in (known.sample, _files.basename(known.location)):
                self._by_clue.setdefault(clue, []).append(known)

    def is_plain_copy(self, unit: Unit, known: Known | None, is_same: bool | None) -> bool:
        """Whether it is the copy of a unit without fingerprints, which is among the sources too."""
        if known is None or known.episodes is not None or is_same is False:
            return False
        if is_same is None and not unit.may_grow:  # It may as well be an edited copy.
            return False
        return known.location in self.current and known.location != _files.shown(unit.location)

    def _is_gone(self, known: Known) -> bool:
        is_local = not _files.store_of(location := _files.locate(known.location)).requests_are_slow
        return known.location not in self.current and (not is_local or _files.kind(location) is None)

    def of(self, unit: Unit) -> tuple[Known | None, bool | None, Array | None]:
        """What it was, whether its files are the same as then, and its table of episodes if that had to be made."""
        if known := self.earlier.get(_files.shown(unit.location)):
            return known, self._has_same_files(unit, known, trusts_times=True), None
        name = _files.basename(unit.location)
        lookalikes = [k for k in self._by_clue.get(unit.sample, ()) if not unit.may_grow or k.location.endswith(name)]
        for known in lookalikes:
            is_same = self._has_same_files(unit, known, trusts_times=self._is_gone(known))
            if is_same or (is_same is None and known.episodes is None):
                return known, is_same, None
        if not unit.may_grow:
            return self._by_content(unit)
        # A shard's name is in its ids, and says when it was begun.
        namesakes = self._by_clue.get(name, [])
        if known := next((known for known in namesakes if self.has_grown_from(unit, known)), None):
            return known, False, None
        return self._by_content(unit) if namesakes else (None, False, None)

    def _has_same_files(self, unit: Unit, known: Known, trusts_times: bool) -> bool | None:
        marks = {name: Mark(*mark) for name, mark in known.files.items()}
        return _units.are_same(unit, marks, known.sample, trusts_times)

    def has_grown_from(self, unit: Unit, known: Known) -> bool:
        """A log is only ever added to, so a sample of what it had shows that it is the same one."""
        own = self._shards.get(known.location)
        stamps = unit.spans[0].segment.stamps if unit.may_grow else ()
        return bool(
            own and stamps and stamps[0].size > own.size and _stamps.digest(stamps[0].location, own.size) == own.digest
        )

    def _by_content(self, unit: Unit) -> tuple[Known | None, bool | None, Array | None]:
        """A copy has all episodes of its original. One that was moved and then edited has most of them."""
        prints, holders = self.fingerprints
        rows = np.unique(np.linspace(0, unit.num_episodes - 1, _PROBES if len(prints) else 0).astype(np.int64))
        probes = _by_episodes.fingerprints(self._plan, unit, rows)
        hits = {n for own in probes for n in holders[prints.searchsorted(own) : prints.searchsorted(own, "right")]}
        if not hits:
            return None, False, None
        table, shared = self.table(unit, None), {}
        is_reordered = bool(unit.spans[0].segment.legend.realigned(self._plan.episodes.meaning))
        for number in sorted(hits):
            known = self._ledger.known[number]
            assert known.episodes is not None
            is_there = np.isin(known.episodes[:, 0], table[:, 0])
            share = is_there[(known.episodes != UNKNOWN).all(axis=1)].mean() if known.episodes.all(axis=1).any() else 0
            is_related = self._is_gone(known) or _files.basename(known.location) == _files.basename(unit.location)
            # Two sources can have a few equal episodes by chance, and a copy needs no reordering.
            is_telling = len(np.unique(known.episodes[is_there, 0])) >= _TELLING_EPISODES and not is_reordered
            if (is_related or is_telling) and (share == 1 or (share >= 0.5 and known.location not in self.current)):
                shared[number] = int(is_there.sum())
        return (
            (self._ledger.known[max(shared, key=shared.__getitem__)], False, table) if shared else (None, False, None)
        )

    @functools.cached_property
    def fingerprints(self) -> tuple[Array, Array]:
        """All that are known, sorted, each with the place of its unit in the ledger."""
        own = [np.zeros(0, np.uint64) if k.episodes is None else k.episodes[:, 0] for k in self._ledger.known]
        prints = np.concatenate([np.zeros(0, np.uint64), *own])
        order = np.argsort(prints)[np.count_nonzero(prints == UNKNOWN) :]
        return prints[order], np.repeat(np.arange(len(own)), list(map(len, own)))[order]

    def table(self, unit: Unit, trusted: Array | None) -> Array:
        """`trusted` has fingerprints of its first episodes that need not be taken again."""
        table = _by_episodes.unread_table(unit)
        rows = np.arange(len(table))
        if trusted is not None:
            table[: len(trusted), 0] = trusted[: len(table)]
            rows = np.flatnonzero(table[: len(trusted), 0] == UNKNOWN)
        table[rows, 0] = _by_episodes.fingerprints(self._plan, unit, rows)
        return table
