"""Brings episodes to a lower rate."""

from collections.abc import Iterator

import numpy as np

from beam_envlog._model import _naming, _rows, _times, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import CLOCK, RATE_IS_STATED, TIMESTAMP
from beam_envlog._system._flags import Flag, number
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._common import Names, require_rows
from beam_envlog.operations._editing._folding import SUM_FIELDS, keep_rows, repeat_rows, summing
from beam_envlog.operations._operation import (
    Reshape,
    Uses,
)
from beam_envlog.operations._registry import EDITING, OperationFlag, register

_ROUNDING = 1e-6  # A row that is this many seconds after a tick counts as on it.
_NEARLY_THE_RATE = 0.002  # Video at 29.97 can be brought to 30, for which one row in a thousand repeats.
_MOST_RATE_RATIO = 10  # Times that are further than this from the stated rate are in another unit than seconds.
_MOST_REPEATS = 1000


@register(
    OperationFlag(
        Flag("--resample", number("HZ", float), "For each tick at this rate, keep the last row up to it.", "rate"),
        (EDITING, 55),
        [SUM_FIELDS],
    )
)
class Resample(Reshape):
    """For each tick at `rate` a second, keeps the last row at or before it. The others fold as for `KeepSteps`.

    It goes by `source_timestamp` or `timestamp`, in seconds, where those are uneven or the episode has no `fps`.
    Jitter moves no row to another tick. Across a gap a row repeats, with its reward on the last copy. A slower
    episode is an error.

        Resample(15)
    """

    drops_rows = True

    def __init__(self, rate: float, sum_fields: Names = ()) -> None:
        self.rate, self.sum_fields = _naming.checked_fps(rate), _tree.as_names(sum_fields)

    @property
    def description(self) -> str:
        return f"resample to {self.rate:g} Hz{summing(self.sum_fields)}"

    @property
    def uses(self) -> Uses:
        return Uses(self.sum_fields)

    def reshape(self, block: Block) -> Iterator[Block]:
        require_rows(block, "Fewer steps", "rlds")
        copies = self._ticks_by_row(block)
        slower = _times.with_rate_stated(block.replace(legend=block.legend.with_value("fps", float(self.rate))))
        for kept in keep_rows(slower, copies > 0, self.sum_fields):
            if copies.max() > 1:
                copies[block.filler_rows] = 1
                copies = copies[(copies > 0) & block.by_row(block.lengths > block.fact("has_filler"))]
                what = f"Rows that stand for more than one tick at {self.rate:g} Hz, as the recorded times have gaps"
                _counting.count(int((copies > 1).sum()), what)
                _counting.count_added_rows(int(copies.sum()) - len(copies))
                kept = repeat_rows(kept, copies, self.sum_fields)
            yield self._with_clock(kept)

    def _ticks_by_row(self, block: Block) -> Array:
        """How many ticks fall between each row and the next. Filler has none, and no tick follows the last action."""
        times, slack = self._seconds(block)
        ticks_before = np.maximum(np.ceil((times - slack) * self.rate), 0)
        ticks_before_next = np.roll(ticks_before, -1)
        last_actions = np.maximum(block.last_rows - block.fact("has_filler"), block.bounds[:-1])
        ticks_before_next[last_actions] = np.floor((times + slack)[last_actions] * self.rate) + 1
        ticks = np.where(_rows.marks(block.filler_rows, block.num_rows), 0, ticks_before_next - ticks_before)
        if ticks.max() > _MOST_REPEATS:
            raise UsageError(
                f"{_episode_at(block, int(ticks.argmax()))} has a gap of {ticks.max() / self.rate:,.0f} seconds in its "
                "recorded time. Cut it there with `CutEpisodes`."
            )
        return ticks.astype(np.int64)

    def _seconds(self, block: Block) -> tuple[Array, Array]:
        """Each row's seconds since its episode began, and by how much rounding may have moved them."""
        fps, name = block.legend.fps, _times.time_field(block)
        if fps and fps < self.rate * (1 - _NEARLY_THE_RATE):
            raise self._too_slow(block, 0, fps)
        if not name and not fps:
            raise UsageError(
                f"{_episode_at(block, 0)} has neither a rate nor a {TIMESTAMP}, so it cannot be resampled. Give its "
                "rate with `SetFps`, or where sources have different ones, with source-fps under its path in a recipe."
            )
        counted = block.positions / (fps or 1)
        if not name:
            return counted, np.full(block.num_rows, _ROUNDING)
        stored = block.columns[name].reshape(-1)
        times = (stored - block.by_row(stored[block.bounds[:-1]])).astype(np.float64)
        slack = np.full(len(times), _ROUNDING) + (2 * np.spacing(np.abs(stored)) if stored.dtype.kind == "f" else 0)
        is_action = ~_rows.marks(block.filler_rows, block.num_rows)
        goes_back = (stored < np.roll(stored, 1)) & (block.positions > 0)
        if (is_wrong := is_action & (goes_back | ~np.isfinite(times))).any():
            raise UsageError(
                f"{_episode_at(block, row := int(is_wrong.argmax()))} has a {name} that goes back or is no number, at "
                f"step {block.positions[row]}. To go by the rate alone, leave that field out with `fields=`."
            )
        times[~is_action] = 0
        intervals = np.maximum(block.lengths - block.fact("has_filler") - 1, 0)
        spacing = times[block.bounds[:-1] + intervals] / np.maximum(intervals, 1)
        is_off = is_action & (np.abs(times - block.by_row(spacing) * block.positions) > 2 * slack)
        is_even = ~np.logical_or.reduceat(is_off, block.bounds[:-1])
        # Evenly spaced times were counted and not measured, so a rate that agrees with them or corrects them is used.
        is_stated, is_counted = bool(block.legend.values(RATE_IS_STATED)), np.zeros(len(block), bool)
        for slot in np.flatnonzero(intervals > 0).tolist():
            rows = slice(start := int(block.bounds[slot]), start + intervals[slot] + 1)
            if fps and is_even[slot] and (is_stated or not _times.contradiction(stored[rows], fps)):
                is_counted[slot] = True
            elif rate := self._steady_rate(block, start, name, times[rows]):
                times[rows], slack[rows] = _times.without_jitter(times[rows], rate), _ROUNDING
        uses_times = block.by_row(~is_counted)
        return np.where(uses_times, times, counted), np.where(uses_times, slack, _ROUNDING)

    def _steady_rate(self, block: Block, row: int, name: str, times: Array) -> float | None:
        """The rate on whose ticks one episode's rows lie but for jitter, if there is one. It raises for a slow one."""
        fps, gaps, steady = block.legend.fps, np.diff(times), _times.steady_rate(times)
        if fps and (gaps.min() * fps > _MOST_RATE_RATIO or gaps.mean() * fps < 1 / _MOST_RATE_RATIO):
            raise UsageError(
                f"{_episode_at(block, row)} has {fps:g} steps a second, and its {name} moves by {gaps.mean():.3g} in "
                "each. Bring that field to seconds with `SetField`, or correct the rate with `SetFps`."
            )
        for nominal in filter(None, (fps, self.rate)):
            if steady and abs(steady / nominal - 1) <= _times.RATE_TOLERANCE:
                return nominal
        usual = steady or 1 / max(float(np.median(gaps)), _ROUNDING)
        may_be_slow = not fps or (steady and not block.legend.values(RATE_IS_STATED))
        if may_be_slow and usual < self.rate * (1 - _times.RATE_TOLERANCE):
            raise self._too_slow(block, row, usual)
        return steady if np.ptp(gaps) > _ROUNDING else None

    def _too_slow(self, block: Block, row: int, fps: float) -> UsageError:
        return UsageError(
            f"{_episode_at(block, row)} has {fps:.4g} steps a second, and {self.rate:g} would make rows up. Resample "
            f"to {fps:.4g} or less, or correct its rate with `SetFps`."
        )

    def _with_clock(self, block: Block) -> Block:
        times = block.columns.get(TIMESTAMP)
        if block.legend.note(TIMESTAMP) != CLOCK or not isinstance(times, np.ndarray) or times.dtype.kind != "f":
            return block
        return block.with_columns(block.columns | {TIMESTAMP: (block.positions / self.rate).astype(times.dtype)})


def _episode_at(block: Block, row: int) -> str:
    return block.episode_name(int(block.bounds.searchsorted(row, "right")) - 1)
