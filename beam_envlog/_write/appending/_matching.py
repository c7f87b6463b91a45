"""Finds for each episode of the sources the entry that a dataset's record has of it, and refuses one that was edited.

1. The episodes of a segment whose files have the same sizes and times are the same, and are not read.
2. A source claims its own entries by their keys, as a multiset.
3. It claims those of others, if no listed source has them and their equality cannot be chance.
4. An episode that is left over takes the entry with its name, if that was unfinished, damaged or not written.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from beam_envlog._formats._abilities import frame_places
from beam_envlog._model import _facts
from beam_envlog._model._columns import Array
from beam_envlog._passes import _entries
from beam_envlog._passes._entries import CONTENT, NAMING, OPEN, RICH, STORED_KEY, UNREADABLE, WRITTEN, Entries
from beam_envlog._system import _files
from beam_envlog._write.appending._present import CHECKED, LISTED, NUMBERS, OF_THE_SOURCE, PICTURES, Present
from beam_envlog._write.appending._record import Record, Seen
from beam_envlog.errors import UsageError

NONE = -1
_LEAST_TELLING, _MOSTLY = 3, 0.75  # A namesake that agrees in so many episodes, and this share, is an edited copy.


class Match(NamedTuple):
    """The record has the episodes of the sources first, and then those that they no longer have."""

    record: Record
    earlier_rows: Array  # For each of its entries, this is the row in the earlier record, or NONE.
    is_stale: Array  # These episodes may now give something else than they did.
    forgotten_rows: Array  # These rows of the earlier record had nothing to be known by, and are left out.
    remarks: Sequence[str]


class _Episode(NamedTuple):
    row: int
    place: str  # This is the source under which it is compared.
    name: tuple[str, int]  # It is the id without the source's name, and the first step.
    id: str
    home: str
    key: int
    content: tuple[str, int, int, int] | None  # The first two say how it was read, and the others are hashes.
    start: int
    length: int
    flags: int
    outcome: int
    is_log: bool
    is_descended: bool = False  # It was read from a dataset of ours that was made from `place`.

    def contradicts(self, other: "_Episode") -> bool:
        own, others = self.content, other.content
        return bool(own and others and own[:2] == others[:2] and own != others)

    def has_grown_from(self, old: "_Episode") -> bool:
        """New recordings under an old name must not replace episodes that merely lack an ending."""
        if self.is_log:
            return self.length >= old.length or not old.key
        is_further = self.length > old.length or (self.length == old.length and not self.flags & OPEN)
        return is_further and old.start in (_entries.UNKNOWN, self.start)


def name_within(id: str, source: str) -> str:
    """What stays of an id when its source is renamed."""
    name = _files.basename(source)
    for own in (name, name.removesuffix(".zip")):
        _, found, rest = f"/{id}".rpartition(f"/{own}/")
        if found:
            return rest
    return id


def _episodes(record: Record, rows: Array, may_compare: Callable[[Seen, int], bool]) -> list[_Episode]:
    """`may_compare` says by a segment and flags whether an episode's hashes count."""
    entries, found = record.entries.take(rows), []
    columns = (entries[name].tolist() for name in ("segment", "source", "first_step", "flags", "outcome", *CONTENT))
    for row, id, values in zip(rows.tolist(), record.plain_ids(rows), zip(*columns)):
        segment, home, first_step, flags, outcome, key, details, pictures, start, _, length = values
        source, format_, is_log, *_ = seen = record.segments[segment]
        content = (format_, flags & STORED_KEY, details, pictures) if details and may_compare(seen, flags) else None
        name = id if home or is_log else name_within(id, source), first_step
        found.append(
            _Episode(row, source, name, id, home or source, key, content, start, length, flags, outcome, is_log)
        )
    return found


def _grouped(episodes: Iterable[_Episode], key: Callable[[_Episode], Hashable]) -> dict[Hashable, list[_Episode]]:
    groups: dict[Hashable, list[_Episode]] = {}
    for episode in episodes:
        groups.setdefault(key(episode), []).append(episode)
    return groups


