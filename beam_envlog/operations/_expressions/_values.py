"""What an expression computes with: constants, a value for each episode, or a value for each row."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._groups import Members
from beam_envlog._model._legend import is_reordering
from beam_envlog._model._tree import Path
from beam_envlog.operations._common import along_rows

_MOST_ELEMENTS = 1 << 24  # Broadcasting may make at most this many elements of smaller arrays.


class Each:
    """A value for each episode. `path` says where in the metadata it is from."""

    def __init__(self, values: list[Any], path: Path = (), labels: tuple[str, ...] = ()) -> None:
        self.values, self.path, self.labels = values, path, labels


class Rows:
    """A value for each row. `valid` is False on filler and nulls, which no reduction sees.

    `names` are those of the dimensions of a vector, or the one name of a number that was picked from one.
    """

    is_picked = False  # The expression has said in which order it wants the dimensions.
    members: Members = ()  # If any dimension is in a group, this has that of each.

    def __init__(
        self,
        column: Array,
        bounds: Array,
        valid: Array | None = None,
        goes_with_action: bool = False,
        labels: tuple[str, ...] = (),
        names: tuple[str, ...] = (),
    ) -> None:
        self.names = names
        self.column, self.bounds, self.valid, self.goes_with_action, self.labels = (
            column,
            bounds,
            valid,
            goes_with_action,
            labels,
        )

    @functools.cached_property
    def values(self) -> Array:
        """With pixels for images, and NaN or False for missing numbers."""
        column = _columns.decoded(self.column)
        if column.dtype != object or self.valid is None or not self.valid.any():
            return column
        present = _columns.from_values(list(column[self.valid]))
        if present.dtype == object:
            return column
        is_float = present.dtype.kind == "f"
        filled = np.full((len(column), *present.shape[1:]), np.nan if is_float else 0, present.dtype)
        filled[self.valid] = present
        return filled

    def like(self, values: Array, names: tuple[str, ...] = ()) -> "Rows":
        return Rows(values, self.bounds, self.valid, self.goes_with_action, names=names)

    def present(self) -> tuple[Array, Array]:
        """The valid values, and the episodes' bounds among them."""
        if self.valid is None:
            return self.values, self.bounds
        return self.values[self.valid], np.concatenate([[0], np.cumsum(self.valid)])[self.bounds]


class Group:
    """A dict or tuple of step fields."""

    def __init__(self, tree: Any, path: Path) -> None:
        self.tree, self.path = tree, path

    def keys(self) -> list[Any]:
        return [key for key, child in _tree.children(self.tree) if _tree.pruned(child) is not None]


def _split(values: Array, bounds: Array) -> list[Array]:
    return [values[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]


def by_episode(value: Any) -> Iterable[Any]:
    if isinstance(value, Rows):
        return _split(*value.present())
    return value.values if isinstance(value, Each) else itertools.repeat(value)


def for_each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function of one episode's values for every episode."""
    if not any(isinstance(argument, Rows | Each) for argument in arguments):
        return function(*arguments)
    return Each(list(map(function, *map(by_episode, arguments))))


def row_by_row(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function of arrays that keeps rows apart: once for the block where it can."""
    rows = [argument for argument in arguments if isinstance(argument, Rows)]
    if not rows:
        return for_each(functools.partial(_bounded, function), *arguments)
    widest = max((argument.values for argument in rows), key=lambda values: values.ndim)
    others = (argument.values if isinstance(argument, Each) else [argument] for argument in arguments)
    if any(_spans_rows(value, widest) for values in others for value in values):
        return for_each(functools.partial(_bounded, function), *arguments)

    bounds = rows[0].bounds
    aligned = [along_rows(item.values, widest) if isinstance(item, Rows) else item for item in arguments]
    floats = [item.values.dtype for item in rows if item.values.dtype.kind == "f"]
    aligned = [as_written(item, np.result_type(*floats)) for item in aligned] if floats else aligned
    if any(isinstance(argument, Each) for argument in arguments):
        own = (_split(a, bounds) if isinstance(b, Rows) else by_episode(a) for a, b in zip(aligned, arguments))
        parts = list(map(functools.partial(_bounded, function), *own))
    else:
        parts = [_bounded(function, *aligned)]
    if any(part is None for part in parts):
        return None if len(parts) == 1 else Each(parts)
    lengths = np.diff(bounds).tolist() if len(parts) > 1 else [len(widest)]
    result = np.concatenate([part if np.ndim(part) else np.full(size, part) for part, size in zip(parts, lengths)])
    masks = [argument.valid for argument in rows if argument.valid is not None]
    valid, goes_with_action = np.logical_and.reduce(masks) if masks else None, any(own.goes_with_action for own in rows)
    computed = Rows(result, bounds, valid, goes_with_action, names=_following_names(rows, result))
    computed.is_picked = any(own.is_picked for own in rows)
    return computed


def is_written_list(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and all(type(item) in (bool, int, float) for item in value)


def as_written(value: Any, dtype: np.dtype[Any]) -> Any:
    """A list of numbers in an expression takes the type of the floats that it meets, as a single number does."""
    return np.array(value, dtype) if is_written_list(value) else value


def _following_names(operands: list[Rows], result: Array) -> tuple[str, ...]:
    """Those of the first operand that has the result's shape. A condition's count only if no value has any."""
    named = [own for own in operands if own.names and own.values.shape[1:] == result.shape[1:]]
    named.sort(key=lambda own: own.values.dtype == bool)
    for other in named[1:]:
        is_meant = other.is_picked or named[0].is_picked
        if other.names != named[0].names and is_reordering(other.names, named[0].names) and not is_meant:
            raise ValueError(
                f"it pairs [{', '.join(named[0].names)}] with [{', '.join(other.names)}]. To go by name, follow the "
                f"second with [:, {list(named[0].names)}]. To go by position, follow it with [:, :]"
            )
    return named[0].names if named else ()


def _spans_rows(value: Any, widest: Array) -> bool:
    """As a slice of an episode's rows does, which cannot be set against each single row."""
    return isinstance(value, np.ndarray) and value.ndim >= widest.ndim


def _bounded(function: Callable[..., Any], *values: Any) -> Any:
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if len(arrays) > 1 and np.broadcast(*arrays).size > max(_MOST_ELEMENTS, sum(array.size for array in arrays)):
        raise ValueError(f"broadcasting would pass the limit of {_MOST_ELEMENTS:,} elements")
    return function(*values)
