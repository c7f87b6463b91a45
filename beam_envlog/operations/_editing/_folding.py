"""Folds each dropped row into the kept row before it, so that no reward and no motion is lost."""

import numpy as np

from beam_envlog._model import _columns, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._groups import Groups
from beam_envlog._model._legend import Legend
from beam_envlog._model._tree import Path
from beam_envlog._model._vectors import numbers
from beam_envlog._system._flags import NAMES, Flag
from beam_envlog.operations._common import require_rows
from beam_envlog.operations._editing import _motion

SUM_FIELDS = Flag("--sum-fields", NAMES, "Fields that add up over dropped rows, as the reward does.")


def summing(fields: tuple[str, ...]) -> str:
    """The end of a step's description."""
    return f", summing {','.join(fields)}" if fields else ""


def keep_rows(block: Block, kept: Array, sum_fields: tuple[str, ...] = (), is_cut: bool = False) -> list[Block]:
    """Filler always stays. An episode that keeps no action is left out.

    Where an episode `is_cut` at its ends, the motion there is cut off with them.
    """
    require_rows(block, "Fewer steps", "rlds")
    if not is_cut:
        _motion.refuse_lost_motion(block, kept, sum_fields)
        if not (kept | _rows.marks(block.filler_rows, block.num_rows)).all():
            held = dict.fromkeys([*block.legend.held_fields, *_motion.held(block, sum_fields)])
            block = block.replace(legend=block.legend.replace(held_fields=tuple(held)))
    deltas = {} if is_cut else _motion.deltas(block, sum_fields)
    is_filler = _rows.marks(block.filler_rows, block.num_rows)
    acts = np.logical_or.reduceat(kept & ~is_filler, block.bounds[:-1])
    kept = (kept | is_filler)[block.by_row(acts)]
    return [part if kept.all() else _folded(part, kept, sum_fields, deltas) for part in block.filter(acts)]


def _is_event(legend: Legend, path: Path, column: Array) -> bool:
    """An episode that was made by hand has no source to say so. There, a flag in the group `next` is one."""
    if _tree.name_of(path) in legend.event_fields:
        return column.dtype != object
    return path[:-1] == ("next",) and column.dtype == bool


def _folded(block: Block, kept: Array, sum_fields: tuple[str, ...], deltas: dict[Path, Groups]) -> Block:
    rows = np.flatnonzero(kept)
    result = _rows.gather(block, rows, np.diff(rows.searchsorted(block.bounds)))
    starts = rows.copy()
    starts[result.bounds[:-1]] = block.bounds[:-1]  # Rows dropped at the start go into the first that is kept.
    columns = block.columns
    summed = _tree.chosen_paths(columns, ("reward", *sum_fields))

    def fold(path: Path, own: Array) -> Array:
        if path in deltas:
            return _motion.folded(block, path, deltas[path], rows)
        if _is_event(block.legend, path, own):
            return np.asarray(np.maximum.reduceat(_tree.get(columns, path), starts, axis=0))
        if path not in summed and path[0] != "discount":
            return own
        values = numbers(path, _tree.get(columns, path), "for steps to be dropped")
        wide = np.float64 if values.dtype.kind == "f" else np.int64 if values.itemsize < 8 else values.dtype
        folded = (np.add if path in summed else np.multiply).reduceat(values, starts, axis=0, dtype=wide)
        return folded.astype(values.dtype) if values.dtype.kind == "f" or path not in summed else folded

    unread = None if block.unread_rewards is None else np.add.reduceat(block.unread_rewards, starts)
    with np.errstate(all="ignore"):
        result = result.with_rows(_tree.map_paths(fold, result.columns), None, unread)
    return _rows.with_flags(result, *_rows.edges_of(block))


def repeat_rows(block: Block, copies: Array, sum_fields: tuple[str, ...]) -> Block:
    """The reverse of folding. What a row's action led to stands on its last copy, so no total changes."""
    rows = np.repeat(np.arange(block.num_rows), copies)
    result = _rows.gather(block, rows, np.add.reduceat(copies, block.bounds[:-1]))
    early = np.flatnonzero(rows[:-1] == rows[1:])
    summed = _tree.chosen_paths(result.columns, ("reward", *sum_fields))

    deltas = _motion.deltas(block, sum_fields)

    def spread(path: Path, column: Array) -> Array:
        if path in deltas:
            return _motion.at_rest(path, column, deltas[path], early)
        if path in summed or _is_event(block.legend, path, column):
            return _columns.blanked(column, early)
        if path[0] != "discount":
            return column
        discounts = numbers(path, column, "for steps to be repeated").copy()
        discounts[early] = 1
        return discounts

    unread = None if result.unread_rewards is None else _columns.blanked(result.unread_rewards, early)
    result = result.with_rows(_tree.map_paths(spread, result.columns), None, unread)
    return _rows.with_flags(result, *_rows.edges_of(block))
