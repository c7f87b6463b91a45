"""Decides what a job must read, patch and remove to bring a dataset up to date, and what it then remembers."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _facts, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._passes import _accounting, _entries
from beam_envlog._passes._entries import CONTENT, DUE, NEW, REMOVED, UNPLACED, WRITTEN, Entries
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Outcome, Tally
from beam_envlog._system import _files
from beam_envlog._write import _recipes
from beam_envlog._write._job import Job
from beam_envlog._write._roster import Roster
from beam_envlog._write.appending import _history, _matching, _present, _relabelling, _upgrading
from beam_envlog._write.appending._following import Effects, Lists
from beam_envlog._write.appending._ledger import Ledger, last_index
from beam_envlog._write.appending._matching import NONE
from beam_envlog._write.appending._present import Present
from beam_envlog._write.appending._record import Record
from beam_envlog._write.layout._former import Former, listed_in
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._picking._labelling import LabelEpisodes

_MOST_PATCHED = 20_000  # One worker makes the patches. More episodes without pictures are sooner read again by all.


def _none() -> Array:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Update:
    """What a job does to a dataset besides writing the episodes that it reads. A new dataset has only the first two.

    Attributes:
        record: As it is before the job reads anything.
        runs: For each span that the job reads, its first origin, the place of its segment and its first number.
        due: The rows of the record that the job reads, in the order of their origins.
        changes: By the name of each, marks for the rows. Those of the rows that are due are known only afterwards.
        undone: The origin and the earlier outcome of each episode that is counted anew, or no longer.
        dropped: By the position of a list, how many episodes it now drops that the job does not read.
        lists: What has become of the earlier lists, as `_accounting.outcomes_of` takes it.
        patched: The episodes whose patches are made from their sources.
        has_news: Even if no episode changes, the record does.
    """

    record: Record
    runs: Array
    due: Array = field(default_factory=_none)
    changes: Mapping[str, Array] = field(default_factory=dict)
    undone: Sequence[tuple[int, Outcome]] = ()
    dropped: Mapping[Outcome, int] = field(default_factory=dict)
    lists: Mapping[tuple[str, int], Outcome] = field(default_factory=dict)
    patched: tuple[EpisodeRange, ReadOptions] | None = None
    output_patches: Sequence[Block] = ()
    earlier_sources: Sequence[Any] = ()
    remarks: Sequence[str] = ()
    has_news: bool = False

    @property
    def changes_episodes(self) -> bool:
        return bool(len(self.runs)) or any(marks.any() for marks in self.changes.values())

    @property
    def num_new(self) -> int:
        return int((self.record.entries["outcome"][self.due] == NEW).sum())

    @property
    def left_out(self) -> Array:
        """The origins of the published episodes that go, or give way to their successors."""
        entries = self.record.entries
        replaced = self.due[entries["outcome"][self.due] == WRITTEN]
        return np.asarray(
            entries["origin"][np.concatenate([replaced, np.flatnonzero(self.changes.get("removed", ()))])]
        )

    @property
    def successors(self) -> dict[int, int]:
        """An episode keeps its origin for good."""
        before = self.record.entries.take(self.due)
        return {own: own for own in before["origin"][(before["outcome"] == WRITTEN) | before.has(REMOVED)].tolist()}

    def patches(self, operations: Sequence[Operation]) -> Iterator[Block]:
        yield from self.output_patches
        yield from _relabelling.from_sources(*self.patched, operations) if self.patched else ()

    def accounts(
        self, tally: Tally, operations: Sequence[Operation], earlier: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        dropped = tally.dropped + Counter(self.dropped)
        tally = dataclasses.replace(tally, read=tally.read + sum(self.dropped.values()), dropped=dropped)
        return _accounting.account(tally, operations, earlier, self.undone, self.lists)

    def concluded(self, tally: Tally, roster: Roster) -> tuple[Record, _history.Changes]:
        """With what the job has found. The roster is that of the whole dataset."""
        found, known = Entries.join(tally.entries), self.record.entries
        if (np.diff(found["origin"]) < 0).any():
            found = found.take(np.argsort(found["origin"]))
        first_origins, segments, first_numbers = self.runs[self.runs[:, 0].searchsorted(found["origin"], "right") - 1].T
        found["segment"][:], found["number"][:] = segments, found["origin"] - first_origins + first_numbers
        if "source" in found.columns:
            found["source"][found["source"] == self.record._replace(entries=found).of_segments("source")] = ""
        before = known.take(self.due) if len(self.due) else Entries(found.count, {"outcome": np.full(found.count, NEW)})
        was_written, is_written, every = (
            before["outcome"] == WRITTEN,
            found["outcome"] == WRITTEN,
            np.arange(found.count),
        )
        unhashed = np.flatnonzero((found["key"] == _entries.UNKNOWN) & (before["flags"] & _entries.UNREADABLE == 0))
        found.copy(CONTENT[:-1], unhashed, before, unhashed)
        found["flags"][unhashed] |= before["flags"][unhashed] & (_entries.OPEN | _entries.STORED_KEY)
        found.copy(("first_id", "first_source"), every, before, every)
        found["flags"][:] |= before["flags"] & (REMOVED | _entries.UPGRADED) | REMOVED * (was_written & ~is_written)

        others = np.delete(np.arange(known.count), self.due)
        record = self.record._replace(entries=Entries.join([found, known.take(others)]) if len(others) else found)
        is_copy = (
            (roster.copies > 1) & np.isin(roster.origins, found["origin"]) if roster.copies.max(initial=0) > 1 else ()
        )
        copies = np.flatnonzero(is_copy)
        rows = found["origin"].searchsorted(roster.origins[copies])
        for row, id, copy in zip(rows.tolist(), record.ids(rows), roster.copies[copies].tolist()):
            if not was_written[row] and not before["flags"][row] & REMOVED and _facts.split_copy(id)[1] != copy:
                record.entries["first_id"][row] = f"{_facts.split_copy(id)[0]}~{copy}"

        def planned(name: str, rows: Array) -> Array:
            return np.asarray(self.changes[name][rows]) if name in self.changes else np.zeros(len(rows), bool)

        rows = self.due if len(self.due) else every
        is_back, is_relabelled = planned("restored", rows) | before.has(REMOVED), planned("relabelled", rows)
        marks = {
            "added": is_written & ~was_written & ~is_back,
            "removed": was_written & ~is_written,
            "restored": is_written & ~was_written & is_back,
            "relabelled": was_written & is_written & is_relabelled,
            "replaced": was_written & is_written & ~is_relabelled,
        }
        return record, _history.changes_of(record, {n: np.concatenate([marks[n], planned(n, others)]) for n in marks})


def of_new_dataset(plan: Plan) -> Update:
    runs = [(span.indices.start, place, span.start) for place, span in enumerate(plan.episodes.spans)]
    record = Record(_present.segments_of(plan), Entries(0), [operation.title for operation in plan.operations])
    return Update(record, np.array(runs, np.int64).reshape(-1, 3))


def of_append(
    job: Job, plan: Plan, manifest: Mapping[str, Any], ledger: Ledger, recipe: dict[str, Any]
) -> tuple[Plan, Update]:
    """Also gives the plan of what is to be read, whose lists know which episodes their rows mean."""
    listed = {None, *(operation.only for operation in plan.operations)}
    steps = [step for step in recipe["steps"] if step.get("only") in listed]
    present, sources = Present(plan), [_files.shown(root) for root in plan.roots]
    earlier, earlier_sources = _upgrading.record_of(job, manifest, ledger, present)
    lists = Lists(plan, _recipes.for_sources(dict(manifest["recipe"]), sources)["steps"], steps)
    titles = [operation.title for operation in plan.operations]
    earlier = earlier.retitled(_accounting.outcomes_of(earlier.titles, plan.operations, lists.successors), titles)
    match = _matching.match(earlier, present)
    effects = lists.follow(earlier, match, present)
    planner = _Planner(
        job, dataclasses.replace(plan, operations=lists.operations), ledger, present, listed_in(manifest)
    )
    due, update = planner.run(match.is_stale, effects, lists)
    forgotten = match.forgotten_rows
    undone = zip(earlier.entries["origin"][forgotten].tolist(), earlier.outcomes(forgotten, len(titles)))
    update = dataclasses.replace(
        update,
        remarks=[*match.remarks, *update.remarks],
        undone=[*update.undone, *undone],
        lists=lists.successors,
        earlier_sources=earlier_sources,
    )
    if update.changes_episodes:
        _upgrading.take_keys(present)
    elif ledger.record is not None:
        is_same = _recipes.comparable(recipe)["steps"] == _recipes.comparable(manifest["recipe"])["steps"]
        has_news = not is_same or update.record.to_json(job.output) != ledger.record
        update = dataclasses.replace(update, has_news=has_news)
    return due, update


class _Planner:
    def __init__(self, job: Job, plan: Plan, ledger: Ledger, present: Present, former: Sequence[Former]) -> None:
        self._former = former
        self._job, self._plan, self._ledger, self._present = job, plan, ledger, present
        self._record, self._entries = present.record, present.record.entries
        self._is_listed = np.arange(self._entries.count) < present.count
        self._is_held = self._is_listed & ~self._entries.has(_entries.UNREADABLE)

    def run(self, is_stale: Array, effects: Effects, lists: Lists) -> tuple[Plan, Update]:
        entries, outcomes, end = self._entries, self._entries["outcome"], len(self._plan.operations)
        is_dropped, was_dropped = effects.dropped_by != NONE, effects.was_dropped_by != NONE
        is_unplaced = entries.has(UNPLACED)
        self._refuse(
            is_unplaced & (effects.is_changed | (is_dropped != was_dropped)),
            "the lists have changed for {}, and the earlier release that wrote this dataset has not noted which of its "
            "episodes those are. Convert once with `overwrite=True`.",
        )
        # An earlier release has not noted what dropped an episode, and its lists show where it was one of them.
        is_guessed = (outcomes == _entries.FILTERED) & was_dropped & ~is_unplaced
        np.copyto(outcomes, effects.was_dropped_by, where=is_guessed & (effects.was_dropped_by < end))
        is_written, is_listed_out = outcomes == WRITTEN, lists.are_outcomes(self._record) | is_guessed
        is_filtered = (outcomes >= 0) | (outcomes == _entries.FILTERED)

        is_moved = is_dropped & ~is_stale & ~is_unplaced & (outcomes != effects.dropped_by)
        is_moved &= is_written | is_listed_out | (outcomes > effects.dropped_by)
        is_removed, is_restored = is_moved & is_written, is_listed_out & ~is_dropped
        is_relabelled = is_written & effects.is_changed & ~is_dropped & ~is_stale
        self._refuse(
            is_removed & ~self._is_held,
            "the lists would remove {}, which no listed source has whole, so that could never be undone. List its "
            "source too. If that is gone, convert this dataset into another folder with a list of these, and append "
            "to that as before.",
        )
        entries["flags"][is_dropped & ~is_written] &= ~DUE
        is_wanted = is_restored | (is_filtered & effects.is_changed & ~is_dropped)
        is_waiting = is_wanted & ~self._is_held & ~entries.has(DUE)
        remarks = self._remarks(is_waiting & is_restored, is_waiting & ~is_restored)
        is_back = (is_wanted | entries.has(DUE)) & self._is_held & entries.has(REMOVED)
        self._refuse_other_splits(is_relabelled | is_back)
        entries["flags"][is_wanted & ~self._is_held] |= DUE

        is_due = (outcomes == NEW) | is_stale | ((is_wanted | entries.has(DUE)) & self._is_held & ~is_moved)
        patched = self._patched(np.flatnonzero(is_relabelled & self._is_held & ~is_due))
        is_due |= is_relabelled & self._is_held & ~np.isin(np.arange(entries.count), patched)
        output_patches = self._output_patches(is_relabelled & ~self._is_held, effects)

        counted = np.flatnonzero(is_moved | (is_due & (outcomes != NEW)))
        undone = list(zip(entries["origin"][counted].tolist(), self._record.outcomes(counted, end)))
        outcomes[is_moved] = effects.dropped_by[is_moved]
        entries["flags"][is_removed] |= REMOVED
        due = self._with_origins(np.flatnonzero(is_due))
        runs = list(self._present.runs(due, entries["origin"][due]))
        update = Update(
            self._record,
            np.array([(span.indices.start, place, span.start) for place, span in runs], np.int64).reshape(-1, 3),
            due,
            {
                "removed": is_removed,
                "restored": is_restored & is_due,
                "relabelled": is_relabelled & ~(effects.is_repicked & is_due),
            },
            undone,
            Counter(effects.dropped_by[is_moved].tolist()),
            patched=(self._range_of(patched), self._plan.options) if len(patched) else None,
            output_patches=output_patches,
            remarks=remarks,
        )
        return dataclasses.replace(self._plan, episodes=self._range_of(due)), update

    def _range_of(self, rows: Array) -> EpisodeRange:
        rows = rows[np.argsort(self._entries["origin"][rows])]
        return self._present.range_of(rows, self._entries["origin"][rows])

    def _with_origins(self, rows: Array) -> Array:
        """Gives the next origins to those that have none, in the order of the sources. It sorts the rows by them."""
        origins = self._entries["origin"]
        lacking = rows[origins[rows] == _entries.NO_ORIGIN]
        origins[lacking] = max(self._ledger.next_origin, last_index(self._ledger.parts) + 1) + np.arange(len(lacking))
        return np.asarray(rows[np.argsort(origins[rows])])

    def _patched(self, rows: Array) -> Array:
        """Those of the rows for which a patch from their source will do."""
        plan, parts = self._plan, self._ledger.parts
        if not len(rows) or _relabelling.may_change_pictures(plan.operations):
            return rows[:0]
        if len(rows) > _MOST_PATCHED and all(
            own.kind != "image" for _, own in _types.leaf_types(parts[0].schema.steps)
        ):
            return rows[:0]
        blocks = _relabelling.from_sources(self._range_of(rows), plan.options, plan.operations)
        return np.asarray(rows[np.isin(self._entries["origin"][rows], _relabelling.fitting_origins(blocks, parts))])

    def _output_patches(self, marks: Array, effects: Effects) -> list[Block]:
        if not marks.any():
            return []
        start = "the lists have changed for {}, which no listed source has whole"
        remedy = "List its source too, or convert this dataset into another folder with the lists."
        self._refuse(marks & ~effects.only_gains, f"{start}, and the output alone cannot show the result. {remedy}")
        if operation := _relabelling.dependent_operation(self._plan.operations):
            self._refuse(marks, f"{start}, and `{type(operation).__name__}` may depend on the labels. {remedy}")
        origins, labels = self._entries["origin"], []
        for position, pairs in sorted(effects.label_rows.items()):
            rows: dict[int, list[int]] = {}
            for entry, row in (pair for pair in pairs if marks[pair[0]]):
                rows.setdefault(int(origins[entry]), []).append(row)
            listed = self._plan.operations[position]
            assert isinstance(listed, LabelEpisodes)
            labels.append((listed, rows))
        return list(_relabelling.from_output(self._job, self._ledger.parts, origins[marks], labels))

    def _remarks(self, is_restored: Array, is_retried: Array) -> list[str]:
        """Both have marks for episodes that no listed source has."""
        entries, listed = self._entries, {seen.source for seen in self._record.segments[: len(self._present.segments)]}
        is_ours = np.array([bool(seen.lineage) and seen.source in listed for seen in self._record.segments], bool)
        is_left = is_ours[entries["segment"]] & entries.has(_entries.VACATED) & (entries["outcome"] == WRITTEN)
        texts = {
            "The sources no longer have {}. An append keeps such episodes, and overwriting drops them.": is_left,
            "The lists have changed for {}, which a step had dropped. That is tried again once a listed source has "
            "it.": is_retried,
            "The lists no longer leave out {}. That is restored once a listed source has it.": is_restored,
        }
        return [text.format(self._record.named(marks)) for text, marks in texts.items() if marks.any()]

    def _refuse_other_splits(self, marks: Array) -> None:
        """An episode keeps its split, so new labels must not make it one of a group in another."""
        draws, origins = self._job.sharding.operations(), self._entries["origin"]
        if not draws or not marks.any():
            return
        splits = {own.origin: {own.split} for own in self._former}
        for part in self._ledger.parts:
            own = Roster.unpack(part.roster).origins
            for origin in own[np.isin(own, origins[marks])].tolist():
                splits.setdefault(origin, set()).add(part.split)
        rows = np.flatnonzero(marks & self._is_held)
        blocks = _relabelling.from_sources(self._range_of(rows), self._plan.options, self._plan.operations)
        pairs = (pair for block in blocks for pair in zip(block.values("origin"), block.values("split")))
        moved = [origin for origin, split in (pairs if len(rows) else ()) if split not in splits.get(origin, {split})]
        is_unknown = marks & ~self._is_held & _relabelling.is_labelled(draws[0], self._plan.operations)
        self._refuse(
            np.isin(origins, moved) | is_unknown,
            "the labels change the value of `split_by=` for {}. An episode keeps its split, so equal values would be "
            "in two splits. Undo that change, or convert again with `overwrite=True`.",
        )

    def _refuse(self, marks: Array, cause: str) -> None:
        if marks.any():
            raise UsageError(f"{_files.shown(self._job.output)}: {cause.format(self._record.named(marks))}")
