"""What changed lists of ids and labels mean for the episodes of a record. It reads only keys that a row asks for."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._lists import _locating
from beam_envlog._lists._id_files import ListRow
from beam_envlog._model import _facts, _tasks
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._passes import _accounting, _entries, _fingerprints, _lists
from beam_envlog._passes._loop import blaming
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Outcome
from beam_envlog._system._globs import covers
from beam_envlog._write import _recipes
from beam_envlog._write.appending._matching import NONE, Match
from beam_envlog._write.appending._present import LISTED, NUMBERS, Present
from beam_envlog._write.appending._record import Record
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._operation import Filter, Operation, keeps_every_episode
from beam_envlog.operations._picking._filtering import FilterByIds
from beam_envlog.operations._picking._labelling import LabelEpisodes
from beam_envlog.operations._picking._listed import ByListedIds

Step = Mapping[str, Any]


class _List(NamedTuple):
    operation: ByListedIds
    position: int  # This is its place among the job's operations, or NONE for an earlier list that has no successor.
    rank: int  # So many operations that are no lists come before it.
    is_direct: bool  # It sees the episodes whole, with the ids and lengths with which they were read.

    @property
    def kind(self) -> Hashable:
        operation = self.operation
        return type(operation).__name__, getattr(operation, "exclude", None), operation.only, self.is_direct


class Effects(NamedTuple):
    """Of the lists on each entry of a record."""

    dropped_by: Array  # This is the position of the first direct list that drops it, or NONE.
    was_dropped_by: Array  # This is the same for the earlier lists. One without a successor is at the end.
    is_changed: Array  # Its labels are others, or a list that sees only its pieces may treat it otherwise.
    only_gains: Array  # Nothing but its labels has changed, and it has lost none.
    is_repicked: Array  # A list that sees only its pieces may keep others of them.
    label_rows: Mapping[int, Sequence[tuple[int, int]]]  # By a list's position, each entry with a row that means it.


class Lists:
    """Those of a job, and those with which its dataset was last brought up to date."""

    def __init__(self, plan: Plan, earlier: Sequence[Step], steps: Sequence[Step]) -> None:
        """Both have the steps for the job's sources, and differ only in their lists."""
        self._plan, self.operations = plan, plan.operations
        own = [(n, operation) for n, operation in enumerate(plan.operations) if isinstance(operation, ByListedIds)]
        pairs = list(zip(own, self._standings(steps), strict=True))
        self._new = [_List(operation, n, rank, is_direct) for (n, operation), (_, rank, is_direct) in pairs]
        # The first releases of format 2 kept only a checksum of a list, which will do while that is the same.
        known = {_text_of(step): operation for (_, operation), (step, _, _) in pairs}
        self._old, waiting = list[_List](), list(self._new)
        for step, rank, is_direct in self._standings(earlier):
            old = _List(known.get(_text_of(step)) or _operation_of(step), NONE, rank, is_direct)
            if successor := next((new for new in waiting if new.kind == old.kind), None):
                waiting = [new for new in waiting if new is not successor]
            self._old.append(old._replace(position=successor.position) if successor else old)
        titles = [old.operation.title for old in self._old]
        self.successors: dict[tuple[str, int], Outcome] = {
            label: label[0] if old.position == NONE else old.position
            for label, old in zip(_accounting.numbered(titles), self._old)
        }

    def _standings(self, steps: Sequence[Step]) -> Iterator[tuple[Step, int, bool]]:
        """Each list with its rank, and whether it is direct."""
        others = (own for own in self._plan.operations if not (isinstance(own, Filter) or keeps_every_episode(own)))
        reshaping = {type(own).__name__.lstrip("_") for own in others}
        for place, step in enumerate(steps):
            if _recipes.is_list(step):
                only = step.get("only")
                before = [own for own in steps[:place] if only is None or own.get("only") in (None, only)]
                rank = sum(own.get("only") == only and not _recipes.is_list(own) for own in before)
                is_whole = not self._plan.options.max_episode_steps
                yield step, rank, is_whole and reshaping.isdisjoint(own["step"] for own in before)

    def are_outcomes(self, record: Record) -> Array:
        """Which entries were dropped by a direct list, or by one that has been left out."""
        left_out = {old.operation.title for old in self._old if old.position == NONE}
        codes = [n for n in range(len(self.operations), len(record.titles)) if record.titles[n] in left_out]
        return np.isin(record.entries["outcome"], [*codes, *(new.position for new in self._new if new.is_direct)])

    def follow(self, earlier: Record, match: Match, present: Present) -> Effects:
        """Also refuses rows that name no episode or several, and tells `operations` which episodes the rows mean."""
        count, rows = match.record.entries.count, match.earlier_rows
        effects = Effects(
            np.full(count, NONE),
            np.full(count, NONE),
            np.zeros(count, bool),
            np.ones(count, bool),
            np.zeros(count, bool),
            {},
        )
        if not self._old and not self._new:
            return effects
        self._refuse_other_types()
        if not all(new.is_direct for new in self._new):
            self.operations = _lists.checked(self._plan, may_lack_episodes=True).operations
        present.look(np.flatnonzero(rows[: present.count] == NONE), LISTED)
        then, now = _Catalogue(earlier), _Catalogue(match.record, present)
        old_rows = {row for old in self._old for row in old.operation.listed}
        labels: list[dict[int, list[tuple[int, Any]]]] = [{}, {}]
        was_dropped_by, used = np.full(earlier.entries.count + 1, NONE), set[ListRow]()
        for old in (own for own in self._old if own.is_direct):
            operation = then.located(old.operation, old_rows)
            used.update(operation.listed[row] for _, row, matches in operation.candidates(then.block) if matches)
            position = len(self.operations) if old.position == NONE else old.position
            then.note(old._replace(operation=operation, position=position), was_dropped_by, labels[0])
        label_rows = {}
        for new in (own for own in self._new if own.is_direct):
            with blaming(new.operation):
                operation = now.located(new.operation, old_rows)
                applies = now.check(operation, excused=old_rows - used)
            now.note(new._replace(operation=operation), effects.dropped_by, labels[1])
            if isinstance(operation, LabelEpisodes):
                found = operation.candidates(now.block)
                label_rows[new.position] = [(slot, row) for slot, row, matches in found if matches and applies[slot]]
            settled = operation.replace(is_settled=True, sighted=None)
            self.operations = tuple(settled if n == new.position else own for n, own in enumerate(self.operations))
        for row in np.flatnonzero(np.isin(rows, list(labels[0])) | np.isin(np.arange(count), list(labels[1]))).tolist():
            before, after = labels[0].get(int(rows[row]), []), labels[1].get(row, [])
            effects.is_changed[row], effects.only_gains[row] = before != after, _names(before) <= _names(after)
        effects.is_repicked[:] = self._concerned(now, FilterByIds)
        is_concerned = effects.is_repicked | self._concerned(now, LabelEpisodes)
        effects.is_changed[is_concerned], effects.only_gains[is_concerned] = True, False
        return effects._replace(was_dropped_by=was_dropped_by[rows], label_rows=label_rows)

    def _concerned(self, catalogue: "_Catalogue", kind: type[ByListedIds]) -> Array:
        """The entries that a changed row of a list which is not direct may mean, or one of whose pieces."""

        def rows(lists: Iterable[_List]) -> set[tuple[Hashable, int, ListRow | None, str]]:
            found: set[tuple[Hashable, int, ListRow | None, str]] = set()
            for own in (own for own in lists if not own.is_direct and isinstance(own.operation, kind)):
                operation = own.operation
                said = operation.labels_in if isinstance(operation, LabelEpisodes) else lambda row: None
                found.update((own.kind, own.rank, entry, repr(said(n))) for n, entry in enumerate(operation.listed))
                if isinstance(operation, FilterByIds) and not operation.exclude:  # It concerns every episode.
                    found.add((own.kind, own.rank, None, ""))
            return found

        changed = [row for _, _, row, _ in rows(self._old) ^ rows(self._new)]
        if None in changed or not changed:
            return np.full(len(catalogue.episodes), bool(changed))
        keys = {row.key for row in changed if row and row.key}
        index = _locating.IdIndex(_locating.whole_ids((n, row.id) for n, row in enumerate(changed) if row))
        named = [index.naming(*episode[:2]) for episode in catalogue.episodes]
        if any(isinstance(operation, MapEpisodes) for operation in self._plan.operations):
            found = {n for own in named for n in own}
            if any(row and not row.key and n not in found for n, row in enumerate(changed)):  # A function gave that id.
                return np.ones(len(named), bool)
        return np.array(
            [
                episode.key in keys
                or any(not (episode.key and getattr(changed[n], "key", "")) for n in own)
                or bool(keys and not episode.key)
                for episode, own in zip(catalogue.episodes, named)
            ],
            bool,
        )

    def _refuse_other_types(self) -> None:
        """A label turns a field that numbers its texts into the texts, also in the episodes that have no row."""
        columns = (
            {name for own in lists if isinstance(own.operation, LabelEpisodes) for name in own.operation.names}
            for lists in (self._old, self._new)
        )
        changed = set.symmetric_difference(*columns)
        for name, note in self._plan.episodes.meaning.notes:
            is_task = _tasks.TASK in changed and _tasks.can_hold_task(name)
            if note.labels and (is_task or name.removeprefix(f"{METADATA}/") in changed - {name}):
                raise UsageError(
                    f"{name} holds numbers that stand for texts, and with labels it holds the texts. So adding or "
                    "leaving out that column of `LabelEpisodes` changes every episode. Convert once with "
                    "`overwrite=True`."
                )


