"""What ALOHA's fields are."""

from collections.abc import Mapping
from typing import Any

from beam_envlog._formats._shared import _hdf5_meaning
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_fields import Coding
from beam_envlog._formats._shared._hdf5_meaning import Part
from beam_envlog._model import _roles, _tree
from beam_envlog._model._groups import ABSOLUTE
from beam_envlog._model._legend import Legend

_STATE, _CAMERAS = "observation/qpos", "observation/images"
_JOINTS = [
    Part(f"{side}_{part}", width, ABSOLUTE)
    for side in ("left", "right")
    for part, width in (("arm", 6), ("gripper", 1))
]


def described(legend: Legend, fields: Mapping[Names, Any], paths: Mapping[Names, Names], coding: Coding) -> Legend:
    widths = _hdf5_meaning.widths_of([(fields, paths)], coding)
    groups = {_STATE: _hdf5_meaning.laid_out(_JOINTS, widths.get(_STATE))}
    if widths.get("action") == widths.get(_STATE):  # An action is then the joints that are asked for.
        groups["action"] = groups[_STATE]
    cameras = {
        name: _roles.CAMERA
        for names, node in fields.items()
        if _tree.is_within(name := _tree.name_of(paths[names]), [_CAMERAS]) and _holds_colour_floats(name, node)
    }
    state = (name for name in widths if _tree.is_within(name, [_STATE]))
    return _hdf5_meaning.described(_roles.stated(legend, cameras), widths, state, groups)


def _holds_colour_floats(name: str, dataset: Any) -> bool:
    """Their values may not show that they are pictures, but their group does."""
    if dataset.dtype.kind != "f" or 3 not in dataset.shape[1:]:
        return False
    return _roles.picture_role(f"{name}/image", _hdf5_meaning.first_picture(dataset)) == _roles.CAMERA
