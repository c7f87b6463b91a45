"""Drops rows. Each is folded into the kept row before it, so that no reward is lost."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from beam_envlog._model import _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._legend import Legend
from beam_envlog._model._tree import Path
from beam_envlog._system._flags import COUNT, EXPRESSION, NAMES, SWITCH, Flag
from beam_envlog.operations import _counting
from beam_envlog.operations._common import Names, at_least_one, numbers, require_rows
from beam_envlog.operations._cutting import RowCondition
from beam_envlog.operations._filtering import Condition, describe
from beam_envlog.operations._registry import CONVERTING, EDITING, StepFlag, register
from beam_envlog.operations._step import Step, result_or_none

_SUM_FIELDS = Flag("--sum-fields", NAMES, "Fields that add up over dropped rows, as the reward does.")


def _summing(fields: tuple[str, ...]) -> str:
    return f", summing {','.join(fields)}" if fields else ""


@register(
    StepFlag(
        Flag("--keep-steps", EXPRESSION, 'Keep the rows where this holds: "norm(action) > 0.001".', "condition"),
        (EDITING, 40),
        [_SUM_FIELDS],
    )
)
@dataclass(frozen=True)
class KeepSteps(RowCondition):
    drops = drops_rows = spans_rows = True
    sum_fields: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        return f"keep steps where {describe(self.condition)}{_summing(self.sum_fields)}"

    @property
    def names(self) -> tuple[str, ...]:
        return (*super().names, *self.sum_fields)

    def change(self, block: Block) -> Iterable[Block]:
        return _keep_rows(block, self.marks(block), self.sum_fields)


@register(StepFlag(Flag("--every", COUNT, "Keep rows 0, N, 2N and so on.", "n"), (EDITING, 50), [_SUM_FIELDS]))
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
        return f"keep one step in {self.n}{_summing(self.sum_fields)}"

    @property
    def names(self) -> tuple[str, ...]:
        return self.sum_fields

    def change(self, block: Block) -> Iterable[Block]:
        dataset = tuple((key, value / self.n if key == "fps" else value) for key, value in block.legend.dataset)
        slower = block.replace(legend=block.legend.replace(dataset=dataset))
        return _keep_rows(slower, block.positions % self.n == 0, self.sum_fields)


@register(
    StepFlag(
        Flag("--drop-filler", SWITCH, "Remove the final row where it holds only the closing observation."),
        (CONVERTING, 20),
        is_for_stats=True,
    )
)
@dataclass(frozen=True)
class DropFiller(Step):
    drops = True

    reads_only_its_names = True

    @property
    def description(self) -> str:
        return "drop filler"

    def change(self, block: Block) -> Iterable[Block]:
        return _rows.drop_filler(block)


def _keep_rows(block: Block, kept: Array, sum_fields: tuple[str, ...]) -> list[Block]:
    require_rows(block, "Fewer steps", "rlds")
    for name in block.legend.difference_fields:
        if not _tree.is_within(name, ("reward", *sum_fields)) and _tree.find(block.columns, name):
            losing = np.logical_or.reduceat(~(kept | _rows.marks(block.filler_rows, block.num_rows)), block.bounds[:-1])
            _counting.count(
                int(losing.sum()),
                f"Episodes that lose motion, as {name} is a difference between rows and some rows are dropped",
                f"`sum_fields={name}` adds it up over those.",
            )
    is_filler = _rows.marks(block.filler_rows, block.num_rows)
    acts = np.logical_or.reduceat(kept & ~is_filler, block.bounds[:-1])
    kept = (kept | is_filler)[block.by_row(acts)]
    return [part if kept.all() else _folded(part, kept, sum_fields) for part in block.filter(acts)]


def _is_event(legend: Legend, path: Path, column: Array) -> bool:
    """An episode that was made by hand has no source to say so. There, a flag in the group `next` is one."""
    if _tree.name_of(path) in legend.event_fields:
        return column.dtype != object
    return path[:-1] == ("next",) and column.dtype == bool


def _folded(block: Block, kept: Array, sum_fields: tuple[str, ...]) -> Block:
    rows = np.flatnonzero(kept)
    result = _rows.gather(block, rows, np.diff(rows.searchsorted(block.bounds)))
    starts = rows.copy()
    starts[result.bounds[:-1]] = block.bounds[:-1]  # Rows dropped at the start go into the first that is kept.
    columns = block.columns
    summed = _tree.chosen_paths(columns, ("reward", *sum_fields))

    def fold(path: Path, own: Array) -> Array:
        if _is_event(block.legend, path, own):
            return np.asarray(np.maximum.reduceat(_tree.get(columns, path), starts, axis=0))
        if path not in summed and path[0] != "discount":
            return own
        values = numbers(path, _tree.get(columns, path), "for steps to be dropped")
        wide = np.float64 if values.dtype.kind == "f" else np.int64 if values.itemsize < 8 else values.dtype
        folded = (np.add if path in summed else np.multiply).reduceat(values, starts, axis=0, dtype=wide)
        return folded.astype(values.dtype) if values.dtype.kind == "f" or path not in summed else folded

    unread = None if block.unread_rewards is None else np.add.reduceat(block.unread_rewards, starts)
    with np.errstate(all="ignore"):
        result = result.with_rows(_tree.map_paths(fold, result.columns), None, unread)
    return _rows.with_flags(result, *_rows.edges_of(block))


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
