"""Groups of dimensions as people state them: `action.turn=3:6 delta rotvec, gripper=6:7 absolute`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _groups, _roles, _tree, _vectors
from beam_envlog._model._groups import ABSOLUTE, DELTA, FORMS, KINDS, SMALL_ANGLE_FORMS, VELOCITY, DimensionGroup
from beam_envlog._model._legend import Legend
from beam_envlog._model._roles import ACTION, STATE
from beam_envlog._model._tree import Tree
from beam_envlog._system._flags import dimension_range
from beam_envlog.errors import UsageError, _suggestion

EXAMPLE = "action.turn=3:6 delta rotvec, gripper=6:7 absolute"


class Statement(NamedTuple):
    vector: str  # This is a field, a role, or nothing for the action and a state like it.
    group: DimensionGroup | None  # None removes the vector's groups.


def entries(text: str) -> dict[str, str]:
    """What stands on each side of each `=`."""
    items = [item.partition("=") for item in text.split(",") if item.strip()]
    found = {name.strip(): " ".join(said.split()) for name, equals, said in items if equals and name.strip()}
    if not items or len(found) < len(items):
        raise ValueError
    return found


def as_entries(groups: str | Mapping[str, Any]) -> dict[str, str]:
    """In Python a range may be `(start, end)`."""
    try:
        if isinstance(groups, str):
            return entries(groups)
        return {name: own if isinstance(own, str) else "{}:{}".format(*own) for name, own in dict(groups).items()}
    except (ValueError, TypeError, IndexError):
        raise UsageError(f"Groups are of the form {EXAMPLE!r}, with each name once, not {groups!r}.") from None


def parsed(said: Mapping[str, str]) -> list[Statement]:
    return [_statement(name, text) for name, text in said.items()]


def of_python(groups: str | Mapping[str, Any]) -> list[Statement]:
    """They may also be in the form that `Episode.groups` gives."""
    if isinstance(groups, Mapping) and all(isinstance(own, Mapping) for own in groups.values()):
        return [Statement(field, group) for field, own in groups.items() for group in own.values()]
    return parsed(as_entries(groups))


def fields_of(statements: Sequence[Statement]) -> list[str]:
    """Those that are named, and not given by their role."""
    return list(dict.fromkeys(own.vector for own in statements if own.vector not in ("", STATE, ACTION)))


def _statement(full_name: str, text: str) -> Statement:
    if not text:
        return Statement(full_name.replace(".", "/"), None)
    vector, _, name = full_name.rpartition(".")
    span, *words = text.lower().replace(" :", ":").replace(": ", ":").split()
    if "/" in name or not name:
        raise UsageError(
            f"{full_name}={text} names no group. Give it a name, as in {full_name.rstrip('.')}.hand={text}."
        )
    try:
        dimensions = tuple(dimension_range(span))
    except ValueError:
        raise UsageError(f"The group {full_name} is a range such as 0:6, not {span!r}.") from None
    for word in (word for word in words if word not in (*KINDS, *FORMS)):
        raise UsageError(
            f"In the group {full_name}, {word!r} is no kind and no form of rotation. "
            f"{_suggestion(word, (*KINDS, *FORMS))}"
        )
    kinds, forms = [word for word in words if word in KINDS], [word for word in words if word in FORMS]
    if len(kinds) > 1 or len(forms) > 1:
        raise UsageError(f"The group {full_name} has one kind and one form of rotation, not {' '.join(words)}.")
    if forms and len(FORMS[forms[0]]) != len(dimensions):
        raise UsageError(
            f"The group {full_name} has {len(dimensions)} dimensions, and {forms[0]} has {len(FORMS[forms[0]])}."
        )
    if kinds == [VELOCITY] and forms and forms[0] not in SMALL_ANGLE_FORMS:
        raise UsageError(
            f"The group {full_name} is a velocity, which is no {forms[0]}. An angular velocity is a rotvec."
        )
    return Statement(
        vector.replace(".", "/"), DimensionGroup(name, dimensions, next(iter(kinds), None), next(iter(forms), None))
    )


def applied(legend: Legend, columns: Tree, statements: Sequence[Statement]) -> Legend:
    """A stated group takes the place of those with its name or its dimensions. A field that is absent is passed
    over.
    """
    roles, new = _roles.of_columns(legend, columns), dict[str, list[DimensionGroup]]()
    # What is said of a field itself comes first, as a group without a field gives way to it in the state.
    for vector, group in sorted(statements, key=lambda own: not own.vector):
        leaves = _leaves(vector or ACTION, columns, roles)
        if group is None:
            names = [_tree.name_of(path) for path, _ in leaves]
            legend = legend.with_groups(dict.fromkeys(names, ()))
            continue
        states = _leaves(STATE, columns, roles) if not vector else []
        for name, part in _parts(vector or ACTION, leaves, group):
            for other in (own for own in new.get(name, ()) if set(own.dimensions) & set(part.dimensions)):
                raise UsageError(f"In {name}, the groups {other} and {part} overlap. Give each dimension to one.")
            new.setdefault(name, []).append(part)
        if len(states) == 1 and (not leaves or _width(states[0][1]) == sum(_width(own) for _, own in leaves)):
            # The state is where the robot is, however it is commanded.
            for name, part in _parts(STATE, states, group if group.kind in (None, ABSOLUTE) else group.unknown()):
                known = (*new.get(name, ()), *_groups.named(legend.note(name).groups))
                if all(set(own.dimensions).isdisjoint(part.dimensions) for own in known):
                    new.setdefault(name, []).append(part)
    for name, groups in new.items():
        summed = {own.dimensions for own in legend.groups.get(name, ()) if own.kind == DELTA}
        for group in groups if name in legend.held_fields else ():
            if group.kind == DELTA and group.dimensions not in summed:
                raise UsageError(
                    f"{name} has {group}, and rows were dropped before that was said, so their motion is lost. Say it "
                    "of "
                    "the source, with `SetGroups`."
                )
    legend = legend.with_groups({name: _overlaid(legend.note(name).groups, own) for name, own in new.items()})
    settled = [name for name, own in new.items() if all(group.kind for group in own)]
    return legend.replace(difference_fields=tuple(name for name in legend.difference_fields if name not in settled))


def _leaves(vector: str, columns: Tree, roles: _roles.Roles) -> _vectors.Leaves:
    if vector in (STATE, ACTION) and (names := _roles.fields(roles, vector)):
        return _vectors.called(columns, names)
    path = _tree.find(columns, vector)
    return _vectors.in_order(_tree.get(columns, path), path) if path else []


def _width(column: Any) -> int:
    return math.prod(np.shape(next((value for value in column if value is not None), 0)))


def _parts(vector: str, leaves: _vectors.Leaves, group: DimensionGroup) -> Iterator[tuple[str, DimensionGroup]]:
    """Where the vector is several fields, its dimensions are counted through them."""
    start = 0
    for path, column in leaves:
        width = _width(column)
        if own := tuple(place - start for place in group.dimensions if start <= place < start + width):
            if (
                group.rotation
                and len(own) < len(group.dimensions)
                and max(group.dimensions) < sum(_width(c) for _, c in leaves)
            ):
                raise UsageError(f"The rotation {group} lies in several fields of {vector}. Join them with `SetField`.")
            yield _tree.name_of(path), group._replace(dimensions=own)
        start += width
    if leaves and max(group.dimensions) >= start:
        raise UsageError(f"The group {group} ends at {max(group.dimensions) + 1}, and {vector} has {start} dimensions.")


def _overlaid(old: _groups.Groups | None, new: list[DimensionGroup]) -> _groups.Groups:
    names, taken = {group.name for group in new}, {place for group in new for place in group.dimensions}
    # A controller's scale is still that of a rotation which is only said again.
    scales = {(own.dimensions, own.kind, own.rotation): own.angle_scale for own in old or ()}
    kept = [
        own._replace(angle_scale=scales.get((own.dimensions, own.kind, own.rotation), own.angle_scale)) for own in new
    ]
    for group in (own for own in old or () if own.name not in names):
        if taken.isdisjoint(group.dimensions):
            kept.append(group)
        elif rest := tuple(sorted(set(group.dimensions) - taken)):
            kept.append(group.without_rotation()._replace(dimensions=rest))
    return _groups.in_order(kept)
