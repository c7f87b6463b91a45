"""What spoils teleoperated data: a jump in a joint, a joint that ignores its command, and a gap in recorded time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from beam_envlog._analysis.statistics._evidence import Evidence, place_name
from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array

_JOINTS = re.compile(r"(.*/)?(state|(\w+_)?(qpos|joints?|joint_(pos|positions?|states?|angles?)))", re.IGNORECASE)
_TIME = re.compile(r"(.*/)?(source_)?(time|timestamps?)", re.IGNORECASE)
_NO_POSITION = re.compile(r"vel|speed|acc|effort|torque|force|current|load", re.IGNORECASE)
_GRIPPER = re.compile(r"grip|finger|hand|jaw|thumb|claw", re.IGNORECASE)
_MOST_JOINTS = 128
_LEAST_ROWS = 20
_JUMP = 8  # A jump is this many times the joint's third largest step, and that of the median joint.
_FULL_TURNS = (2 * np.pi, 360.0)
_LEAST_STUCK_ROWS = 15
_GAP = 2.5  # A gap is this many times the median time between steps.


class Joints(NamedTuple):
    """The positions in one episode, as `[rows, joints]`."""

    field: str
    names: Sequence[str]
    values: Array

    def name_of(self, joint: int) -> str:
        return place_name(self.field, joint, self.values.shape[1:], self.names)

    def matching(self, pattern: re.Pattern[str]) -> Array:
        return np.array([bool(pattern.search(name)) for name in self.names] or [False] * self.values.shape[1])


def examine(block: Block, columns: Mapping[_tree.Path, Array]) -> Iterator[tuple[str, int, Evidence]]:
    """Gives the kind and the slot of each fault."""
    numbers = {_tree.name_of(path): own for path, own in columns.items() if own.dtype.kind in "fiu"}
    vectors = {name: own for name, own in numbers.items() if own.dtype.kind == "f" and own.ndim == 2}
    # The state of a simulator or of a scene is no robot's joints.
    is_robots = {name: name.count("/") <= 1 or name.startswith("observation/") for name in vectors}
    joints = [
        name
        for name, own in vectors.items()
        if _JOINTS.fullmatch(name) and is_robots[name] and own.shape[1] <= _MOST_JOINTS
    ]
    times = [name for name, own in numbers.items() if _TIME.fullmatch(name) and own[:1].size == 1]
    for slot in range(len(block)) if (joints or times) and block.legend.rows == "rlds" else ():
        rows = slice(block.bounds[slot], block.bounds[slot + 1] - block.fact("has_filler")[slot])

        def of_episode(name: str, rows: slice = rows) -> Joints:
            names = block.legend.note(name).dimensions or ()
            return Joints(
                name, names if len(names) == vectors[name].shape[1] else (), vectors[name][rows].astype(float)
            )

        found = [("time_gap", _time_gap(name, numbers[name][rows].ravel())) for name in times]
        for state in map(of_episode, joints) if rows.stop - rows.start >= _LEAST_ROWS else ():
            if np.isfinite(state.values).all():
                found.append(("joint_jump", _jump(state)))
                found.append(("stuck_joint", _stuck(state, of_episode("action")) if "action" in vectors else None))
        yield from ((kind, slot, evidence) for kind, evidence in found if evidence)


def _time_gap(field: str, times: Array) -> Evidence | None:
    steps: Array = np.diff(times if times.dtype.kind == "f" else times.astype(np.int64))
    if len(steps) < 4 or not (usual := float(np.median(steps))) > 0:
        return None
    if len(faults := np.flatnonzero((steps > _GAP * usual) | (steps < 0))):
        row = int(faults[np.abs(steps[faults]).argmax()])
        what = f"goes back by {-steps[row]:.4g}" if steps[row] < 0 else f"skips {steps[row]:.4g}"
        return Evidence(f"{field} {what} at step {row + 1:,}, where steps are {usual:.4g} apart", field, 0, row + 1)
    return None


def _jump(joints: Joints) -> Evidence | None:
    values = joints.values
    steps = np.abs(np.diff(values, axis=0))
    # An angle may wrap around, and the numbers of a quaternion may all change their sign.
    for turn in _FULL_TURNS:
        steps[np.abs(steps - turn) < turn / 10] = 0
    flips = np.abs(values[1:] + values[:-1]) < steps / 5
    steps[flips & ((flips & (steps > 0.2)).sum(axis=1, keepdims=True) > 1)] = 0
    third, _, largest = np.sort(steps, axis=0)[-3:]  # A glitch leads away and back, and so takes the first two.
    # A switch, such as a gripper that is open or shut, changes only now and then.
    moves = (np.count_nonzero(steps, axis=0) > len(steps) / 4) & ~joints.matching(_NO_POSITION)
    if not moves.any():
        return None
    ratios = np.where(moves & ~joints.matching(_GRIPPER), largest / np.maximum(third, np.median(third[moves])), 0)
    if ratios[joint := int(ratios.argmax())] < _JUMP:
        return None
    step = int(np.argmax(steps[:, joint] > largest[joint] / 2)) + 1
    sizes = f"by {steps[step - 1, joint]:.3g} at step {step:,}, and otherwise moves by up to {third[joint]:.3g}"
    return Evidence(f"{joints.name_of(joint)} jumps {sizes}", joints.field, joint, step)


def _pairs(state: Joints, action: Joints) -> list[tuple[int, int]]:
    """Each joint with the dimension of the action that is its command."""
    if shared := [name for name in state.names if name in action.names]:
        return [(state.names.index(name), action.names.index(name)) for name in shared]
    return (
        [(joint, joint) for joint in range(state.values.shape[1])] if state.values.shape == action.values.shape else []
    )


def _stuck(state: Joints, action: Joints) -> Evidence | None:
    if not (pairs := _pairs(state, action)) or not np.isfinite(action.values).all():
        return None
    positions, commands = state.values[:, [a for a, _ in pairs]], action.values[:, [b for _, b in pairs]]
    spans = np.ptp(commands, axis=0)
    follows = np.median(np.abs(commands - positions), axis=0) < spans / 4
    follows &= np.ptp(positions, axis=0) > spans / 2
    if not follows.any() or 2 * follows.sum() < np.count_nonzero(spans) - 1:  # The actions are no positions.
        return None
    least_move, grippers = np.maximum(spans, np.median(spans[follows])) / 4, state.matching(_GRIPPER)
    is_still = np.abs(np.diff(positions, axis=0)) <= spans / 2000
    for place in np.flatnonzero((is_still.sum(axis=0) >= _LEAST_STUCK_ROWS) & (spans > least_move)).tolist():
        joint, edges = pairs[place][0], np.flatnonzero(np.diff(is_still[:, place], prepend=False, append=False))
        for start, last in edges.reshape(-1, 2).tolist() if not grippers[joint] else ():
            held, asked = positions[start : last + 1, place], commands[start : last + 1, place]
            # A joint may lag, so the command must be far from it, and moving, for a good while.
            is_ignored = (np.abs(asked - held)[1:] > least_move[place]) & (np.abs(np.diff(asked)) > spans[place] / 500)
            if is_ignored.sum() < _LEAST_STUCK_ROWS or np.ptp(asked) <= max(least_move[place], 50 * np.ptp(held)):
                continue
            # A joint without a name may be a gripper that holds something, and that is asked to go only one way.
            is_asked_both_ways = min(asked.max() - held[0], held[0] - asked.min()) > np.ptp(asked) / 10
            if state.names or is_asked_both_ways or np.ptp(positions[:, place]) < spans[place] / 50:
                moved = f"from step {start:,} to {last:,}, while its command moves by {np.ptp(asked):.3g}"
                return Evidence(f"{state.name_of(joint)} stays at {held[0]:.4g} {moved}", state.field, joint, start)
    return None
