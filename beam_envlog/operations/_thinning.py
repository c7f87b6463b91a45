"""Steps that drop rows: by a condition, by their number, or the filler."""

from collections.abc import Iterable
from dataclasses import dataclass

from beam_envlog._model import _rows, _times, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode
from beam_envlog._system._flags import COUNT, EXPRESSION, SWITCH, Flag
from beam_envlog.operations._common import Names, at_least_one
from beam_envlog.operations._cutting import RowCondition
from beam_envlog.operations._filtering import Condition, describe
from beam_envlog.operations._folding import SUM_FIELDS, keep_rows, refuse_lost_motion, summing
from beam_envlog.operations._registry import CONVERTING, EDITING, StepFlag, register
from beam_envlog.operations._step import Step, result_or_none


@register(
    StepFlag(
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


@register(StepFlag(Flag("--every", COUNT, "Keep rows 0, N, 2N and so on.", "n"), (EDITING, 50), [SUM_FIELDS]))
@dataclass(frozen=True)
class KeepEvery(Step):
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
    StepFlag(
        Flag("--drop-filler", SWITCH, "Remove the final row where it holds only the closing observation."),
        (CONVERTING, 20),
        is_for_stats=True,
    )
)
@dataclass(frozen=True)
class DropFiller(Step):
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
