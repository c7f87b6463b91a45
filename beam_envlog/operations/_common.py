"""What the operations share."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, block_of
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._tree import Path, Tree
from beam_envlog._system import _limits, _machine
from beam_envlog.errors import UsageError
from beam_envlog.operations._scores import _values
from beam_envlog.operations._scores._registry import SCORES

Names = str | Iterable[str]


def optional_names(fields: Names | None) -> tuple[str, ...] | None:
    return None if fields is None else _tree.as_names(fields)


def rebuilt(block: Block, columns: Tree, legend: Legend | None = None) -> Block:
    """The block with other fields, and its totals and endings as they were."""
    if _tree.pruned(columns) is None:
        raise UsageError("No field is left. Keep at least one.")
    return block.with_columns(_tree.pruned(columns), legend)


def changed_columns(block: Block, names: Names, change: Callable[[Path, Array], Any]) -> Tree:
    chosen = _tree.chosen_paths(block.columns, _tree.as_names(names))
    return _tree.map_paths(lambda path, column: change(path, column) if path in chosen else column, block.columns)


def metadata_names(block: Block, names: Iterable[str]) -> list[str]:
    """Those of the names that mean metadata. A step field of the same name comes first."""
    return [name for name in names if _tree.is_within(name, [METADATA]) and not _tree.find(block.columns, name)]


def with_metadata(block: Block, change: Callable[[Tree], Tree]) -> Block:
    """`change` takes and gives `{"metadata": ...}`, so that names can be looked up in it."""
    changed = (_tree.pruned(change({METADATA: value})) for value in block.values("metadata"))
    return block.replace(metadata=[tree and tree[METADATA] for tree in changed])


def map_numbers(function: Callable[[Array], Array], column: Array) -> Array:
    """Applies a function of rows to a column that may be null or ragged. What is not a number stays as it is."""
    if column.dtype != object:
        return function(column)

    def apply(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return value
        array = np.asarray(value)
        return map_numbers(function, array) if array.dtype == object else function(array[np.newaxis])[0]

    return column if _columns.text_kind(column) else _columns.object_array([apply(value) for value in column])


def along_rows(values: Array, like: Array) -> Array:
    """A value for each row, shaped to broadcast against `like`."""
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def require_rows(block: Block, purpose: str, *kinds: str) -> None:
    if (rows := block.legend.rows) not in kinds:
        remedy = "Leave the logged alignment out" if rows == "logged" else "Apply it earlier"
        raise UsageError(f"{purpose} cannot be made from {rows} rows. {remedy}.")


def require_room(size: float, purpose: str) -> None:
    if size > _limits.MAX_TENSOR_BYTES and size > _machine.usable_memory() // _limits.COPIES_IN_FLIGHT:
        raise UsageError(
            f"{purpose} would make an episode of {size / 2**30:,.1f} GiB, which is too much for this machine's "
            "memory. Ask for less, or cut episodes with `max_episode_steps=`."
        )


def at_least_one(most: int | None = None, /, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < 1:
            raise UsageError(f"{name} must be 1 or more, not {value}.")
        if value is not None and most is not None and value > most:
            raise UsageError(f"A {name} of {value:,} is past the limit of {most:,}.")


def within_unit(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise UsageError(f"{name} must be between 0 and 1, not {value}.")


def bare_block() -> Block:
    """Shows what is wrong with an expression on any data."""
    return _values.on_trial(block_of(Episode({"is_first": np.array([True, False])})), SCORES)