def _under_its_home(old: _Episode) -> _Episode:
    """An entry that came from a dataset of ours is also one of the source that that was made from."""
    name = name_within(_facts.split_copy(old.id)[0], old.home), _facts.WHOLE
    return old._replace(place=old.home, name=name, content=None, is_descended=True)


def match(earlier: Record, present: Present) -> Match:
    """The record of `present` becomes that of the match."""
    return _Matcher(earlier, present).run()


class _Matcher:
    def __init__(self, earlier: Record, present: Present) -> None:
        self._earlier, self._present = earlier, present
        self._partners, self._is_stale = np.full(present.count, NONE), np.zeros(present.count, bool)
        self._is_free, self._is_forgotten = np.ones(earlier.entries.count, bool), np.zeros(earlier.entries.count, bool)
        self._listed = {seen.source for seen in present.record.segments}
        self._kin: dict[str, set[str]] = {source: {source} for source in self._listed}  # Each goes on from these.
        self._is_gone = functools.cache(self._is_gone_now)

    def _is_gone_now(self, source: str) -> bool:
        location = _files.locate(source)
        is_remote = _files.store_of(location).requests_are_slow
        return source not in self._listed and (is_remote or _files.kind(location) is None)

    def run(self) -> Match:
        namesakes = self._trust_unchanged_segments()
        if len(rows := self._rows_to_compare()):
            self._look_at(rows, namesakes)
            self._compare(rows)
        self._give_back()
        self._find_stale()
        return self._merged()

    def _trust_unchanged_segments(self) -> Array:
        """Returns for each row the entry that had its place in a segment with the same files of its own, or NONE."""
        earlier, now = self._earlier, self._present.record
        by_place = {(seen.source, seen.mark): place for place, seen in enumerate(earlier.segments)}
        by_mark = {seen.mark: place for place, seen in enumerate(earlier.segments) if seen.source not in self._listed}
        places, is_trusted = np.full(len(now.segments), NONE), np.zeros(len(now.segments), bool)
        for number, (seen, segment) in enumerate(zip(now.segments, self._present.segments)):
            place = by_place.get((seen.source, seen.mark))
            # Moving a file keeps its time. Only one with a fraction of a second says much, as archives round them.
            may_be_moved = seen.mark in by_mark and any(own.modified % 1 or own.is_of_folder for own in segment.stamps)
            if place is None and may_be_moved and self._is_gone(source := earlier.segments[by_mark[seen.mark]].source):
                place = by_mark.pop(seen.mark)
                self._kin[seen.source].add(source)
            if place is not None:
                places[number], is_trusted[number] = place, earlier.segments[place].shared_mark == seen.shared_mark
        addresses = earlier.entries["segment"].astype(np.int64) << 32 | earlier.entries["number"]
        wanted = places[now.entries["segment"]] << 32 | now.entries["number"]
        namesakes, order = np.full(len(wanted), NONE), np.argsort(addresses)
        if len(order):
            nearest = order[addresses[order].searchsorted(wanted).clip(0, len(order) - 1)]
            namesakes = np.where(addresses[nearest] == wanted, nearest, NONE)
        self._partners = np.where(is_trusted[now.entries["segment"]], namesakes, NONE)
        self._is_free[self._partners[self._partners != NONE]] = False
        return namesakes

    def _rows_to_compare(self) -> Array:
        """A shard's name says when it was begun, so one whose name no entry has is new."""
        earlier, now, rows = self._earlier, self._present.record, np.flatnonzero(self._partners == NONE)
        if not self._is_free.any() or not len(rows):
            return rows[:0]
        ids = [earlier.segments[place].first_id for place in np.unique(earlier.entries["segment"][self._is_free])]
        if any(seen.is_log for seen in now.segments):
            ids += earlier.plain_ids(np.flatnonzero(self._is_free & ~earlier.are_logged))
        folders = {id.split("/")[-2] for id in ids if "/" in id}
        may_be_known = np.array([not seen.is_log or seen.first_id.split("/")[-2] in folders for seen in now.segments])
        return np.asarray(rows[may_be_known[now.entries["segment"][rows]]])

    def _look_at(self, rows: Array, namesakes: Array) -> None:
        """Pictures are read only where a key is known, and their files may have changed."""
        present, old, new = self._present, self._earlier.entries, self._present.record.entries
        present.look(rows, NUMBERS)
        is_filmed = np.array([bool(frame_places(segment)) for segment in present.segments])
        same = rows[is_filmed[new["segment"][rows]] & (namesakes[rows] != NONE) & (present.depths[rows] < PICTURES)]
        same = same[(new["key"][same] == old["key"][namesakes[same]]) & (old["pictures"][namesakes[same]] != 0)]
        new["pictures"][same], present.depths[same] = old["pictures"][namesakes[same]], PICTURES
        is_known = np.isin(new["key"][rows], old["key"][self._is_free]) & (new["key"][rows] != _entries.UNKNOWN)
        present.look(rows[is_known & ~present.record.are_logged[rows]], PICTURES)

    def _compare(self, rows: Array) -> None:
        earlier, now = self._earlier, self._present.record
        relatives = {own for seen in now.segments for own in (_files.basename(seen.source), seen.lineage) if own}

        def may_compare(seen: Seen, flags: int) -> bool:
            """Two datasets of ours may hold the same episode after different recipes."""
            if seen.is_log:
                return bool(flags & OPEN)
            return not flags & STORED_KEY or seen.lineage in relatives or _files.basename(seen.source) in relatives

        free = np.flatnonzero(self._is_free)
        order = np.lexsort((earlier.entries["number"][free], earlier.entries["segment"][free]))
        olds = _episodes(earlier, free[order], may_compare)
        self._held = _grouped(olds, lambda old: old.place)
        self._descended = _grouped(
            (_under_its_home(old) for old in olds if old.home != old.place), lambda old: old.place
        )
        every = [*olds, *itertools.chain.from_iterable(self._descended.values())]
        self._by_key = _grouped((old for old in every if old.key), lambda old: old.key)
        self._by_name = _grouped(every if now.are_logged[rows].any() else (), lambda old: old.name)
        sources = {
            source: _episodes(now, own, lambda seen, flags: True)
            for source, own in self._present.rows_by_source(rows).items()
        }
        for source, news in sources.items():
            self._pair_within(news, self._held.get(source, []))
        for source, news in sources.items():
            self._pair_within(news, self._descended.get(source, []))
            for home, own in _grouped((new for new in news if new.home != source), lambda new: new.home).items():
                self._pair_within(own, self._held.get(home, []))
        for source, news in sources.items():
            self._pair_across(source, news)
        for source, news in sources.items():
            self._settle_the_rest(source, news)

    def _group(self, source: str) -> list[_Episode]:
        return [*self._held.get(source, ()), *self._descended.get(source, ())]

    def _left(self, news: Iterable[_Episode]) -> list[_Episode]:
        return [new for new in news if self._partners[new.row] == NONE]

    def _take(self, new: _Episode, old: _Episode, is_stale: bool = False) -> None:
        self._partners[new.row], self._is_stale[new.row], self._is_free[old.row] = old.row, is_stale, False

    def _pair(
        self, news: Sequence[_Episode], olds: Sequence[_Episode], may_be_renamed: Callable[[_Episode], bool]
    ) -> None:
        """By key, with equal contents and equal names first. Contents that cannot be compared are no obstacle."""
        readings = {new.content[:2] for new in news if new.content}
        vague = [old for old in olds if not old.content or old.content[:2] not in readings]
        for by_content, by_name in itertools.product((True, False), repeat=2):

            def identity(own: _Episode, by_content: bool = by_content, by_name: bool = by_name) -> Hashable:
                return own.key, by_content and own.content, by_name and own.name

            left = [new for new in self._left(news) if new.key and (by_name or may_be_renamed(new))]
            waiting = _grouped(reversed(olds if by_content else vague) if left else (), identity)
            for new in left:
                candidates = waiting.get(identity(new), [])
                while candidates and not self._is_free[candidates[-1].row]:
                    candidates.pop()
                if candidates:
                    self._take(new, candidates.pop())

    def _pair_within(self, news: Sequence[_Episode], olds: Sequence[_Episode]) -> None:
        """Where equal episodes come about by chance, one under a new name is new, even if an equal one has left."""
        if olds:
            names, is_chancy = {old.name for old in olds}, bool(_repeated_keys(news) or _repeated_keys(olds))
            self._pair(news, olds, lambda new: not new.is_log and (not is_chancy or new.name in names))

    def _pair_across(self, source: str, news: Sequence[_Episode]) -> None:
        if news[0].is_log:
            namesakes = [old for new in self._left(news) for old in self._by_name.get(new.name, ())]
            self._kin[source].update(old.place for old in namesakes if self._is_free[old.row])
            self._pair(news, namesakes, lambda new: False)
            return
        is_unknown = self._kin[source] == {source} and len(self._left(news)) == len(news)
        equal = [old for key in dict.fromkeys(new.key for new in news) for old in self._by_key.get(key, ())]
        others = [own for own in dict.fromkeys(old.place for old in equal if self._is_free[old.row]) if own]
        repeated = _repeated_keys(news)
        rich = [new for new in self._left(news) if new.flags & RICH and new.key not in repeated]
        self._pair(rich, equal, lambda new: True)
        claimed = set(self._partners[[new.row for new in rich]].tolist())
        for other in (own for own in others if own not in self._listed):
            keyed = [old for old in self._group(other) if old.key]
            if 2 * sum(old.row in claimed for old in keyed) >= len(keyed):
                self._kin[source].add(other)
            elif is_unknown and self._left(news) and self._continues(news, other):
                self._kin[source].add(other)
                is_unknown = False
        for other in sorted(self._kin[source] - {source}):
            self._pair_within(news, self._group(other))

    def _continues(self, news: Sequence[_Episode], other: str) -> bool:
        """Whether the two agree wherever both have an episode, by position or by name, and so one is the other's
        copy.
        """
        olds, source = self._group(other), news[0].place
        by_name = {old.name: old for old in olds}
        for pairs in (zip(news, olds), ((new, by_name[new.name]) for new in news if new.name in by_name)):
            told = [
                (new, old)
                for new, old in pairs
                if new.key and old.key and (new.key == old.key or not (old.flags & OPEN and new.has_grown_from(old)))
            ]
            agreed = [new.key for new, old in told if new.key == old.key and not new.contradicts(old)]
            if len(agreed) == len(told) == 1:
                if not self._is_gone(other):
                    raise UsageError(
                        f"{source}: its episode {told[0][0].id} equals one that was converted from {other}, and is too "
                        "simple to show whether this is a copy. If it is one, list the original in its place. If not, "
                        "list both."
                    )
                return len(olds) == 1
            is_edited_copy = _files.basename(other) == _files.basename(source) and not _repeated_keys(olds)
            is_moved = len(agreed) == len(olds) and self._is_gone(other)
            if len(agreed) == len(told) and (len(set(agreed)) > 1 or is_moved):
                return True
            if is_edited_copy and len(agreed) >= max(_LEAST_TELLING, _MOSTLY * len(told)):
                return True
        return False

    def _settle_the_rest(self, source: str, news: Sequence[_Episode]) -> None:
        olds = [old for other in sorted(self._kin[source], key=source.__ne__) for old in self._group(other)]
        # The ids in a dataset of ours are those that its episodes had at first, and a source may have renumbered since.
        names = {int(self._partners[new.row]): new.name for new in news}
        is_renumbered = any(old.is_descended and names.get(old.row, old.name) != old.name for old in olds)
        named = (old for old in olds if not old.flags & _entries.VACATED and not (old.is_descended and is_renumbered))
        by_name = _grouped(named, lambda old: old.name)
        repeated = _repeated_keys(news)
        for new in self._left(news):
            if old := next((old for old in by_name.get(new.name, ()) if self._is_free[old.row]), None):
                self._settle(new, old)
            if self._partners[new.row] == NONE and new.flags & RICH and new.key not in repeated:
                for old in (old for old in self._by_key.get(new.key, ()) if self._is_free[old.row]):
                    _refuse(new, old) if old.outcome == WRITTEN else self._take(new, old, is_stale=True)
                    break
        for old in (old for old in olds if self._is_free[old.row]):
            self._is_forgotten[old.row] = old.outcome in (_entries.DAMAGED, _entries.EMPTY)

    def _settle(self, new: _Episode, old: _Episode) -> None:
        """For an episode that has the name of an entry, and not its key or not its content."""
        # A dataset of an earlier release has no keys, so its copy has those of what the recipe had made.
        is_inherited = old.is_descended and not old.flags & STORED_KEY
        if new.flags & UNREADABLE or old.flags & _entries.UNPLACED:
            self._take(new, old)
        elif old.flags & OPEN and new.has_grown_from(old):
            self._take(new, old, is_stale=True)
        elif old.outcome != WRITTEN:
            if old.key in (_entries.UNKNOWN, new.key):
                self._take(new, old, is_stale=not (old.outcome == _entries.EMPTY and not new.length))
        elif (new.is_log and not old.key) or (is_inherited and abs(new.length - old.length) <= 1):
            self._take(new, old)
        elif old.place == new.place or (_files.basename(old.place), old.id) == (_files.basename(new.place), new.id):
            _refuse(new, old)

    def _give_back(self) -> None:
        """An entry that a copy has taken over returns to its first source, once both are listed. The copy is then
        new.
        """
        earlier, now = self._earlier, self._present.record
        if "first_source" not in earlier.entries.columns:
            return
        holders, rows = np.flatnonzero(self._partners != NONE), np.flatnonzero(self._partners == NONE)
        firsts = earlier.entries["first_source"][self._partners[holders]]
        sources = set(now.of_segments("source", rows))
        is_lent = np.array([first in sources for first in firsts], bool) & (
            firsts != now.of_segments("source", holders)
        )
        holders, firsts = holders[is_lent], firsts[is_lent]
        lenders = set(firsts)
        rows = rows[np.array([own in lenders for own in now.of_segments("source", rows)], bool)]
        self._present.look(rows, PICTURES)
        waiting = _grouped(_episodes(now, rows, lambda seen, flags: True), lambda new: (new.place, new.name, new.key))
        olds = _episodes(earlier, self._partners[holders], lambda seen, flags: True)
        for holder, first, id, old in zip(holders, firsts, earlier.output_ids(self._partners[holders]), olds):
            name = name_within(_facts.split_copy(id)[0], first), old.name[1]
            news = waiting.get((first, name, old.key))
            if news and old.key and not news[-1].contradicts(old):
                self._take(news.pop(), old)
                self._partners[holder], self._is_stale[holder] = NONE, False

    def _remarks(self) -> list[str]:
        """Simple episodes may be equal by chance, so those that are taken for another source's are named."""
        earlier, now = self._earlier, self._present.record
        is_simple = (self._present.depths >= NUMBERS) & ~now.entries.has(RICH | STORED_KEY) & ~now.are_logged
        marks = is_simple & (self._partners != NONE)
        rows = np.flatnonzero(marks)
        partners, sources = self._partners[rows], now.of_segments("source", rows)
        homes = np.array(earlier.homes(partners), object)
        marks[rows] = is_copy = (homes != sources) & (earlier.entries["first_source"][partners] != sources)
        if not marks.any():
            return []
        return [
            f"The output has the equals of {now.named(marks)} from {homes[is_copy][0]}, so they count as copies and "
            "are not added. If they are other recordings, list both sources."
        ]

    def _find_stale(self) -> None:
        """A damaged episode is tried again even if its files look the same, as a store may have been at fault."""
        present, old, new = self._present, self._earlier.entries, self._present.record.entries
        rows = np.flatnonzero(self._partners != NONE)
        outcomes = old["outcome"][self._partners[rows]]
        present.look(damaged := rows[outcomes == _entries.DAMAGED], CHECKED)
        self._is_stale[damaged] = ~new.has(UNREADABLE)[damaged]
        self._is_stale[self._rescored(rows)] = True
        adopted = rows[(outcomes == WRITTEN) & (present.depths[rows] == NUMBERS)]
        present.look(adopted[~present.record.are_logged[adopted] & ~new.has(UNREADABLE)[adopted]], PICTURES)

    def _rescored(self, rows: Array) -> Array:
        """Other scores are no edit of a recording, so its episodes are converted again, under their ids."""
        old, new, partners = self._earlier.entries, self._present.record.entries, self._partners[rows]
        if "scores" not in old.columns and "scores" not in new.columns:
            return rows[:0]
        is_known = (self._present.depths[rows] >= NUMBERS) & ~new.has(UNREADABLE)[rows]
        is_known &= (old["details"][partners] != _entries.UNKNOWN) & ~old.has(_entries.UNPLACED)[partners]
        # Another dataset of ours may hold the episode after another recipe.
        is_known &= ~(self._differ(rows, "source") & (old.has(STORED_KEY)[partners] | new.has(STORED_KEY)[rows]))
        return np.asarray(rows[is_known & (new["scores"][rows] != old["scores"][partners])])

    def _merged(self) -> Match:
        earlier, present, now = self._earlier, self._present, self._present.record
        rows, old, new = np.flatnonzero(self._partners != NONE), earlier.entries, now.entries
        partners, remarks = self._partners[rows], self._remarks()
        is_moved = self._differ(rows, "source") | self._differ(rows, "first_id")
        present.look(rows[is_moved & ~now.are_logged[rows]], LISTED)
        depths, is_unreadable = present.depths[rows], new.has(UNREADABLE)[rows]
        is_as_before = (depths < NUMBERS) | is_unreadable
        for names, marks in ((CONTENT, is_as_before), (NAMING, (depths < LISTED) | is_unreadable)):
            new.copy(names, rows[marks], old, partners[marks])
        new.copy(("origin", "outcome", "first_id", "first_source"), rows, old, partners)
        flags = old["flags"][partners] & ~_entries.VACATED
        new["flags"][rows] |= np.where(is_as_before, flags, flags & ~OF_THE_SOURCE)
        for name in {"details", "start"} & new.columns.keys():
            new[name][~new.has(OPEN) & (now.are_logged | (name == "start"))] = _entries.UNKNOWN
        changed = rows[is_moved | (depths >= LISTED) | self._differ(rows, "parents")]
        for name, values in (("first_id", Record.ids), ("first_source", Record.homes)):
            for row, then, own in zip(changed, values(earlier, self._partners[changed]), values(now, changed)):
                if then != own:
                    new[name][row] = new[name][row] or then

        gone = old.take(gone_rows := np.flatnonzero(self._is_free & ~self._is_forgotten))
        # Where files are named one by one, the others may well be there still.
        whole = self._listed & set(map(_files.shown, present.plan.folders))
        is_vacated = np.array([seen.source in whole and not seen.is_log for seen in earlier.segments], bool)
        gone["flags"][is_vacated[gone["segment"]]] |= _entries.VACATED
        gone["segment"][:] += len(now.segments)
        present.record = Record([*now.segments, *earlier.segments], Entries.join([new, gone]), earlier.titles)
        is_stale = np.concatenate([self._is_stale, np.zeros(gone.count, bool)])
        forgotten = np.flatnonzero(self._is_free & self._is_forgotten)
        return Match(present.record, np.concatenate([self._partners, gone_rows]), is_stale, forgotten, remarks)

    def _differ(self, rows: Array, name: str) -> Array:
        """Whether the segments of these rows differ from those of their partners in this attribute."""
        then = self._earlier.of_segments(name, self._partners[rows])
        return np.asarray(then != self._present.record.of_segments(name, rows), bool)


def _repeated_keys(episodes: Iterable[_Episode]) -> set[int]:
    """The pieces of an episode share a key, and do not count."""
    counts = Counter((own.key, own.name[1]) for own in episodes if own.key)
    return {key for (key, _), count in counts.items() if count > 1}


def _refuse(new: _Episode, old: _Episode) -> NoReturn:
    if old.key == new.key:
        cause = "has the same numbers, and its pictures, text, times or metadata have changed"
        remedy = "To correct tasks without that, undo the change and use `LabelEpisodes`."
        if old.place != new.place:
            remedy = f"If it is another episode, list {old.place} too."
    else:
        cause = "has changed" if old.key else "may have changed"
        remedy = "If these are new recordings under an old name, give their file or folder another name."
    refuse_edit(new.place, f"its episode {new.id} {cause}", remedy)


def refuse_edit(source: str, cause: str, remedy: str) -> NoReturn:
    raise UsageError(
        f"{source}: this source was rewritten since it was converted, and {cause}. If that is a correction, convert "
        f"again with `overwrite=True`. {remedy}"
    )
