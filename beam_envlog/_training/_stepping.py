"""Runs a plan's operations once, with stand-ins for the large fields, and lists the results for training."""

import dataclasses
import functools
import shlex
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import declared_cameras
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions, blocks_with_warnings, warn_if_left_out
from beam_envlog._model import _facts, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._stand_ins import PixelsNeeded
from beam_envlog._passes import _checking, _fitting, _lists, _preview
from beam_envlog._passes._loop import blaming
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._results import Results
from beam_envlog._passes._tally import Tally
from beam_envlog._passes._unused import without_unused
from beam_envlog._training import _choosing, _references
from beam_envlog._training._choosing import Picking
from beam_envlog._training._references import PutStandIns, StoredFields
from beam_envlog.errors import DataWarning, UsageError
from beam_envlog.operations._converting._fields import DropFields
from beam_envlog.operations._counting import as_warnings
from beam_envlog.operations._editing._describing import SetRoles
from beam_envlog.operations._editing._mapping import before_users_code
from beam_envlog.operations._editing._reordering import Reorder
from beam_envlog.operations._operation import Filter, Operation, Survey, needs_a_pass
from beam_envlog.operations._picking._filtering import PickEpisodes
from beam_envlog.operations._picking._scored import MeasureScores, only_gives_scores

_LISTED_SOURCES = 4
_FACTS = ("origin", "index", "num_steps", "has_filler", "source", "split")
CHANGED_ITS_MIND = "A function gave other episodes than it did before. Make it give the same each time."


def changes_episodes(plan: Plan) -> bool:
    """Otherwise the stored episodes will do."""
    are_stored = all(
        (isinstance(own, Filter | SetRoles) or only_gives_scores(own)) and not own.only for own in plan.operations
    )
    return bool(plan.options.max_episode_steps) or not are_stored


class Context(NamedTuple):
    """What many results have in common."""

    source_name: str  # This is the source that was opened, which may be a merged dataset.
    listed_as: frozenset[str]
    legend: Legend


class Listing(NamedTuple):
    """The results of a plan, by their positions."""

    facts: dict[str, Array]
    contexts: list[Context]
    context_numbers: Array
    runs: list[Any]  # These are what was kept of each run of results.
    run_numbers: Array
    target: Legend  # All results have their dimensions in this order.

    def contexts_of(self, positions: Array) -> list[Context]:
        return [self.contexts[number] for number in np.unique(self.context_numbers[positions]).tolist()]

    def require_one_rate(self, positions: Array) -> None:
        rates = {rate: own.source_name for own in self.contexts_of(positions) for rate in own.legend.values("fps")}
        _choosing.require_one_rate(rates)

    def refuse_unlike_vectors(self, positions: Array, fields: Collection[str] | None, are_apart: bool = False) -> None:
        pairs = dict.fromkeys(zip(self.facts["source"][positions].tolist(), self.context_numbers[positions].tolist()))
        legends = ((source, self.contexts[number].legend) for source, number in pairs)
        _choosing.refuse_unlike_vectors(legends, Legend(), fields, are_apart)


