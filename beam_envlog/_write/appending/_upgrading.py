"""Makes a record for a dataset of format 2, from the ids that it stores and what its ledger has of each source.

Such a ledger knew a source by its files, and with `--append` also by a fingerprint of each episode. A source's entries
are made when it is first listed again. Until then the ledger keeps what it had of it, in `earlier_sources`.
"""

import base64
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import may_grow
from beam_envlog._formats._reader import Source
from beam_envlog._formats._segment import Damaged, Segment
from beam_envlog._model import _facts, _identity, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array, object_array
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._passes import _entries, _fingerprints
from beam_envlog._passes._entries import UNPLACED, UPGRADED, Entries
from beam_envlog._system import _files, _stamps
from beam_envlog._video._frames import VideoFrame
from beam_envlog._write._job import Job
from beam_envlog._write._roster import Roster
from beam_envlog._write.appending._ledger import Ledger
from beam_envlog._write.appending._matching import name_within, refuse_edit
from beam_envlog._write.appending._present import LISTED, PICTURES, Present
from beam_envlog._write.appending._record import Record, Seen
from beam_envlog._write.layout import _published

_OF_DAMAGED, _OF_EMPTY = 0, 1
_PROBES = 3
_RENAME = "If these are new recordings under an old name, give their file or folder another name."


class _Unit(NamedTuple):
    """A dataset, or a shard of a log. Its files and segments are by their paths within it."""

    source: str
    location: str
    files: Mapping[str, Sequence[Any]]  # Each has its size, its time and perhaps a digest of every byte.
    segments: Mapping[str, Sequence[Any]]  # Each has a sample's digest, its bytes, its episodes and the unsettled ones.
    fingerprints: str | None  # Each episode has its own and a hash of its id, which is 0 once it has left.
    pending: Sequence[int]  # These episodes were damaged or unfinished.

    @property
    def table(self) -> Array:
        return np.frombuffer(base64.b64decode(self.fingerprints or ""), "<u8").reshape(-1, 2)


def record_of(job: Job, manifest: Mapping[str, Any], ledger: Ledger, present: Present) -> tuple[Record, list[Any]]:
    """Also returns what is left of the earlier sources."""
    units = [_Unit(*unit) for unit in ledger.earlier_sources]
    if ledger.record is None:
        record = _of_output(job, manifest, ledger, {unit.source for unit in units})
    else:
        record = Record.from_json(ledger.record, job.output)
    return _Recognition(record, units, present).run(manifest["episodes"]["filtered"]) if units else (record, [])


def take_keys(present: Present) -> None:
    """Reads the recognised episodes once, while their files still show that they are the same. A log needs none."""
    entries, count = present.record.entries, present.count
    is_due = entries.has(UPGRADED) & (entries["key"] == _entries.UNKNOWN) & ~present.record.are_logged
    present.look(np.flatnonzero(is_due[:count]), PICTURES)


def _of_output(job: Job, manifest: Mapping[str, Any], ledger: Ledger, sources: set[str]) -> Record:
    """The entries of the written and the damaged episodes, none of which has a segment yet."""
    roster = Roster.join([Roster.unpack(part.roster) for part in ledger.parts])
    origins, firsts, owners = np.unique(roster.origins, return_index=True, return_inverse=True)

    def fact(name: str) -> Array:
        batches = (_published.facts(job, part, name, np.arange(part.episodes)) for part in ledger.parts)
        return np.asarray(np.concatenate([np.zeros(0, object), *(own for batch in batches for own in batch)])[firsts])

    ids, homes, damaged = fact("id"), fact("source"), manifest["damaged"]
    places = {source: place for place, source in enumerate(dict.fromkeys(["", *(sources & set(homes))]))}
    plain_ids = object_array([_facts.split_copy(id)[0] for id in ids])
    written = {
        "origin": origins,
        "segment": np.array([places.get(home, 0) for home in homes], np.int32),
        "id": plain_ids,
        "first_id": np.where(plain_ids == ids, "", ids),
        "source": object_array(["" if home in places else home for home in homes]),
        "length": np.bincount(owners, roster.lengths).astype(np.int64),
    }
    skipped = {
        "origin": np.array([own["index"] for own in damaged], np.int64),
        "id": object_array([own["id"] for own in damaged]),
        "outcome": np.full(len(damaged), _entries.DAMAGED, np.int32),
    }
    entries = Entries.join([Entries(len(origins), written), Entries(len(damaged), skipped)])
    entries["flags"][:], entries["number"][:] = UPGRADED, np.arange(entries.count)
    return Record(list(map(Seen, places)), entries)


