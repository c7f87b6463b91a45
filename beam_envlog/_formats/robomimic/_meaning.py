"""What the fields of robomimic, LIBERO, RoboCasa and Isaac Lab are. The state is what their trainers take."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._shared import _hdf5, _hdf5_meaning
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_fields import Coding
from beam_envlog._formats._shared._hdf5_meaning import Part, Widths, laid_out, pose, position, rotation
from beam_envlog._formats._shared._transitions import FOLLOWING
from beam_envlog._formats.robomimic import _controllers, _isaac
from beam_envlog._model import _roles
from beam_envlog._model._groups import ABSOLUTE, Groups
from beam_envlog._model._legend import Legend

_OBSERVED = f"{_roles.OBSERVATION}/"
_ARM = r"(robot\d+_)?((left|right)_)?"
# Each state has the observation that shows it, and all of its observations. The first that a file has is taken.
_STATES = (
    (r"robot\d+_base_to_eef_pos", r"robot\d+_(base_(to_eef_)?(pos|quat)|gripper_qpos)"),
    (_ARM + "eef_pos", _ARM + "(eef_pos|eef_quat|gripper_q?pos)|hand_joint_state"),
    ("ee_states", "ee_states|gripper_states"),
    ("ee_ori", "ee_pos|ee_ori|gripper_states"),
    ("joint_states", "joint_states|gripper_states"),
)
_ROBOT = re.compile("|".join([r"robot\d+_(joint|eef|gripper)_.*|object", *(every for _, every in _STATES)]))
_OBJECT = "object"  # A policy without cameras is told where the objects are.
_ROBOSUITE_TYPE = 1
_LIBERO = {
    "observation/ee_states": pose("eef", "rotvec"),
    "observation/ee_pos": [position("eef")],
    "observation/ee_ori": [rotation("eef", "rotvec")],
    "robot_states": [Part("gripper", 2, ABSOLUTE), *pose("eef", "quat_xyzw")],
}
_COMPARED_ROWS = 256
_MOST_LAG = 0.15  # A hand stays within this many metres of the position that it is told.


class Simulator(NamedTuple):
    """What a file says of where it was recorded."""

    arguments: Mapping[str, Any]  # These are its `env_args`.
    version: Any  # This is its `format_version`.
    is_isaac: bool
    is_kitchen: bool


def is_sensed(key: str) -> bool:
    """Whether an observation of this name always has a row for each step."""
    return bool(_ROBOT.fullmatch(key))


def described(
    legend: Legend,
    demos: Sequence[tuple[Mapping[Names, Any], Mapping[Names, Names]]],
    coding: Coding,
    simulator: Simulator,
) -> Legend:
    """Each of the sampled `demos` has its fields, and their paths."""
    arguments, widths = simulator.arguments, _hdf5_meaning.widths_of(demos, coding)
    fields = next((fields for fields, _ in demos if fields), {})
    state = _state([name.removeprefix(_OBSERVED) for name in widths if name.startswith(_OBSERVED)])
    if state and _OBSERVED + _OBJECT in widths and not _has_pictures(fields, coding):
        state.append(_OBJECT)
    groups = {_OBSERVED + key: _plain_groups(key, widths) for key in state}
    if simulator.is_isaac:
        found = _isaac.groups(widths, str(arguments.get("env_name")), simulator.version)
    else:
        found = _robosuite_groups(widths, arguments.get("type"))
        evidence = _controllers.Evidence(widths, simulator.is_kitchen, _holds_poses(fields))
        found["action"] = _controllers.action_groups(arguments, evidence)
    groups |= {name: own for name, own in found.items() if own}
    for name in [name for name in groups if name.startswith(_OBSERVED)]:
        if widths.get(twin := f"{FOLLOWING}/{name.removeprefix(_OBSERVED)}") == widths[name]:
            groups[twin] = groups[name]
    return _hdf5_meaning.described(legend, widths, (_OBSERVED + key for key in state), groups)


def _state(keys: Sequence[str]) -> list[str]:
    every = next((every for sign, every in _STATES if any(re.fullmatch(sign, key) for key in keys)), "(?!)")
    return [key for key in keys if re.fullmatch(every, key)]


def _has_pictures(fields: Mapping[Names, Any], coding: Coding) -> bool:
    return any(
        names in coding.pictures or _roles.picture_role("/".join(names), _hdf5_meaning.first_picture(node))
        for names, node in fields.items()
        if names[0] in ("obs", _roles.OBSERVATION)
    )


def _thing(key: str, widths: Widths) -> str:
    """A group is named for its robot only where there are several, as the groups of the action are."""
    return key if any(name.startswith(f"{_OBSERVED}robot1_") for name in widths) else key.removeprefix("robot0_")


def _plain_groups(key: str, widths: Widths) -> Groups:
    """For a field of the state that holds no rotation."""
    thing, _, quantity = _thing(key, widths).rpartition("_")
    width = widths[_OBSERVED + key]
    if thing.endswith("gripper"):
        return laid_out([Part(thing, width, ABSOLUTE)], width)
    return laid_out([position(thing)], width) if quantity == "pos" else ()


def _robosuite_groups(widths: Widths, type_: Any) -> dict[str, Groups]:
    found = {}
    for name, width in widths.items():
        match = re.fullmatch(_OBSERVED + r"((robot\d+_)?.+)_quat(_site)?", name)
        if match and (type_ == _ROBOSUITE_TYPE or (type_ is None and match[2])):
            found[name] = laid_out([rotation(_thing(match[1], widths) + (match[3] or ""), "quat_xyzw")], width)
    if f"{_OBSERVED}gripper_states" in widths:
        found |= {name: laid_out(parts, widths.get(name)) for name, parts in _LIBERO.items()}
    return found


def _holds_poses(fields: Mapping[Names, Any]) -> bool:
    """Diffusion Policy's files of absolute actions keep the controller of the relative ones that they were made
    from.
    """
    with contextlib.suppress(KeyError, TypeError, ValueError, IndexError):
        stored = fields["actions",], fields["obs", "robot0_eef_pos"]
        rows = slice(0, min(_COMPARED_ROWS, *(node.shape[0] for node in stored)))
        actions, positions = (_hdf5.read(node, rows) for node in stored)
        lag, angles = np.linalg.norm(actions[:, :3] - positions, axis=1), np.linalg.norm(actions[:, 3:6], axis=1)
        # No relative command, which is at most 1 for each axis, is as long as these.
        return bool(len(lag) and (lag < _MOST_LAG).all() and ((angles > np.sqrt(3)) & (angles < 2 * np.pi)).all())
    return False
