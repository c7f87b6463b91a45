"""The episodes that a plan gives, by their positions, in this process."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions, blocks_with_warnings, warn_if_left_out
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._passes import _checking, _fitting, _unused
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog.errors import DataWarning, UsageError
from beam_envlog.operations._counting import as_warnings
from beam_envlog.operations._operation import Operation, keeps_every_episode, needs_a_pass
from beam_envlog.operations._picking._filtering import PickEpisodes
from beam_envlog.operations._picking._listed import ByListedIds


class Results:
    """It works out only what is asked of it, and once. Where that takes a pass, it reads only what decides it."""

    gives_warnings = True

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @classmethod
    def known(cls, plan: Plan, origins: Array) -> "Results":
        """After another pass has checked and fitted the operations, found the origins and given the warnings."""
        results = cls(plan)
        vars(results).update(operations=plan.operations, origins=origins, gives_warnings=False)
        return results

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self.plan.operations else {"plan": self.plan}

    @functools.cached_property
    def operations(self) -> Sequence[Operation]:
        """Checked and fitted."""
        return _fitting.on_all(self.plan, _checking.checked(self.plan).operations) if self.plan.operations else ()

    @property
    def _is_one_to_one(self) -> bool:
        def is_settled(operation: Operation) -> bool:
            return not operation.unconfirmed and (not isinstance(operation, ByListedIds) or operation.is_settled)

        are_whole = not self.plan.options.max_episode_steps
        return are_whole and all(keeps_every_episode(own) and is_settled(own) for own in self.operations)

    @functools.cached_property
    def origins(self) -> Array:
        """For each position, the index of the source episode behind it."""
        return self.plan.episodes.indices() if self._is_one_to_one else self._listing[0]

    @property
    def marks(self) -> Array:
        """For each position, what `PickEpisodes` knows it by."""
        return self._listing[1]

    @functools.cached_property
    def _listing(self) -> tuple[Array, Array]:
        episodes, tally = self.plan.episodes, Tally()
        options, operations = _unused.least_for((), episodes, self.plan.options, self.operations)
        origins, marks = [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
        for block in _run(episodes, options, operations, tally):
            origins.append(block.fact("origin"))
            marks.append(PickEpisodes.marks_of(block))
        _checking.after_pass(tally, options.fields, operations)
        return np.concatenate(origins), np.concatenate(marks)

    def sources_of(self, positions: Array) -> EpisodeRange:
        """For positions that are sorted and distinct."""
        whole, wanted = self.plan.episodes, np.unique(self.origins[positions])
        if len(wanted) == whole.count:
            return whole
        part = whole.part(int(wanted[0]), int(wanted[-1]) + 1) if len(wanted) else whole
        return part if len(wanted) == part.count else part.only(wanted)

    def blocks(self, positions: Array, cached: bool = False) -> Iterator[tuple[Array, Block]]:
        """The results at these sorted and distinct positions, with the position of each. Damaged ones are left out."""
        episodes, tally, origins = self.sources_of(positions), Tally(), self.origins
        following = 0
        for block in _run(episodes, self.plan.options, self.operations, tally, cached):
            own = block.fact("origin")
            firsts = np.maximum(origins.searchsorted(own), following)
            places = firsts + np.arange(len(own)) - own.searchsorted(own)
            if places[-1] >= len(origins) or (origins[places] != own).any():
                raise UsageError("A function gave other episodes than it did before. Make it give the same each time.")
            following = int(places[-1]) + 1
            is_wanted = positions[np.minimum(positions.searchsorted(places), len(positions) - 1)] == places
            yield from ((places[is_wanted], kept) for kept in block.filter(is_wanted))
        for text in as_warnings(tally.counts) if self.gives_warnings else ():
            warnings.warn(text, DataWarning, stacklevel=3)

    def plan_of(self, positions: Array) -> Plan:
        """The plan that gives just the results at these sorted and distinct positions."""
        plan = self.plan
        if len(positions) == len(self.origins):
            return plan
        wanted = np.unique(self.origins[positions])
        starts, stops = (self.origins.searchsorted(wanted, side) for side in ("left", "right"))
        compares = any(map(needs_a_pass, plan.operations))
        if compares or (stops - starts).sum() > len(positions):
            marks = self.marks
            if np.isin(np.delete(marks, positions), marks[positions]).any():
                raise UsageError("Two episodes have the same index and id, so one cannot be picked. Give each its own.")
            plan = plan.then(PickEpisodes(marks[positions], f"pick {len(positions):,} episodes"))
        return plan if compares else dataclasses.replace(plan, episodes=self.sources_of(positions))


def _run(
    episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation], tally: Tally, cached: bool = False
) -> Iterator[Block]:
    if not operations:
        yield from blocks_with_warnings(episodes.read(options, cached))
        return
    reading = Pass(episodes, options, operations, tally)
    for item in reading.items(cached):
        warn_if_left_out(item)
        yield from reading.results(item)
