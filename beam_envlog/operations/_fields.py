"""Operations on which fields there are, and on their names and types."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._formats._segment import ReadOptions, field_names
from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._tree import Path, Tree
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, change_fields, columns_of, map_numbers, numbers, rebuilt


def select_fields(episode: Episode, fields: Names) -> Episode:
    """Keeps these fields, and the flags `is_first`, `is_last`, `is_terminal` and `step_type`."""
    keeps = ReadOptions(field_names(fields)).keeps
    return rebuilt(episode, _tree.map_paths(lambda path, column: column if keeps(path) else None, columns_of(episode)))


def drop_fields(episode: Episode, fields: Names) -> Episode:
    """Removes these fields."""
    return change_fields(episode, fields, lambda path, column: None)


def rename_fields(episode: Episode, names: Mapping[str, str]) -> Episode:
    """Moves each field or group from its old name to its new one. A slash in the new name nests it."""
    columns, filled = columns_of(episode), episode._provenance.filled
    found = {old: path for old in names if (path := _tree.find(columns, old))}
    result: Tree = columns
    for path in found.values():
        result = _tree.replaced(result, path, None) if _tree.get(result, path) is not None else result
    for old, path in found.items():
        result, target = _tree.pruned(result) or {}, tuple(names[old].split("/"))
        holders = (_tree.get(result, target[:depth]) for depth in range(len(target)))
        if _tree.find(result, names[old]) or not all(isinstance(holder, dict | None) for holder in holders):
            raise UsageError(f"{old} cannot be renamed to {names[old]}, where another field is. Drop that one first.")
        result = _tree.replaced(result, target, _tree.get(columns, path))
    moved = [names[old] for old in found if _tree.is_within(old, filled)]
    return rebuilt(episode, result, filled=[name for name in filled if name not in (*found, *names.values())] + moved)


def checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        result: np.dtype[Any] = np.dtype(dtype)
        if result.kind in "biuf" and result.itemsize <= 8:
            return result
    except (TypeError, ValueError, SyntaxError):
        pass
    raise UsageError(f"{dtype!r} is not a number type. Use one such as float32, int64, uint8 or bool.")


def cast_fields(episode: Episode, dtypes: Mapping[str, Any]) -> Episode:
    """Casts the numbers in each field or group. Floats may round; any other change of value is an error."""

    def change(path: Path, column: Array) -> Array:
        name = _tree.name_of(path)
        nearest = max((group for group in dtypes if _tree.is_within(name, [group])), key=len)
        return map_numbers(functools.partial(_cast, name, checked_dtype(dtypes[nearest])), _columns.decoded(column))

    return change_fields(episode, dtypes, change)


def _cast(name: str, dtype: np.dtype[Any], values: Array) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if values.itemsize < dtype.itemsize and np.can_cast(values.dtype, dtype):
            return result
        if dtype.kind == "f":
            changed = np.isinf(result) & np.isfinite(values)
        else:
            changed = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
    if changed.any():
        raise UsageError(f"{name} holds {values[changed][0]}, which {dtype} cannot hold. Cast to a wider type.")
    return result


def flatten_field(episode: Episode, field: str = "observation") -> Episode:
    """Joins all numbers of a group into one vector, in the order of the output's columns."""
    columns = columns_of(episode)
    if not (path := _tree.find(columns, field)):
        return episode
    return rebuilt(episode, _tree.replaced(columns, path, flattened(_tree.get(columns, path), path)))


def flattened(tree: Tree, path: Path) -> Array:
    leaves = sorted(_tree.leaves(tree, path), key=lambda leaf: tuple(map(_tree.key_order, leaf[0])))
    parts = [numbers(place, column, "to be flattened").reshape(len(column), -1) for place, column in leaves]
    result = np.concatenate(parts, axis=1)
    for (place, _), part in zip(leaves, parts):
        if result.dtype.kind == "f" and part.dtype.kind in "iu" and _columns.float_bits(part) > 64:
            raise UsageError(f"{_tree.name_of(place)} holds integers that a float would round. Read without it.")
    return result
