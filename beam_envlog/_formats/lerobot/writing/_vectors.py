"""Joins the fields of a role into the one vector that LeRobot's policies take."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from beam_envlog._formats.lerobot import _features, _modality
from beam_envlog._formats.lerobot._features import VECTORS, Feature
from beam_envlog._model import _columns, _tree, _vectors
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._roles import OBSERVATION, STATE
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError

_SHOWN_FIELDS = 4


def joined(leaves: _vectors.Leaves, legend: Legend) -> tuple[Array, Note]:
    """One field keeps the names of its dimensions, so that they still match those of other datasets."""
    note = _vectors.joined_note(leaves, legend, (OBSERVATION,))
    widths = [(_tree.name_of(path), math.prod(column.shape[1:])) for path, column in leaves]
    if len(leaves) == 1:
        own = legend.note(widths[0][0])
        note = Note(dimensions=own.dimensions, groups=own.groups)
    vectors = _vectors.joined([(path, _as_floats(path, column)) for path, column in leaves])
    return vectors, _features.with_details(note, joined=widths)


def _as_floats(path: Path, column: Array) -> Array:
    if column.dtype.kind == "f":
        return column.astype(np.promote_types(column.dtype, np.float32), copy=False)
    if (bits := _columns.float_bits(column)) > 64:
        raise UsageError(
            f"{_tree.name_of(path)} holds integers that a float would round. Give it the role none with `SetRoles`."
        )
    return column.astype(f"float{bits}")


def remarks(features: Sequence[Feature], legend: Legend) -> Iterator[tuple[str, str]]:
    """For each vector that was joined, its key and what lies where."""
    for feature in (own for own in features if own.key in VECTORS.values()):
        fields = _modality.joined_fields(legend.note(_tree.name_of(feature.path)), feature.shape[0])
        listed = ", ".join(f"{name} ({places.start}:{places.stop})" for name, places in fields.items())
        if len(fields) > 1:
            yield feature.key, f"{feature.key} joins {listed}, in this order. Each is also a feature of its own."
        elif fields:
            yield feature.key, f"{feature.key} is made of {next(iter(fields))}, which is also a feature of its own."


def about_training(features: Sequence[Feature]) -> Iterator[str]:
    """The fields are named as in the dataset that was written, so each flag is for converting that once more."""
    keys = {feature.key for feature in features}
    is_observed = any(own.key.startswith(OBSERVATION) or own.leaf.kind == "image" for own in features)
    for role, key in VECTORS.items():
        if key not in keys and (role != STATE or is_observed):
            yield (
                f"LeRobot's policies need one vector called {key}, and this dataset has none. "
                f"To train there, say which fields are the {role} with {_advice(role, features)}."
            )


def _advice(role: str, features: Sequence[Feature]) -> str:
    starts = (OBSERVATION, role) if role == STATE else role
    vectors = [f for f in features if f.key.startswith(starts) and f.leaf.kind == "number" and len(f.shape) < 2]
    listed = ",".join(f"{_tree.name_of(feature.path)}={role}" for feature in vectors)
    return f"`role={listed!r}`" if 0 < len(vectors) <= _SHOWN_FIELDS else "`SetRoles`"
