"""What can be seen to be wrong with an episode by looking at it alone."""

from typing import NamedTuple

import numpy as np

from beam_envlog._analysis.statistics._cameras import Prints
from beam_envlog._model import _columns, _identity, _rows, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Path

_LEAST_ROWS = 4  # In fewer rows, stillness means nothing.
_LEAST_FROZEN_ROWS = 30  # A shorter freeze counts only if it is the whole episode.


class Symptoms(NamedTuple):
    marks: dict[str, Array]  # For each kind of suspect, it has a bool for each episode.
    digests: Array  # These are equal for episodes with equal steps.
    motions: Array  # Each says how far an episode's observations range, or is NaN.


def examine(block: Block, prints: dict[Path, Prints]) -> Symptoms:
    starts, lengths = block.bounds[:-1], block.lengths
    others = {path: column for path, column in _tree.leaves(block.columns) if path not in prints}
    marks = {kind: np.zeros(len(block), bool) for kind in ("non_finite", "frozen_camera", "blank_camera")}
    for column in others.values():
        if (rows := _non_finite(column)) is not None:
            marks["non_finite"] |= np.logical_or.reduceat(rows, starts)
    for own in prints.values():
        changes = np.flatnonzero(own.is_new)
        longest = np.maximum.reduceat(np.diff(changes, append=block.num_rows), changes.searchsorted(starts))
        is_blank = 2 * np.add.reduceat(own.is_blank, starts, dtype=int) > lengths
        is_frozen = ((longest == lengths) & (lengths >= _LEAST_ROWS)) | (
            (2 * longest > lengths) & (longest >= _LEAST_FROZEN_ROWS)
        )
        marks["blank_camera"] |= is_blank
        marks["frozen_camera"] |= is_frozen & ~is_blank
    marks["unfinished"] = (block.fact("ending") == "unfinished") & (block.fact("first_step") < 0)
    marks["empty_instruction"] = _empty_instructions(block)
    light = _tree.map_paths(lambda path, column: prints[path].checksums if path in prints else column, block.columns)
    digests = np.frombuffer(b"".join(_identity.step_digests(block.with_rows(light))), "<u8")[::2]
    return Symptoms(marks, digests, _motions(block, others))


def _non_finite(column: Array) -> Array | None:
    if column.dtype.kind == "f":
        finite = np.isfinite(column)
        return None if finite.all() else np.asarray(~finite.all(axis=tuple(range(1, column.ndim))))
    if column.dtype != object or _columns.text_kind(column):
        return None
    return np.array(
        [
            any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in _columns.numbers_in(value))
            for value in column
        ]
    )


def _empty_instructions(block: Block) -> Array:
    """Those that have a place for one, and no text there."""
    tasks = _tasks.tasks_of(block)
    has_place = np.array([place is not None for place in tasks.places])
    if not has_place.any():
        return has_place
    has_text = np.logical_or.reduceat([bool(task and task.strip()) for task in tasks.by_row], block.bounds[:-1])
    return np.asarray(has_place & ~has_text)


def _motions(block: Block, columns: dict[Path, Array]) -> Array:
    """Also 0 where a vector of actions is all zeros, as an observation may hold a clock."""
    starts, spans = block.bounds[:-1], []
    with np.errstate(all="ignore"):
        for path, column in columns.items():
            if path[0] == "observation" and column.dtype != object and column.size:
                low, high = (
                    extreme.reduceat(column, starts).reshape(len(block), -1) for extreme in (np.minimum, np.maximum)
                )
                spans.append(np.square(high.astype(float) - low).sum(axis=1))
        motions = np.sqrt(np.sum(spans, axis=0)) if spans else np.full(len(block), np.nan)
    actions = [column for path, column in columns.items() if path[0] == "action" and column.dtype.kind == "f"]
    if sum(column[0].size for column in actions) > 1:
        is_idle = np.logical_and.reduce(list(map(_columns.is_zero, actions))) | _rows.marks(
            block.filler_rows, block.num_rows
        )
        motions[np.logical_and.reduceat(is_idle, starts)] = 0
    return np.where(block.lengths >= _LEAST_ROWS, motions, np.nan)
