"""Operations that regroup an episode's rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, split_id
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, at_least_one, change_fields, columns_of, rebuilt, require_rows


def to_windows(episode: Episode, length: int, stride: int | None = None, pad: bool = False) -> Episode | None:
    """Makes a row for each run of `length` rows, `stride` apart (by default, `length`). Leaves are `[W, length, ...]`.

    With `pad`, windows that run past the end are filled with zeros; otherwise they are left out, and an episode that
    is too short gives None. The new field `mask` is False on padding.
    """
    at_least_one(length=length, stride=stride)
    require_rows(episode, "Windows", "rlds", "logged", "transitions")
    steps, columns = episode.num_steps, columns_of(episode)
    starts = np.arange(0, steps if pad else steps - length + 1, stride or length)
    if not len(starts):
        return None
    if "mask" in columns:
        raise UsageError("Windows add the field mask, and there already is one. Rename it first.")
    rows, missing = starts[:, np.newaxis] + np.arange(length), int(starts[-1]) + length - steps

    def gather(column: Array) -> Array:
        column = _columns.decoded(column)
        return np.asarray((_columns.padded(column, missing) if missing > 0 else column)[rows])

    return rebuilt(episode, _tree.map_leaves(gather, columns) | {"mask": rows < steps}, rows="windows")


def stack_frames(episode: Episode, count: int, fields: Names = "observation", axis: int = 0) -> Episode:
    """Replaces each value by the last `count` values, oldest first, on a new `axis` (0 or -1).

    The first step's value stands in for those before the episode began.
    """
    at_least_one(count=count)
    if axis not in (0, -1):
        raise UsageError(f"Frames are stacked on axis 0 or -1, not {axis}.")
    require_rows(episode, "Stacks of frames", "rlds", "logged")
    rows = np.maximum(np.arange(episode.num_steps)[:, np.newaxis] + np.arange(1 - count, 1), 0)

    def stack(path: Path, column: Array) -> Array:
        stacked: Array = _columns.decoded(column)[rows]
        return np.moveaxis(stacked, 1, -1) if axis else stacked

    return change_fields(episode, fields, stack)


def to_steps(episode: Episode) -> Iterator[dict[Any, Any]]:
    """Yields each row as a dict, nested like `Episode.steps`, with `episode_index` and `step_index`."""
    steps, first = episode.steps, split_id(episode.id)[1]
    for row in range(episode.num_steps):
        yield {"episode_index": episode.index, "step_index": first + row, **_row(steps, row)}


def _row(steps: Any, row: int) -> Any:
    return _tree.map_leaves(lambda column: column[row], steps)
