"""Finds the dimensions of the state that each part of the action is relative to, or refuses."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from beam_envlog._model import _groups, _roles, _tree, _vectors
from beam_envlog._model._block import Block
from beam_envlog._model._groups import ABSOLUTE, DELTA, VELOCITY, DimensionGroup
from beam_envlog._model._legend import Legend, Note
from beam_envlog._normalizing._relative import Pair
from beam_envlog.errors import UsageError

_SAY = "If that is wrong, say what they are with `source_groups=`."


class Vector(NamedTuple):
    """A field of the state or of the action."""

    name: str
    width: int
    note: Note
    is_difference: bool = False
    is_whole: bool = True  # Otherwise its width is not known, and this is only as much as its note covers.

    @classmethod
    def of(cls, name: str, legend: Legend, shape: tuple[int, ...] | None) -> "Vector":
        note = legend.note(name)
        noted = max([len(note.dimensions or ()), *(max(group.dimensions) + 1 for group in note.groups or ())])
        width = noted if shape is None else math.prod(shape)
        return cls(name, width, note, _tree.is_within(name, legend.difference_fields), shape is not None)

    @property
    def names(self) -> tuple[str, ...]:
        return self.note.dimensions if self.note.dimensions and len(self.note.dimensions) == self.width else ()

    def group_at(self, place: int) -> DimensionGroup | None:
        """It may be padding."""
        return next((group for group in self.note.groups or () if place in group.dimensions), None)

    def is_padding(self, places: Collection[int]) -> bool:
        return all((group := self.group_at(place)) and group.name == _groups.PADDING for place in places)


Place = tuple[Vector, int]


def vectors_of(run: Block, role: str) -> list[Vector]:
    """In the order in which they are joined and counted through."""
    leaves = _vectors.called(run.columns, _roles.fields(_roles.of(run), role))
    return [Vector.of(_tree.name_of(path), run.legend, column.shape[1:]) for path, column in leaves]


def places_of(vectors: Sequence[Vector]) -> list[Place]:
    """As far as they can be counted."""
    known = itertools.takewhile(lambda vector: vector.is_whole, vectors)
    return [(vector, place) for vector in known for place in range(vector.width)]


def pairs(actions: Sequence[Vector], states: Sequence[Vector], dimensions: Collection[int] | None) -> set[Pair]:
    """A pair for each rotation and for each other dimension. None stands for the absolute groups but grippers.

    A counterpart is found by its group's name or by its own. Only dimensions that the user gives go by position too.
    """
    of_action, of_state = places_of(actions), places_of(states)
    for role, own in ((_roles.ACTION, actions), (_roles.STATE, states)):
        if not own:
            raise UsageError(f"Relative actions need the {role}, and no field is that. Say which is with `role=`.")
    if dimensions is None:
        return {_pair(own, states, None) for own in places_of([a for a in actions if a.is_whole]) if _is_wanted(*own)}
    if max(dimensions) >= len(of_action):
        if lacking := [own.name for own in actions if not own.is_whole]:
            raise UsageError(f"The relative dimensions are counted through {lacking[0]} too. Ask for it as well.")
        raise UsageError(f"Dimension {max(dimensions)} is to be relative, and the action has only 0:{len(of_action)}.")
    chosen, found = [of_action[number] for number in dimensions], set()
    for number, (action, place) in zip(dimensions, chosen):
        if action.is_padding([place]):
            continue
        require_absolute(action, place)
        found.add(pair := _pair((action, place), states, of_state[number] if number < len(of_state) else None))
        if any((action, other) not in chosen for other in pair.dimensions):
            raise UsageError(f"In {action.name}, {action.group_at(place)} is one rotation. Give all of it, or none.")
    return found


def _is_wanted(action: Vector, place: int) -> bool:
    group = action.group_at(place)
    if not group or group.kind != ABSOLUTE:
        return False
    return not any(map(_roles.is_gripper, (group.name, *action.names[place : place + 1])))


def require_absolute(action: Vector, place: int) -> None:
    group = action.group_at(place)
    if group and group.kind in (DELTA, VELOCITY):
        raise UsageError(
            f"In {action.name}, {group} is a change already, so the state cannot be taken off it. Leave those "
            f"dimensions out. {_SAY}"
        )
    if action.is_difference and not (group and group.kind):
        raise UsageError(f"{action.name} was made as a difference, so the state cannot be taken off it. {_SAY}")


def _pair(own: Place, states: Sequence[Vector], by_position: Place | None) -> Pair:
    action, place = own
    group = action.group_at(place)
    found = _by_group(own, states) or _by_name(own, states)
    if not found and by_position and not _is_anothers(by_position, own):
        found = by_position
    what = f"{action.name}'s {group or f'dimension {place}'}"
    if not found or found[0].is_padding([found[1]]):
        known = ", ".join(f"{s.name}.{other}" for s in states for other in _groups.named(s.note.groups))
        raise UsageError(
            f"The state has no counterpart of {what}. It has {f'the groups {known}' if known else 'no groups'}. Give "
            "it a group of the same name with `source_groups=`, or give only the other dimensions."
        )
    state, position = found
    other = state.group_at(position)
    theirs = f"{state.name}'s {other or f'dimension {position}'}"
    for name, side in ((what, group), (theirs, other)):
        if side and (side.is_formless or side.angle_scale != 1):
            raise UsageError(f"{name} is a rotation of no known form or unit. Say its form with `source_groups=`.")
    if not _is_position(found) or bool(group and group.rotation) != bool(other and other.rotation):
        raise UsageError(f"{what} cannot be relative to {theirs}, which is something else. {_SAY}")
    if group and group.rotation and other:
        return Pair(action.name, group.dimensions, state.name, other.dimensions, group.rotation, other.rotation)
    return Pair(action.name, (place,), state.name, (position,))


def _is_position(own: Place) -> bool:
    return not ((group := own[0].group_at(own[1])) and group.kind in (DELTA, VELOCITY))


def _by_group(own: Place, states: Sequence[Vector]) -> Place | None:
    action, place = own
    if not (group := action.group_at(place)):
        return None
    found = []
    for state in states:
        for other in (other for other in _groups.named(state.note.groups) if other.name == group.name):
            named = [p for p in other.dimensions if action.names and state.names[p : p + 1] == (action.names[place],)]
            if group.rotation or other.rotation:
                found.append((state, other.dimensions[0]))
            elif len(named) == 1:
                found.append((state, named[0]))
            elif len(other.dimensions) == len(group.dimensions):
                found.append((state, other.dimensions[group.dimensions.index(place)]))
    return _the_one(found)


def _by_name(own: Place, states: Sequence[Vector]) -> Place | None:
    """The parts of a rotation have names like those of any other, such as x."""
    action, place = own
    group = action.group_at(place)
    if not action.names or action.names.count(name := action.names[place]) > 1 or (group and group.rotation):
        return None
    return _the_one([(state, p) for state in states for p, other in enumerate(state.names) if other == name])


def _the_one(found: list[Place]) -> Place | None:
    """A joint's speed and effort often have the name of its position."""
    found = [own for own in found if _is_position(own) and _roles.may_be_position(own[0].name)]
    return found[0] if len(found) == 1 else None


def _is_anothers(theirs: Place, own: Place) -> bool:
    """Whether a name or a group shows that this dimension of the state goes with something else."""
    (state, position), (action, place) = theirs, own
    group, other = action.group_at(place), state.group_at(position)
    if state.names and state.names[position] in set(action.names) - set(action.names[place : place + 1]):
        return True
    if not group or not other:
        return False
    is_taken = other.name != group.name and other.name in (known.name for known in _groups.named(action.note.groups))
    return is_taken or group.dimensions.index(place) != other.dimensions.index(position)
