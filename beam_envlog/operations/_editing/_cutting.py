"""Cuts episodes where a condition holds."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from beam_envlog._model import _columns, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import episodes_of
from beam_envlog._system._flags import EXPRESSION, Flag
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import bare_block, require_rows
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._operation import (
    Condition,
    Reshape,
    Uses,
    describe,
)
from beam_envlog.operations._registry import EDITING, OperationFlag, register


@dataclass(frozen=True)
class RowCondition(Reshape):
    """A step that takes an expression over rows, or a function that gives a bool for each row."""

    condition: Condition

    def __post_init__(self) -> None:
        if isinstance(self.condition, str):
            self.marks(bare_block())

    @property
    def uses(self) -> Uses:
        return Uses.of(self.condition)

    def marks(self, block: Block) -> Array:
        if isinstance(self.condition, str):
            return parse(self.condition).holds_by_row(block)
        parts = [np.asarray(self.condition(episode)) for episode in episodes_of(block)]
        for marks, length in zip(parts, block.lengths):
            if marks.shape != (length,) or marks.dtype != bool:
                raise UsageError(f"One boolean for each step is needed, not {marks.dtype} of shape {marks.shape}.")
        return np.concatenate(parts)


@register(
    OperationFlag(
        Flag(
            "--end-at", EXPRESSION, 'End each episode after the first step where this holds: "reward > 0".', "condition"
        ),
        (EDITING, 10),
        fixed={"first_only": True},
    ),
    OperationFlag(
        Flag("--cut-at", EXPRESSION, "Cut episodes after every step where this holds.", "condition"), (EDITING, 20)
    ),
)
@dataclass(frozen=True)
class CutEpisodes(RowCondition):
    """Cuts after each row where `condition` holds: an expression over rows, or a function that gives a bool a row.

    In RLDS's alignment every piece is a whole episode. It ends with the observation that its last action led to, and
    the next piece starts with the same observation, so no transition is lost. `first_only` keeps the first piece alone.

        CutEpisodes("reward > 0")
    """

    first_only: bool = False

    @property
    def description(self) -> str:
        return f"{'end' if self.first_only else 'cut'} at {describe(self.condition)}"

    @property
    def spans_rows(self) -> bool:
        return self.first_only or (isinstance(self.condition, str) and parse(self.condition).sees_whole_episode)

    def reshape(self, block: Block) -> Iterator[Block]:
        return _cut(block, self.marks(block), self.first_only)


@register(
    OperationFlag(
        Flag("--terminate-at", EXPRESSION, "As --end-at, but the episode is terminated there.", "condition"),
        (EDITING, 15),
    )
)
@dataclass(frozen=True)
class TerminateEpisodes(RowCondition):
    """Ends the episode with the first action on which `condition` holds, and marks it as terminated.

    That action's discount becomes 0. An episode in which the condition never holds stays as it is.

        TerminateEpisodes("reward > 0")
    """

    @property
    def description(self) -> str:
        return f"terminate at {describe(self.condition)}"

    def reshape(self, block: Block) -> Iterator[Block]:
        require_rows(block, "Terminated episodes", "rlds")
        marks = self.marks(block) & ~_rows.marks(block.filler_rows, block.num_rows)
        terminates = np.logical_or.reduceat(marks, block.bounds[:-1])
        (ended,) = _cut(block, marks, first_only=True)
        ended = ended.replace(ending=np.where(terminates, "terminated", ended.fact("ending")))
        opens, closes = _rows.edges_of(ended)
        ended = _rows.with_flags(ended, opens, closes | terminates)
        # Nothing follows the last action of a terminated episode.
        last_actions = (ended.last_rows - ended.fact("has_filler"))[terminates]
        discount = _tree.map_leaves(lambda own: _columns.blanked(own, last_actions), ended.columns.get("discount"))
        yield ended.with_columns(_tree.pruned(ended.columns | {"discount": discount}))


def _cut(block: Block, marks: Array, first_only: bool) -> Iterator[Block]:
    overlap = int(block.legend.rows == "rlds")  # A piece ends with the observation that the next starts with.
    positions = block.positions
    last_actions = block.by_row(block.lengths - 1 - overlap * block.fact("has_filler"))
    opens = positions == 0
    opens[1:] |= (marks & (positions < last_actions))[:-1]
    first_rows = np.flatnonzero(opens)
    if len(first_rows) == len(block):
        yield block
        return
    slots, starts = block.by_row(np.arange(len(block)))[first_rows], positions[first_rows]
    stops = starts + np.diff(first_rows, append=block.num_rows)
    if first_only:
        slots, stops, starts = slots[starts == 0], stops[starts == 0], starts[starts == 0]
    is_cut = stops < block.lengths[slots]
    pieces = _rows.pieces(block, slots, starts, stops + overlap * is_cut, is_cut)
    yield _made_whole(pieces, is_cut, starts > 0) if overlap else pieces


def _made_whole(pieces: Block, is_cut: Array, follows_cut: Array) -> Block:
    opens, closes = _rows.edges_of(pieces)
    ended = pieces.replace(
        ending=np.where(is_cut, "truncated", pieces.fact("ending")), has_filler=is_cut | pieces.fact("has_filler")
    )
    ended = _rows.with_flags(ended, opens | follows_cut, closes | is_cut)
    ended = ended.with_columns(_rows.blank_filler(ended.replace(has_filler=is_cut), ended.columns))
    return ended.replace(
        total_reward=np.where(is_cut, _rows.with_totals(ended).fact("total_reward"), ended.fact("total_reward"))
    )
