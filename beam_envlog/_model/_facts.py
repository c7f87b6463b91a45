"""What is known of each episode besides its rows, and the facts that follow from the rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Tree

Facts = dict[str, Array]  # Each fact has a value for each episode.
ENDINGS = ("terminated", "truncated", "unfinished")
FINAL_STEPS = ("action", "filler")  # A final step's place here is its `has_filler`.
DEFAULT_SPLIT = "train"
WHOLE = -1  # This is the first step of an episode that is no piece.

DTYPES: dict[str, Any] = {
    "index": np.int64,
    "id": object,  # A piece has the id of the uncut episode.
    "id_parents": object,  # Its id starts with these folders, which tell it from that of another source.
    "first_step": np.int64,
    "key": object,  # This is a text, which is empty without a key, or a function and a place in the list that it gives.
    "is_named": bool,  # Without a name, its id is only a default.
    "origin": np.int64,  # This is the index of the source episode behind it, whatever a user's function does.
    "source": object,
    "split": object,
    "metadata": object,
    "num_steps": np.int64,
    "total_reward": np.float64,
    "ending": object,
    "has_filler": bool,
    "number": np.int64,  # This is its number in its own source.
}
_DEFAULTS = {
    "id_parents": "",
    "first_step": WHOLE,
    "key": "",
    "is_named": True,
    "source": "",
    "split": None,
    "metadata": None,
}
_COPY_SUFFIX = re.compile(r"~([2-9]|[1-9][0-9]{1,8})\Z")


def as_facts(count: int, given: Mapping[str, Any]) -> Facts:
    """A list or an array has a value for each episode. Anything else is the value of all."""

    def column(name: str, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            return value.astype(DTYPES[name], copy=False)
        if isinstance(value, list):
            return np.fromiter(value, DTYPES[name], count)
        return np.fromiter([value], DTYPES[name], 1).repeat(count)

    return {name: column(name, value) for name, value in given.items()}


def new_facts(count: int, **given: Any) -> Facts:
    """`total_reward`, `ending` and `has_filler` may be left for decoding to supply."""
    return as_facts(count, _DEFAULTS | {"origin": given["index"], "number": given["index"]} | given)


def mapped(texts: Array, change: Callable[[str], str]) -> Array:
    """For a fact that many episodes share. Each distinct text is changed once."""
    listed = texts.tolist()
    changed = {text: change(text) for text in set(listed)}
    return np.fromiter(map(changed.__getitem__, listed), object, len(listed))


def taken_keys(keys: Array) -> Array:
    """With texts in place of the keys that were still to be taken."""
    return np.fromiter((key if type(key) is str else key[0]()[key[1]] for key in keys.tolist()), object, len(keys))


def full_id(id: str, first_step: int) -> str:
    return id if first_step == WHOLE else f"{id}#{first_step}"


def whole_id(full: str, first_step: int) -> str:
    """The reverse of `full_id`."""
    return full if first_step == WHOLE else full.removesuffix(f"#{first_step}")


def stem_of(id: str) -> str:
    """An id up to and with its last slash."""
    return id[: id.rfind("/") + 1]


def split_copy(id: str) -> tuple[str, int]:
    """The id without the suffix that a writer adds to a taken one, and that suffix's number, or 1."""
    match = _COPY_SUFFIX.search(id) if "~" in id else None
    return (id[: match.start()], int(match[1])) if match else (id, 1)


def flag_at(columns: Tree, name: str, rows: Array) -> Array:
    column = columns.get(name)
    is_flag = isinstance(column, np.ndarray) and column.ndim == 1
    return column[rows].astype(bool) if is_flag else np.zeros(len(rows), bool)


def endings_of(terminated: Array, ended: Array) -> Array:
    return np.array(ENDINGS, object).take(np.select([terminated, ended], [0, 1], 2))


def flagged_endings(columns: Tree, last_rows: Array) -> Array:
    return endings_of(flag_at(columns, "is_terminal", last_rows), flag_at(columns, "is_last", last_rows))


def blank_rows(columns: Tree, rows: Array) -> Array:
    """Which of these rows hold no action and no reward."""
    blank = np.ones(len(rows), bool)
    for _, column in _tree.leaves((columns.get("action"), columns.get("reward"))):
        blank &= _columns.is_zero(column[rows])
    return blank


def row_rewards(reward: Tree) -> Array | None:
    """The sum of every number in each row's reward."""
    leaves = sorted(_tree.leaves(reward), key=lambda leaf: _tree.name_of(leaf[0]))
    with np.errstate(all="ignore"):
        return sum((_row_sums(column) for _, column in leaves[1:]), _row_sums(leaves[0][1])) if leaves else None


def sum_by_episode(rewards: Array | None, bounds: Sequence[int] | Array) -> Array:
    """Each sum depends on that episode's rows alone, down to the last bit."""
    edges = np.asarray(bounds)
    totals, has_rows = np.zeros(len(edges) - 1), edges[1:] > edges[:-1]
    if rewards is not None and has_rows.any():
        with np.errstate(all="ignore"):
            totals[has_rows] += np.add.reduceat(rewards, edges[:-1][has_rows])
    return totals


def total_rewards(rewards: Array | None, bounds: Array, has_filler: Array) -> Array:
    if rewards is not None and has_filler.any():
        rewards = np.delete(rewards, bounds[1:][has_filler] - 1)
    return sum_by_episode(rewards, bounds - np.concatenate([[0], np.cumsum(has_filler)]))


def _row_sums(column: Array) -> Array:
    if column.dtype != object:
        return np.asarray(column.sum(axis=tuple(range(1, column.ndim)), dtype=np.float64))
    numeric = (np.ndarray, np.generic)
    return np.array([_row_sums(np.ravel(value)).sum() if isinstance(value, numeric) else 0.0 for value in column])
