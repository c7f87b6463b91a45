"""The state and the action of a block as curves, with the range and the noise of each in each episode."""

import copy
import functools
import math
from typing import NamedTuple

import numpy as np

from beam_envlog._model import _groups, _roles, _rotations, _tree, _vectors
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array

_MOST_JOINTS, _ROWS_IN_CACHE = 256, 2048
ASSUMED_FPS = 15.0  # Where no rate is known, this turns the few spans that are set in seconds into rows.
LEAST_ROWS = 12  # Fewer do not tell noise from motion.
LEAST_ROWS_OF_NOISE = 30  # Jerky motion in fewer rows may look like nothing but noise.
_WHITE_NOISE = 4.5  # The range of white noise is less than this many times its mean bend.
_FULL_TURNS, _TURN_TOLERANCE = (2 * math.pi, 360.0), 0.04


class Joint(NamedTuple):
    """One dimension of the state or the action. `name` is what the data calls it, if anything."""

    field: str
    place: int
    name: str
    group: str
    role: str
    kind: str | None

    def __str__(self) -> str:
        return f"{self.field}[{self.name or self.place}]{f' of {self.group}' if self.group else ''}"

    @property
    def is_action(self) -> bool:
        return self.role == _roles.ACTION

    @property
    def is_change(self) -> bool:
        """Whether it is 0 at rest, where a position may have any value."""
        return self.kind in (_groups.DELTA, _groups.VELOCITY)


class Curves:
    """Arrays have a line for each joint, and then a column for each row or for each episode.

    Attributes:
        values: Without the jumps of angles that wrap around. Filler repeats the action before it.
        is_finite: For each episode. In the others, all values are 0.
    """

    def __init__(self, block: Block) -> None:
        self.starts, self.lengths = block.bounds[:-1], block.lengths
        self.positions, self.fps = block.positions, block.legend.fps
        found = _fields(block)
        self.joints = tuple(joint for joints, _ in found for joint in joints)
        self.values = np.empty((len(self.joints), block.num_rows), np.float32)
        with np.errstate(over="ignore"):
            for (_, column), stop in zip(found, np.cumsum([len(joints) for joints, _ in found])):
                for start in range(0, block.num_rows, _ROWS_IN_CACHE):
                    rows = slice(start, start + _ROWS_IN_CACHE)
                    self.values[stop - column.shape[1] : stop, rows] = column[rows].T
        self.is_action = np.array([joint.is_action for joint in self.joints], bool)
        self.is_change = np.array([joint.is_change for joint in self.joints], bool)
        filler = block.filler_rows[self.positions[block.filler_rows] > 0]
        self.values[np.ix_(self.is_action, filler)] = self.values[np.ix_(self.is_action, filler - 1)]
        self.is_finite = np.logical_and.reduceat(np.isfinite(self.values).all(axis=0), self.starts)
        self.values[:, np.flatnonzero(~self.by_row(self.is_finite))] = 0
        self._unwrap()

    def with_values(self, values: Array) -> "Curves":
        other = copy.copy(self)
        for name in vars(self).keys() & vars(Curves).keys():  # These are the cached properties.
            delattr(other, name)
        other.values = values
        return other

    def rows_in(self, seconds: float) -> int:
        return max(1, round(seconds * (self.fps or ASSUMED_FPS)))

    def by_row(self, values: Array) -> Array:
        return np.repeat(values, self.lengths, axis=-1)

    def total(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts, axis=-1)

    def most(self, values: Array) -> Array:
        return np.maximum.reduceat(values, self.starts, axis=-1)

    def changes(self, values: Array, order: int = 1) -> Array:
        """From the row before. It is 0 in an episode's first rows, which have too few before them."""
        result = np.empty_like(values)
        np.subtract(values[:, 1:], values[:, :-1], out=result[:, 1:])
        result[:, np.flatnonzero(self.positions < order)] = 0
        return result

    def moments(self, a: Array, b: Array) -> Array:
        """For pairs of curves, which it overwrites: the mean of each, the deviation of each, and their correlation."""
        counts = self.lengths.astype(np.float32)
        means = [self.total(own) / counts for own in (a, b)]
        a -= self.by_row(means[0])
        b -= self.by_row(means[1])
        shared = self.total(a * b) / counts
        spreads = [np.sqrt(self.total(np.square(own, out=own)) / counts) for own in (a, b)]
        return np.array([*means, *spreads, ratio(shared, spreads[0] * spreads[1])])

    def _unwrap(self) -> None:
        spans = self.values.max(axis=1) - self.values.min(axis=1)
        for turn in _FULL_TURNS:
            for line in np.flatnonzero((spans > turn * (1 - _TURN_TOLERANCE)) & ~self.is_change):
                values = self.values[line]
                steps = self.changes(values[np.newaxis])[0]
                wraps = np.abs(np.abs(steps) - turn) < turn * _TURN_TOLERANCE
                if wraps.any():
                    # A gripper's command may jump as far, and has no small steps between its jumps.
                    is_angle = self.total((steps != 0) & ~wraps) > self.total(wraps) / 2
                    is_angle &= self.most(values) + self.most(-values) < turn * (1 + _TURN_TOLERANCE)
                    turns = np.cumsum(np.sign(steps) * (wraps & self.by_row(is_angle)))
                    values -= turn * (turns - self.by_row(turns[self.starts]))

    @functools.cached_property
    def steps(self) -> Array:
        return self.changes(self.values)

    @functools.cached_property
    def bends(self) -> Array:
        """The size of each change of speed."""
        bends = self.changes(self.steps, 2)
        return np.asarray(np.abs(bends, out=bends))

    @functools.cached_property
    def ranges(self) -> Array:
        """That of a change includes 0."""
        low, high = np.minimum.reduceat(self.values, self.starts, axis=1), self.most(self.values)
        return np.where(self.is_change[:, np.newaxis], np.maximum(high, 0) - np.minimum(low, 0), high - low)

    @functools.cached_property
    def live_rows(self) -> Array:
        """Rows that repeat the one before say nothing about noise, so means are taken over the others."""
        return np.asarray(np.maximum(self.total(np.asarray(self.steps.any(axis=0))), 1), np.float32)

    @functools.cached_property
    def shakes(self) -> Array:
        """The least of three bends in a row, which is 0 at a mere corner or jump."""
        shakes = np.empty_like(self.bends)
        shakes[:, 0] = 0
        np.minimum(self.bends[:, 1:], self.bends[:, :-1], out=shakes[:, 1:])
        np.minimum(shakes[:, 2:], self.bends[:, :-2], out=shakes[:, 2:])
        return shakes

    @functools.cached_property
    def noise(self) -> Array:
        """The mean shake. For white noise, that is about one standard deviation."""
        return np.asarray(self.total(self.shakes) / self.live_rows)

    @functools.cached_property
    def moves(self) -> Array:
        """Whether the joint does more than white noise would. A few rows cannot show that."""
        bend = np.minimum(self.total(self.bends) / self.live_rows, 3 * self.noise)  # A switch bends, and has no noise.
        return np.asarray(self.ranges > _WHITE_NOISE * bend * (self.lengths >= LEAST_ROWS_OF_NOISE))

    @functools.cached_property
    def clarity(self) -> Array:
        """The range over the noise. It is 0 for a joint that does not move, or has no noise."""
        return ratio(self.ranges, self.noise * self.moves * (self.lengths >= LEAST_ROWS))

    @property
    def is_mirrored(self) -> bool:
        """Whether the state has a joint for each of the action, which may then be a target for it."""
        return 2 * int(self.is_action.sum()) == len(self.joints) and not self.is_change.any()


