"""Aligns streams by their times alone: when the rows are, and which message of each stream a row takes.

Times are int64 nanoseconds. What a user states, as a latency or an age, is in seconds.
"""

import keyword
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _tree
from beam_envlog._model._columns import Array
from beam_envlog.errors import DamageError, UsageError, _suggestion

SECOND = 10**9
NO_TIME = -(2**63)  # This stands for a time that is unknown.
LATEST_TIME = 2**62  # Below this, the difference of any two times fits in 64 bits.
MOST_ROWS = 10_000_000
CUT_TIME = "cut_time"
_MUCH_SHARE, _MUCH_SECONDS = 0.1, 1
_DAY = 86_400 * SECOND
_LEAST_MAX_AGE, _MAX_AGE_PERIODS = SECOND // 4, 3
_CATCHING_UP = 4  # A frame was late, and none was dropped, if one of so many after it is on time.
_NOMINAL = 0.03  # A rate that is within this share of a round number is that number.
_STRETCH, _UNSTEADY = 30, 0.25  # A clock keeps no rate if so many of its frames are off by this share of their time.


class Stream(NamedTuple):
    """When the messages of one stream were made, in any order.

    Attributes:
        is_held: Whether a message holds until the next, as actions and text do. Otherwise it is an observation.
        latency: It shows the world as it was so many seconds before its times.
        label: Its name for a reader, if that is not its key.
        field: What its figures are listed under, if that is not its key. Streams may share one, as joints do.
    """

    times: Array
    is_held: bool = False
    latency: float = 0.0
    label: str = ""
    field: str = ""


class Run(NamedTuple):
    """The time of an episode. `stop` is not part of it, and is None for a run that lasts to the end."""

    start: int
    stop: int | None
    value: Any


class Alignment(NamedTuple):
    """The rows of one episode.

    Attributes:
        taken: For each stream, the position in its `times` of the message that each row takes.
        metadata: `greatest_age` in seconds and `repeated_rows`, each by field, and `unused_stamps` for the whole
            recording: the messages that no row can take, as their stamp is unusable or a later message has it too.
            `cut_time` says what was lost at each end, where not all streams ran.
    """

    times: Array
    taken: dict[str, Array]
    metadata: dict[str, dict[str, Any]]

    @property
    def seconds(self) -> Array:
        """Since the first row. As the field `timestamp`, they let a writer check the rate."""
        return np.asarray((self.times - self.times[0]) / SECOND)


class _Sorted(NamedTuple):
    times: Array  # These rise strictly, and have the latency taken off.
    positions: Array


