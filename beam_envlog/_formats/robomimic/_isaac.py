"""Recognises Isaac Lab's files, and says where their quaternions are."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_meaning import Part, Widths, laid_out, pose, rotation
from beam_envlog._model._groups import ABSOLUTE, DELTA, Groups

STATES, INITIAL_STATE = "states", "initial_state"
_ASSETS = ("articulation", "rigid_object", "deformable_object")
_FORMS = {"0": "quat_wxyz", "1": "quat_xyzw"}  # The keys are those of `format_version`.
_GYM_TYPE = 2
_QUATERNIONS = re.compile(r"(?:(.*)_)?(quat|quaternion|rot|orientations?)(_[wb])?")
_POSE = re.compile(r"(?!.*joint)(?:(.*)_)?pose(_[wb]|_command)?|(target_object)_position")
_CUBES, _CUBE_DISTANCES = 3, 18  # The stacking tasks' `object` has each cube's pose, and then differences.


def is_isaac(arguments: Mapping[str, Any], version: Any, stored: Iterable[Names]) -> bool:
    return (
        str(arguments.get("env_name")).startswith("Isaac")
        or "sim_args" in arguments
        or (version is not None and arguments.get("type") == _GYM_TYPE)
        or any(names[0] in (STATES, INITIAL_STATE) and len(names) > 2 and names[1] in _ASSETS for names in stored)
    )


def _quaternion_form(version: Any) -> str | None:
    """It is None for a version that is not known."""
    numbers = np.ravel(0 if version is None else version)
    return _FORMS.get(str(numbers[0]).removesuffix(".0")) if len(numbers) == 1 else None


def groups(widths: Widths, environment: str, version: Any) -> dict[str, Groups]:
    form = _quaternion_form(version)
    found = {name: laid_out(_parts(name, width, environment, form), width) for name, width in widths.items() if form}
    if "IK-Rel" in environment:  # The file does not say how the rotation is scaled, so it has no form.
        hand = [Part("eef_position", 3, DELTA), Part("eef_rotation", 3, DELTA, is_formless=True)]
    elif "IK-Abs" in environment and form:
        hand = pose("eef", form)
    else:
        return found
    if action := laid_out([*hand, Part("gripper", 1, ABSOLUTE)], widths.get("action")):
        found["action"] = action
        width = widths.get("processed_actions", 0)
        found["processed_actions"] = laid_out([*hand, Part(None, width - sum(part.width for part in hand))], width)
        if hand[0].kind == ABSOLUTE and widths.get("observation/actions") == widths["action"]:
            found["observation/actions"] = action
    return found


def _parts(name: str, width: int, environment: str, form: str) -> list[Part]:
    key = name.rpartition("/")[2]
    if match := _QUATERNIONS.fullmatch(key):
        thing, count = match[1] or "", width // 4 if match[2] == "orientations" else 1
        return [rotation(f"{thing}{number + 1}" if count > 1 else thing, form) for number in range(count)]
    if match := _POSE.fullmatch(key):
        return pose(match[1] or match[3] or "", form)
    if key == "object" and "Stack" in environment:
        cubes = (part for number in range(_CUBES) for part in pose(f"cube{number + 1}", form))
        return [*cubes, Part(None, _CUBE_DISTANCES)]
    return []
