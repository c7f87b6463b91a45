"""Operations that drop rows: at both ends, by a condition, by their number, or the filler."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from beam_envlog._model import _roles, _rows, _times, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import CLOCK, TIMESTAMP
from beam_envlog._system._flags import COUNT, EXPRESSION, SWITCH, Flag, number
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, at_least_one
from beam_envlog.operations._editing._cutting import RowCondition
from beam_envlog.operations._editing._folding import SUM_FIELDS, keep_rows, summing
from beam_envlog.operations._operation import (
    Condition,
    Reshape,
    Uses,
    describe,
)
from beam_envlog.operations._registry import CONVERTING, EDITING, OperationFlag, register
from beam_envlog.operations._scores import _rest
from beam_envlog.operations._scores._joints import Curves

_AUTO = "auto"


@register(
    OperationFlag(
        Flag("--keep-steps", EXPRESSION, "Keep the rows where this holds. For idle time, use --trim.", "condition"),
        (EDITING, 40),
        [SUM_FIELDS],
    )
)
class KeepSteps(RowCondition):
    """Keeps the rows where `condition` holds: an expression over rows, or a function that gives a bool a row.

    A dropped row is folded into the kept row before it, or at the start into the first kept one: rewards and
    `sum_fields` add up, and discounts multiply. Groups of deltas add up, and their rotations compose.
    Filler always stays. An episode with no action left is dropped.

        KeepSteps("norm(action) > 0.001")
    """

    drops_rows = True

    def __init__(self, condition: Condition, sum_fields: Names = ()) -> None:
        super().__init__(condition)
        self.sum_fields = _tree.as_names(sum_fields)

    @property
    def description(self) -> str:
        return f"keep steps where {describe(self.condition)}{summing(self.sum_fields)}"

    @property
    def uses(self) -> Uses:
        return Uses.of(self.condition, names=self.sum_fields)

    def reshape(self, block: Block) -> Iterable[Block]:
        kept = self.marks(block)
        # The rows are meant to follow each other at the rate, whatever time lay between them.
        return keep_rows(_times.with_rate_stated(block), kept, self.sum_fields)


@register(OperationFlag(Flag("--every", COUNT, "Keep rows 0, N, 2N and so on.", "n"), (EDITING, 50), [SUM_FIELDS]))
class KeepEvery(Reshape):
    """Keeps rows 0, n, 2n and so on, and folds the others as `KeepSteps` does.

    KeepEvery(2, sum_fields="action")
    """

    drops_rows = True

    def __init__(self, n: int, sum_fields: Names = ()) -> None:
        at_least_one(n=n)
        self.n, self.sum_fields = n, _tree.as_names(sum_fields)

    @property
    def description(self) -> str:
        return f"keep one step in {self.n}{summing(self.sum_fields)}"

    @property
    def uses(self) -> Uses:
        return Uses(self.sum_fields)

    def reshape(self, block: Block) -> Iterable[Block]:
        dataset = tuple((key, value / self.n if key == "fps" else value) for key, value in block.legend.dataset)
        slower = block.replace(legend=block.legend.replace(dataset=dataset))
        return keep_rows(slower, block.positions % self.n == 0, self.sum_fields)


@register(
    OperationFlag(
        Flag("--drop-filler", SWITCH, "Remove the final row where it holds only the closing observation."),
        (CONVERTING, 20),
        is_for_stats=True,
    )
)
@dataclass(frozen=True)
class DropFiller(Reshape):
    """Removes the filler row, and moves `is_last` and `is_terminal` to the row before. An episode of filler alone is
    dropped.

    DropFiller()
    """

    ignores_pictures = True

    @property
    def spans_rows(self) -> bool:
        return False

    @property
    def description(self) -> str:
        return "drop filler"

    @property
    def uses(self) -> Uses:
        return Uses()

    def reshape(self, block: Block) -> Iterable[Block]:
        return _rows.drop_filler(block)


@register(
    OperationFlag(
        Flag(
            "--trim",
            EXPRESSION,
            "Keep from the first row where this holds to the last. With auto, from the first movement to the last.",
            "condition",
        ),
        (EDITING, 36),
        [Flag("--trim-margin", number("N", int, 0), "Rows that --trim keeps on each side. By default 0.", "margin")],
    )
)
@dataclass(frozen=True)
class TrimEpisodes(RowCondition):
    """Keeps the rows from the first where `condition` holds to the last, and `margin` more on each side.

    Pauses in between stay. Rewards fold as for `KeepSteps`. An episode in which it never holds is dropped.
    The condition "auto" holds where the state or the action moves beyond the episode's own noise.

        TrimEpisodes("auto", margin=5)
    """

    drops_rows = True
    margin: int = 0

    def __post_init__(self) -> None:
        if self.condition != _AUTO:
            super().__post_init__()
        if self.margin < 0:
            raise UsageError(f"The margin is a number of rows from 0 up, not {self.margin}.")

    @property
    def description(self) -> str:
        where = "the robot moves" if self.condition == _AUTO else describe(self.condition)
        return f"trim to where {where}{f', and {self.margin} more' if self.margin else ''}"

    @property
    def uses(self) -> Uses:
        return Uses(anything=True) if self.condition == _AUTO else super().uses

    def marks(self, block: Block) -> Array:
        if self.condition != _AUTO:
            return super().marks(block)
        curves = Curves(block)
        if not curves.joints:
            raise UsageError(
                f"{block.episode_name(0)}: it has no state or action whose movement could be followed. Say which "
                "fields those are with `SetRoles`, or trim by a condition."
            )
        unknown = [own for own in curves.joints if not (own.kind or _roles.is_gripper(str(own)))]
        if unknown and curves.is_action.all():
            example = f"{unknown[0].field}.move=0:{sum(own.field == unknown[0].field for own in unknown)} absolute"
            raise UsageError(
                f"{block.episode_name(0)}: it has no state, and nothing says whether a steady {unknown[0].field} is "
                f"rest or motion. Say whether it is absolute, a delta or a velocity, as in `SetGroups({example!r})`."
            )
        return _rest.active_rows(curves)

    def reshape(self, block: Block) -> Iterator[Block]:
        holds = self.marks(block) & ~_rows.marks(block.filler_rows, block.num_rows)
        positions, starts, margin = block.positions, block.bounds[:-1], min(self.margin, block.num_rows)
        first = np.minimum.reduceat(np.where(holds, positions, block.num_rows), starts)
        last = np.maximum.reduceat(np.where(holds, positions, -1), starts)
        stops = np.where(last < 0, 0, last + margin + 1)
        kept = (positions >= block.by_row(first - margin)) & (positions < block.by_row(stops))
        return map(_with_clock_from_zero, keep_rows(block, kept, is_cut=True))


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
