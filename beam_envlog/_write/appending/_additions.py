"""Finds the episodes that a dataset lacks, and what it is to remember of its sources."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._range import EpisodeRange, Span
from beam_envlog._model._columns import Array
from beam_envlog._passes._fingerprints import UNKNOWN
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import DAMAGED, Outcome
from beam_envlog._system import _files
from beam_envlog._write._roster import Roster
from beam_envlog._write.appending import _by_episodes, _by_files, _units
from beam_envlog._write.appending._ancestry import Ancestry
from beam_envlog._write.appending._ledger import NOT_READ, Known, Ledger, Seen
from beam_envlog._write.appending._units import Mark, Unit


class Additions(NamedTuple):
    episodes: EpisodeRange
    seen: list[Seen]  # This and `known` are the ledger's lists once the episodes are added.
    known: list[Known]
    redone: dict[int, Outcome]  # It has, by origin, the earlier outcome of episodes that were damaged or unfinished.


def everything(plan: Plan, takes_fingerprints: bool) -> Additions:
    """For a new dataset."""
    units, known = _units.with_cheap_digests(_units.units_of(plan)), []
    for unit in units:
        known.append(_remembered(unit))
        if takes_fingerprints and sum(len(span.indices) for span in unit.spans) == unit.num_episodes:
            origins = np.concatenate([np.arange(span.indices.start, span.indices.stop) for span in unit.spans])
            known[-1] = known[-1]._replace(episodes=_by_episodes.unread_table(unit), origins=origins)
    seen = [Seen.of(_source_of(unit), span) for unit in units for span in unit.spans]
    return Additions(plan.episodes, seen, known, {})


def _remembered(unit: Unit) -> Known:
    return Known(_files.shown(unit.location), {unit.name_of(f): mark for f, mark in unit.marks.items()}, unit.sample)


def _source_of(unit: Unit) -> str:
    return (unit.spans[0].segment.source if unit.may_grow else None) or unit.location


def lacking(plan: Plan, ledger: Ledger) -> Additions:
    highest = max((int(Roster.unpack(part.roster).indices.max()) for part in ledger.parts), default=-1)
    return _Search(plan, ledger, max(ledger.next_origin, highest + 1)).run()


class _Search:
    """Gives each episode that is due the next origin, in the order of the sources."""

    def __init__(self, plan: Plan, ledger: Ledger, origin: int) -> None:
        self._plan, self._ledger, self._origin = plan, ledger, origin
        self._units = _units.units_of(plan)
        self._ancestry = Ancestry(plan, ledger, self._units)
        self._earlier, self._current = self._ancestry.earlier, self._ancestry.current
        self._known, self._spans, self._seen = dict(self._earlier), list[Span](), list[Seen]()
        self._noted: dict[str, Seen] = {}  # These replace the entries of shards that have fingerprints.
        self._redone: dict[int, Outcome] = {}

    def run(self) -> Additions:
        ancestry = list(map(self._ancestry.of, self._units))
        # Without fingerprints there are only files to go by, and for a unit without an ancestor only older entries.
        blind = [unit for unit, (known, *_) in zip(self._units, ancestry) if known is None or known.episodes is None]
        places = {known.location for known, *_ in ancestry if known and known.episodes is None}

        def is_of_use(seen: Seen) -> bool:
            own = seen.location if seen.location in self._earlier else seen.source
            return own in places or own not in self._earlier

        entries = list(filter(is_of_use, self._ledger.seen))
        self._seen = list(itertools.filterfalse(is_of_use, self._ledger.seen))
        segments = [(_source_of(unit), span.segment) for unit in blind for span in unit.spans]
        copies = {
            id(span.segment)
            for unit, (known, is_same, _) in zip(self._units, ancestry)
            if self._ancestry.is_plain_copy(unit, known, is_same)
            for span in unit.spans
        }
        segments = [pair for pair in segments if id(pair[1]) not in copies]
        found, left = _by_files.find(segments, entries)
        findings, self._seen = dict(zip((id(segment) for _, segment in segments), found)), self._seen + left
        for unit, (known, is_same, table) in zip(self._units, ancestry):
            if known and known.episodes is not None:
                self._add_by_episodes(unit, known, is_same, table)
            elif not self._ancestry.is_plain_copy(unit, known, is_same):
                self._add_by_files(unit, known, is_same, [findings[id(span.segment)] for span in unit.spans])
        episodes = EpisodeRange(tuple(self._spans), self._plan.episodes.meaning)
        seen = [*(own for own in self._seen if own.location not in self._noted), *self._noted.values()]
        return Additions(episodes, seen, list(self._known.values()), self._redone)

    def _add_by_episodes(self, unit: Unit, known: Known, is_same: bool | None, table: Array | None) -> None:
        assert known.episodes is not None
        name = _files.shown(unit.location)
        # An unfinished or damaged episode is made up for only once, so a copy does not inherit it.
        if name != known.location and (known.location in self._current or self._known.get(known.location) is not known):
            known = known._replace(pending={})
        elif name != known.location:
            self._known[known.location] = known._replace(pending={})
        assert known.episodes is not None
        damaged = [row for row, (_, outcome) in known.pending.items() if outcome == DAMAGED]
        if is_same and not damaged:
            files = known.files if name == known.location else _remembered(unit).files
            self._known[name] = known._replace(location=name, files=files)
            self._note_shard(unit)
            return
        if table is None:
            trusted = None
            if is_same or self._ancestry.has_grown_from(unit, known):
                trusted = known.episodes[known.episodes[:, 1] != 0, 0].copy()
                trusted[list(damaged if is_same else known.pending)] = UNKNOWN
            table = self._ancestry.table(unit, trusted)
        due, episodes, pending, redone = _by_episodes.compare(unit, table, known)
        if damaged:  # A copy that was damaged when it was first met could not be known for one.
            was_damaged = np.isin(episodes[due, 1], known.episodes[damaged, 1])
            due = due[~(was_damaged & np.isin(episodes[due, 0], self._ancestry.fingerprints[0]))]
        self._redone |= redone
        self._remember(unit, episodes=episodes, pending=pending, origins=self._take(unit, due, len(episodes)))
        self._note_shard(unit)

    def _note_shard(self, unit: Unit) -> None:
        """Keeps the sample by which a shard is known once it has grown."""
        if unit.may_grow:
            self._noted[_files.shown(unit.location)] = Seen.of(_source_of(unit), unit.spans[0])._replace(outcomes=[])

    def _add_by_files(
        self, unit: Unit, known: Known | None, is_same: bool | None, findings: Sequence[_by_files.Finding]
    ) -> None:
        counts = [span.segment.num_episodes for span in unit.spans]
        firsts = itertools.accumulate(counts, initial=0)
        runs = [np.arange(first + own.start, first + count) for first, count, own in zip(firsts, counts, findings)]
        due, is_new = np.concatenate(runs), not any(own.start or own.redone for own in findings)
        if known and is_same is False and not len(due) and not unit.may_grow:
            _by_files.refuse(unit.location)
        # A log is only ever added to, so its sample settles it. Any other file may have been edited in place.
        if known and not is_same and not unit.may_grow:
            old = {
                stamp.location for span, own in zip(unit.spans, findings) if own.start for stamp in span.segment.stamps
            }
            marks = {name: Mark(*mark) for name, mark in known.files.items()}
            if is_same is None or (are_same := _units.have_same_bytes(unit, old, marks, trusts_times=True)) is None:
                _by_files.refuse_in_doubt(unit.location)
            if not are_same:
                _by_files.refuse(unit.location)
        origins = self._take(unit, due, unit.num_episodes)
        for span, run, finding in zip(unit.spans, runs, findings):
            first_index = int(origins[run[0]]) - finding.start if len(run) else self._origin - finding.start
            self._seen.append(finding.seen or Seen.of(_source_of(unit), span._replace(first_index=first_index)))
            self._redone |= finding.redone
        if known and known.location not in self._current:
            self._known.pop(known.location, None)
        if known and is_same and known.location == _files.shown(unit.location):
            return
        self._remember(unit, **{"episodes": _by_episodes.unread_table(unit), "origins": origins} if is_new else {})

    def _remember(self, unit: Unit, **more: Any) -> None:
        # Fingerprints make digests needless.
        known = _remembered(unit if more else _units.with_cheap_digests([unit])[0])._replace(**more)
        self._known[known.location] = known

    def _take(self, unit: Unit, due: Array, count: int) -> Array:
        """Plans the reading of these rows, and returns the origin of each of `count` rows."""
        origins = np.full(count, NOT_READ)
        origins[due] = self._origin + np.arange(len(due))
        self._spans += _spans(unit, due, self._origin)
        self._origin += len(due)
        return origins


def _spans(unit: Unit, due: Array, origin: int) -> Iterator[Span]:
    first = 0
    for segment, *_ in unit.spans:
        numbers = due[slice(*due.searchsorted([first, first + segment.num_episodes]))] - first
        for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1) if len(numbers) else ():
            yield Span(segment, origin - int(run[0]), int(run[0]), int(run[-1]) + 1)
            origin += len(run)
        first += segment.num_episodes
