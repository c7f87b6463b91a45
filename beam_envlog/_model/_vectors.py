"""Joins several fields into one vector, with the names and groups of its dimensions."""

import math
from collections.abc import Sequence

import numpy as np

from beam_envlog._model import _columns, _groups, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._tree import Path, Tree
from beam_envlog.errors import UsageError

Leaves = Sequence[tuple[Path, Array]]
_MOST_NAMED_DIMENSIONS = 1024


def numbers(path: Path, column: Array, purpose: str) -> Array:
    column = _columns.decoded(column)
    if column.dtype == object:
        raise UsageError(
            f"{_tree.name_of(path)} must be numbers of one shape in every step {purpose}. Leave it out, or fill it in."
        )
    return column


def in_order(tree: Tree, path: Path = ()) -> Leaves:
    """As the columns of an output are."""
    return sorted(_tree.leaves(tree, path), key=lambda leaf: tuple(map(_tree.key_order, leaf[0])))


def called(columns: Tree, names: Sequence[str]) -> Leaves:
    """These fields, such as those of one role."""
    return [(path, _tree.get(columns, path)) for path, name in _tree.column_names(columns).items() if name in names]


def joined(leaves: Leaves) -> Array:
    parts = [numbers(place, column, "to be flattened").reshape(len(column), -1) for place, column in leaves]
    vectors = np.concatenate(parts, axis=1)
    for (place, _), part in zip(leaves, parts):
        if vectors.dtype.kind == "f" and part.dtype.kind in "iu" and _columns.float_bits(part) > 64:
            raise UsageError(f"{_tree.name_of(place)} holds integers that a float would round. Read without it.")
    return vectors


def joined_note(leaves: Leaves, legend: Legend, within: Path = ()) -> Note:
    """Each dimension is named for its field, without the group that it lies `within`."""
    widths = {place: math.prod(column[0].shape) for place, column in leaves}
    if sum(widths.values()) > _MOST_NAMED_DIMENSIONS:
        return Note()
    names: list[str] = []
    members: list[_groups.Member] = []
    for place, width in widths.items():
        name = _tree.name_of(place[len(within) :] if place[: len(within)] == within else place)
        note = legend.note(_tree.name_of(place))
        own = note.dimensions if note.dimensions and len(note.dimensions) == width else range(width)
        names += [name] if width == 1 else [f"{name}/{part}" for part in own]
        members += _groups.members(note.groups, width) or [None] * width
    return Note(dimensions=tuple(names), groups=_groups.of_members(members))
