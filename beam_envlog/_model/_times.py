"""The times that a source has recorded for its rows, and what they say of its rate."""

import numpy as np

from beam_envlog._model import _columns
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import RATE_IS_STATED, RECORDED_TIME, TIMESTAMP

RATE_TOLERANCE = 0.05  # A clock that is off by less than this share still has its nominal rate.
_LONGEST_GAP_SECONDS, _LONGEST_GAP_ROWS = 0.25, 3
_UNITS = np.array([1, 1e-3, 1e-6, 1e-9])
_JITTER = 0.35  # In a steady stream, nearly every interval is within this share of a period of a whole number of them.
_SLIP = 0.75  # A row of a steady stream that is off by less than this share of a period keeps its turn.


def time_field(block: Block) -> str | None:
    for name in (RECORDED_TIME, TIMESTAMP):
        column = block.columns.get(name)
        if isinstance(column, np.ndarray) and column.dtype.kind in "iuf" and column.size == len(column):
            return name
    return None


def known(column: Array) -> tuple[Array, Array]:
    """The rows that have one finite number, and those numbers. Integers are signed, so that time can go back."""
    rows = np.flatnonzero(_columns.is_present(column))
    times = _columns.as_columns(column[rows]) if column.dtype == object and len(rows) else column[rows]
    if not isinstance(times, np.ndarray) or times.dtype.kind not in "fiu" or times.size != len(rows):
        return rows[:0], np.zeros(0)
    is_finite = np.isfinite(times := times.ravel())
    return rows[is_finite], times[is_finite] if times.dtype.kind == "f" else times.astype(np.int64)


def with_rate_stated(block: Block) -> Block:
    """From here on the rate holds, whatever the recorded times say."""
    return block.replace(legend=block.legend.with_value(RATE_IS_STATED, True))


def contradiction(times: Array, fps: float) -> str | None:
    """How one episode's recorded times show that its rows do not follow each other at this rate, if they do.

    They may be in seconds or a smaller unit. Times that stand still, or that only count the rows, show nothing.
    """
    if times.dtype.kind == "f" and (is_known := np.isfinite(times)).any() and not is_known.all():
        rows = np.flatnonzero(is_known)
        times = np.interp(np.arange(rows[0], rows[-1] + 1), rows, times[rows]).astype(times.dtype)
    gaps = np.diff(times.astype(np.float64) if times.dtype.kind == "f" else times.astype(np.int64))
    if not len(gaps) or not np.isfinite(gaps).all() or not gaps.any() or (gaps == 1).all():
        return None
    unit = _UNITS[np.abs(np.log(_UNITS * np.abs(gaps).mean() * fps)).argmin()]
    rounding = unit * (2 * float(np.spacing(np.abs(times).max())) if times.dtype.kind == "f" else 1)
    gaps, expected = gaps * unit, len(gaps) / fps
    row = int(np.abs(gaps).argmax())
    is_steady = np.ptp(gaps) <= 2 * rounding
    if abs(gaps[row]) > max(_LONGEST_GAP_SECONDS, _LONGEST_GAP_ROWS / fps) + rounding and not is_steady:
        return f"jumps by {gaps[row]:.3g} seconds after step {row}"
    # In measured times, one late row at the end says nothing of the rate.
    if abs(gaps.sum() - expected) > RATE_TOLERANCE * expected + rounding + (0 if is_steady else 1 / fps):
        return f"has {len(gaps) / gaps.sum():.4g} steps a second" if gaps.sum() > 0 else "goes back"
    return None


def steady_rate(times: Array) -> float | None:
    """The rate of a stream that jitters or drops a frame here and there, or None for one that keeps no rate."""
    gaps = np.diff(times)
    if len(gaps) < 2 or not (usual := np.median(gaps)) > 0:
        return None
    periods = np.maximum(np.rint(gaps / usual), 1)
    rate = float(periods.sum() / gaps.sum())
    return rate if np.mean(np.abs(gaps * rate - periods) < _JITTER) >= 0.8 else None


def without_jitter(times: Array, rate: float) -> Array:
    """Puts each row of a steady stream on the tick after that of the row before, unless it is plainly on another."""
    ticks, tick = [], -1
    for place in (times * rate).tolist():
        tick = tick + 1 if abs(place - tick - 1) < _SLIP else max(tick, round(place))
        ticks.append(tick)
    return np.asarray(np.array(ticks) / rate)
