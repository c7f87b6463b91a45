"""What spoils teleoperated data: a jump in a joint, a joint that ignores its command, and a gap in recorded time."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_envlog._model import _groups, _roles, _times, _tree, _vectors
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog.operations._scores._evidence import Evidence, place_name

_HAND = re.compile(r"hand|thumb", re.IGNORECASE)  # A dimension that is called so may be stopped by what it holds.
_MOST_JOINTS = 128
_LEAST_ROWS = 20
_JUMP = 8  # A jump is this many times the joint's third largest step, and that of the median joint.
_LONGEST_GLITCH = 3
_NOISE_STEPS = 4  # Noise stays within this many of its largest steps, and motion goes further.
_FULL_TURNS = (2 * np.pi, 360.0)
_LEAST_STUCK_ROWS = 15
_GAP = 2.5  # A gap is this many times the median time between steps.


class Joints(NamedTuple):
    """One field of the state or of the action. Its `values` are `[rows, joints]`."""

    field: str
    names: Sequence[str]
    members: Sequence[tuple[str, int] | None]  # Each is the name of a joint's group, and its place in that.
    is_position: Array
    is_gripper: Array
    start: int  # This many dimensions of its role are in earlier fields.
    values: Array

    def name_of(self, joint: int) -> str:
        return place_name(self.field, joint, self.values.shape[1:], self.names)

    def of_rows(self, rows: slice) -> "Joints":
        return self._replace(values=self.values[rows].astype(float))


def _joints(block: Block, leaves: _vectors.Leaves) -> Iterator[Joints]:
    """The vectors of floats that may hold positions. A kind that a group states counts for more than any name."""
    for place, (path, column) in enumerate(leaves):
        if column.dtype.kind != "f" or column.ndim != 2 or column.shape[1] > _MOST_JOINTS:
            continue
        field, width = _tree.name_of(path), column.shape[1]
        note = block.legend.note(field)
        names = note.dimensions if note.dimensions and len(note.dimensions) == width else ()
        members = _groups.members(note.groups, width) or [None] * width
        is_mixed = _roles.is_whole_observation(block.legend, field)
        is_position, is_gripper = np.zeros((2, width), bool)
        for joint, member in enumerate(members):
            name, kind = names[joint] if names else "", member[0].kind if member else None
            words = f"{path[-1]} {member[0].name if member else ''} {name}"
            is_position[joint] = kind == _groups.ABSOLUTE if kind else not is_mixed and _roles.may_be_position(words)
            is_gripper[joint] = _roles.is_gripper(words) or bool(_HAND.search(name))
        if is_position.any():
            places = [(member[0].name, member[1]) if member and member[0].name else None for member in members]
            yield Joints(field, names, places, is_position, is_gripper, _width(leaves[:place]), column)


def _width(leaves: _vectors.Leaves) -> int:
    return sum(math.prod(column.shape[1:]) for _, column in leaves)


def examine(
    block: Block, state_fields: _vectors.Leaves, action_fields: _vectors.Leaves
) -> Iterator[tuple[str, int, Evidence]]:
    """Gives the kind and the slot of each fault."""
    if block.legend.rows != "rlds":
        return
    times = {name: own for path, own in _tree.leaves(block.columns) if _roles.is_time(name := _tree.name_of(path))}
    states = list(_joints(block, state_fields))
    actions, are_as_wide = (
        list(_joints(block, action_fields if states else ())),
        _width(state_fields) == _width(action_fields),
    )
    commands = [[(action, _pairs(state, action, are_as_wide)) for action in actions] for state in states]
    for slot in range(len(block)) if states or times else ():
        rows = slice(block.bounds[slot], block.bounds[slot + 1] - block.fact("has_filler")[slot])
        found = [("time_gap", _time_gap(name, column[rows])) for name, column in times.items()]
        for whole, paired in zip(states, commands) if rows.stop - rows.start >= _LEAST_ROWS else ():
            if np.isfinite((state := whole.of_rows(rows)).values).all():
                found.append(("joint_jump", _jump(state)))
                found += [("stuck_joint", _stuck(state, own.of_rows(rows), pairs)) for own, pairs in paired if pairs]
        yield from ((kind, slot, evidence) for kind, evidence in found if evidence)


def _time_gap(field: str, column: Array) -> Evidence | None:
    rows, times = _times.known(column)
    steps, counts = np.diff(times), np.diff(rows)
    if len(steps) < 4 or not (usual := float(np.median(steps / counts))) > 0:
        return None
    # Rows without a time have taken their usual share of it.
    if len(faults := np.flatnonzero((steps > (_GAP + counts - 1) * usual) | (steps < 0))):
        worst = int(faults[np.abs(steps[faults]).argmax()])
        what = f"goes back by {-steps[worst]:.4g}" if steps[worst] < 0 else f"skips {steps[worst]:.4g}"
        before, step = rows[worst : worst + 2].tolist()
        where = f"at step {step:,}" if step == before + 1 else f"from step {before:,} to {step:,}"
        return Evidence(f"{field} {what} {where}, where steps are {usual:.4g} apart", field, 0, step)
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
    moves = (np.count_nonzero(steps, axis=0) > len(steps) / 4) & joints.is_position
    if not moves.any():
        return None
    ratios = np.where(moves & ~joints.is_gripper, largest / np.maximum(third, np.median(third[moves])), 0)
    for joint in np.flatnonzero(ratios >= _JUMP).tolist():
        ratios[joint] *= not _is_noisy_switch(values[:, joint])
    if ratios[joint := int(ratios.argmax())] < _JUMP:
        return None
    step = int(np.argmax(steps[:, joint] > largest[joint] / 2)) + 1
    sizes = f"by {steps[step - 1, joint]:.3g} at step {step:,}, and otherwise moves by up to {third[joint]:.3g}"
    return Evidence(f"{joints.name_of(joint)} jumps {sizes}", joints.field, joint, step)


def _is_noisy_switch(values: Array) -> bool:
    """Whether it holds each of two levels for longer than a glitch lasts, and has only noise between its leaps."""
    is_high, steps = values > (values.min() + values.max()) / 2, np.diff(values)
    small = steps[np.abs(steps) < np.ptp(values) / 10]
    is_held = min(is_high.sum(), (~is_high).sum()) > _LONGEST_GLITCH
    return bool(is_held and len(small) and np.ptp(np.cumsum(small)) <= _NOISE_STEPS * np.abs(small).max())


def _pairs(state: Joints, action: Joints, are_as_wide: bool) -> list[tuple[int, int]]:
    """Each joint with the dimension of the action that is its command: by name, by group, or else by position."""
    width, action_width = state.values.shape[1], action.values.shape[1]
    if shared := [name for name in state.names if name in action.names]:
        pairs = [(state.names.index(name), action.names.index(name)) for name in shared]
    elif members := [member for member in state.members if member and member in action.members]:
        pairs = [(state.members.index(member), action.members.index(member)) for member in members]
    elif are_as_wide or width == action_width:
        shift = (state.start - action.start) * are_as_wide
        pairs = [(joint, joint + shift) for joint in range(width) if 0 <= joint + shift < action_width]
    else:
        pairs = []
    return [(joint, command) for joint, command in pairs if state.is_position[joint] and action.is_position[command]]


def _stuck(state: Joints, action: Joints, pairs: Sequence[tuple[int, int]]) -> Evidence | None:
    if not np.isfinite(action.values).all():
        return None
    positions, commands = state.values[:, [a for a, _ in pairs]], action.values[:, [b for _, b in pairs]]
    spans = np.ptp(commands, axis=0)
    follows = np.median(np.abs(commands - positions), axis=0) < spans / 4
    follows &= np.ptp(positions, axis=0) > spans / 2
    if not follows.any() or 2 * follows.sum() < np.count_nonzero(spans) - 1:  # The actions are no positions.
        return None
    least_move, grippers = np.maximum(spans, np.median(spans[follows])) / 4, state.is_gripper
    is_still = np.abs(np.diff(positions, axis=0)) <= spans / 2000
    for place in np.flatnonzero((is_still.sum(axis=0) >= _LEAST_STUCK_ROWS) & (spans > least_move)).tolist():
        joint, edges = pairs[place][0], np.flatnonzero(np.diff(is_still[:, place], prepend=False, append=False))
        runs = edges.reshape(-1, 2)
        for start, last in runs[runs[:, 1] - runs[:, 0] >= _LEAST_STUCK_ROWS].tolist() if not grippers[joint] else ():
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
