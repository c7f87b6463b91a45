"""Tells rest from motion by each episode's own noise. The score `idle` and `--trim auto` share this."""

from typing import NamedTuple

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog.operations._scores import _noise
from beam_envlog.operations._scores._joints import LEAST_ROWS, Curves, ratio

_PAUSE_SECONDS, _PARTS_OF_A_PAUSE = 0.5, 4
# The clearest joints may stray by these shares of their range: within a pause, and during a whole wait.
_SHARE_IN_A_PAUSE, _SHARE_IN_A_WAIT = 0.04, 0.1
_LEAST_SHARE, _WIDE_SHARE = 0.02, 0.07
_FULL_CLARITY, _MOST_NOISES, _MOST_USUAL_MOVES = 650, 250, 10
_FEW_TICKS = 3
_JOINTS_FOR_A_STRAY = 12  # Among this many joints, one is often a little out of its band by chance.
_STRETCH_SECONDS = 20
_SLOW_SHARE, _PARTS_OF_SLOW_MOTION = 0.25, 8  # Pauses in a row that cover this share of a range hold slow motion.


class _Bands(NamedTuple):
    """A few joints with wide bands may stray up to `limit`. The rows that `swing` are motion, however narrow."""

    band: Array
    limit: Array
    swing: Array


def _bands(curves: Curves, share: float) -> _Bands:
    """Neither a glitch nor a swing widens a band. A glitch is still a movement, as it may be a gripper's pulse."""
    *glitched, plain = curves, *_noise.with_fewer_glitches(curves)
    # The peaks of a quick swing may have been taken for glitches.
    swings = _noise.swings(curves, plain.ranges)
    if swings.any():
        noise = plain.total(plain.shakes * ~swings) / np.maximum(plain.live_rows - plain.total(swings), LEAST_ROWS)
        plain = plain.with_values(plain.values)
        plain.noise = np.minimum(noise, curves.noise)
    band = np.min([_bands_by_noise(own, share) for own in (*glitched, plain)], axis=0)
    is_wide = band > _WIDE_SHARE * np.where(plain.moves, plain.ranges, curves.ranges)
    return _Bands(band, np.where(is_wide, 2 * band, band), np.asarray(swings.any(axis=0)))


