"""The roles and groups of a LeRobot dataset's fields, where no manifest says them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._formats.lerobot import _features, _modality
from beam_envlog._formats.lerobot._features import CAMERAS, IMAGES, VECTORS
from beam_envlog._formats.lerobot.reading import _meta
from beam_envlog._formats.lerobot.reading._fields import StoredField
from beam_envlog._model import _roles, _tree
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._roles import DEPTH, NONE, OBSERVATION
from beam_envlog._video._frames import VIDEO

_PICTURES = (VIDEO, "image")
_NUMBERS = ("bool", *(np.dtype(code).name for code in "bBhHiIqQefd"))
_MOST_TRIED_SIDE = 64


def described(
    legend: Legend,
    declared: Mapping[str, Mapping[str, Any]],
    fields: Mapping[str, StoredField],
    of_groot: Mapping[str, Any],
) -> Legend:
    names = {key: _tree.name_of(field.path) for key, field in fields.items()}
    shapes = {key: _shape(declared[key]) for key in fields}
    unsaid = (key for key in fields if not legend.note(names[key]).role)
    legend = _roles.stated(legend, {names[key]: _role(key, fields[key], shapes[key], legend) for key in unsaid})
    legend = legend.with_notes({names[key]: _with_key(key, names[key], legend) for key in fields})
    pictures = [key for key, field in fields.items() if field.dtype in _PICTURES]
    elsewhere = [(CAMERAS, key) for key in pictures if not key.startswith(f"{IMAGES}.")]
    legend = legend.replace(dataset=tuple(dict.fromkeys([*legend.dataset, *elsewhere])))
    vectors = {key: (names[key], shape[0]) for key, shape in shapes.items() if len(shape) == 1 and key not in pictures}
    return _modality.with_file(legend, of_groot, vectors)


def _with_key(key: str, name: str, legend: Legend) -> Note:
    """A feature such as openpi's `actions` has a role by its name alone. A copy does not join it into a new one."""
    note = legend.note(name)
    may_get_role = not note.role and key not in VECTORS.values() and _roles.decided(legend, {name: np.zeros(2)})
    return _features.with_details(note, key=key) if may_get_role else note


def _shape(feature: Mapping[str, Any]) -> tuple[int, ...]:
    shape = feature.get("shape")
    return tuple(_meta.count_in(size) or 0 for size in shape) if isinstance(shape, list) else ()


def _role(key: str, field: StoredField, shape: tuple[int, ...], legend: Legend) -> str:
    """LeRobot has one state, and only what it calls a picture is a camera. The usual rules decide for an empty role."""
    name = _tree.name_of(field.path)
    if field.dtype in _PICTURES:
        if _features.details_of(legend.note(name)).get("depth"):
            return DEPTH
        # Only its files show whether a picture of one channel has 16 bits.
        is_bytes = field.dtype == VIDEO or shape[2:] == (3,)
        return (is_bytes and _roles.picture_role(name, EncodedImage(b"", (1, 1, 3), "uint8"))) or ""
    if key in (*VECTORS.values(), OBSERVATION) or field.dtype not in (*_NUMBERS, ""):
        return ""
    if len(shape) in (2, 3) and field.dtype:
        example = np.zeros([min(size, _MOST_TRIED_SIDE) for size in shape], field.dtype)
        if _roles.picture_role(name, example) == DEPTH:
            return DEPTH
    return NONE if field.path[0] == OBSERVATION or len(shape) > 1 else ""