def ratio(a: Array, b: Array) -> Array:
    """It is 0 where the divisor is."""
    return np.asarray(np.where(b > 0, a / np.where(b > 0, b, 1), 0))


def _fields(block: Block) -> list[tuple[list[Joint], Array]]:
    """The actions come first. Choices, and fields too wide to be joints, are left out, as are forces and speeds."""
    roles, found, room = _roles.of(block), [], _MOST_JOINTS
    for role in (_roles.ACTION, _roles.STATE):
        for path, column in _vectors.called(block.columns, _roles.fields(roles, role)):
            if not isinstance(column, np.ndarray) or column.dtype.kind not in "biuf" or column.ndim > 2:
                continue
            field, values = _tree.name_of(path), column.reshape(len(column), -1)
            note, width = block.legend.note(field), values.shape[1]
            is_choice = column.dtype.kind != "f" and width == 1 and not _roles.is_gripper(field)
            if is_choice or note.labels or width > room:
                continue
            names = note.dimensions if note.dimensions and len(note.dimensions) == width else [""] * width
            groups = [own[0] if own else None for own in _groups.members(note.groups, width) or [None] * width]
            joints = [
                Joint(field, place, name, group.name if group else "", role, group.kind if group else None)
                for place, (name, group) in enumerate(zip(names, groups))
            ]
            kept = [own for own in joints if own.is_action or _roles.may_be_position(str(own))]
            values = _with_plain_rotations(values, note.groups or (), block.bounds)
            found.append((kept, values if len(kept) == width else values[:, [own.place for own in kept]]))
            room -= len(kept)
    return found


def _with_plain_rotations(values: Array, groups: _groups.Groups, bounds: Array) -> Array:
    """A quaternion keeps its sign, and a change of rotation is 0 at rest."""
    for group in groups:
        if group.rotation and group.rotation not in _groups.SMALL_ANGLE_FORMS:
            values = values.astype(np.float64)
            own = values[:, group.dimensions]
            if group.rotation in _groups.QUATERNIONS and group.kind == _groups.DELTA:
                own *= np.where(own @ _rotations.identity(group.rotation) < 0, -1, 1)[:, np.newaxis]
            elif group.rotation in _groups.QUATERNIONS:
                own = _rotations.continuous(own, bounds)
            values[:, group.dimensions] = own - _rotations.identity(group.rotation) * (group.kind == _groups.DELTA)
    return values