class Timeline:
    """The streams of one recording, from which any span of time can be aligned.

    Args:
        clock: The key of the stream that has a row for each message, or rows a second.
        max_age: An observation that is older than so many seconds is damage.
        rounding: Times that differ by no more than this are the same, as where they come from floats.

    Attributes:
        fps: The nominal rate of the rows, or None if the clock keeps none.
    """

    def __init__(
        self, streams: Mapping[str, Stream], clock: str | float, max_age: float | None = None, rounding: int = 0
    ) -> None:
        _check(streams, clock, max_age)
        self._streams, self._clock, self._max_age = streams, clock, max_age
        self._rounding = rounding if isinstance(clock, str) else max(rounding, 1)  # A rate's ticks are rounded.
        self._sorted = {key: _sort(streams[key], usable) for key, usable in _usable(streams).items()}
        for key in (key for key, own in self._sorted.items() if not len(own.times)):
            cause = "no stamp near those of the others" if len(streams[key].times) else "no messages"
            raise DamageError(f"{self._label(key)} has {cause}. Leave it out, or correct its times.")
        self._periods = {key: _usual_period(own.times) for key, own in self._sorted.items()}
        ends = {key: int(own.times[-1]) for key, own in self._sorted.items()}
        bounding = [key for key, own in streams.items() if not own.is_held or key == clock]
        self._begins_last = max(streams, key=lambda key: int(self._sorted[key].times[0]))
        self._ends_first = min(bounding, key=ends.__getitem__) if bounding else max(ends, key=ends.__getitem__)
        self.fps: float | None
        if isinstance(clock, str):
            frames = self._sorted[clock].times
            if 2 * len(frames) < len(streams[clock].times):
                raise DamageError(
                    f"{self._label(clock)} has {len(streams[clock].times):,} messages and only {len(frames):,} usable "
                    "stamps, so most would be lost. Choose another `clock=`, or correct its times."
                )
            self._ticks, self.fps = _ticks_and_rate(frames)
        else:
            self.fps = float(clock)

    def _label(self, key: str) -> str:
        return self._streams[key].label or key

    def row_times(self, start: int | None = None, stop: int | None = None) -> Array:
        """From when every stream has begun until an observation ends, within `start` and before `stop`. May be none."""
        first = int(self._sorted[self._begins_last].times[0])
        last = int(self._sorted[self._ends_first].times[-1]) + self._rounding
        first -= self._rounding * isinstance(self._clock, str)
        first, last = first if start is None else max(first, start), last if stop is None else min(last, stop - 1)
        if last < first:
            return np.empty(0, np.int64)
        if isinstance(self._clock, str):
            times = self._frame_times(self._sorted[self._clock].times, first, last)
        else:
            count = _within_limit((last - first) / SECOND * self._clock + 1)
            offsets = np.rint(np.arange(count + 1) * (SECOND / self._clock))
            times = first + offsets[offsets <= last - first].astype(np.int64)
        return times[(first <= times) & (times <= last)]

    def _frame_times(self, frames: Array, first: int, last: int) -> Array:
        """Those of the frames around this span, with those of dropped frames spread evenly between them."""
        around = slice(max(int(np.searchsorted(frames, first, "right")) - 1, 0), int(np.searchsorted(frames, last)) + 1)
        frames, ticks = frames[around], self._ticks[around]
        low, high = np.interp([first - int(frames[0]), last - int(frames[0])], frames - frames[0], ticks)
        _within_limit(high - low + 1)
        rows = np.arange(math.floor(low), math.ceil(high) + 1)
        before = np.searchsorted(ticks, rows, "right") - 1
        steps = np.append(np.diff(frames) / np.diff(ticks), 0)
        return np.asarray(frames[before] + np.rint((rows - ticks[before]) * steps[before]).astype(np.int64))

    def aligned(self, start: int | None = None, stop: int | None = None) -> Alignment:
        """Each row takes each stream's last message at or before its time. Raises DamageError without the file."""
        times = self.row_times(start, stop)
        if not len(times):
            raise DamageError(self._why_no_rows(start, stop))
        names = _spellable([own.field or key for key, own in self._streams.items()])
        taken: dict[str, Array] = {}
        metadata: dict[str, dict[str, Any]] = {"greatest_age": {}, "repeated_rows": {}, "unused_stamps": {}}
        for key, own in self._sorted.items():
            places = np.searchsorted(own.times, times + self._rounding * (key != self._clock), "right") - 1
            ages = np.maximum(times - own.times[places], 0)
            self._check_ages(key, ages, times)
            taken[key], name = own.positions[places], names[self._streams[key].field or key]
            unused = len(self._streams[key].times) - len(own.times)
            figures = (int(ages.max()) / SECOND, int(np.count_nonzero(np.diff(places) == 0)), unused)
            for known, figure in zip(metadata.values(), figures):
                known[name] = max(known.get(name, figure), figure)
        return Alignment(times, taken, metadata | {CUT_TIME: self._cut_time(start, stop)})

    def _cut_time(self, start: int | None, stop: int | None) -> dict[str, Any]:
        """The first message of a held stream may have been sent long before, so it does not show that time runs."""
        first, last = int(self._sorted[self._begins_last].times[0]), int(self._sorted[self._ends_first].times[-1])
        running = [own.times[int(self._streams[key].is_held) :] for key, own in self._sorted.items()]
        start = min([first, *(int(own[0]) for own in running if len(own))]) if start is None else start
        stop = max([last, *(int(own[-1]) for own in running if len(own))]) if stop is None else stop
        before, after = (own if own > self._rounding else 0 for own in (first - start, stop - last))
        return {
            "start": before / SECOND,
            "start_by": self._label(self._begins_last) if before else "",
            "end": after / SECOND,
            "end_by": self._label(self._ends_first) if after else "",
            "share": (before + after) / max(stop - start, 1),
        }

    def _why_no_rows(self, start: int | None, stop: int | None) -> str:
        late, early = self._begins_last, self._ends_first
        if (gap := int(self._sorted[late].times[0]) - int(self._sorted[early].times[-1])) > 0:
            return (
                f"{self._label(late)} begins {gap / SECOND:.3g} seconds after {self._label(early)} ends, so there are "
                "no rows. Leave one of them out, or correct its times."
            )
        if stop is not None and stop <= self._sorted[late].times[0]:
            return f"{self._label(late)} begins only after this episode, so there are no rows."
        if start is not None and start > self._sorted[early].times[-1]:
            return f"{self._label(early)} ends before this episode, so there are no rows."
        return "The clock has no tick while all streams run, so there are no rows. Choose another `clock=`."

    def _check_ages(self, key: str, ages: Array, times: Array) -> None:
        usual = max(_LEAST_MAX_AGE, _MAX_AGE_PERIODS * self._periods[key])
        limit, row = usual if self._max_age is None else self._max_age * SECOND, int(ages.argmax())
        if not self._streams[key].is_held and ages[row] > limit + self._rounding:
            raise DamageError(
                f"{self._label(key)} is {ages[row] / SECOND:.3g} seconds old at step {row}, "
                f"{(times[row] - times[0]) / SECOND:.1f} seconds in, and the limit is {limit / SECOND:.3g}. To repeat "
                f"its last message for so long, give `max_age={math.ceil(ages[row] / SECOND * 100) / 100:g}`."
            )


