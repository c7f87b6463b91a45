"""How far each camera trails the joints, and how many of its frames only repeat the one before."""

import itertools
import keyword
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _roles, _tree, _vectors
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Path
from beam_envlog.operations._scores import _lag_curves, _prints
from beam_envlog.operations._scores._evidence import Evidence
from beam_envlog.operations._scores._lag_curves import Pool
from beam_envlog.operations._scores._prints import Prints
from beam_envlog.operations._scores._score import Score, Seen, Summaries, Suspect, Table, Verdict, unmeasured

_LONGEST_HOLD = 0.5  # A picture that stays for more seconds than this may show a pause.
_USUAL_FPS = 30
_CLEAR_CHANGE = 12  # A codec seldom moves a cell by this many levels from one frame to the next.
_FAINT = 0.35  # A repeat changes by less than this share of the new frames around it.
_LEAST_TELLING_ROWS = 10
_NOTABLE_REPEATS = 0.05


class _Camera(NamedTuple):
    """What one episode shows of one camera."""

    curve: Array | str  # It is the fit at each lag, or why there is none.
    repeats: int
    telling_rows: int  # In these rows the scene moves, so that a repeat can be told from stillness.
    frozen_share: float


def _measure(seen: Seen) -> Table:
    block, roles = seen.block, seen.once(_roles.of)
    prints = {
        path: own
        for path, own in seen.once(_prints.of_cameras).items()
        if roles.get(_tree.name_of(path)) == _roles.CAMERA
    }
    if not prints:
        return unmeasured(block, "its camera lacks some frames")
    states = _vectors.called(block.columns, _roles.fields(roles, _roles.STATE))
    parts = [column.reshape(len(column), -1) for _, column in states if column.dtype.kind in "fiu" and column.size]
    joints, fps = np.concatenate(parts, axis=1, dtype=float) if parts else None, block.legend.fps
    found = np.full(len(block), None, object)
    for slot, (start, stop) in enumerate(itertools.pairwise(block.bounds.tolist())):
        own_joints = None if joints is None else joints[start:stop]
        # Plain tuples can cross any shuffle.
        found[slot] = {path: tuple(_camera(own, start, stop, own_joints, fps)) for path, own in prints.items()}
    return {"cameras": found}


def _camera(prints: Prints, start: int, stop: int, joints: Array | None, fps: float | None) -> _Camera:
    if len({len(own) for own in prints.cells[start:stop]}) > 1:
        return _Camera("its frames differ in size", 0, 0, 0)
    cells, frozen = np.stack(prints.cells[start:stop]), len(prints.freeze(start, stop))
    curve: Array | str
    if joints is None:
        curve = "it has no state"
    elif not fps:
        curve = "it has no frame rate"
    elif len(cells) < max(_lag_curves.LEAST_ROWS, _lag_curves.REACH * fps):
        curve = "it has too few steps"
    else:
        curve = _lag_curves.NEVER_MOVES if frozen == len(cells) else _lag_curves.curve(cells, joints, fps)
    is_new = None if prints.is_lossy else prints.is_new[start + 1 : stop]
    return _Camera(curve, *_repeats(cells, is_new, fps or _USUAL_FPS), max(0, frozen - 1) / max(1, len(cells) - 1))


def _repeats(cells: Array, is_new: Array | None, fps: float) -> tuple[int, int]:
    """How many frames repeat, and of how many. Only short gaps between two clearly new frames count."""
    longest = max(4, _LONGEST_HOLD * fps)
    moves = np.abs(np.diff(cells, axis=0)).max(axis=1)
    gaps = np.diff(news := np.flatnonzero(moves > _CLEAR_CHANGE))
    if len(gaps):
        between = np.maximum.reduceat(np.where(moves > _CLEAR_CHANGE, 0, moves), news)[:-1]
        faint = _FAINT * np.minimum(moves[news[:-1]], moves[news[1:]])
        gaps = gaps[(gaps <= longest) & (between <= (faint if is_new is None else np.minimum(faint, 3)))]
    if is_new is not None:  # Exact frames show their repeats plainly, unless they have once been lossy video.
        exact = (exact := np.diff(np.flatnonzero(is_new)))[exact <= longest]
        if gaps.sum() < _LEAST_TELLING_ROWS or 2 * (exact - 1).sum() >= (gaps - 1).sum():
            gaps = exact
    return int((gaps - 1).sum()), int(gaps.sum())


def _by_camera(summaries: Summaries) -> dict[tuple[str, Path, float], dict[int, _Camera]]:
    """For each source, camera and rate, its episodes by row. A rate that is not known is 0."""
    found: dict[tuple[str, Path, float], dict[int, _Camera]] = defaultdict(dict)
    rates = np.nan_to_num(summaries["fps"]).tolist()
    for row, (source, cameras, fps) in enumerate(zip(summaries["source"], summaries["cameras"], rates)):
        for path, own in cameras.items():
            found[source, path, fps][row] = _Camera(*own)
    return found


