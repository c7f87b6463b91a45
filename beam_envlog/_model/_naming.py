"""Keeps names of dimensions, labels and rates true: as users give them, through changes, and between sources."""

import math
import numbers
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _rotations, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, METADATA, RATE_IS_STATED, Legend
from beam_envlog._model._tree import Path, Tree
from beam_envlog.errors import UsageError, _suggestion


def checked_fps(fps: Any) -> float:
    if not isinstance(fps, numbers.Real) or not 0 < float(fps) < math.inf:
        raise UsageError(f"A rate is a positive number of steps a second, not {fps!r}.")
    return float(fps)


def width_of(column: Tree) -> int | None:
    """How many names a field takes: one for each number in a step. None if it is not numbers of one shape."""
    return math.prod(column.shape[1:]) if isinstance(column, np.ndarray) and column.dtype != object else None


def require_fields(columns: Tree, fields: Iterable[str], what: str) -> None:
    for field in (field for field in fields if _tree.find(columns, field) is None):
        raise UsageError(f"There is no field {field} to give {what}. {_suggestion(field, _tree.all_names(columns))}")


def checked_names(columns: Tree, names: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, ...]]:
    require_fields(columns, names, "names")
    for field, own in names.items():
        path = _tree.find(columns, field) or ()
        if isinstance(own, str) or not all(isinstance(name, str) for name in own) or len(set(own)) < len(own):
            raise UsageError(f"The names of {field} are a list of different texts, not {own!r}.")
        if len(own) and (width := width_of(_tree.get(columns, path))) != len(own):
            has = "is not a vector of numbers" if width is None else f"has {width} dimensions"
            raise UsageError(f"{field} {has}, and {len(own)} names are given. Give one for each dimension.")
    return {field: tuple(map(str, own)) for field, own in names.items()}


def still_true(legend: Legend, before: Tree, after: Tree, stated: Collection[str] = ()) -> Legend:
    """The legend for an episode whose columns were `before`. Names, groups and a rate that may be false become unknown.

    `stated` has "fps" and "names" if the user has given those, and so answers for them.
    """

    def pair(path: _tree.Path) -> tuple[Any, Any]:
        return _tree.get(before, path), _tree.get(after, path)

    def has_its_values(field: str, is_stated: bool = False) -> bool:
        old, new = pair(_tree.find(before, field) or (field,))
        if old is None or new is None:
            return new is None
        if not isinstance(new, np.ndarray) or old.shape[1:] != new.shape[1:]:
            return False
        return is_stated or _has_same_dimensions(old, new)

    unnamed = [field for field in legend.dimension_names if not has_its_values(field, "names" in stated)]
    ungrouped = [field for field in legend.groups if not has_its_values(field)]
    legend = legend.with_dimension_names(dict.fromkeys(unnamed)).with_groups(dict.fromkeys(ungrouped))
    lengths = {len(column) for _, column in _tree.leaves((before, after))}
    if legend.values("fps") and len(lengths) > 1 and "fps" not in stated:
        pairs = [pair(path) for path, _ in _tree.leaves(after) if path[0] not in FLAGS]
        return legend if _is_one_run(pairs) else legend.with_value("fps", None).with_value(RATE_IS_STATED, None)
    return legend


def _has_same_dimensions(old: Array, new: Array) -> bool:
    if len(old) != len(new):
        return _rows_among(old, new) is not None
    is_rounded = old.dtype.kind == new.dtype.kind == "f" and old.dtype != new.dtype
    return _columns.equal(old.astype(new.dtype) if is_rounded else old, new)


def _rows_among(old: Any, new: Any) -> tuple[Array, Array] | None:
    """A number for each old and each new row, which equal rows share. It is None unless the new are among the old.

    A last row of zeros is left out, as it may be filler.
    """
    if (
        not isinstance(old, np.ndarray)
        or old.dtype.hasobject
        or (old.dtype, old.shape[1:]) != (new.dtype, new.shape[1:])
    ):
        return None
    known: dict[int, int] = {}
    olds = np.array([known.setdefault(hash(row.tobytes()), len(known)) for row in old])
    news = np.array([known.get(hash(row.tobytes()), -1) for row in (new if new[-1].any() else new[:-1])], np.int64)
    return None if (news < 0).any() else (olds, news)


def _is_one_run(pairs: Sequence[tuple[Any, Any]]) -> bool:
    """Whether the fields that kept their values show that the new rows are neighbours among the old ones."""
    kept = [rows for old, new in pairs if (rows := _rows_among(old, new)) and len(rows[1])]
    if not any(len(news) == 1 or np.ptp(news) for _, news in kept):
        return False
    # Each row becomes one character, as finding a text in another takes linear time.
    return all("".join(map(_character, news)) in "".join(map(_character, olds)) for olds, news in kept)


def _character(number: int) -> str:
    return chr(number % sys.maxunicode)


def aligned(block: Block, target: Legend) -> Block:
    """The block must share its columns, and `target` must know all of its labels."""
    numbers, moved = block.legend.renumberings(target), block.legend.realigned(target)
    labels = {name: note._replace(labels=target.note(name).labels) for name, note in block.legend.notes if note.labels}
    if not (labels or moved):
        return block
    legend = block.legend.with_notes(labels)
    legend = legend.with_notes({name: legend.note(name).aligned_to(target.note(name)) for name in moved})
    if not (numbers or moved):
        return block.replace(legend=legend)

    def change(path: Path, value: Any) -> Any:
        name = _tree.name_of(path)
        value = renumbered(np.array(numbers[name]), value) if name in numbers else value
        if name not in moved:
            return value
        note, wanted = block.legend.note(name), target.note(name)
        value = _reordered(name, order, value) if (order := note.order_in(wanted)) else value
        if forms := note.forms_in(wanted):
            return _rotations.with_forms(
                name, value, note.reordered_to(wanted).groups or (), forms, block.bounds, False
            )
        return value

    columns = _rows.blank_filler(block, _tree.map_paths(change, block.columns))
    metadata = [_tree.map_paths(change, value, (METADATA,)) for value in block.values("metadata")]
    return block.with_columns(columns, legend, metadata=metadata)


def _reordered(name: str, order: list[int], value: Any) -> Any:
    if value is None:
        return None
    if value.dtype == object and value.ndim == 1:
        return _columns.object_array([_reordered(name, order, row) for row in value])
    if value.shape[-1] != len(order):
        raise UsageError(
            f"{name} has {value.shape[-1]} dimensions and {len(order)} names, so it cannot be brought into the order "
            "of the other sources. Give the right names with `SetNames`."
        )
    return value[..., order]


def renumbered(table: Any, value: Any) -> Any:
    if value is None:
        return None
    array = np.asarray(value)
    if array.dtype == object:
        return _columns.object_array([renumbered(table, item) for item in array])
    known = (array >= 0) & (array < len(table))  # TFDS has -1 for no label
    result = np.where(known, table[np.where(known, array, 0).astype(int)], array)
    return result.item() if isinstance(value, int) else result[()]
