"""The statistics that a source states for each episode's video. They spare a copy the decoding of its frames."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beam_envlog._formats.lerobot import _layouts, _statistics
from beam_envlog._formats.lerobot._statistics import MEASURES, QUANTILES
from beam_envlog._formats.lerobot.reading._meta import about, opened_table
from beam_envlog._model._columns import Array
from beam_envlog._system import _cache, _files
from beam_envlog.errors import DamageError

_TRIED_FRAMES = 3
_TOLERANCE = 0.04  # The mean and the deviation of those frames may miss the stated ones by this much.


def measures(folder: str, table: str, plan_id: str, key: str, number: int, length: int) -> Array | None:
    """`[MEASURES, 3]`, with NaN for those that are not there. `table` is the file that lists the episode."""
    location = _files.join(folder, _layouts.STATISTICS_LINES if table == _layouts.EPISODE_LINES else table)
    if (listed := _cache.indexes.get((plan_id, location, key))) is None:
        listed = {}
        with contextlib.suppress(DamageError), about(location):  # The frames are then measured.
            listed = {own: _as_table(stated) for own, stated in _entries(location, key)}
        _cache.indexes.put((plan_id, location, key), listed, 500 * len(listed))
    found, count = listed.get(number, (None, 0))
    return found if count in (len(_statistics.sampled_rows(length)), length) else None


def _entries(location: str, key: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    if location.partition("?")[0].endswith(".jsonl"):
        for line in filter(bytes.strip, _files.read(location).splitlines()):
            entry = json.loads(line)
            yield entry["episode_index"], entry["stats"].get(key, {})
        return
    names = {"episode_index", *(f"stats/{key}/{name}" for name in (*MEASURES, "count"))}
    with opened_table(location) as file:
        reader = file.reader
        places = [place for place, path in enumerate(reader.column_paths) if path[0] in names]
        for row in reader.read_all(places, use_threads=False).to_pylist():
            yield row["episode_index"], {name.rpartition("/")[2]: value for name, value in row.items()}


def _as_table(stated: Mapping[str, Any]) -> tuple[Array | None, int]:
    if any(np.shape(stated.get(name, 0)) != (3, 1, 1) for name in MEASURES if name in stated or name not in QUANTILES):
        return None, 0
    table = np.array([np.ravel(stated.get(name, [np.nan] * 3)) for name in MEASURES], float)
    return table, np.ravel(stated.get("count", 0))[0]


def are_usable(stated: Array, frames: Array, needs_quantiles: bool) -> bool:
    """They are a claim. Those of another video, or from a release that measured wrongly, miss a few of the frames."""
    if np.isnan(stated if needs_quantiles else stated[:4]).any() or (stated < 0).any() or (stated > 1).any():
        return False
    low, high, mean = stated[:3]
    rows = (2 * np.arange(_TRIED_FRAMES) + 1) * len(frames) // (2 * _TRIED_FRAMES)
    tried = _statistics.measures_of(_statistics.colours_of(frames[rows]))
    return bool((low <= mean).all() and (mean <= high).all() and np.abs(tried - stated)[2:4].max() <= _TOLERANCE)
