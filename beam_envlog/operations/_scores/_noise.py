"""Finds what would pass for a joint's noise and is none: a few wrong values, and quick motion back and forth."""

from collections.abc import Iterator

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog.operations._scores._joints import LEAST_ROWS, Curves, ratio

_LONGEST_GLITCH = 3
_GLITCH_STEPS, _GLITCH_SHARE = 5, 0.1  # A glitch is more than this many mean steps, and this share of the range.
_ROUNDS = 3  # A large glitch hides smaller ones.
_WINDOW, _HOP = 32, 16  # A window holds two of the slowest swings that could pass for noise.
_LEAST_WIDTH = 0.03  # A swing is as wide as this share of the joint's range.
# In a window, it travels this many widths and this many noises. The tremor of a resting arm falls short of either.
_LEAST_WIDTHS, _LEAST_NOISES = 3.5, 200
_LEAST_CHANGING = 0.45


def with_fewer_glitches(curves: Curves) -> Iterator[Curves]:
    """The curves without their largest glitches, then without smaller ones too, for as long as there are any.

    A glitch is a leap away for up to three rows. Its values become the median of their neighbours.
    """
    for _ in range(_ROUNDS):
        sizes = np.abs(curves.steps)
        least = np.maximum(_GLITCH_STEPS * curves.total(sizes) / curves.lengths, _GLITCH_SHARE * curves.ranges)
        least = np.where(curves.lengths < LEAST_ROWS, curves.ranges / 2, least).astype(np.float32)
        lines, rows = np.divmod(np.flatnonzero(sizes > curves.by_row(least)), sizes.shape[1])
        episodes = curves.starts.searchsorted(rows, "right") - 1
        starts, lasts = curves.starts[episodes, np.newaxis], curves.lengths[episodes, np.newaxis] - 1
        # A glitch at the very start has only the leap that follows it.
        near = (rows[:, np.newaxis] - starts + np.arange(-_LONGEST_GLITCH, _LONGEST_GLITCH)).clip(0, lasts)
        around = np.abs(near[..., np.newaxis] + np.arange(-_LONGEST_GLITCH, _LONGEST_GLITCH + 1))
        around = np.maximum(lasts[..., np.newaxis] - np.abs(lasts[..., np.newaxis] - around), 0)
        lines, rows = np.broadcast_arrays(lines[:, np.newaxis], starts + near)
        medians = np.sort(curves.values[lines[..., np.newaxis], starts[..., np.newaxis] + around])[..., _LONGEST_GLITCH]
        is_wrong = np.abs(curves.values[lines, rows] - medians) > least[lines, episodes[:, np.newaxis]]
        if not is_wrong.any():
            return
        values = curves.values.copy()
        values[lines[is_wrong], rows[is_wrong]] = medians[is_wrong]
        yield (curves := curves.with_values(values))


def swings(curves: Curves, ranges: Array) -> Array:
    """Marks the rows of each joint in and around which it goes smoothly back and forth, as in wiping or waving.

    In a swing, the steps before and after a row add up to a fixed multiple of its own. Noise is what that leaves.
    """
    rows = np.flatnonzero((curves.positions % _HOP == 0) & curves.by_row(curves.lengths >= LEAST_ROWS))
    episodes = curves.starts.searchsorted(rows, "right") - 1
    starts, lasts = curves.starts[episodes], (curves.starts + curves.lengths - 1)[episodes]
    rows = np.maximum(np.minimum(rows, lasts + 1 - _WINDOW), starts)
    windows = np.minimum(rows + np.arange(_WINDOW)[:, np.newaxis], lasts)
    marks = np.zeros(curves.values.shape, bool)
    for line, values in enumerate(curves.values):
        values = values.take(windows)
        steps, width = np.diff(values, axis=0), np.ptp(values, axis=0)
        travel = np.abs(steps).sum(axis=0)
        goes_back = travel > _LEAST_WIDTHS * width
        places = np.flatnonzero(goes_back & (width > _LEAST_WIDTH * ranges[line, episodes]))
        if not len(places):
            continue
        steps = steps[:, places] / travel[places]
        own, beside = steps[1:-1], steps[2:] + steps[:-2]
        multiple = ratio((own * beside).sum(axis=0), np.square(own).sum(axis=0))
        gain = np.sqrt(2 + 2 * (1 + multiple) ** 2)  # White noise grows by this much.
        noise = np.abs(beside - multiple * own).mean(axis=0) / gain
        # An encoder that flickers between ticks holds still in most rows, and so leaves little too.
        places = places[(_LEAST_NOISES * noise < 1) & ((steps != 0).mean(axis=0) > _LEAST_CHANGING)]
        around = rows[places] + np.arange(-_HOP, _WINDOW + _HOP)[:, np.newaxis]
        marks[line, around.clip(starts[places], lasts[places])] = True
    return marks
