"""The episodes that a dataset once had. Their ids go to no others, and one that comes back has its id and split."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _facts
from beam_envlog._model._columns import Array
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write._roster import Roster, name_hashes
from beam_envlog._write.layout import _identities, _published

_ENTRY = "former_episodes"


class Former(NamedTuple):
    """An episode with all its pieces."""

    origin: int
    episode_index: int
    id: str
    is_cut: bool
    split: str


def listed_in(manifest: Mapping[str, Any]) -> list[Former]:
    columns = manifest.get(_ENTRY)
    return list(map(Former, *(columns[name] for name in Former._fields))) if columns else []


def roster_of(episodes: Sequence[Former]) -> Roster:
    if not episodes:
        return Roster.join([])
    origins, indices, ids, is_cut, _ = zip(*episodes)
    stems, copies = zip(*map(_facts.split_copy, ids))
    first_steps, zeros = np.where(is_cut, 0, _facts.WHOLE), np.zeros(len(ids), np.int64)
    names = name_hashes(list(stems))
    return Roster(np.array(indices), names, np.array(copies), first_steps, np.array(origins), zeros, zeros * 0.0)


def among(job: Job, parts: Sequence[Receipt], marks: Array) -> list[Former]:
    """The published episodes that have a mark. There is one for each episode of these parts."""
    found: dict[int, Former] = {}
    for part, end in zip(parts, itertools.accumulate(part.episodes for part in parts)):
        if len(slots := np.flatnonzero(marks[end - part.episodes : end])):
            own, ids = (
                Roster.unpack(part.roster).take(slots),
                np.concatenate([*_published.facts(job, part, "id", slots)]),
            )
            columns = own.origins, own.indices, ids, own.first_steps != _facts.WHOLE
            rows = zip(*(column.tolist() for column in columns), itertools.repeat(part.split))
            found |= {episode.episode_index: episode for episode in map(Former._make, rows)}
    return list(found.values())


def predecessors(new: Roster, successors: Mapping[int, int], candidates: Iterable[Former]) -> dict[int, Former]:
    """By its place in the roster, the episode that each successor stands for.

    Where a user's function has made several episodes of one, they follow each other in their order.
    """
    by_origin: dict[int, list[Former]] = {}
    for candidate in sorted(candidates, reverse=True):
        by_origin.setdefault(candidate.origin, []).append(candidate)
    places = np.flatnonzero(np.isin(new.origins, list(successors)))
    episodes, numbers = _identities.uncut_episodes(new.take(places))
    waiting = (by_origin.get(successors[origin]) for origin in episodes.origins.tolist())
    chosen = [own.pop() if own else None for own in waiting]
    return {place: own for place, number in zip(places.tolist(), numbers.tolist()) if (own := chosen[number])}


def entries(job: Job, earlier: Mapping[str, Any], old: Sequence[Receipt], rosters: Sequence[bytes]) -> dict[str, Any]:
    """For the next manifest, whose parts have these rosters. The `old` parts must still be in place."""
    final = Roster.join(list(map(Roster.unpack, rosters)))
    indices = Roster.join([Roster.unpack(part.roster) for part in old]).indices
    gone = [*listed_in(earlier), *among(job, old, ~np.isin(indices, final.indices))]
    roster = roster_of(gone)
    present = set(_ids(final.take(np.isin(final.names, roster.names))))
    # In a copy of a cut dataset, each piece comes and goes by itself.
    is_piece = (roster.first_steps != _facts.WHOLE) & ~np.isin(roster.origins, final.origins)
    kept = [episode for episode, name, own in zip(gone, _ids(roster), is_piece) if own or name not in present]
    return as_entries(kept) if kept else {}


def as_entries(episodes: Sequence[Former]) -> dict[str, Any]:
    return {_ENTRY: dict(zip(Former._fields, map(list, zip(*episodes))))}


def _ids(roster: Roster) -> Iterable[tuple[int, int, bool]]:
    return zip(roster.names.tolist(), roster.copies.tolist(), (roster.first_steps != _facts.WHOLE).tolist())
