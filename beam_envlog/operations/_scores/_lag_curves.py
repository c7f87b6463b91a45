"""How well a camera fits the joints at each lag, and what many such curves tell together.

Over a short time, the brightness of each part of a picture changes in proportion to the joints' velocities. So the fit
is the squared correlation between the main components of both, which needs neither units nor a calibration.

Any two smooth signals that start and end together fit best at a lag of 0. The film played backwards is as smooth and
has no true lag, so its fit shows how much of a peak is only that.
"""

import math
from typing import NamedTuple

import numpy as np

from beam_envlog._model._columns import Array

REACH = 1.5  # Lags are tried up to this many seconds, and up to a third of an episode.
LEAST_ROWS = 45
LEAST_EPISODES = 3
_RATE = 30  # Much faster rows are averaged down to about this rate.
_PIECE = 600  # One linear fit holds only for a while, so longer episodes are cut into pieces of up to this many rows.
_COMPONENTS = 40
_PEAK_WIDTH = 0.25  # In seconds. Further from a peak, a high fit is a rival to it.
_WIDEST = 0.1  # An interval may reach this many seconds to each side, or one and a half rows.
# With unrelated pictures, a peak seldom stands this many of its own standard errors high.
_BEYOND_CHANCE = 3.6
_LEAST_QUICKNESS = 0.35  # This share of the joints' velocities must be left once their trend is taken out.
_MOST_BACKWARDS = 0.4  # A peak near 0 is not believed if the film played backwards reaches this share of it.
_PULL = 0.35  # In seconds. Smoothness makes no peak further from 0 than this.
_TOO_SMOOTH = "the motion is too smooth to time"
NEVER_MOVES = "its picture or its joints never move"
_LEAST_GAP = 0.13  # An episode is late or early only by more than this many seconds, and two rows.
_LEAST_GAIN = 0.75  # Its own lag must also fit better than the usual one by this much,
_AMPLE_ROWS = 300  # and by more in an episode of fewer rows than this.
_STUDENT = (2.12, 2.56, 2.82, 2.37, 1.96)  # Student's t for 95%, as a polynomial in one over the degrees of freedom.


class Interval(NamedTuple):
    lag: float
    low: float
    high: float


