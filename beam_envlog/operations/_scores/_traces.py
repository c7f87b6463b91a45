"""The path of each episode's joints, packed small, and the test of whether one path was made from another.

Two honest tries never agree to a thousandth of their motion in every row. So the test is strict, and allows only for
what copying does: rounding, a cut at either end, and another rate, with rows that were picked or interpolated.
A few traced dimensions find how two paths lie in each other. All the others must then agree as well.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from beam_envlog._model._block import group_by_size, spans
from beam_envlog._model._columns import Array
from beam_envlog.operations._scores._score import Table

MOST_KEPT = 64  # Of the state, and of the action, so many dimensions keep every row.
_MOST_TRACED = 12
_CODES = 65535
_PROBES = 12
CHUNK_ROWS = 1 << 16
_SLACK = 1e-3  # A copy may be off by this share of a joint's range.
_SLACK_OF_STILL = 1e-4  # A joint that is all but still may be off by this share of the range of those that move,
_LAST_DIGITS = 2e-6  # and by more than this only if the difference is noise, as it may have another unit.
_SAMPLED = 15  # So many episodes show whether a joint only trembles.
_LEAST_LEVELS = 30  # On a grid with fewer places than this, honest tries do take the same path.
_LEAST_MOTION = 8  # Some joint must move this many times as far as it may be off.
_LEAST_SHARE = 0.35  # A copy has this much of its original, as the mean of its shares of the rows and of the motion.
_MOST_RATE_RATIO = 12


def _spread(width: int, most: int) -> Array:
    """Some of the dimensions. The first few are always among them, as later ones may be padding."""
    if width <= most:
        return np.arange(width)
    return np.concatenate([np.arange(most // 3), np.linspace(most // 3, width - 1, most - most // 3).astype(int)])


def packed(state: Array, action: Array, bounds: Array) -> Table:
    """For finite values with a row for each step. The action may have no columns. Each number takes two bytes."""
    width, starts, lengths = state.shape[1], bounds[:-1], np.diff(bounds)
    values = np.empty((width + action.shape[1], len(state)), np.float32)
    values[:width], values[width:] = state.T, action.T
    # The row that ends an episode may have no action. Its zeros must not count as a movement.
    lasts = bounds[1:] - 1
    is_padded = ~values[width:, lasts].any(axis=0) & (lengths > 1)
    values[width:, lasts[is_padded]] = values[width:, lasts[is_padded] - 1]
    low, high = np.minimum.reduceat(values, starts, axis=1), np.maximum.reduceat(values, starts, axis=1)
    grains = _grains(values[:width], bounds, low[:width], high[:width])
    if action.shape[1]:
        own = _grains(values[width:], bounds, low[width:], high[width:])
        # An action that is constant, or a switch, only looks as if it was rounded.
        is_rounded = ((high - low)[width:] > _LEAST_MOTION * own).any(axis=0)
        grains = np.concatenate([grains, np.where(is_rounded, own, np.minimum(own, grains.max(axis=0)))])
    values -= np.repeat(low, lengths, axis=1)
    values /= np.repeat(np.where(high > low, high - low, 1), lengths, axis=1)
    values *= _CODES
    codes, traced = np.rint(values, out=values).astype(np.uint16), _spread(width, _MOST_TRACED)
    return {
        "width": np.full(len(starts), width),
        "action_width": np.full(len(starts), action.shape[1]),
        "is_padded": is_padded,
        "low": low.T,
        "high": high.T,
        "grain": grains.T,
        "path": _by_episode(codes[traced], bounds),
        "rest": _by_episode(np.delete(codes, traced, axis=0), bounds),
    }


def _by_episode(codes: Array, bounds: Array) -> Array:
    data, edges = codes.T.tobytes(), (bounds * 2 * len(codes)).tolist()
    return np.array([data[start:stop] for start, stop in itertools.pairwise(edges)], object)


def _grid(probes: Array, low: Array, high: Array, step: Array) -> tuple[Array, Array]:
    """The nearest step that divides each range, and whether the probes lie on its grid."""
    step = (high - low) / np.rint((high - low) / step)
    levels = (probes - low[:, None]) / step[:, None]
    return step, np.abs(levels - np.rint(levels)).max(axis=1) < 0.02


def _grains(values: Array, bounds: Array, low: Array, high: Array) -> Array:
    """The step to which each dimension of each episode was rounded, or 0. Here dimensions are the first axis."""
    probes = values[:, bounds[:-1] + np.arange(_PROBES)[:, None] * np.diff(bounds) // _PROBES]
    steps = np.abs(np.diff(values, axis=1, prepend=values[:, :1]))
    steps[:, bounds[:-1]] = 0
    steps[steps == 0] = np.inf
    smallest, moves = np.minimum.reduceat(steps, bounds[:-1], axis=1), high > low
    with np.errstate(all="ignore"):
        least, is_even = _grid(probes, low, high, smallest)
        # A switch or a steady ramp is on a grid too, so rounding must show in most of the joints that move.
        is_even &= is_even.sum(axis=0) > moves.sum(axis=0) / 2
        slots = np.flatnonzero(is_even.any(axis=0))
        for parts in (2, 3, 4, 5):  # A fast joint may never move by a single grain.
            finer, fits = _grid(probes[:, :, slots], low[:, slots], high[:, slots], smallest[:, slots] / parts)
            least[:, slots] = np.where(is_even[:, slots], least[:, slots], finer)
            is_even[:, slots] |= fits
        finest = np.where(is_even.any(axis=0), np.where(is_even, least, np.inf).min(axis=0), 0)
        coarsest, by_decimals = np.where(is_even, least, 0).max(axis=0), np.zeros_like(finest)
        grains = np.where(is_even, least, np.where(moves, finest, coarsest))
        slots = np.arange(probes.shape[2])
        for decimals in range(4, -1, -1):
            scaled = probes[:, :, slots] * np.float32(10**decimals)
            slots = slots[(np.abs(scaled - np.rint(scaled)) <= 3e-7 * np.abs(scaled)).all(axis=(0, 1))]
            by_decimals[slots] = 10.0**-decimals
        is_coarser = (is_even & (least > 1.5 * by_decimals)).sum(axis=0) > moves.sum(axis=0) / 2
        grains = np.where(is_coarser, grains, by_decimals)
        for spare_bits in (13, 16):  # float16 and bfloat16 leave these bits of a float32 empty.
            is_short = ~(probes.view(np.uint32) & np.uint32((1 << spare_bits) - 1)).any(axis=(0, 1))
            spacing = np.spacing(np.maximum(-low, high)[:, is_short]) * (1 << spare_bits)
            grains[:, is_short] = np.maximum(grains[:, is_short], spacing)
    return np.asarray(grains)


class Match(NamedTuple):
    """How a copy lies in its original."""

    distance: float
    first_step: int
    last_step: int
    stride: float  # The original has this many rows for each of the copy.


class Traces:
    """The paths of episodes whose vectors are equally wide. `scale` is each traced joint's usual range."""

    def __init__(self, table: Table, rows: Array) -> None:
        self._width = width = int(table["width"][rows[0]])
        kept = width + int(table["action_width"][rows[0]])
        self._low, self._high, self._grain = (table[name][rows, :kept] for name in ("low", "high", "grain"))
        self._traced, self._paths = _spread(width, _MOST_TRACED), table["path"][rows]
        self._rests, self._digests, self._is_padded = (table[name][rows] for name in ("rest", "digest", "is_padded"))
        self._places = np.argsort(np.concatenate([self._traced, np.delete(np.arange(kept), self._traced)]))
        self.lengths = table["num_steps"][rows]
        ranges = self._high - self._low
        place = width - 1 - (ranges[:, :width] > 0).sum(axis=1) // 4
        self._floor = _SLACK_OF_STILL * np.sort(ranges[:, :width], axis=1)[np.arange(len(rows)), place]
        self._origin, self._step = self._low[:, self._traced], ranges[:, self._traced] / np.float32(_CODES)
        # A copy's inner box lies in its original's outer box, whatever the two were rounded to.
        margin = self._grain + _SLACK * ranges + self._floor[:, None] + 1e-6 * np.maximum(-self._low, self._high)
        self._inner = np.concatenate([self._low + self._grain, self._grain - self._high], axis=1).T.copy()
        self._outer = np.concatenate([self._low - margin, -margin - self._high], axis=1).T.copy()
        usual = np.array([np.median(own[own > 0]) if own.any() else np.inf for own in ranges.T[self._traced]])
        # What only trembles would drown the joints that move.
        moves = np.isfinite(usual) & ~np.array([self._trembles(joint) for joint in range(len(usual))])
        self.scale = np.where(moves | ~moves.any(), usual, np.inf).astype(np.float32)

    def _trembles(self, joint: int) -> bool:
        """Whether a traced joint is mostly white noise, which its size cannot tell, as it may have any unit."""
        slots = np.flatnonzero(self._step[:, joint])
        paths = self._paths[slots[_spread(len(slots), _SAMPLED)]]
        series = [np.frombuffer(path, np.uint16)[joint :: len(self._traced)].astype(float) for path in paths]
        return 2 * sum(np.square(np.diff(own)).mean() > own.var() for own in series) > len(series)

    def __len__(self) -> int:
        return len(self.lengths)

    def values(self, slots: Array) -> Array:
        """The rows of these episodes, end to end."""
        codes = np.frombuffer(b"".join(self._paths[slots]), np.uint16).reshape(-1, len(self._traced))
        values = codes * np.repeat(self._step[slots], self.lengths[slots], axis=0)
        values += np.repeat(self._origin[slots], self.lengths[slots], axis=0)
        return np.asarray(values)

    def _every_dimension(self, slot: int) -> Array:
        parts = (np.frombuffer(own[slot], np.uint16) for own in (self._paths, self._rests))
        length = self.lengths[slot]
        codes = np.concatenate([own.reshape(length, len(own) // length) for own in parts], axis=1)[:, self._places]
        return np.asarray(self._low[slot] + codes / _CODES * (self._high[slot] - self._low[slot]))

    def originals(self) -> Array:
        """The first episode that has exactly the values of each."""
        firsts: dict[tuple[bytes, ...], int] = {}
        boxes = (box.tobytes() for box in np.concatenate([self._low, self._high], axis=1))
        keys = zip(self._paths, self._rests, self._digests, boxes)
        return np.array([firsts.setdefault(key, slot) for slot, key in enumerate(keys)])

    def are_telling(self, slots: Array) -> Array:
        """Whether these paths are too fine for another try to take them by chance."""
        return self._tolerances(slots, slots)[1]

    def _tolerances(self, copies: Array, originals: Array) -> tuple[Array, Array]:
        """How far each joint of each pair may be off, and whether the pair's bounds allow one to be a copy."""
        low, high, own_low, own_high = (
            self._low[originals],
            self._high[originals],
            self._low[copies],
            self._high[copies],
        )
        grains = self._grain[copies], self._grain[originals]
        coarse, fine = np.maximum(*grains), np.minimum(*grains)
        allowed = _SLACK * (high - low) + self._floor[originals, None] + 5e-7 * np.maximum(-low, high)
        allowed += np.where(coarse > 1.9 * fine, (coarse + fine) / 2, 0) + np.finfo(np.float32).tiny
        is_inside = ((own_low >= low - allowed) & (own_high <= high + allowed)).all(axis=1)
        tells = own_high - own_low > np.maximum(_LEAST_MOTION * allowed, _LEAST_LEVELS * fine)
        is_alike = self._digests[copies] == self._digests[originals]
        return allowed, is_inside & is_alike & tells[:, self._traced].any(axis=1)

    def matches(
        self, copies: Array, originals: Array, settled: Callable[[int, int], bool]
    ) -> Iterator[tuple[int, int, Match]]:
        """Those of the pairs in which the first was made from the second. Cheap tests of all come first.

        A pair is passed over if it is `settled` by the time that its turn comes.
        """
        for inner, outer in zip(self._inner, self._outer):
            is_inside = inner[copies] >= outer[originals]
            copies, originals = copies[is_inside], originals[is_inside]
        for start, stop in group_by_size(self.lengths[copies] + self.lengths[originals], 8 * CHUNK_ROWS):
            pairs = np.stack([copies[start:stop], originals[start:stop]])
            allowed, is_left = self._tolerances(*pairs)
            for share in (0.5, 0.25, 0.75):
                if len(left := np.flatnonzero(is_left)):
                    is_left[left] = self._passes_through(
                        pairs[0, left], pairs[1, left], allowed[left][:, self._traced], share
                    )
            for pair, own in zip(pairs.T[is_left], allowed[is_left]):
                copy, original = pair.tolist()
                if settled(copy, original):
                    continue
                rows = (self.values(pair) - self._origin[original]) / own[self._traced]
                length = self.lengths[copy]
                for match, times in _matches(rows[:length], rows[length:], own[self._traced] / self.scale):
                    if self._agree(copy, original, times, own):
                        yield copy, original, match
                        break

    def _agree(self, copy: int, original: int, times: Array, allowed: Array) -> bool:
        """Whether each dimension of each row of the copy is what the original has at these times."""
        own, other = self._every_dimension(copy), self._every_dimension(original)
        errors = _at(other, times)[0] - own
        if (np.diff(times) != 1).any():  # At another rate, a gripper may be picked while the arm is interpolated.
            for side in (-1, 0, 1):
                picked = _at(other, np.rint(times) + side)[0] - own
                errors = np.where(np.abs(picked) < np.abs(errors), picked, errors)
        floor, noise = self._floor[original], np.median(np.abs(np.diff(errors[:-1], 2, axis=0)), axis=0)
        allowed = np.maximum(allowed - floor, 0) + np.minimum(floor, np.maximum(6 * noise, _LAST_DIGITS))
        # Thinning keeps an episode's last row, although that is not on the beat.
        endings = np.abs(np.concatenate([errors[-1:], other[int(max(times[-2] - 1, 0)) :] - own[-1]]))
        if self._is_padded[copy] or (self._is_padded[original] and times[-1] > len(other) - 2):
            endings[:, self._width :] = 0
        return bool((np.abs(errors[:-1]) <= allowed).all() and (endings <= allowed).all(axis=1).any())

    def _passes_through(self, copies: Array, originals: Array, allowed: Array, share: float) -> Array:
        """Whether each original's path meets the row that lies this far through its copy."""
        size, lengths = 2 * len(self._traced), self.lengths[originals]
        places = ((self.lengths[copies] - 1) * share).astype(int) * size
        codes = b"".join([path[place : place + size] for path, place in zip(self._paths[copies], places.tolist())])
        probes = np.frombuffer(codes, np.uint16).reshape(len(copies), -1) * self._step[copies] + self._origin[copies]
        path = np.frombuffer(b"".join(self._paths[originals]), np.uint16).reshape(-1, len(self._traced))
        rows, pairs = spans(np.cumsum(lengths) - lengths, lengths - 1), np.repeat(np.arange(len(copies)), lengths - 1)
        offsets, steps = (self._origin[originals] - probes) / allowed, self._step[originals] / allowed
        for joint in np.argsort(-steps.mean(axis=0))[:4]:
            before, after = (path[at, joint] * steps[pairs, joint] + offsets[pairs, joint] for at in (rows, rows + 1))
            is_near = (np.minimum(before, after) <= 1) & (np.maximum(before, after) >= -1)
            rows, pairs = rows[is_near], pairs[is_near]
        before, after = (path[at] * steps[pairs] + offsets[pairs] for at in (rows, rows + 1))
        return np.bincount(pairs[_nearest_on(before, after - before)[1] <= 1], minlength=len(copies)) > 0


def _nearest_on(starts: Array, steps: Array) -> tuple[Array, Array]:
    """How far along each line lies its point that is nearest to zero, and the mean square of that point."""
    along = (-(starts * steps).sum(axis=-1) / np.maximum((steps * steps).sum(axis=-1), 1e-12)).clip(0, 1)
    return along, np.square(starts + along[..., None] * steps).mean(axis=-1)


def _at(path: Array, times: Array) -> tuple[Array, Array]:
    """The interpolated values, and their slopes."""
    times = times.clip(0, len(path) - 1)
    rows = np.minimum(times.astype(int), len(path) - 2)
    slopes = path[rows + 1] - path[rows]
    return path[rows] + (times - rows)[..., None] * slopes, slopes


def _travelled(path: Array) -> Array:
    return np.concatenate([[0], np.cumsum(np.linalg.norm(np.diff(path, axis=0), axis=1))])


def _matches(copy: Array, original: Array, units: Array) -> Iterator[tuple[Match, Array]]:
    """The ways in which the copy may lie in the original, each with the times of its rows.

    Both are in units of what each joint may be off by. `units` brings those to shares of the usual range.
    """

    def found(errors: Array, first: float, last: float, stride: float) -> Match:
        distance = np.sqrt(np.square(errors * units).sum(axis=1).mean() / max(np.count_nonzero(units), 1))
        return Match(float(distance), round(first), round(last), float(stride))

    if len(copy) == len(original) and np.abs(copy - original).max() <= 1:
        yield found(copy - original, 0, len(copy) - 1, 1), np.arange(len(copy), dtype=float)
        return
    # Any stretch of a steady, straight motion looks like any other at another rate.
    if np.abs(copy[:-1] - np.linspace(copy[0], copy[-2], len(copy) - 1)).max() < _LEAST_MOTION / 2:
        return
    travelled = _travelled(original)
    for times, errors in _alignments(copy, original):
        first, last = times[[0, -1]].clip(0, len(original) - 1)
        stride = (times[-2] - times[0]) / (len(copy) - 2)
        if times[0] < -1 or times[-2] > len(original) or np.abs(errors[:-1]).max() > 1:
            continue
        # The last row may be off the beat.
        ending = np.abs(original[int(max(times[-2] - 1, 0)) :] - copy[-1]).max(axis=1).min()
        share = (last - first) / (len(original) - 1) + (travelled[round(last)] - travelled[round(first)]) / travelled[
            -1
        ]
        if min(ending, np.abs(errors[-1]).max()) <= 1 and share / 2 >= _LEAST_SHARE:
            yield found(errors[:-1], first, last, stride), times


def _alignments(copy: Array, original: Array) -> Iterator[tuple[Array, Array]]:
    """Guesses at when in the original each row of the copy was, at a steady rate, with the errors that remain."""
    travelled, rows = _travelled(copy[:-1]), np.arange(len(copy))
    probes = np.unique(travelled.searchsorted(np.linspace(0.02, 0.98, _PROBES) * travelled[-1]))
    along, misses = _nearest_on(original[:-1] - copy[probes, None], np.diff(original, axis=0))
    if len(probes) < 3 or misses.min(axis=1).max() > 1:
        return
    nearest = misses.argmin(axis=1)
    places = nearest + along[np.arange(len(probes)), nearest]
    # A path may pass one place twice, so each two probes propose a rate, and all of them judge it.
    first, second = np.triu_indices(len(probes), 1)
    strides = (places[second] - places[first]) / (probes[second] - probes[first])
    lines = places[first, None] + strides[:, None] * (rows[probes] - probes[first, None])
    costs = np.square(_at(original, lines)[0] - copy[probes]).sum(axis=(1, 2))
    costs[(strides < 1 / _MOST_RATE_RATIO) | (strides > _MOST_RATE_RATIO)] = np.inf
    if not np.isfinite(costs[best := costs.argmin()]):
        return
    times = places[first[best]] + strides[best] * (rows - probes[first[best]])
    for _ in range(4):
        values, slopes = _at(original, times[:-1])
        design = np.stack([slopes.ravel(), (slopes * rows[:-1, None]).ravel()], axis=1)
        shift, stretch = np.linalg.lstsq(design, (copy[:-1] - values).ravel(), rcond=None)[0]
        times = times + shift + stretch * rows
    if not times[-1] > times[0]:
        return
    around = (np.rint(times).astype(int)[:, None] + [0, -1, 1]).clip(0, len(original) - 1)
    if abs(times[-1] - times[0] - rows[-1]) < 0.5:  # At the same rate, nothing is interpolated.
        whole = rows + round(float(np.mean(times - rows)))
        yield whole.astype(float), _at(original, whole)[0] - copy
        return
    yield times, _at(original, times)[0] - copy
    errors = original[around] - copy[:, None]
    yield times, errors[rows, np.abs(errors).max(axis=2).argmin(axis=1)]
