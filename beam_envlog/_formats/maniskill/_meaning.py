"""What ManiSkill's fields are. Its baselines take all of `agent` and `extra` as the state."""

import re
from collections.abc import Sequence

from beam_envlog._formats._shared import _hdf5_meaning
from beam_envlog._formats._shared._hdf5_meaning import Part, Widths, laid_out, pose
from beam_envlog._model import _tree
from beam_envlog._model._groups import ABSOLUTE, DELTA, VELOCITY, Groups
from beam_envlog._model._legend import Legend

_STATE = ("observation/agent", "observation/extra")
_FORM = "quat_wxyz"
_POSE = re.compile(r"observation/(?:.*/)?(?!.*joint)([^/]*)_pose")
_BODY = re.compile(r"env_states/(actors|articulations)/([^/]+)")
_BODY_WIDTH = 13  # A pose is followed by two velocities, and in an articulation by its joints.
_PANDA_JOINTS = 7
_ARMS = {
    "joint_pos": [Part("arm", _PANDA_JOINTS, ABSOLUTE)],
    "joint_delta_pos": [Part("arm", _PANDA_JOINTS, DELTA)],
    "joint_vel": [Part("arm", _PANDA_JOINTS, VELOCITY)],
    "joint_pos_vel": [Part("arm", _PANDA_JOINTS, ABSOLUTE), Part("arm_velocity", _PANDA_JOINTS, VELOCITY)],
    "joint_delta_pos_vel": [Part("arm", _PANDA_JOINTS, DELTA), Part("arm_velocity", _PANDA_JOINTS, VELOCITY)],
    "ee_delta_pos": [Part("eef_position", 3, DELTA)],
    # The angles are about moving axes, which none of our forms is, and their scale is not in the file.
    "ee_delta_pose": [Part("eef_position", 3, DELTA), Part("eef_rotation", 3, DELTA, is_formless=True)],
    "ee_pose": [Part("eef_position", 3, ABSOLUTE), Part("eef_rotation", 3, ABSOLUTE, is_formless=True)],
}


def described(legend: Legend, widths: Widths, control_mode: str, robot: object) -> Legend:
    groups = {}
    for name, width in widths.items():
        if match := _POSE.fullmatch(name):
            groups[name] = laid_out(pose(match[1], _FORM), width)
        elif (match := _BODY.fullmatch(name)) and width >= _BODY_WIDTH:
            groups[name] = laid_out([*pose(match[2], _FORM), Part(None, width - 7)], width)
    jointed = [match[2] for match in map(_BODY.fullmatch, widths) if match and match[1] == "articulations"]
    groups["action"] = _action_groups(control_mode, [str(robot)] if robot else jointed, widths.get("action"))
    return _hdf5_meaning.described(legend, widths, (name for name in widths if _tree.is_within(name, _STATE)), groups)


def _action_groups(control_mode: str, robots: Sequence[str], width: int | None) -> Groups:
    """Each robot has its own idea of a mode. The default is a Panda, and others share only its modes for the hand."""
    mode = control_mode.removeprefix("pd_").replace("target_", "")
    is_panda = not robots or any(robot.startswith("panda") for robot in robots)
    if mode not in _ARMS or not (is_panda or mode.startswith("ee_")):
        return ()
    gripper = Part("gripper", int("panda_stick" not in robots), ABSOLUTE if is_panda else None)
    return laid_out([*_ARMS[mode], gripper], width)