def _stride(fps: float) -> int:
    return max(1, int(fps // _RATE))


def curve(cells: Array, joints: Array, fps: float) -> Array | str:
    """The fit at lags from -`REACH` to `REACH`, and last the backward fit at 0. Or it is why there is none."""
    stride = _stride(fps)
    rate, count = fps / stride, len(cells) // stride
    with np.errstate(all="ignore"):
        changes, speeds = (
            np.diff(own[: count * stride].reshape(count, stride, -1).mean(axis=1), axis=0) for own in (cells, joints)
        )
    speeds = np.where(np.isfinite(speeds), speeds, 0)
    reach, pieces, curves, reason = math.ceil(REACH * rate), -(-count // _PIECE), [], NEVER_MOVES
    for own_changes, own_speeds in zip(np.array_split(changes, pieces), np.array_split(speeds, pieces)):
        spread = own_speeds.std(axis=0)
        moves = spread > 0.01 * np.abs(own_speeds.mean(axis=0))  # A clock in the state is no joint.
        if moves.any() and own_changes.std(axis=0).any():
            scaled = (own_speeds[:, moves] / spread[moves]).astype(np.float32)
            own_reach, blur, reason = min(reach, len(scaled) // 3), max(1, 0.05 * rate), _TOO_SMOOTH
            smooth = _smooth(scaled, blur)
            if _quick(smooth, 13 * blur).var(axis=0).sum() > _LEAST_QUICKNESS**2 * smooth.var(axis=0).sum():
                forwards, backwards = _fit(own_changes, scaled, blur, own_reach)
                curves.append(np.append(np.pad(forwards, reach - own_reach), backwards[own_reach]))
    return (np.sum(curves, axis=0) / math.sqrt(len(curves))).astype(np.float32) if curves else reason


def _quick(values: Array, rows: float) -> Array:
    """Without its trend, which any two slow signals would share by chance."""
    rest = values - _running_mean(_running_mean(values, int(rows) | 1), int(rows) | 1)
    return np.asarray(rest - rest.mean(axis=0))


def _fit(changes: Array, speeds: Array, blur: float, reach: int) -> list[Array]:
    """For the film played forwards, and backwards. `blur`, in rows, hides noise and repeated frames."""

    def quick(values: Array) -> Array:
        return _quick(values, 13 * blur)

    def levelled(values: Array) -> Array:
        """Slow stretches then count as much as fast ones."""
        power = np.square(values).mean(axis=1)
        return np.asarray(values / np.sqrt(_smooth(power, 1.3 * blur) + 0.1 * power.mean() + 1e-20)[:, np.newaxis])

    changes, speeds, near = _smooth(changes, blur), _smooth(speeds, blur), round(3.3 * blur)
    joints, pictures = _components(quick(speeds), 0, 0.1), _components(quick(changes), 0.3, 0.3)
    pairs = [(joints, pictures), (_components(levelled(joints), 0, 1), levelled(pictures))]
    # Where the camera itself travels, only the size of a change follows the joints, and not its sign.
    joint_sizes, sizes = np.abs(speeds), np.abs(changes)
    joints, pictures = _components(quick(np.sqrt(joint_sizes)), 0, 0.1), _components(quick(np.sqrt(sizes)), 0.3, 0.3)
    pairs.append((joints, pictures[:, :16]))
    speed, change = (_quick(own, 25 * blur) for own in (np.linalg.norm(speeds, axis=1), sizes.mean(axis=1)))
    return [
        _averaged([_agreement(own, seen[::way].copy(), reach, near) for own, seen in pairs], speed, change[::way], blur)
        for way in (1, -1)
    ]


def _averaged(agreements: list[Array], speed: Array, change: Array, blur: float) -> Array:
    """Three agreements and the fit of the overall speed, which fail in different ways."""
    reach = len(agreements[0]) // 2
    overlaps = len(speed) - np.abs(np.arange(-reach, reach + 1))
    overall = _lagged(speed, change, reach) / overlaps / (speed.std() * change.std() + 1e-20)
    fits = np.array([*agreements, overall])
    fits -= _smooth(fits.T, 6 * blur).T  # A broad hump says little about the lag.
    # Where few rows overlap, chance gives higher peaks.
    fits = (fits - np.median(fits, axis=1, keepdims=True)) * (overlaps / len(speed)) ** 1.5
    fits /= fits.std(axis=1, keepdims=True) + 1e-20
    # In a plain scene, the overall speed says it all, and it needs far fewer rows than the other fits do.
    return np.asarray(np.average(fits, axis=0, weights=(2, 2, 1, 1 + 50 * max(0, overall.max() - 0.6))))


def _mirrored(values: Array, rows: int) -> Array:
    places = np.arange(-rows, len(values) + rows) % (2 * len(values))
    return values.take(np.minimum(places, 2 * len(values) - 1 - places), axis=0)


def _smooth(values: Array, sigma: float) -> Array:
    """A Gaussian filter along the rows. To import SciPy's takes longer than to judge a dozen episodes."""
    radius = round(3 * sigma)
    weights = np.exp(-0.5 * np.square(np.arange(-radius, radius + 1) / sigma))
    padded, result = _mirrored(values, radius), np.zeros_like(values)
    for start, weight in enumerate((weights / weights.sum()).tolist()):
        result += weight * padded[start : start + len(values)]
    return result


def _running_mean(values: Array, rows: int) -> Array:
    """Adds sums of 1, 2, 4 and more rows, which is several times as quick as NumPy's `cumsum` down the columns."""
    sums, total = _mirrored(values, rows // 2), np.zeros_like(values)
    for span in (1 << bit for bit in range(rows.bit_length())):
        if span > 1:
            sums = sums[: -span // 2] + sums[span // 2 :]
        if rows & span:
            total += sums[rows % span :][: len(values)]
    return np.asarray(total / rows)


def _components(values: Array, floor: float, ridge: float) -> Array:
    """The main ones, largest first, of nearly equal size. `floor` and `ridge` keep faint columns and components
    faint.
    """
    values = values / (values.std(axis=0) + floor * values.std() + 1e-20)
    if values.shape[1] > 2 * _COMPONENTS:  # A random sketch finds them at a tenth of the cost.
        sketch = np.random.default_rng(0).standard_normal((len(values), _COMPONENTS + 8), np.float32)
        values = values @ np.linalg.qr(values.T @ (values @ (values.T @ sketch)))[0]
    powers, axes = np.linalg.eigh(values.T @ values / len(values))
    powers, axes = powers[::-1][:_COMPONENTS].clip(0), axes[:, ::-1][:, :_COMPONENTS]
    return np.asarray(values @ axes / np.sqrt(powers + ridge * powers.mean() + 1e-20))


def _lagged(early: Array, late: Array, reach: int) -> Array:
    """For each lag, the sum of the products of one series with the other's later values."""
    margin = np.zeros(reach, late.dtype)
    return np.correlate(np.concatenate([margin, late, margin]), early, "valid")


def _agreement(joints: Array, pictures: Array, reach: int, near: int) -> Array:
    """The squared correlations of all pairs of columns, summed for each lag.

    That is a sum over pairs of rows. Those within `near` of each other are alike at any lag, so they are taken out.
    """
    count = len(joints)
    padded = np.zeros((joints.shape[1], count + 2 * reach), joints.dtype)
    padded[:, reach : reach + count] = joints.T
    windows = np.lib.stride_tricks.sliding_window_view(padded, count, axis=1)
    products = windows.transpose(1, 0, 2) @ pictures  # With the lags first, the windows need no copy.
    fit = np.einsum("ijk,ijk->i", products, products)[::-1].astype(float)
    for gap in range(near + 1):
        early, late = (np.einsum("ij,ij->i", own[gap:], own[: count - gap]) for own in (joints, pictures))
        fit -= (2 if gap else 1) * _lagged(early, late, reach)
    # Fewer rows overlap at a long lag, which must not draw the peak towards 0.
    return np.asarray(fit / np.square(count - np.abs(np.arange(-reach, reach + 1))))


def _peaks(curves: Array) -> Array:
    """Where each is highest, between two places."""
    rows, tops = np.arange(len(curves)), curves[:, 1:-1].argmax(axis=1) + 1
    before, top, after = (curves[rows, tops + side] for side in (-1, 0, 1))
    return np.asarray(tops + ((after - before) / (2 * np.maximum(2 * top - before - after, 1e-9))).clip(-1, 1))


def _sizes(curves: Array) -> Array:
    """The root mean square of each, over the lags that were tried."""
    return np.asarray(np.sqrt(np.square(curves).sum(axis=1) / np.maximum(1, np.count_nonzero(curves, axis=1))))


def _is_beyond_chance(curves: Array) -> bool:
    return bool(curves.sum(axis=0).max() > _BEYOND_CHANCE * np.linalg.norm(_sizes(curves)))


class Pool:
    """The curves of one camera in episodes of one rate.

    Attributes:
        lags: Each episode's own in seconds, or NaN.
        usual: That of most episodes, or NaN.
        is_odd: The episode clearly has another.
    """

    def __init__(self, curves: Array, lengths: Array, fps: float) -> None:
        curves, backwards = curves[:, :-1], curves[:, -1].mean()
        self._curves, self._rate = curves.astype(float), fps / _stride(fps)
        own, heights = self._seconds(_peaks(self._curves)), curves.max(axis=1)
        self.usual, self.is_odd, is_usual = math.nan, np.zeros(len(curves), bool), np.zeros(len(curves), bool)
        if len(curves) >= LEAST_EPISODES:
            place = round(_peaks(self._curves.mean(axis=0, keepdims=True))[0])
            at_usual = curves[:, max(0, place - 1) : place + 2].max(axis=1)
            is_usual = np.abs(own - self._seconds(place)) <= max(_LEAST_GAP, 2 / self._rate)
            typical = np.median(heights)
            gains = (heights - at_usual) * np.sqrt(np.minimum(1, lengths / _stride(fps) / _AMPLE_ROWS))
            is_odd = ~is_usual & (gains > _LEAST_GAIN) & (heights > 0.6 * typical)
            if 2 * is_usual.sum() > len(curves) and _is_beyond_chance(rest := self._curves[~is_odd]):
                self.usual, self.is_odd = float(self._seconds(_peaks(rest.mean(axis=0, keepdims=True))[0])), is_odd
        is_told = (
            (heights > _BEYOND_CHANCE * _sizes(self._curves)) | self.is_odd | (is_usual & (not math.isnan(self.usual)))
        )
        mean = self._curves[~self.is_odd].mean(axis=0)
        is_near_zero = abs(self._seconds(int(mean.argmax()))) < _PULL
        self._is_pulled = bool(is_near_zero and backwards > _MOST_BACKWARDS * mean.max())
        if self._is_pulled:
            is_far = np.abs(own) > _PULL
            self.usual, self.is_odd, is_told = math.nan, self.is_odd & is_far, is_told & is_far
        self.lags = np.where(is_told, own, np.nan)

    def _seconds(self, places: Array | float) -> Array:
        return np.asarray((places - self._curves.shape[1] // 2) / self._rate)

    def interval(self) -> Interval | str:
        """The lag of all but the odd episodes with its 95% interval, or why there is none."""
        curves = self._curves[~self.is_odd]
        if (count := len(curves)) < LEAST_EPISODES:
            return f"it takes {LEAST_EPISODES} episodes in which the joints and the picture move"
        mean = curves.mean(axis=0)
        place, top = _peaks(mean[np.newaxis])[0], int(mean.argmax())
        is_far = np.abs(np.arange(len(mean)) - place) > max(_PEAK_WIDTH * self._rate, 3)
        if not _is_beyond_chance(curves) or not is_far.any():
            return "the picture does not follow the joints clearly"
        leads = curves[:, top] - curves[:, np.where(is_far, mean, -np.inf).argmax()]
        is_at_end = not curves[:, max(0, top - 2) : top + 3].any(axis=0).all() or not 1 < top < len(mean) - 2
        if is_at_end or leads.mean() < max(0.3 * mean[top], leads.std(ddof=1) / math.sqrt(count)):
            return "no one lag fits clearly best"
        if self._is_pulled:
            return _TOO_SMOOTH
        # The jackknife leaves out each episode in turn. However many agree, the method may be off by half a row,
        # and it falls a little short of a long lag.
        error = _peaks((count * mean - curves) / (count - 1)).std() * math.sqrt(count - 1)
        half = (
            math.hypot(np.polyval(_STUDENT, 1 / (count - 1)) * error, 0.5 + 0.05 * abs(place - len(mean) // 2))
            / self._rate
        )
        if half > max(_WIDEST, 1.5 / self._rate):
            return "the episodes disagree too much"
        lag = float(self._seconds(place))
        return Interval(lag, lag - half, lag + half)