class _Recognition:
    """Gives the episodes that were converted then the segments that they have now, so that the matcher trusts them."""

    def __init__(self, record: Record, units: list[_Unit], present: Present) -> None:
        self._record, self._units, self._present = record, units, present
        self._found: list[tuple[int, int | None, int]] = []  # Each row has its entry, if it has one, and more flags.
        is_loose = np.array([not seen.mark for seen in record.segments], bool)[record.entries["segment"]]
        self._loose = set((rows := np.flatnonzero(is_loose)).tolist())
        self._by_name: dict[tuple[str, str], list[int]] = {}
        self._by_id: dict[str, list[int]] = {}
        for row, id, home in zip(rows.tolist(), record.ids(rows), record.homes(rows)):
            self._by_name.setdefault((home, name_within(id, home)), []).append(row)
            if not record.segments[record.entries["segment"][row]].source:
                self._by_id.setdefault(id, []).append(row)

    def run(self, filtered: int) -> tuple[Record, list[Any]]:
        """`filtered` is how many episodes the dataset's operations have dropped."""
        present, recorded = self._present, {seen.source for seen in self._record.segments if seen.mark}
        sources = {segment.source_name: source for source in present.plan.sources for segment in source.segments}
        by_source = present.rows_by_source(np.arange(present.count))
        self._recognise_shards()
        for name, rows in by_source.items():
            if (
                name not in recorded
                and not sources[name].is_log
                and (unit := self._unit_of(sources[name], rows, by_source))
            ):
                self._units.remove(unit)
                self._recognise(unit, sources[name], rows)
        record, rows = self._record, np.array([row for row, _, _ in self._found], np.int64)
        placed = np.array([n for n, (_, entry, _) in enumerate(self._found) if entry is not None], np.int64)
        taken = np.array([entry for _, entry, _ in self._found if entry is not None], np.int64)
        entries = present.record.entries.take(rows)
        entries["outcome"][:] = _entries.FILTERED
        entries.copy(("origin", "outcome"), placed, record.entries, taken)
        entries["flags"][:] = [UPGRADED | flags for _, _, flags in self._found]
        if len(rows) - len(placed) > filtered:  # Some were written under ids that cannot be traced.
            entries["flags"][entries["outcome"] == _entries.FILTERED] |= UNPLACED
        now = Record(present.record.segments, entries)
        for name, values in (("first_id", Record.output_ids), ("first_source", Record.homes)):
            then, own = object_array(values(record, taken)), object_array(values(now, placed))
            entries[name][placed] = np.where(then == own, "", then)
        entries["segment"][:] += len(record.segments)
        others = record.entries.take(np.delete(np.arange(record.entries.count), taken))
        joined = Record([*record.segments, *now.segments], Entries.join([others, entries]), record.titles)
        return joined, [list(unit) for unit in self._units if unit.files or unit.segments]

    def _enter(self, unit: _Unit, rows: Array, flags: Sequence[int], ids: Sequence[str | None] | None = None) -> None:
        """`ids` are those that the episodes had then, where those are not the ones that they have now."""
        now = self._present.record
        own, homes, read = now.plain_ids(rows), now.homes(rows), now.of_segments("source", rows)
        for row, id, then, home, source, more in zip(rows.tolist(), own, ids or own, homes, read, flags):
            names = [name_within(then, unit.source), name_within(then, source)] if then and home == source else []
            places = [*((unit.source, name) for name in names), (home, name_within(then or "", home))]
            candidates = [
                *(entry for place in places for entry in self._by_name.get(place, ())),
                *self._by_id.get(then or id, ()),
            ]
            entry = next((entry for entry in candidates if entry in self._loose), None) if then else None
            self._loose.discard(entry)
            self._found.append((row, entry, more))

    def _recognise_shards(self) -> None:
        """A log is only ever added to, and a shard's name says when it was begun."""
        entries, shards = self._present.record.entries, dict[str, list[tuple[_Unit, str]]]()
        for unit in self._units:
            for name in unit.segments:
                shards.setdefault(_files.basename(unit.location + name), []).append((unit, name))
        bounds, spent = entries["segment"].searchsorted(np.arange(len(self._present.segments) + 1)), set()
        for place, segment in enumerate(self._present.segments):
            if may_grow(segment) and (own := shards.get(_files.basename(segment.location))):
                own.sort(key=lambda pair: pair[0].source == segment.source_name)
                unit, name = own.pop()
                _, stored_bytes, count, unsettled = unit.segments[name]
                rows = np.arange(bounds[place], bounds[place + 1])
                rows = rows[entries["number"][rows] < count]
                is_open = (entries["number"][rows] >= count - unsettled) | np.isin(
                    entries["number"][rows], unit.pending
                )
                flags = _entries.OPEN | _entries.DUE * (stored_bytes != segment.stored_bytes)
                self._enter(unit, rows, (is_open * flags).tolist())
                spent.add((unit.location, name))
        for number, unit in enumerate(self._units):
            left = {name: own for name, own in unit.segments.items() if (unit.location, name) not in spent}
            self._units[number] = unit._replace(segments=left, files={} if (unit.location, "") in spent else unit.files)

    def _segments(self, rows: Array) -> Iterator[tuple[Segment, Array]]:
        return ((self._present.segments[place], own) for place, own in self._present.rows_by_segment(rows))

    def _unit_of(self, source: Source, rows: Array, listed: Mapping[str, Array]) -> _Unit | None:
        """That at its location. If it was moved or copied, one that had its first files or its first episodes."""
        if own := next((unit for unit in self._units if unit.location == _files.shown(source.location)), None):
            return own
        others, (segment, _) = [unit for unit in self._units if unit.location not in listed], next(self._segments(rows))
        if same := next((unit for unit in others if _is_unchanged(unit, source, segment)), None):
            return same
        others = [unit for unit in others if unit.fingerprints and "/steps.riegeli" not in unit.files]
        probes = set(self._fingerprints(rows[:_PROBES]).tolist() if others else ()) - {_OF_DAMAGED, _OF_EMPTY}
        return next((unit for unit in others if len(probes & set(unit.table[:, 0].tolist())) > 1), None)

    def _recognise(self, unit: _Unit, source: Source, rows: Array) -> None:
        name, segments = _files.shown(source.location), list(self._segments(rows))
        are_same = [_is_unchanged(unit, source, segment) for segment, _ in segments]
        others = ((file, entry) for file, entry in source.other_files if _mark_of(unit, source, file))
        is_described_alike = all(_is_same_file(unit, source, file, *entry) for file, entry in others)
        if unit.fingerprints and not (all(are_same) and is_described_alike):
            self._present.look(rows, LISTED)
            self._recognise_by_fingerprints(unit, name, rows)
            return
        were_there = [_was_there(unit, source, segment) for segment, _ in segments]
        if were_there != are_same or (all(are_same) and not is_described_alike):
            refuse_edit(
                name, "the earlier release that did so kept nothing to tell which episodes are the same", _RENAME
            )
        rows = np.concatenate([rows[:0], *(own for (_, own), is_same in zip(segments, are_same) if is_same)])
        self._present.look(rows, LISTED)
        self._enter(unit, rows, [_doubt(unit)] * len(rows))

    def _recognise_by_fingerprints(self, unit: _Unit, source: str, rows: Array) -> None:
        now, waiting = self._present.record, dict[int, list[int]]()
        for fingerprint, name in reversed(unit.table.tolist()):
            waiting.setdefault(fingerprint, []).append(name)
        made = [
            segment.episode_id(n) for segment, own in self._segments(rows) for n in now.entries["number"][own].tolist()
        ]
        stored = self._record.ids(np.array(sorted(self._loose), np.int64))
        ids = dict(zip(_identity.hash_names([*stored, *made]).tolist(), [*stored, *now.plain_ids(rows)]))
        known, unknown, damaged = {}, [], set(waiting.pop(_OF_DAMAGED, ()))
        for row, fingerprint, name in zip(
            rows.tolist(), self._fingerprints(rows).tolist(), _identity.hash_names(made).tolist()
        ):
            if names := waiting.get(fingerprint):
                known[row] = ids.get(names.pop(names.index(name) if name in names else -1))
            else:
                unknown.append((row, name, fingerprint == _OF_DAMAGED))
        left = {name for names in waiting.values() for name in names}
        for row, name, is_damaged in unknown:
            if name in left and not is_damaged:
                refuse_edit(source, f"its episode {ids[name]} has changed", _RENAME)
            if name in left | damaged:
                known[row] = ids[name]
        self._enter(unit, np.array(list(known), np.int64), [_doubt(unit)] * len(known), list(known.values()))
        # What has left the source no longer holds its name.
        gone = [
            row
            for row in self._loose
            if self._record.segments[self._record.entries["segment"][row]].source == unit.source
        ]
        self._record.entries["flags"][gone] |= _entries.VACATED

    def _fingerprints(self, rows: Array) -> Array:
        found = np.full(len(rows), _OF_DAMAGED, np.uint64)
        for part in self._present.range_of(rows).by_listing():
            for item in part.read(self._present.options_for(part.spans[0].segment)):
                if isinstance(item, Block):
                    for run in item.runs():
                        np.add.at(found, rows.searchsorted(run.fact("origin")), _fingerprints_of(run))
                elif not isinstance(item, Damaged):
                    found[rows.searchsorted(item.episode_index)] = _OF_EMPTY
        return found