def _bands_by_noise(curves: Curves, share: float) -> Array:
    """How far each joint may stray in each episode and still be at rest. It is infinite for one that never moves.

    A joint's clarity is its range over its noise. The clearest joints get `share` of their range. Less clear ones get
    more, as an arm that is not in use drifts through all of its small range. But no band is far beyond the joint's
    noise or its usual movement, so a gripper that mostly holds still has a narrow one.
    """
    ranges, noise, is_action = _reaches(curves), curves.noise * (curves.lengths >= LEAST_ROWS), curves.is_action
    clarity = ratio(ranges, noise * curves.moves)
    found = np.minimum(_MOST_NOISES * noise, _MOST_USUAL_MOVES * _usual_moves(curves))
    for lines in filter(np.any, (is_action, ~is_action)):
        ordered = -np.sort(-clarity[lines], axis=0)
        clear = np.take_along_axis(ordered, (ordered > 0).sum(axis=0, keepdims=True) // 4, axis=0)
        dullness = np.clip(np.minimum(clear, _FULL_CLARITY) / np.maximum(clarity[lines], 1), 0, _MOST_NOISES)
        found[lines] = np.minimum(found[lines], share * dullness * np.maximum(dullness, 1) * ranges[lines])
    found = np.maximum(found, _LEAST_SHARE * ranges)
    found[~curves.moves] = np.inf
    if is_action.any() and not is_action.all():
        # An encoder flickers between neighbouring ticks. In a command, that would be a switch.
        sizes = np.abs(curves.steps[~is_action])
        sizes[sizes == 0] = np.inf
        ticks = np.minimum.reduceat(sizes, curves.starts, axis=1)
        flickers = curves.ranges[~is_action] <= _FEW_TICKS * ticks
        found[~is_action] = np.where(flickers & (curves.lengths >= LEAST_ROWS), np.inf, found[~is_action])
    if curves.is_mirrored:
        # A motor smooths the noise of its command, and follows its drift.
        shares = np.minimum(ratio(found[is_action], ranges[is_action]), 1)
        follows = shares * ranges[~is_action] * curves.moves[is_action]
        found[~is_action] = np.maximum(found[~is_action], follows)
    return np.asarray(found)


def _reaches(curves: Curves) -> Array:
    """The usual range in a stretch of the episode. The whole range of a joint that travels grows with the length."""
    half = curves.rows_in(_STRETCH_SECONDS / 2)
    if not (is_long := curves.lengths > 2 * half).any():
        return curves.ranges
    starts, counts = np.flatnonzero(curves.positions % half == 0), -(-curves.lengths // half)
    low, high = (extreme.reduceat(curves.values, starts, axis=1) for extreme in (np.minimum, np.maximum))
    before = np.arange(len(starts)) - (curves.positions[starts] > 0)
    spans = np.maximum(high, high[:, before]) - np.minimum(low, low[:, before])
    # Each stretch is weighted by its own range, so those of a wait count for little.
    spans, firsts = spans.astype(float), np.cumsum(counts) - counts
    reaches = ratio(*(np.add.reduceat(own, firsts, axis=1) for own in (spans**2, spans))).astype(np.float32)
    return np.where(is_long & ~curves.is_change[:, np.newaxis], reaches, curves.ranges)


def _usual_moves(curves: Curves) -> Array:
    """How far a joint goes in the time of a pause. The mean of square roots gives a few large moves little weight."""
    span = curves.rows_in(_PAUSE_SECONDS)
    stride = max(1, span // 2)
    rows, counts = np.flatnonzero(curves.positions % stride == 0), -(-curves.lengths // stride)
    earlier = curves.values.take(rows - np.minimum(curves.positions[rows], span), axis=1)
    moves, starts = np.sqrt(np.abs(curves.values.take(rows, axis=1) - earlier)), np.cumsum(counts) - counts
    live = np.maximum(np.add.reduceat(moves.any(axis=0), starts), 1).astype(np.float32)
    return np.asarray((np.add.reduceat(moves, starts, axis=1) / live) ** 2)


def _is_motion(distances: Array, bands: _Bands, counts: Array) -> Array:
    """For each column, of which each episode has `counts`."""
    allowed = np.isfinite(bands.band).sum(axis=0) // _JOINTS_FOR_A_STRAY
    band, limit, allowed = (
        np.repeat(own, counts, axis=-1)[..., : distances.shape[1]] for own in (bands.band, bands.limit, allowed)
    )
    return np.asarray(((distances > band).sum(axis=0, dtype=np.int16) > allowed) | (distances > limit).any(axis=0))


def idle_rows(curves: Curves) -> Array:
    """Marks the rows of every pause: half a second or more in which each joint stays within its band."""
    size = max(2, round(curves.rows_in(_PAUSE_SECONDS) / _PARTS_OF_A_PAUSE))
    starts = np.flatnonzero(curves.positions % size == 0)
    counts, count = -(-curves.lengths // size), len(starts) - _PARTS_OF_A_PAUSE + 1
    if count < 1:
        return np.zeros(len(curves.positions), bool)
    episodes, bands = np.repeat(np.arange(len(counts)), counts), _bands(curves, _SHARE_IN_A_PAUSE)
    stops = np.append(starts[1:], len(curves.positions))
    low = curves.values.take(starts, axis=1)
    high = low.copy()
    for offset in range(1, size):
        values = curves.values.take(np.minimum(starts + offset, stops - 1), axis=1)
        np.minimum(low, values, out=low)
        np.maximum(high, values, out=high)
    low[curves.is_change], high[curves.is_change] = low[curves.is_change].clip(max=0), high[curves.is_change].clip(0)
    for shift in (1, 2):  # Two doublings give the extremes of four parts.
        low, high = np.minimum(low[:, shift:], low[:, :-shift]), np.maximum(high[:, shift:], high[:, :-shift])
    is_pause = ~_is_motion(high - low, bands, counts)
    is_pause &= episodes[:count] == episodes[-count:]
    idle = np.repeat(np.convolve(is_pause, np.ones(_PARTS_OF_A_PAUSE)) > 0, stops - starts) & ~bands.swing
    return _without_slow_motion(curves, bands, idle)


def _without_slow_motion(curves: Curves, bands: _Bands, idle: Array) -> Array:
    """Each half second of slow motion passes for a pause, but together they take a clear joint far."""
    starts = np.flatnonzero(np.diff(idle, prepend=False) | (curves.positions == 0))
    stops, episodes = np.append(starts[1:], len(idle)), curves.starts.searchsorted(starts, "right") - 1
    spans = np.maximum.reduceat(curves.values, starts, axis=1) - np.minimum.reduceat(curves.values, starts, axis=1)
    # A joint that is not in use drifts through all of its small range, and is far less clear than the others.
    is_clear = (curves.clarity >= np.minimum(curves.clarity.max(axis=0), _FULL_CLARITY) / 2) | (curves.noise == 0)
    is_clear &= (bands.band <= _WIDE_SHARE * curves.ranges) & ~curves.is_change[:, np.newaxis]
    goes_far = is_clear[:, episodes] & (spans > _SLOW_SHARE * curves.ranges[:, episodes]) & idle[starts]
    idle = idle.copy()
    for run in np.flatnonzero(goes_far.any(axis=0)).tolist():
        lines = np.flatnonzero(goes_far[:, run])
        least = spans[lines, run] / (4 * _PARTS_OF_SLOW_MOTION)
        # A true wait may lie within the slow motion, so only the parts that do some of the way are taken out.
        for rows in filter(len, np.array_split(np.arange(starts[run], stops[run]), _PARTS_OF_SLOW_MOTION)):
            idle[rows] = (np.ptp(curves.values[np.ix_(lines, rows)], axis=1) <= least).all()
    return idle


def active_rows(curves: Curves) -> Array:
    """Marks each episode from the row that starts its first movement to the row that ends its last.

    An episode with values that are not finite is marked throughout.
    """
    bands, rows = _bands(curves, _SHARE_IN_A_WAIT), np.arange(len(curves.positions))
    lasts = curves.starts + curves.lengths - 1
    first, last = _departures(curves, bands, curves.starts, 1), _departures(curves, bands, lasts, -1)
    moves = (first <= lasts) | (last >= curves.starts)
    # A joint that leaves its band only as seen from one end gives no reason to cut at the other.
    first, last = np.where(first <= lasts, first, curves.starts), np.where(last >= curves.starts, last, lasts)
    first, last = np.minimum(first, last), np.maximum(first, last)
    within = (rows >= curves.by_row(first)) & (rows <= curves.by_row(last)) & curves.by_row(moves)
    return np.asarray(within | curves.by_row(~curves.is_finite))


def _departures(curves: Curves, bands: _Bands, ends: Array, direction: int) -> Array:
    """Going inwards from these ends, the row from which a joint first heads out of its band, or one past the
    episode.
    """
    away = curves.values - curves.by_row(curves.values[:, ends] * ~curves.is_change[:, np.newaxis])
    count, band = len(curves.positions), bands.band
    depths = np.abs(np.arange(count) - curves.by_row(ends))
    is_motion = _is_motion(np.abs(away), bands, curves.lengths) | bands.swing
    reached = -curves.most(-np.where(is_motion, depths, count))
    episodes = np.flatnonzero(reached < count)
    rows = (ends + direction * reached)[episodes]
    lines, own = np.nonzero(np.abs(away[:, rows]) > band[:, episodes])
    episodes, rows = episodes[own], rows[own]
    signs, slowest = np.sign(away[lines, rows]), band[lines, episodes] / curves.rows_in(1)
    while len(rows):  # The movement began before it left the band, where it became faster than a drift.
        np.minimum.at(reached, episodes, depths[rows])
        outer = rows - direction * (depths[rows] > 0)
        goes_on = signs * (away[lines, rows] - away[lines, outer]) > slowest
        lines, episodes, rows, signs, slowest = (own[goes_on] for own in (lines, episodes, outer, signs, slowest))
    return np.asarray(ends + direction * reached)
