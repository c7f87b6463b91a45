"""Finds which of the episodes that come through the user's own code a dataset has. Only their entries can tell."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from beam_envlog._model import _facts
from beam_envlog._model._columns import Array
from beam_envlog._passes._entries import OPEN, RICH, Entries
from beam_envlog._passes._tally import Tally
from beam_envlog._system import _files
from beam_envlog._write._job import Job
from beam_envlog._write._roster import Roster, name_hashes
from beam_envlog._write.appending import _history
from beam_envlog._write.appending._ledger import Ledger
from beam_envlog._write.appending._record import Record, Seen
from beam_envlog.errors import UsageError


class _Arrival(NamedTuple):
    id: str
    first_step: int
    source: str
    flags: int
    content: Hashable


def _arrivals(entries: Entries) -> list[_Arrival]:
    names, hashes = ("id", "first_step", "source", "flags"), ("key", "details", "pictures")
    contents = zip(*(entries[name].tolist() for name in hashes))
    return list(map(_Arrival, *(entries[name].tolist() for name in names), contents))


def _earlier(job: Job, ledger: Ledger) -> Entries:
    return Record.from_json(ledger.record, job.output).entries if ledger.record else Entries(0)


def sift(job: Job, ledger: Ledger, tally: Tally, old: Roster, new: Roster) -> Array:
    """Marks the episodes of the new roster that the dataset has, and leaves only the others' entries in the tally."""
    entries = Entries.join(tally.entries)
    is_repeat = _are_repeats(job, _arrivals(_earlier(job, ledger)), _arrivals(entries))
    stems, copies = zip(*map(_facts.split_copy, entries["id"])) if entries.count else ((), ())
    ids = list(zip(name_hashes(list(stems)).tolist(), copies, entries["first_step"].tolist()))
    # An earlier release has noted only the ids.
    unrecorded = set(_ids(old.take(old.indices <= ledger.last_unrecorded)))
    is_repeat |= np.array([id in unrecorded for id in ids], bool) & (entries["id"] != "")
    tally.entries = [entries.take(np.flatnonzero(~is_repeat))]
    repeats = Counter(pair for pair, own in zip(zip(ids, entries["origin"].tolist()), is_repeat) if own)
    marks = np.zeros(len(new.names), bool)
    for place, pair in enumerate(zip(_ids(new), new.indices.tolist())):
        marks[place] = repeats[pair] > 0
        repeats[pair] -= 1
    return marks


def _ids(roster: Roster) -> list[tuple[int, int, int]]:
    return list(zip(roster.names.tolist(), roster.copies.tolist(), roster.first_steps.tolist()))


def _are_repeats(job: Job, olds: list[_Arrival], news: list[_Arrival]) -> Array:
    """One that was made in Python is known only under its id. One that was read may have been renamed since."""
    free, is_repeat = {row for row, old in enumerate(olds) if old.id}, np.zeros(len(news), bool)
    names = {old[:3] for old in olds}
    for width in (3, 2, 0):  # The id, the first step and the source must agree, then the first two, then none.
        waiting: dict[Hashable, list[int]] = {}
        for row in sorted(free, reverse=True):
            waiting.setdefault((olds[row][:width], olds[row].content), []).append(row)
        for row, new in enumerate(news):
            may_be_renamed = new.source and (new.flags & RICH or new[:3] in names)
            rows = waiting.get((new[:width], new.content))
            if rows and new.id and not is_repeat[row] and (width or may_be_renamed):
                free.remove(rows.pop())
                is_repeat[row] = True
    left = {olds[row][:3]: olds[row] for row in free}
    for new in (new for new, own in zip(news, is_repeat) if not own and new[:3] in left):
        hint = " It was unfinished then: leave out episodes that are still recorded." * bool(left[new[:3]].flags & OPEN)
        raise UsageError(
            f"{_files.shown(job.output)}: it has an episode {_facts.full_id(*new[:2])}, and the one that now comes "
            f"under that id has changed.{hint} If it is another episode, give it another id. If it is a correction, "
            "write all episodes again with `overwrite=True`. A function that makes them must give the same each time."
        )
    return is_repeat


def concluded(job: Job, ledger: Ledger, tally: Tally) -> tuple[Record, _history.Changes]:
    earlier = _earlier(job, ledger)
    record = Record([Seen("")], Entries.join([earlier, *tally.entries]))
    return record, _history.changes_of(record, {"added": np.arange(record.entries.count) >= earlier.count})
