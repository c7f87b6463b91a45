"""Lays out episodes that are stored as T actions, with or without the observations that they led to, as RLDS rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _facts, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._tree import Tree

FOLLOWING = "next_observation"


def with_closing_row(columns: Mapping[str, Tree], bounds: Array) -> dict[str, Tree]:
    """Each episode's last `next_observation` becomes its closing row. The field stays only if it says more."""
    seen, following = columns["observation"], columns[FOLLOWING]
    ends = bounds[1:]
    rest = {name: tree for name, tree in columns.items() if name != "observation"}
    if repeats(columns, bounds).all():
        del rest[FOLLOWING]

    def close(path: _tree.Path, column: Array) -> Array:
        closing = _tree.get(following, path)[ends - 1]
        return np.insert(column.astype(np.result_type(column, closing), copy=False), ends, closing, axis=0)

    def fill(column: Array) -> Array:
        return np.insert(column, ends, _columns.extended(column[-1:])[1:], axis=0)

    return {"observation": _tree.map_paths(close, seen), **_tree.map_leaves(fill, rest)}


def repeats(columns: Mapping[str, Tree], bounds: Array) -> Array:
    """For each episode, whether `next_observation` is just the observation of the next row."""
    same = np.ones(bounds[-1], bool)
    for path, column in _tree.leaves(columns["observation"]):
        before, after = _tree.get(columns[FOLLOWING], path)[:-1], column[1:]
        if _columns.is_encoded(column):
            before, after = (_columns.object_array([own.stored_digest() for own in side]) for side in (before, after))
        equal = (before == after) | ((before != before) & (after != after))
        same[:-1] &= equal.all(axis=tuple(range(1, equal.ndim)))
    same[bounds[1:] - 1] = True
    return np.asarray(np.logical_and.reduceat(same, bounds[:-1]))


def discounts(terminations: Array) -> Array:
    return np.asarray(terminations == 0, np.float32)


def flagged(columns: Mapping[str, Any], lengths: Array, endings: Array, has_filler: bool, legend: Legend) -> Block:
    """A block with the flags, and with the facts that follow from the rows."""
    bounds, fillers = np.concatenate([[0], np.cumsum(lengths)]), np.full(len(lengths), has_filler)
    tree = _columns.as_columns({**columns, **_rows.new_flags(bounds, endings == "terminated")})
    totals = _facts.total_rewards(_facts.row_rewards(tree.get("reward")), bounds, fillers)
    return Block({"num_steps": lengths, "total_reward": totals, "ending": endings, "has_filler": fillers}, tree, legend)


def flags_of_rows(start: int, stop: int, length: int, is_terminated: bool) -> dict[str, Array]:
    """RLDS's flags for some rows of an episode of `length` rows."""
    rows = np.arange(start, stop)
    return {"is_first": rows == 0, "is_last": rows == length - 1, "is_terminal": (rows == length - 1) & is_terminated}
