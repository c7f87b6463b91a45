"""Checks the rates and the names of dimensions that users give."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._model import _tree
from beam_envlog._model._legend import Legend
from beam_envlog._model._tree import Tree
from beam_envlog.errors import UsageError, _suggestion


def checked_fps(fps: Any) -> float:
    if not isinstance(fps, numbers.Real) or not 0 < float(fps) < math.inf:
        raise UsageError(f"A rate is a positive number of steps a second, not {fps!r}.")
    return float(fps)


def width_of(column: Tree) -> int | None:
    """How many names a field takes: one for each number in a step. None if it is not numbers of one shape."""
    return math.prod(column.shape[1:]) if isinstance(column, np.ndarray) and column.dtype != object else None


def checked_names(columns: Tree, names: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, ...]]:
    for field, own in names.items():
        if (path := _tree.find(columns, field)) is None:
            raise UsageError(f"There is no field {field} to give names. {_suggestion(field, _tree.all_names(columns))}")
        if isinstance(own, str) or not all(isinstance(name, str) for name in own) or len(set(own)) < len(own):
            raise UsageError(f"The names of {field} are a list of different texts, not {own!r}.")
        if len(own) and (width := width_of(_tree.get(columns, path))) != len(own):
            has = "is not a vector of numbers" if width is None else f"has {width} dimensions"
            raise UsageError(f"{field} {has}, and {len(own)} names are given. Give one for each dimension.")
    return {field: tuple(map(str, own)) for field, own in names.items()}


def without_misfits(legend: Legend, before: Tree, after: Tree) -> Legend:
    """Leaves out the names of each field that has changed its shape."""

    def shape(tree: Tree, field: str) -> Any:
        column = _tree.get(tree, _tree.find(tree, field) or (field,))
        return column.shape[1:] if isinstance(column, np.ndarray) else None

    changed = [field for field in legend.dimension_names if shape(before, field) != shape(after, field)]
    return legend.with_dimension_names(dict.fromkeys(changed, ())) if changed else legend
