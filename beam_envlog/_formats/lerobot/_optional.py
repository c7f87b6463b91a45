"""Columns that a dataset gets only if some episode needs them. LeRobot does not merge datasets whose features differ.

Every episode is prepared with these columns, and says in its legend whether it needs them. Those that none needs are
left out once all are known.
"""

import numpy as np

from beam_envlog._formats.lerobot import _features
from beam_envlog._model import _rows, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import RECORDED_TIME, TIMESTAMP, Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Type
from beam_envlog.operations import _counting

DONE = "next.done"
TOLERANCE = 1e-4  # LeRobot's loader allows a frame to be this many seconds off.
_NEEDED = "needed_columns"


def needing(legend: Legend, key: str) -> Legend:
    return legend.replace(dataset=(*legend.dataset, (_NEEDED, key)))


def with_done(block: Block, columns: dict[str, Array], is_lerobots: bool) -> bool:
    """Adds the column that marks terminal steps, and returns whether these episodes need it."""
    ends = _rows.marks(block.last_rows[block.fact("ending") == "terminated"], block.num_rows)
    if DONE in columns:
        if columns[DONE].shape == ends.shape and columns[DONE].dtype == bool:
            columns[DONE] = columns[DONE] | ends
        return True
    columns[DONE] = ends
    if "is_terminal" not in block.columns and "is_last" in block.columns:  # The user has dropped it.
        return False
    if is_lerobots:  # Without such a column, only an operation can end an episode so that no other column shows it.
        return bool(ends.any()) and "next.success" not in columns
    if "reward" in block.columns:
        return True
    _counting.count(
        int(ends.sum()),
        f"Terminated episodes, for which the dataset gets {DONE}. LeRobot does not merge it with a recording without",
        "`drop=is_terminal` leaves it out.",
    )
    return bool(ends.any())


def with_recorded_time(block: Block, columns: dict[str, Array], times: Array | None, may_be_needed: bool) -> bool:
    """Adds the times that a LeRobot source has recorded, and returns whether LeRobot's own clock would lose them."""
    if RECORDED_TIME in columns:
        return True
    clock = block.positions / (block.legend.fps or 1)
    if times is None or times.shape != clock.shape or times.dtype.kind not in "iuf":
        columns |= {RECORDED_TIME: clock.astype(np.float32)} if may_be_needed else {}
        return False
    columns[RECORDED_TIME] = times
    # A piece of an episode starts at 0 like any other.
    starts = np.where(block.fact("first_step") > 0, times[block.bounds[:-1]], 0)
    slack = TOLERANCE + 2 * np.spacing(np.abs(times).astype(np.float32))
    differs = np.logical_or.reduceat(~(np.abs(times - block.by_row(starts) - clock) <= slack), block.bounds[:-1])
    _counting.count(
        int(differs.sum()),
        f"Episodes whose recorded times are not frame_index / fps, as LeRobot's must be, and stay as {RECORDED_TIME}",
        f"`drop={TIMESTAMP!r}` leaves them out.",
    )
    return bool(differs.any())


def settled(old: Schema | None, new: Schema) -> Schema:
    """The schema of a dataset. `old` is that of its earlier parts, which get a column that the new ones need."""
    needed, steps = new.legend.values(_NEEDED), new.steps
    known = {_features.key_of(path) for path, _ in _types.leaf_types(old.steps)} if old else set()
    for path, leaf in _types.leaf_types(new.steps):
        if (key := _features.key_of(path)) in (DONE, RECORDED_TIME) and key not in known:
            if key not in needed:
                steps = _with_field(steps, path, _types.NONE)
            elif old:
                old = old._replace(steps=_with_field(old.steps, path, leaf))
    new = Schema(steps, new.metadata, new.legend.with_value(_NEEDED, None))
    return old.union(new) if old else new


def _with_field(type_: Type, path: Path, leaf: Type) -> Type:
    if not path:
        return leaf
    fields = dict(type_.fields) if isinstance(type_, _types.Struct) else {}
    return _types.struct(fields | {path[0]: _with_field(fields.get(path[0], _types.NONE), path[1:], leaf)})
