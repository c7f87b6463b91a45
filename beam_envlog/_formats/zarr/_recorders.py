"""What the arrays of UMI's buffers, and of diffusion_policy's real-robot recordings, are known to mean."""

import re

import numpy as np

from beam_envlog._formats.zarr._buffer import Buffer
from beam_envlog._formats.zarr._videos import ROUNDING_SECONDS
from beam_envlog._model import _roles
from beam_envlog._model._groups import ABSOLUTE, VELOCITY, DimensionGroup, Groups
from beam_envlog._model._legend import ACTION_FIELDS, Legend

_UMI_HAND = re.compile(r"(robot[0-9]+)_eef_rot_axis_angle")
_POSE = "robot_eef_pose"
_COMPARED_ROWS = 256
_DELTA_SHARE = 0.2  # Changes of a pose are smaller than this share of their distance from it.


def legend_of(buffer: Buffer, has_videos: bool) -> Legend:
    shapes, legend = buffer.field_shapes, Legend()
    hands = [match[1] for match in map(_UMI_HAND.fullmatch, shapes) if match]
    is_recording = _POSE in shapes and buffer.times is not None
    if hands or is_recording:
        state, groups = _umi(hands) if hands else _real_robot(buffer)
        legend = legend.with_groups({name: own for name, own in groups.items() if shapes.get(name) == _shape_of(own)})
        vectors = [name for name, shape in shapes.items() if len(shape) < 2 and not _has_own_meaning(name)]
        if "state" not in shapes:  # Whoever has added one has chosen it.
            legend = _roles.with_state(legend, (name for name in state if name in vectors), vectors)
    return legend.with_value("fps", _rate(buffer)) if hands or is_recording or has_videos else legend


def _has_own_meaning(name: str) -> bool:
    return name.partition("/")[0] in (*ACTION_FIELDS, "actions")


def _shape_of(groups: Groups) -> tuple[int, ...]:
    return (sum(len(group.dimensions) for group in groups),)


def _pose(prefix: str = "", start: int = 0, kind: str = ABSOLUTE) -> Groups:
    return (
        DimensionGroup(f"{prefix}position", tuple(range(start, start + 3)), kind),
        DimensionGroup(f"{prefix}rotation", tuple(range(start + 3, start + 6)), kind, "rotvec"),
    )


def _umi(hands: list[str]) -> tuple[list[str], dict[str, Groups]]:
    """Only a buffer that was recorded on a robot has an action, which is the next pose and width of each hand."""
    state, groups = list[str](), dict[str, Groups](action=())
    for number, hand in enumerate(hands):
        prefix = f"{hand}_" * (len(hands) > 1)
        position, rotation = _pose(prefix)
        gripper = DimensionGroup(f"{prefix}gripper", (0,), ABSOLUTE)
        own = {
            f"{hand}_eef_pos": (position,),
            f"{hand}_eef_rot_axis_angle": (rotation._replace(dimensions=(0, 1, 2)),),
            f"{hand}_gripper_width": (gripper,),
        }
        state += own
        groups |= own | {f"{hand}_demo_{end}_pose": _pose(f"{prefix}{end}_") for end in ("start", "end")}
        groups["action"] += (*_pose(prefix, 7 * number), gripper._replace(dimensions=(7 * number + 6,)))
    return state, groups


def _real_robot(buffer: Buffer) -> tuple[list[str], dict[str, Groups]]:
    """The pose is all that diffusion_policy's policies see of the arm. Its forks add grippers, or record changes."""
    groups = {_POSE: _pose(), f"{_POSE}_vel": _pose(kind=VELOCITY)}
    if buffer.field_shapes.get("action") == buffer.field_shapes[_POSE] == (6,):
        actions, poses = (buffer.first_rows(name, _COMPARED_ROWS) for name in ("action", _POSE))
        if actions is not None and poses is not None and actions.shape == poses.shape:
            is_change = np.abs(actions[:, :3]).sum() < _DELTA_SHARE * np.abs(actions - poses)[:, :3].sum()
            groups |= {} if is_change else {"action": _pose()}
    grippers = [name for name in buffer.field_shapes if _roles.is_gripper(name) and _roles.may_be_state(name)]
    return [_POSE, *grippers], groups


def _rate(buffer: Buffer) -> float | None:
    """These recorders give the rows the times of a steady clock, in seconds."""
    if buffer.times is None:
        return None
    gaps = np.diff(buffer.times)[~np.isin(np.arange(1, len(buffer.times)), buffer.bounds)]
    is_steady = len(gaps) and np.ptp(gaps) < ROUNDING_SECONDS < gaps.min() < 1
    return round(1 / float(gaps.mean()), 3) if is_steady else None