def _doubt(unit: _Unit) -> int:
    """Once episodes have left a source, the ids in its table may be others than those that the output has."""
    return UNPLACED * bool((unit.table[:, 1] == 0).any())


def _name_in(source: Source, file: str) -> str:
    return _files.shown(file).removeprefix(_files.shown(source.location))


def _mark_of(unit: _Unit, source: Source, file: str) -> Sequence[Any] | None:
    """A file that lies beside its source had its whole path for a name."""
    if (name := _name_in(source, file)) in unit.files or name != _files.shown(file):
        return unit.files.get(name)
    end = _files.shown(file).removeprefix(_files.shown(_files.parent(source.location)))
    return next((mark for own, mark in unit.files.items() if own.endswith(end)), None)


def _is_same_file(unit: _Unit, source: Source, file: str, size: int, modified: float) -> bool:
    if not (mark := _mark_of(unit, source, file)) or mark[0] != size:
        return False
    if mark[1] == modified and (unit.location == _files.shown(source.location) or (modified % 1 and not mark[2])):
        return True
    return bool(mark[2] and mark[2] == _stamps.whole_digest(file, size))


def _was_there(unit: _Unit, source: Source, segment: Segment) -> bool:
    if unit.files:
        return bool(segment.stamps and _mark_of(unit, source, segment.stamps[0].location))
    return bool(segment.stamps) and _name_in(source, segment.location) in unit.segments


