"""What the operations share."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from beam_envlog._formats._segment import field_names
from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._tree import Path, Tree
from beam_envlog.errors import UsageError

Names = str | Iterable[str]


def columns_of(episode: Episode) -> dict[Any, Any]:
    return dict(_tree.pruned(episode._loaded().columns) or {})


def rebuilt(episode: Episode, columns: Tree, rows: str | None = None, filled: Iterable[str] | None = None) -> Episode:
    """The episode with other columns, and its total reward and ending as they were. `rows` says if rows are new."""
    columns = _tree.pruned(_columns.as_columns(columns))
    if columns is None:
        raise UsageError("No field is left. Keep at least one.")
    content = episode._loaded()
    content = content._replace(columns=columns, padded=content.padded and rows is None)
    result = episode._derive(content, len(next(_tree.leaves(columns))[1]), rows)
    if filled is not None:
        result._provenance = result._provenance._replace(filled=tuple(filled))
    return result


def change_fields(episode: Episode, names: Names, change: Callable[[Path, Array], Any]) -> Episode:
    chosen = field_names(names)

    def apply(path: Path, column: Array) -> Any:
        return change(path, column) if _tree.is_within(_tree.name_of(path), chosen) else column

    return rebuilt(episode, _tree.map_paths(apply, columns_of(episode)))


def ends_in_filler(episode: Episode, path: Path) -> bool:
    return episode._loaded().padded and _tree.is_within(_tree.name_of(path), episode._provenance.filled)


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


def numbers(path: Path, column: Array, purpose: str) -> Array:
    column = _columns.decoded(column)
    if column.dtype == object:
        raise UsageError(
            f"{_tree.name_of(path)} must be numbers of one shape in every step {purpose}. Leave it out, or fill it in."
        )
    return column


def require_rows(episode: Episode, purpose: str, *kinds: str) -> None:
    if (rows := episode._provenance.rows) not in kinds:
        remedy = "Leave the logged alignment out" if rows == "logged" else "Apply it earlier"
        raise UsageError(f"{purpose} cannot be made from {rows} rows. {remedy}.")


def at_least_one(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < 1:
            raise UsageError(f"{name} must be 1 or more, not {value}.")


def within_unit(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise UsageError(f"{name} must be between 0 and 1, not {value}.")