class Stepping:
    """`picks` are positions among the results. `asked` has the fields that will be drawn, or is None for all."""

    def __init__(self, results: Results, picks: Array | None, picking: Picking, asked: Sequence[str] | None) -> None:
        self._results, self._picks, self._picking, self._asked = results, picks, picking, asked
        plan = results.plan
        if picks is None:
            plan = _lists.checked(plan, False)
        else:  # Picking has fitted the operations to all episodes.
            episodes = results.sources_of(np.unique(picks))
            plan = dataclasses.replace(plan, episodes=episodes, operations=tuple(results.operations))
        self.plan = self._without_damage(plan) if plan.options.skip_damaged else plan
        self.stored = StoredFields(self.plan.episodes, self.plan.options)
        self.uses_stand_ins = True

    def _needed(self, plan: Plan) -> list[str] | None:
        """The stored fields on which what is drawn may depend, or None for any."""
        if any(own.uses.anything for own in plan.operations):
            return None
        named = (name for own in plan.operations if not isinstance(own, DropFields) for name in own.uses.names)
        return [*(self._asked or ()), *named]

    def _without_damage(self, plan: Plan) -> Plan:
        """A camera on which nothing depends is not checked."""
        needed, whole = None if self._asked is None else self._needed(plan), [np.zeros(0, np.int64)]
        for part in plan.episodes.by_listing():
            segment = part.spans[0].segment
            options = without_unused(plan.options, plan.operations, segment.listed_as)
            cameras = map(_tree.name_of, declared_cameras(segment))
            idle = [name for name in cameras if needed is not None and not _tree.overlaps(name, needed)]
            items = part.read(dataclasses.replace(options, unused=(*options.unused, *idle)))
            whole += (block.fact("origin") for block in blocks_with_warnings(items))
        options = dataclasses.replace(plan.options, skip_damaged=False)
        return dataclasses.replace(plan, episodes=plan.episodes.only(np.concatenate(whole)), options=options)

    def listing(self, keep: Callable[[Context, Block], Any] = lambda context, run: None) -> Listing:
        """Afterwards the operations of `plan` are fitted. `keep` sees each run of results that have the same types."""
        while True:
            try:
                self._fit()
                return self._listed(keep)
            except PixelsNeeded as needed:
                self._do_without(needed)

    def _do_without(self, needed: PixelsNeeded) -> None:
        """A filter that looks at pictures picks among the real episodes. Batches of sequences decode all anyway."""
        operations = list(self.plan.operations)
        culprit = needed.operation or next(filter(needs_a_pass, operations))
        place = next((n for n, own in enumerate(before_users_code(operations)) if own is culprit), None)
        if place is not None and isinstance(culprit, Filter) and not isinstance(culprit, PickEpisodes):
            marks = Results(dataclasses.replace(self.plan, operations=tuple(operations[: place + 1]))).marks
            operations[place] = PickEpisodes(marks, culprit.title)
            self.plan = dataclasses.replace(self.plan, operations=tuple(operations))
        elif self._asked is None:
            self.uses_stand_ins = False
        else:
            with blaming(culprit):
                raise UsageError(
                    f"{culprit.title}: this needs the values of {needed.name or 'a filled field'} in every row, and "
                    f"samples read only those that are drawn. Write a copy, and take samples from that: "
                    f"{_command(self._results.plan)}"
                ) from None

    def _fit(self) -> None:
        for place, survey in enumerate(self.plan.operations):
            if isinstance(survey, Survey) and needs_a_pass(survey):
                before, episodes = self.plan.operations[:place], self.plan.episodes.listed_under(survey.only)
                if isinstance(survey, MeasureScores):  # It needs real values, also of fields that are not drawn.
                    findings = _fitting.findings(survey, episodes, self.plan.options, before)
                else:
                    findings = [survey.look(block) for _, block in self._blocks(episodes, before, Tally(), False)]
                with blaming(survey):
                    operations = (*before, survey.replacement(findings), *self.plan.operations[place + 1 :])
                self.plan = dataclasses.replace(self.plan, operations=operations)

    @functools.cached_property
    def _kinds(self) -> _references.Kinds:
        return _references.Kinds()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("plan", "stored", "uses_stand_ins", "_asked")}

    def _readings(self, episodes: EpisodeRange) -> Iterator[tuple[EpisodeRange, ReadOptions, Operation]]:
        """Each source, how to read it, and the operation that comes first. Of very many, one stands for its like."""
        plan, looks = self.plan, {}
        tried, needed = {part.start for _, part in _preview.tried_sources(episodes)}, self._needed(plan)
        for part in episodes.by_listing():
            segment = part.spans[0].segment
            options = without_unused(plan.options, plan.operations, segment.listed_as)
            if not self.uses_stand_ins:
                yield part, options, Reorder(Legend(), ())
                continue
            like = type(segment), segment.legend, segment.listed_as, tuple(declared_cameras(segment).items())
            if part.start in tried or like not in looks:
                looks[like] = _references.unread_fields(part, options, needed, self._kinds)
            first = PutStandIns(self.stored, part, looks[like], self._kinds)
            yield (
                part,
                dataclasses.replace(options, unused=(*options.unused, *looks[like]), located=first.checked),
                first,
            )

    def _blocks(
        self, episodes: EpisodeRange, operations: Sequence[Operation], tally: Tally, warns: bool
    ) -> Iterator[tuple[EpisodeRange, Block]]:
        own = list(map(_references.with_stand_ins_for_zeros, operations) if self.uses_stand_ins else operations)
        for part, options, first in self._readings(episodes):
            reading = Pass(part, options, [first, *own], tally)
            for item in reading.items():
                if warns:
                    warn_if_left_out(item)
                yield from ((part, block) for block in reading.results(item))

    def again(self, origins: Array, target: Legend) -> Iterator[Block]:
        """The runs of results of some source episodes, after they have been listed."""
        operations = [*self.plan.operations, Reorder(target, ())]
        blocks = self._blocks(self.plan.episodes.only(origins), operations, Tally(), False)
        return (run for _, block in blocks for run in block.runs())

    def _listed(self, keep: Callable[[Context, Block], Any]) -> Listing:
        tally, target, contexts = Tally(), Legend(), dict[Context, int]()
        facts: list[dict[str, Array]] = []
        runs, numbers = [], []
        for part, block in self._blocks(self.plan.episodes, self.plan.operations, tally, True):
            # As in a writer, the first episodes decide the order of dimensions that have the same names.
            notes = target.union(Legend().with_notes(block.legend.vectors)).notes
            target = target.with_notes({name: own for name, own in notes if None not in (own.dimensions, own.groups)})
            for run in (run for own in Reorder(target, ()).apply(block) for run in own.runs()):
                segment = part.spans[0].segment
                context = Context(segment.source_name, segment.listed_as, _of_present_fields(run))
                numbers.append(contexts.setdefault(context, len(contexts)))
                facts.append({name: run.fact(name) for name in _FACTS})
                runs.append(keep(context, run))
        if self._picks is None:
            _checking.after_pass(tally, self.plan.options.fields, [Reorder(target, ()), *self.plan.operations])
        for text in as_warnings(tally.counts):
            warnings.warn(text, DataWarning, stacklevel=5)
        joined = {
            name: np.concatenate([np.zeros(0, _facts.DTYPES[name]), *(own[name] for own in facts)]) for name in _FACTS
        }
        run_numbers = np.repeat(np.arange(len(runs)), [len(own["origin"]) for own in facts]).astype(np.int64)
        return Listing(joined, list(contexts), np.array(numbers, np.int64)[run_numbers], runs, run_numbers, target)

    def chosen(self, listing: Listing) -> Array:
        """The positions of the results that were picked and are not held out, in their order and with repeats."""
        positions = self._picked(listing.facts["origin"])
        numbers, splits = listing.context_numbers[positions].tolist(), listing.facts["split"][positions].tolist()
        found = {(listing.contexts[number].source_name, split) for number, split in set(zip(numbers, splits))}
        naming = list(filter(_choosing.names_splits, self._results.plan.operations))
        is_named = [any(own.applies_to(context.listed_as) for own in naming) for context in listing.contexts]
        if all(is_named) or (wanted := _choosing.trained_splits(found, self._results.plan, self._picking)) is None:
            return positions
        is_kept = [is_named[n] or (split or _facts.DEFAULT_SPLIT) in wanted for n, split in zip(numbers, splits)]
        return np.asarray(positions[np.array(is_kept, bool)])

    def _picked(self, origins: Array) -> Array:
        """A pick may be of an episode that is damaged or empty, and so has no result."""
        if self._picks is None:
            return np.arange(len(origins))
        known = self._results.origins
        if not np.array_equal(known[np.isin(known, origins)], origins):
            raise UsageError(CHANGED_ITS_MIND)
        picks = self._picks[np.isin(known[self._picks], origins)]
        return np.asarray(origins.searchsorted(known[picks]) + picks - known.searchsorted(known[picks]))


def _of_present_fields(run: Block) -> Legend:
    """Names of a field that is gone contradict nothing."""
    gone = [name for name in run.legend.vectors if not _tree.find(run.columns, name)]
    return run.legend.without_notes(*gone) if gone else run.legend


def _command(plan: Plan) -> str:
    files = {own.written_at.rpartition(":")[0] for own in plan.operations if not own.is_implied}
    if len(files) == 1 and all(files):
        return f"beam-envlog convert --recipe {shlex.quote(min(files))} -o OUT"
    names = list(plan.episodes.by_source())
    sources = shlex.join(names) if len(names) <= _LISTED_SOURCES else "SOURCES"
    return f"beam-envlog convert {sources} -o OUT with these steps as flags, or write_episodes(episodes, 'OUT')."
