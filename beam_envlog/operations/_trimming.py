"""Cuts off the idle rows at the start and the end of episodes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from beam_envlog._model import _rows
from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode
from beam_envlog._model._legend import CLOCK, TIMESTAMP
from beam_envlog._system._flags import EXPRESSION, Flag, number
from beam_envlog.errors import UsageError
from beam_envlog.operations._cutting import RowCondition
from beam_envlog.operations._filtering import Condition, describe
from beam_envlog.operations._folding import keep_rows
from beam_envlog.operations._registry import EDITING, StepFlag, register
from beam_envlog.operations._step import result_or_none


@register(
    StepFlag(
        Flag(
            "--trim",
            EXPRESSION,
            'Keep from the first row where this holds to the last: "norm(diff(action)) > 0.001".',
            "condition",
        ),
        (EDITING, 36),
        [Flag("--trim-margin", number("N", int, 0), "Rows that --trim keeps on each side. By default 0.", "margin")],
    )
)
@dataclass(frozen=True)
class TrimEpisodes(RowCondition):
    drops = drops_rows = spans_rows = True
    margin: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin < 0:
            raise UsageError(f"The margin is a number of rows from 0 up, not {self.margin}.")

    @property
    def description(self) -> str:
        return f"trim to where {describe(self.condition)}{f', and {self.margin} more' if self.margin else ''}"

    def change(self, block: Block) -> Iterator[Block]:
        holds = self.marks(block) & ~_rows.marks(block.filler_rows, block.num_rows)
        positions, starts, margin = block.positions, block.bounds[:-1], min(self.margin, block.num_rows)
        first = np.minimum.reduceat(np.where(holds, positions, block.num_rows), starts)
        last = np.maximum.reduceat(np.where(holds, positions, -1), starts)
        stops = np.where(last < 0, 0, last + margin + 1)
        kept = (positions >= block.by_row(first - margin)) & (positions < block.by_row(stops))
        return map(_with_clock_from_zero, keep_rows(block, kept))


def _with_clock_from_zero(block: Block) -> Block:
    """LeRobot's timestamp counts from the first frame, whichever that now is."""
    times = block.columns.get(TIMESTAMP)
    if block.legend.note(TIMESTAMP) != CLOCK or not isinstance(times, np.ndarray) or times.dtype.kind != "f":
        return block
    rebased = times - block.by_row(times[block.bounds[:-1]])
    if block.legend.fps and times.ndim == 1:
        # The subtraction keeps the rounding of the larger times, which the exact ticks do not have.
        ticks = (block.positions / block.legend.fps).astype(times.dtype)
        rebased = np.where(np.abs(rebased - ticks) <= 2 * np.spacing(np.abs(times)), ticks, rebased)
    return block.with_columns(block.columns | {TIMESTAMP: rebased})


def trim_episode(episode: Episode, condition: Condition, margin: int = 0) -> Episode | None:
    """Keeps the rows from the first where `condition` holds to the last, and `margin` more on each side.

    Pauses in between stay. Rewards fold as for `keep_steps`. An episode in which it never holds gives None.

        trim_episode(episode, "norm(diff(action)) > 0.001", margin=5)
    """
    return result_or_none(TrimEpisodes(condition, margin), episode)
