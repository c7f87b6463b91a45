"""Operations that drop rows: at both ends, by a condition, by their number, or the filler."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from beam_envlog._model import _rows, _times, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode
from beam_envlog._model._legend import CLOCK, TIMESTAMP
from beam_envlog._system._flags import COUNT, EXPRESSION, SWITCH, Flag, number
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, at_least_one
from beam_envlog.operations._editing._cutting import RowCondition
from beam_envlog.operations._editing._folding import SUM_FIELDS, keep_rows, refuse_lost_motion, summing
from beam_envlog.operations._operation import Operation, result_or_none
from beam_envlog.operations._picking._filtering import Condition, describe
from beam_envlog.operations._registry import CONVERTING, EDITING, OperationFlag, register


@register(
    OperationFlag(
        Flag("--keep-steps", EXPRESSION, "Keep the rows where this holds. For idle time, use --trim.", "condition"),
        (EDITING, 40),
        [SUM_FIELDS],
    )
)
@dataclass(frozen=True)
class KeepSteps(RowCondition):
    drops = drops_rows = spans_rows = True
    sum_fields: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        return f"keep steps where {describe(self.condition)}{summing(self.sum_fields)}"

    @property
    def names(self) -> tuple[str, ...]:
        return (*super().names, *self.sum_fields)

    def change(self, block: Block) -> Iterable[Block]:
        refuse_lost_motion(block, kept := self.marks(block), self.sum_fields)
        # The rows are meant to follow each other at the rate, whatever time lay between them.
        return keep_rows(_times.with_rate_stated(block), kept, self.sum_fields)


@register(OperationFlag(Flag("--every", COUNT, "Keep rows 0, N, 2N and so on.", "n"), (EDITING, 50), [SUM_FIELDS]))
@dataclass(frozen=True)
class KeepEvery(Operation):
    drops = drops_rows = spans_rows = True
    n: int
    sum_fields: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        at_least_one(n=self.n)

    reads_only_its_names = True

    @property
    def description(self) -> str:
        return f"keep one step in {self.n}{summing(self.sum_fields)}"

    @property
    def names(self) -> tuple[str, ...]:
        return self.sum_fields

    def change(self, block: Block) -> Iterable[Block]:
        dataset = tuple((key, value / self.n if key == "fps" else value) for key, value in block.legend.dataset)
        slower = block.replace(legend=block.legend.replace(dataset=dataset))
        refuse_lost_motion(block, kept := block.positions % self.n == 0, self.sum_fields)
        return keep_rows(slower, kept, self.sum_fields)


@register(
    OperationFlag(
        Flag("--drop-filler", SWITCH, "Remove the final row where it holds only the closing observation."),
        (CONVERTING, 20),
        is_for_stats=True,
    )
)
@dataclass(frozen=True)
class DropFiller(Operation):
    drops = ignores_pictures = reads_only_its_names = True

    @property
    def description(self) -> str:
        return "drop filler"

    def change(self, block: Block) -> Iterable[Block]:
        return _rows.drop_filler(block)


def keep_steps(episode: Episode, condition: Condition, sum_fields: Names = ()) -> Episode | None:
    """Keeps the rows where `condition` holds: an expression over rows, or a function that gives a bool a row.

    A dropped row is folded into the kept row before it, or at the start into the first kept one: rewards and
    `sum_fields` add up, and discounts multiply. Filler always stays. An episode with no action left gives None.

        keep_steps(episode, "norm(action) > 0.001")
    """
    return result_or_none(KeepSteps(condition, _tree.as_names(sum_fields)), episode)


def keep_every(episode: Episode, n: int, sum_fields: Names = ()) -> Episode | None:
    """Keeps rows 0, n, 2n and so on, and folds the others as `keep_steps` does.

    keep_every(episode, 2, sum_fields="action")
    """
    return result_or_none(KeepEvery(n, _tree.as_names(sum_fields)), episode)


def drop_filler(episode: Episode) -> Episode | None:
    """Removes the filler row, and moves `is_last` and `is_terminal` to the row before. Filler alone gives None.

    drop_filler(episode)
    """
    return result_or_none(DropFiller(), episode)


@register(
    OperationFlag(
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