def great_loss(metadata: Any) -> tuple[str, str] | None:
    """What a summary counts an episode as, and the remedy, if aligning has cut much of it."""
    match metadata:
        case {"cut_time": {"start": float(start), "end": float(end), "share": float(share), **names}}:
            if share > _MUCH_SHARE and start + end > _MUCH_SECONDS:
                cause = f"{names.get('start_by')} began late" if start > end else f"{names.get('end_by')} ended early"
                remedy = f"To leave them out, give `where='metadata.{CUT_TIME}.share <= {_MUCH_SHARE}'`."
                return f"Episodes that lost over {_MUCH_SHARE:.0%} of their time, as {cause}", remedy
    return None


def is_reward(field: str) -> bool:
    """A reward is earned once, so it is not held from row to row."""
    return _tree.is_within(field, ["reward"])


def earning_rows(times: Array, rows: Array, rounding: int = 0) -> tuple[Array, Array]:
    """The positions of the rewards that count, and for each the first row at or after its time.

    The last row also gets those of the period after it, which its action has earned.
    """
    period = round(_usual_period(rows))
    is_near = (times > rows[0] + rounding - max(period, 2 * rounding + 1)) & (times <= rows[-1] + period + rounding)
    positions = np.flatnonzero(is_near)
    return positions, np.minimum(np.searchsorted(rows, times[positions] - rounding), len(rows) - 1)


def summed(rewards: Array, rows: Array, length: int) -> Array:
    column = np.zeros((length, *rewards.shape[1:]), np.int64 if rewards.dtype.kind in "iu" else rewards.dtype)
    np.add.at(column, rows, rewards.astype(column.dtype))
    return column


def runs(times: Array, values: Sequence[Any] | Array) -> list[Run]:
    """The spans in which a stream has one value. False, empty text and NaN mean no episode, and the number 0 is one."""
    stream = Stream(times, is_held=True)
    own = _sort(stream, _usable({"": stream})[""])
    found: list[Run] = []
    current = None
    for time, position in zip(own.times.tolist(), own.positions.tolist()):
        value = values[position]
        value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        if value is False or value == "" or (isinstance(value, float) and math.isnan(value)):
            value = None
        if value != current:
            if current is not None:
                found[-1] = found[-1]._replace(stop=time)
            if (current := value) is not None:
                found.append(Run(time, None, value))
    return found