def _names(labels: Iterable[tuple[int, Any]]) -> set[str]:
    return {name for _, effect in labels for name, _ in effect}


def _text_of(step: Step) -> str:
    return json.dumps(_recipes.comparable_step(step), sort_keys=True)


def _operation_of(step: Step) -> ByListedIds:
    kind = FilterByIds if step["step"] == FilterByIds.__name__ else LabelEpisodes
    operation = kind.from_json({name: value for name, value in step.items() if name not in ("step", "only")})
    return operation.replace(only=step.get("only"))


class _Catalogue:
    """The entries of a record as a list names them. With `present`, it can read the keys that it lacks."""

    def __init__(self, record: Record, present: Present | None = None) -> None:
        self._record, self._present, rows = record, present, np.arange(record.entries.count)
        entries = record.entries
        facts = {"id": record.ids(rows), "source": record.homes(rows), "key": _fingerprints.key_texts(entries["key"])}
        self._facts = _facts.new_facts(
            len(rows), index=rows, first_step=entries["first_step"], num_steps=entries["length"], **facts
        )
        self.episodes = _locating.rows_of(self.block, facts["key"])
        self._by_output_id: dict[str, list[int]] = {}
        self._by_id: dict[str, list[int]] = {}
        output_ids, is_new = record.output_ids(rows), entries["outcome"] == _entries.NEW
        for row in np.argsort(entries["origin"], kind="stable").tolist():
            self._by_id.setdefault(facts["id"][row], []).append(row)
            if not is_new[row]:
                self._by_output_id.setdefault(output_ids[row], []).append(row)

    @property
    def block(self) -> Block:
        return Block(self._facts, {}, Legend())

    def _is_present(self, row: int) -> bool:
        return bool(self._present and row < self._present.count)

    def _keys_at(self, places: list[int]) -> dict[int, ListRow]:
        rows = np.array([place for place in places if self._is_present(place)], np.int64)
        if self._present:
            self._present.look(rows, NUMBERS)
        self._facts["key"][rows] = _fingerprints.key_texts(self._record.entries["key"][rows])
        for row in rows.tolist():
            self.episodes[row] = self.episodes[row]._replace(key=self._facts["key"][row])
        return {row: self.episodes[row] for row in rows.tolist()}

    def located(self, operation: ByListedIds, old_rows: set[ListRow]) -> ByListedIds:
        meant = {n: self._meant(row, row in old_rows, operation) for n, row in enumerate(operation.listed)}
        return operation.located(self.episodes, self._keys_at, pinned={n: (own,) for n, own in meant.items() if own})

    def _meant(self, row: ListRow, is_old: bool, operation: ByListedIds) -> ListRow | None:
        """An id that the output has given stands for that episode for good, whatever its source calls it now."""
        id = row.id if row.id in self._by_output_id else _locating.whole_of(row.id)
        places = [place for place in self._by_output_id.get(id, ()) if self._fits(row, place)]
        if not places or (not is_old and len({self.episodes[place][:2] for place in places}) > 1):
            return None
        episode = self.episodes[places[0]]
        rivals = [place for place in self._by_id.get(id, ()) if place not in places and self._is_present(place)]
        if not (row.key or is_old or (self._is_present(places[0]) and episode.id == id)):
            for rival in (own for own in map(self.episodes.__getitem__, rivals) if row.matches(*own[1:3])):
                raise UsageError(
                    f"{operation.title}: {id!r} is the id of one episode in the output, and of another in "
                    f"{rival.source}. Say which is meant in a column key."
                )
        has_namesake = sum(self.episodes[place][:2] == episode[:2] for place in self._by_id[episode.id]) > 1
        return ListRow(episode.id, episode.source, key=episode.key if has_namesake else "")

    def _fits(self, row: ListRow, place: int) -> bool:
        episode, entries = self.episodes[place], self._record.entries
        if row.key and episode.key == row.key:
            return True
        flags, sources = entries["flags"][place], filter(None, (episode.source, entries["first_source"][place]))
        if row.key:  # Only where the entry's key cannot decide does the id.
            is_lost = not episode.key and not self._is_present(place) and not flags & _entries.VACATED
            return bool(is_lost or flags & _entries.UPGRADED) and any(row.matches(own, None) for own in sources)
        return any(row.matches(source, None if flags & _entries.UPGRADED else episode.num_steps) for source in sources)

    def _applies(self, operation: Operation) -> Array:
        only, segments = operation.only, self._present.segments if self._present else []
        marks = [
            only is None or covers(only, seen.source) or covers(seen.source, only) for seen in self._record.segments
        ]
        marks[: len(segments)] = [operation.applies_to(segment.listed_as) for segment in segments]
        return np.asarray(np.array(marks, bool)[self._record.entries["segment"]])

    def check(self, operation: ByListedIds, excused: set[ListRow]) -> Array:
        """`excused` rows have matched nothing before either. Returns the entries that the operation is for."""
        applies, block = self._applies(operation), self.block
        parts = ((is_meant, part) for is_meant in (True, False) for part in block.filter(applies == is_meant))
        sightings = set().union(*(operation.sightings(part, is_meant) for is_meant, part in parts))
        operation.refuse_shared_ids(sightings)
        if not excused.issuperset(operation.listed):
            operation.refuse_unknown_ids(sightings, excused)
        return applies

    def note(self, own: _List, dropped_by: Array, labels: dict[int, list[tuple[int, Any]]]) -> None:
        """Enters what a list does. Those before it have been entered."""
        effects = own.operation.effect(self.block) if self.episodes else []
        rows = np.flatnonzero(np.fromiter(map(bool, effects), bool, len(effects)) & self._applies(own.operation))
        if isinstance(own.operation, LabelEpisodes):
            for row in rows.tolist():
                labels.setdefault(row, []).append((own.rank, effects[row]))
        else:
            dropped_by[rows[dropped_by[rows] == NONE]] = own.position
