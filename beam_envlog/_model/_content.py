"""What decoding gives for an episode, alone or in a block, and the facts that follow from its rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Tree


class Content(NamedTuple):
    """What decoding adds to an episode."""

    columns: Tree  # images are still encoded here
    total_reward: float
    ending: str
    padded: bool  # the final row holds filler in the fields of `Provenance.filled`


class Decoded(NamedTuple):
    """Neighbouring episodes, decoded together. They share `columns` if each field has one type throughout."""

    columns: Tree
    separate: list[Tree] | None
    bounds: list[int]
    total_rewards: list[float]
    endings: list[str]
    padded: list[bool]

    def content(self, slot: int) -> Content:
        if self.separate is not None:
            columns = self.separate[slot]
        else:
            columns = _sliced(self.columns, slice(self.bounds[slot], self.bounds[slot + 1]), dict)
        return Content(columns, self.total_rewards[slot], self.endings[slot], self.padded[slot])


class Block:
    """Decodes some episodes when the first of them is looked into, so a filter on metadata decodes nothing."""

    __slots__ = ("_decode", "_decoded", "_visible", "origin")

    def __init__(self, decode: Callable[[], Decoded], run: object) -> None:
        self._decode: Callable[[], Decoded] | None = decode
        self._decoded: Decoded | None = None
        self._visible: Tree = None
        # Tells a writer which episodes were read in one sweep, and which share memory.
        self.origin = (run, object())

    def decoded(self) -> Decoded:
        if decode := self._decode:
            self._decoded = decode()
            self._decode = None  # it holds on to the reader's buffers
        assert self._decoded is not None
        return self._decoded

    def shared_steps(self, slot: int) -> Tree:
        """A short cut to `Episode.steps`, or None if the episodes do not share their columns."""
        decoded = self.decoded()
        if self._visible is None:
            self._visible = _tree.pruned(decoded.columns) or False
        rows = slice(decoded.bounds[slot], decoded.bounds[slot + 1])
        return _sliced(self._visible, rows, _tree.ReadOnlyDict) if self._visible else None


def _sliced(tree: Tree, rows: slice, mapping: type[dict[Any, Any]]) -> Tree:
    if type(tree) is dict:
        return mapping({k: v[rows] if type(v) is np.ndarray else _sliced(v, rows, mapping) for k, v in tree.items()})
    if type(tree) is tuple:
        return tuple([_sliced(child, rows, mapping) for child in tree])
    return None if tree is None else tree[rows]


def infer_content(columns: Tree) -> Content:
    """Works out the facts of an episode from rows in RLDS's alignment."""
    ending = "truncated" if _final_flag(columns, "is_last") else "unfinished"
    ending = "terminated" if _final_flag(columns, "is_terminal") else ending
    return Content(columns, sum_rewards(columns.get("reward")), ending, has_filler(columns))


def _final_flag(columns: Tree, name: str) -> bool:
    column = columns.get(name)
    return isinstance(column, np.ndarray) and column.ndim == 1 and bool(column[-1])


def has_filler(columns: Tree) -> bool:
    return bool(filler_rows(columns, np.array([-1]))[0])


def filler_rows(columns: Tree, rows: Array) -> Array:
    """Which of these rows are marked last and hold no action or reward. Other people's RLDS often holds both."""
    is_last = columns.get("is_last")
    if not isinstance(is_last, np.ndarray) or is_last.ndim != 1:
        return np.zeros(len(rows), bool)
    filler = is_last[rows].astype(bool)
    for _, column in _tree.leaves((columns.get("action"), columns.get("reward"))):
        filler &= _columns.is_zero(column[rows])
    return filler


def sum_rewards(reward: Tree) -> float:
    columns = [column for _, column in _tree.leaves(reward)]
    return sum_episode_rewards(reward, [0, len(columns[0])])[0] if columns else 0.0


def sum_episode_rewards(reward: Tree, bounds: Sequence[int] | Array) -> list[float]:
    """Each sum depends on that episode's rows alone, down to the last bit."""
    edges = np.asarray(bounds)
    totals, filled = np.zeros(len(edges) - 1), edges[1:] > edges[:-1]
    with np.errstate(all="ignore"):
        for _, column in sorted(_tree.leaves(reward), key=lambda leaf: _tree.name_of(leaf[0])):
            if filled.any():
                totals[filled] += np.add.reduceat(_row_sums(column), edges[:-1][filled])
    result: list[float] = totals.tolist()
    return result


def _row_sums(column: Array) -> Array:
    if column.dtype != object:
        return np.asarray(column.reshape(len(column), -1).sum(axis=1, dtype=np.float64))
    numeric = (np.ndarray, np.generic)
    return np.array([_row_sums(np.ravel(value)).sum() if isinstance(value, numeric) else 0.0 for value in column])