def _judge_lag(summaries: Summaries) -> Verdict:
    values, suspects, timing = np.full(len(summaries), np.nan), dict[int, Evidence](), []
    reasons = np.full(len(summaries), "its picture does not follow the joints clearly", object)
    for (source, path, fps), cameras in summaries.once(_by_camera).items():
        name = _tree.name_of(path)
        curves = {row: own.curve for row, own in cameras.items() if not isinstance(own.curve, str)}
        lacks = {row: own.curve for row, own in cameras.items() if isinstance(own.curve, str)}
        reasons[list(lacks)] = list(lacks.values())
        interval: _lag_curves.Interval | str = next(iter(lacks.values()), "")
        if curves:
            rows = np.array(list(curves))
            pool = Pool(np.stack(list(curves.values())), summaries["num_steps"][rows], fps)
            values[rows] = np.where(
                np.abs(pool.lags) > np.nan_to_num(np.abs(values[rows]), nan=-1), pool.lags, values[rows]
            )
            for row, lag in zip(rows[pool.is_odd].tolist(), pool.lags[pool.is_odd].tolist()):
                usual = "not clearly so" if math.isnan(pool.usual) else f"{lag_in_words(pool.usual)} them"
                text = f"{name} is {lag_in_words(lag)} the joints, and in most episodes {usual}"
                suspects.setdefault(row, Evidence(text, name, lag=round(lag, 4)))
            if len(curves) >= min(len(cameras), _lag_curves.LEAST_EPISODES):
                interval = pool.interval()
        entry = {"source": source, "camera": name, "episodes": len(cameras), "fps": fps or None}
        timing.append(entry | _pooled_lag(interval, path, fps) | _pooled_rate(list(cameras.values()), fps))
    return Verdict(values, suspects, reasons, {"timing": timing})


def lag_in_words(lag: float) -> str:
    milliseconds = round(1000 * lag)
    return f"{abs(milliseconds):,} ms {'ahead of' if milliseconds < 0 else 'behind'}"


def _pooled_lag(interval: _lag_curves.Interval | str, path: Path, fps: float) -> dict[str, Any]:
    """`correction` is an argument for `--set`, where the interval leaves no doubt that there is a lag."""
    if isinstance(interval, str):
        return {"lag": None, "low": None, "high": None, "correction": None, "reason": interval}
    rows = 0 if interval.low <= 0 <= interval.high else round(interval.lag * fps)
    keys = (f".{key}" if str(key).isidentifier() and not keyword.iskeyword(str(key)) else f"[{key!r}]" for key in path)
    field = f"steps{''.join(keys)}".replace("steps.observation", "observation", path[0] == "observation")
    correction = f"{_tree.name_of(path)}=shift({field}, {rows})" if rows else None
    seconds = {key: round(value, 4) for key, value in interval._asdict().items()}
    return seconds | {"correction": correction, "reason": None}


def corrected_at(timing: dict[str, Any], fps: float | None) -> dict[str, Any]:
    """An entry whose correction counts rows of this rate, as `--set` runs before rows are thinned."""
    if not timing["correction"]:
        return timing
    rows = round(timing["lag"] * (fps or 0))
    return timing | {"correction": f"{timing['correction'].rpartition(', ')[0]}, {rows})" if rows else None}


def _pooled_rate(cameras: list[_Camera], fps: float) -> dict[str, Any]:
    rows = sum(own.telling_rows for own in cameras)
    share = sum(own.repeats for own in cameras) / rows if rows >= _LEAST_TELLING_ROWS else None
    rate = round(fps * (1 - share), 1) if fps and share and share >= _NOTABLE_REPEATS else None
    return {"repeated_frames": share and round(share, 4), "true_fps": rate}


def _judge_repeats(summaries: Summaries) -> Verdict:
    values = np.full(len(summaries), np.nan)
    for cameras in summaries.once(_by_camera).values():
        for row, own in cameras.items():
            share = own.repeats / own.telling_rows if own.telling_rows >= _LEAST_TELLING_ROWS else math.nan
            if own.frozen_share:
                share = own.frozen_share + (1 - own.frozen_share) * np.nan_to_num(share)
            values[row] = np.fmax(values[row], share)
    return Verdict(values, reasons="too little moves in its picture to tell a repeat from stillness")


CAMERA_LAG = Score(
    "camera_lag",
    "seconds",
    "How far a camera trails the joints. Of several cameras, it is the one furthest off.",
    (_roles.CAMERA,),
    _measure,
    _judge_lag,
    Suspect("camera_lag", "camera out of step"),
    worst="far",
    also_reads=(_roles.STATE,),
)
REPEATED_FRAMES = Score(
    "repeated_frames",
    "share of frames",
    "The share of frames that repeat the one before while the scene moves, in the camera that has most.",
    (_roles.CAMERA,),
    _measure,
    _judge_repeats,
    also_reads=(_roles.STATE,),
)