def _is_unchanged(unit: _Unit, source: Source, segment: Segment) -> bool:
    """The first releases of format 2 kept only a sample of each segment's first file."""
    if not _was_there(unit, source, segment):
        return False
    if unit.files:
        return all(_is_same_file(unit, source, *stamp[:3]) for stamp in segment.stamps)
    return bool(unit.segments[_name_in(source, segment.location)][0] == segment.stamps[0].digest)


def _fingerprints_of(run: Block) -> Array:
    columns = _tree.map_paths(lambda path, column: _stable(path, column, run.legend), run.columns)
    texts = []
    for digest, metadata in zip(_identity.step_digests(run.with_columns(columns)), run.values("metadata")):
        stable = _tree.map_paths(lambda path, value: _stable(path, value, run.legend), metadata, (METADATA,))
        texts.append(digest.hex() + json.dumps(plain(stable)))
    return _identity.hash_names(texts)


def _stable(path: _tree.Path, value: Any, legend: Legend) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object and value.size and isinstance(value.flat[0], VideoFrame):
        places = {clip: np.argsort(clip.frames) for clip in {frame.clip for frame in value}}
        return np.array([zlib.crc32(frame.clip.packet_bytes(places[frame.clip][frame.number])) for frame in value])
    return _fingerprints.with_hashed_labels(path, value, legend)
