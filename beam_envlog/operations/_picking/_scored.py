"""Gives an operation the scores that its expressions name: a first pass measures, and later ones look them up."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from beam_envlog._model import _roles
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Edit, Operation, Survey, Uses
from beam_envlog.operations._picking._filtering import PickEpisodes
from beam_envlog.operations._scores import _scoring, _values
from beam_envlog.operations._scores._registry import SCORES
from beam_envlog.operations._scores._score import Seen, Table


@dataclass(frozen=True)
class _Scoring(Edit):
    """It stands just before the operation whose `description` is `purpose`, and decodes nothing as it is applied."""

    is_implied = True
    names: tuple[str, ...]
    purpose: str

    @property
    def description(self) -> str:
        return self.purpose

    @property
    def uses(self) -> Uses:
        return Uses()

    @property
    def spans_rows(self) -> bool:
        return True

    def apply(self, block: Block) -> Iterator[Block]:
        yield self.edit(block)


@dataclass(frozen=True)
class MeasureScores(Survey, _Scoring):
    """Its pass need not read the fields in `unread`. If the scores `may_be_written`, none is infinite."""

    unread: tuple[str, ...] = ()
    may_be_written: bool = False

    @property
    def needs_pictures(self) -> bool:
        return any(not SCORES[name].roles.isdisjoint(_roles.PICTURES) for name in self.names)

    def edit(self, block: Block) -> Block:
        return _values.on_trial(block, self.names)

    def look(self, block: Block) -> list[Table]:
        return [
            _scoring.measured([SCORES[name] for name in self.names], Seen(group))
            | {name: group.fact(name) for name in ("origin", "first_step")}
            | {"mark": PickEpisodes.marks_of(group)}
            for group in _scoring.groups_of(block)
        ]

    def fitted(self, findings: Iterable[list[Table]]) -> Operation:
        if not (tables := [table for found in findings for table in found]):
            return _JudgedScores(self.names, self.purpose, np.zeros(0, np.uint64), _values.blank(self.names, 0))
        table = _scoring.joined(tables)
        order = np.lexsort((table["mark"], table["first_step"], table["origin"]))
        table = {name: column[order] for name, column in table.items()}
        if len(np.unique(table["mark"])) < len(order):
            raise UsageError("Two episodes have the same index and id, so they cannot be scored. Give each its own.")
        values = _values.blank(self.names, len(order))
        for name, scored in _scoring.judged([SCORES[name] for name in self.names], table).items():
            values[name], values[_values.why(name)] = scored.values, scored.reasons
            if not self.may_be_written:
                values[name][scored.reasons == SCORES[name].infinite_if] = np.inf
            if np.isnan(values[name]).all():
                ((reason, _),) = Counter(scored.reasons.tolist()).most_common(1)
                raise UsageError(
                    f"{self.title}: no episode has a value for score.{name}, as {reason}. Use something else, or if "
                    "a field's role was missed, say it with `SetRoles`."
                )
        order = np.argsort(table["mark"])
        return _JudgedScores(self.names, self.purpose, table["mark"][order], values[order])


@dataclass(frozen=True, eq=False)
class _JudgedScores(_Scoring):
    marks: Array  # These are sorted.
    values: Array

    def edit(self, block: Block) -> Block:
        own, values = PickEpisodes.marks_of(block), _values.blank(self.names, len(block))
        places = self.marks.searchsorted(own)
        # The viewer passes over filters, and so may bring a piece that never came this far.
        is_judged = self.marks.searchsorted(own, "right") > places
        values[is_judged] = self.values[places[is_judged]]
        return block.with_scores(values)


def scoring_for(operation: Operation) -> MeasureScores | None:
    """What must come just before the operation, if it names a score."""
    if not (names := operation.uses.scores):
        return None
    scoring = MeasureScores(names, operation.description, may_be_written=isinstance(operation, Edit))
    return scoring.replace(only=operation.only, written_at=operation.written_at)


def only_gives_scores(operation: Operation) -> bool:
    return isinstance(operation, _Scoring)