def _check(streams: Mapping[str, Stream], clock: str | float, max_age: float | None) -> None:
    if not streams:
        raise UsageError("There are no streams to align. Give at least one.")
    if isinstance(clock, str):
        if clock not in streams:
            raise UsageError(f"`clock={clock!r}` is none of the streams. {_suggestion(clock, streams)}")
    elif not _is_number(clock) or not 1 / 86_400 <= clock <= 1e6:
        raise UsageError(f"`clock=` is a stream's name, or a rate from one a day to a million a second, not {clock!r}.")
    if max_age is not None and not (_is_number(max_age) and max_age >= 0):
        raise UsageError(f"`max_age=` is a number of seconds, 0 or more, not {max_age!r}.")
    for key, own in streams.items():
        if not (_is_number(own.latency) and abs(own.latency) * SECOND <= _DAY):
            raise UsageError(f"The latency of {own.label or key} is in seconds, up to a day, not {own.latency!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _within_limit(rows: float) -> int:
    if rows > MOST_ROWS:
        raise DamageError(
            f"The streams would make {rows:,.0f} rows, and an episode has at most {MOST_ROWS:,}. Check their times, or "
            "choose a slower `clock=`."
        )
    return int(rows)


def _usable(streams: Mapping[str, Stream]) -> dict[str, Array]:
    """Which stamps can be true. Those that a day of silence parts from the most cannot, and nor can an unset zero."""
    every = np.sort(np.concatenate([own.times[own.times != 0] for own in streams.values()]), kind="stable")
    every = every[(every > -LATEST_TIME) & (every < LATEST_TIME)]
    most = max(np.split(every, np.flatnonzero(np.diff(every) > _DAY) + 1), key=len)
    low, high = (int(most[0]), int(most[-1])) if len(most) else (0, 0)
    found = {}
    for key, own in streams.items():
        found[key] = usable = (low <= own.times) & (own.times <= high)
        if (is_zero := own.times == 0).any():
            distance = max(low, -high)
            if distance <= max(SECOND, _MAX_AGE_PERIODS * _usual_period(np.unique(own.times[usable]))):
                usable |= is_zero
            elif own.is_held and (distance <= _DAY or len(usable) == 1):
                usable[0] |= is_zero[0]  # What was set once, before all else, holds from the start.
    return found


def _sort(stream: Stream, usable: Array) -> _Sorted:
    """Of messages with one stamp, the last stands."""
    positions = np.flatnonzero(usable)
    positions = positions[np.argsort(stream.times[positions], kind="stable")]
    times = stream.times[positions].astype(np.int64) - round(stream.latency * SECOND)
    is_last = np.append(np.diff(times) > 0, True)[: len(times)]
    return _Sorted(times[is_last], positions[is_last])


def _usual_period(times: Array) -> float:
    """It is taken over two intervals where there are enough, as a late message makes one long and the next short."""
    step = 2 if len(times) > 8 else 1
    spans = np.sort(times[step:] - times[:-step])
    return float(spans[(len(spans) - 1) // 2]) / step if len(spans) else 0.0


def _ticks_and_rate(frames: Array) -> tuple[Array, float | None]:
    """The row of each frame, counting dropped ones. Only neighbours are compared, so no drift adds up to a frame."""
    if len(frames) < 2:
        return np.zeros(1, np.int64), None
    gaps, period = np.diff(frames), _usual_period(frames)
    for _ in range(3):
        lateness = (frames - frames[0]) / period - np.arange(len(frames))
        ahead = np.lib.stride_tricks.sliding_window_view(np.pad(lateness, (0, _CATCHING_UP), "edge"), _CATCHING_UP + 1)
        dropped = np.maximum(np.rint(np.minimum(np.diff(ahead.min(axis=1)), gaps / period - 1)), 0).astype(np.int64)
        is_sure = dropped <= max(dropped.min(), 2)  # How many frames a long gap lacks is known only from the period.
        period = float(gaps[is_sure].sum() / (dropped[is_sure] + 1).sum())
    ticks = np.append(0, np.cumsum(dropped + 1))
    expected = (ticks[_STRETCH:] - ticks[:-_STRETCH]) * period
    is_off = np.abs(frames[_STRETCH:] - frames[:-_STRETCH] - expected) > np.maximum(_UNSTEADY * expected, SECOND / 4)
    return ticks, None if is_off.any() else _nominal(SECOND / period)


def _nominal(rate: float) -> float:
    """Recordings of one camera must get the very same rate, or they could not share a dataset."""
    rounded = (round(rate / step) * step for step in (10, 5, 1, 0.5))
    return float(next((own for own in rounded if abs(own - rate) <= _NOMINAL * rate), f"{rate:.3g}"))


def _spellable(labels: Sequence[str]) -> dict[str, str]:
    """For each label a name of its own that an expression can have after a dot."""
    names: dict[str, str] = {}
    for label in sorted(set(labels)):
        name = re.sub(r"[^0-9A-Za-z]+", "_", label).strip("_")
        name = name if name.isidentifier() and not keyword.iskeyword(name) else f"stream_{name}"
        while name in names.values():
            name += "_"
        names[label] = name
    return names
