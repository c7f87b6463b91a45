"""Groups of a vector's dimensions, such as a hand's position, its rotation and its gripper."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from beam_envlog._model import _tree

ABSOLUTE, DELTA, VELOCITY = KINDS = ("absolute", "delta", "velocity")
# Each form of rotation has the names of its components.
FORMS = {
    "quat_xyzw": ("x", "y", "z", "w"),
    "quat_wxyz": ("w", "x", "y", "z"),
    "rotvec": ("x", "y", "z"),
    "euler_xyz": ("roll", "pitch", "yaw"),
    "matrix": tuple(f"r{row}{column}" for row in "123" for column in "123"),
    "6d": tuple(f"r{row}{column}" for column in "12" for row in "123"),
}
QUATERNIONS = ("quat_xyzw", "quat_wxyz")
SMALL_ANGLE_FORMS = ("rotvec", "euler_xyz")  # Each of their components is an angle, and means something alone.
PADDING = ""  # This names the zeros that only fill a vector up. They agree with whatever another source has there.


class DimensionGroup(NamedTuple):
    """Some dimensions of a vector that belong together. `Episode.groups` gives these.

    Attributes:
        name: Such as "gripper".
        dimensions: Their positions in the vector. Those of a rotation are in the order that its form has.
        kind: "absolute", "delta" for a change from this row to the next, "velocity", or None if that is not known.
        rotation: "quat_xyzw", "quat_wxyz", "rotvec", "euler_xyz", "matrix", "6d", or None for anything else.
        angle_scale: The true angle of a rotation over the stored one, for a controller that scales its commands.
        is_formless: Whether it is a rotation whose form or unit is not known, and which therefore cannot be converted.
    """

    name: str
    dimensions: tuple[int, ...]
    kind: str | None = None
    rotation: str | None = None
    angle_scale: float = 1.0
    is_formless: bool = False

    def __str__(self) -> str:
        first, *_ = self.dimensions
        span = f"{first}:{first + len(self.dimensions)}" if self.is_a_run else "+".join(map(str, self.dimensions))
        return " ".join(filter(None, (f"{self.name}={span}", self.kind, self.rotation)))

    @property
    def is_a_run(self) -> bool:
        return all(after == before + 1 for before, after in itertools.pairwise(self.dimensions))

    @property
    def is_orientation(self) -> bool:
        """An angular velocity is written as a rotation vector too, and has no other form."""
        return self.rotation is not None and self.kind != VELOCITY

    def without_rotation(self) -> "DimensionGroup":
        """For some of its components, or changed ones. Those of a quaternion or a matrix do not add up."""
        adds_up = self.kind != DELTA or self.rotation in (None, *SMALL_ANGLE_FORMS)
        return DimensionGroup(self.name, self.dimensions, self.kind if adds_up else None)

    def shifted(self) -> "DimensionGroup":
        """For values to which something was added. A position is still one, and a change is no longer one."""
        return DimensionGroup(self.name, self.dimensions, self.kind if self.kind == ABSOLUTE else None)

    def unknown(self) -> "DimensionGroup":
        """For values of which no more is known than what they belong to."""
        return DimensionGroup(self.name, self.dimensions)


Groups = tuple[DimensionGroup, ...]
Member = tuple[DimensionGroup, int] | None  # This is the group of one dimension, and which of its components that is.
Members = tuple[Member, ...]


def named(groups: Groups | None) -> Groups:
    return tuple(group for group in groups or () if group.name != PADDING)


def padding(width: int) -> Groups:
    return (DimensionGroup(PADDING, tuple(range(width))),) if width else ()


def in_order(groups: Iterable[DimensionGroup]) -> Groups:
    return tuple(sorted(groups, key=lambda group: min(group.dimensions)))


def members(groups: Groups | None, width: int) -> Members:
    """For each dimension, so that groups follow wherever dimensions go. It is empty if they do not fit the width."""
    found = {place: (group, part) for group in groups or () for part, place in enumerate(group.dimensions)}
    return tuple(map(found.get, range(width))) if found and max(found) < width else ()


def of_members(each: Sequence[Member]) -> Groups:
    """The reverse of `members`. A component that comes a second time starts another group."""
    places: dict[DimensionGroup, list[dict[int, int]]] = {}
    for place, member in enumerate(each):
        if member:
            copies = places.setdefault(member[0], [{}])
            copies += [{}] * (member[1] in copies[-1])
            copies[-1][member[1]] = place
    groups = in_order(_placed(group, own) for group, copies in places.items() for own in copies)
    real = named(groups)
    real = tuple(own._replace(name=name) for own, name in zip(real, _tree.unique_names(own.name for own in real)))
    return in_order([*real, *(group for group in groups if group.name == PADDING)])


def _placed(group: DimensionGroup, places: Mapping[int, int]) -> DimensionGroup:
    if not group.rotation or len(places) < len(group.dimensions):
        whole = group if len(places) == len(group.dimensions) else group.without_rotation()
        return whole._replace(dimensions=tuple(sorted(places.values())))
    placed = group._replace(dimensions=tuple(places[part] for part in range(len(places))))
    if group.rotation in QUATERNIONS and not placed.is_a_run:
        other = QUATERNIONS[1 - QUATERNIONS.index(group.rotation)]
        order = tuple(placed.dimensions[FORMS[group.rotation].index(part)] for part in FORMS[other])
        if (renamed := placed._replace(dimensions=order, rotation=other)).is_a_run:
            return renamed
    return placed


def reordered(groups: Groups | None, order: Sequence[int]) -> Groups | None:
    """For a vector that becomes `vector[order]`."""
    each = members(groups, len(order))
    return of_members([each[place] for place in order]) if each else groups


def forms_wanted(groups: Groups | None, target: Groups | None) -> dict[str, DimensionGroup]:
    """By name, the rotations that `target` has in another form, each with its counterpart there."""
    own, others = ([group for group in side or () if group.is_orientation] for side in (groups, target))
    by_name = {group.name: group for group in others}
    is_by_name = len(own) != len(others) or all(group.name in by_name for group in own)
    pairs = ((group, by_name.get(group.name)) for group in own) if is_by_name else zip(own, others)
    return {group.name: other for group, other in pairs if other and other.rotation != group.rotation}


def with_forms(groups: Groups, forms: Mapping[str, str]) -> Groups:
    """Where the groups lie once these rotations have other forms. Each starts where its first component was."""
    each: list[Member] = []
    for place, member in enumerate(members(groups, 1 + max(max(group.dimensions) for group in groups))):
        if not member or (group := member[0]).name not in forms:
            each.append(member)
        elif place == min(group.dimensions):
            size = len(FORMS[forms[group.name]])
            changed = group._replace(dimensions=tuple(range(size)), rotation=forms[group.name])
            each += [(changed, part) for part in range(size)]
    return of_members(each)


def contradicts(group: DimensionGroup, other: DimensionGroup) -> bool:
    """Whether the two say different things of the same numbers."""
    forms = ((own.dimensions, own.rotation, own.angle_scale) for own in (group, other))
    return not set(group.dimensions).isdisjoint(other.dimensions) and bool(
        (group.kind and other.kind and group.kind != other.kind)
        or (group.rotation and other.rotation and len(set(forms)) > 1)
    )


def conflict(groups: Groups | None, others: Groups | None) -> tuple[DimensionGroup, DimensionGroup] | None:
    """Two groups, one of each side, that show that the same numbers mean different things."""
    names, other_names = ({group.name for group in named(side)} for side in (groups, others))
    for group, other in itertools.product(named(groups), named(others)):
        are_swapped = group.name != other.name and group.name in other_names and other.name in names
        if contradicts(group, other) or (are_swapped and set(group.dimensions) & set(other.dimensions)):
            return group, other
    return None


def shared(groups: Groups | None, others: Groups | None) -> Groups | None:
    """What is true of both sides. None says that no group is, whatever a further source may have."""
    if groups is None or others is None or conflict(groups, others):
        return None
    if not groups or not others or groups == others:
        return groups or others
    by_places = {frozenset(other.dimensions): other for other in named(others)}
    padded = [{p for own in side if own.name == PADDING for p in own.dimensions} for side in (groups, others)]
    kept = [own for own in named(others) if padded[0].issuperset(own.dimensions)]
    for group in named(groups):
        if padded[1].issuperset(group.dimensions):
            kept.append(group)
        elif other := by_places.get(frozenset(group.dimensions)):
            both = group if group.rotation == other.rotation else group.without_rotation()
            kept.append(both if both.kind == other.kind else both._replace(kind=None))
    kept += [DimensionGroup(PADDING, tuple(sorted(zeros)))] if (zeros := padded[0] & padded[1]) else []
    return of_members(members(tuple(kept), 1 + max(max(own.dimensions) for own in kept))) if kept else None


def to_json(groups: Groups) -> list[dict[str, Any]]:
    defaults = DimensionGroup._field_defaults
    return [
        {key: value for key, value in group._asdict().items() if key not in defaults or value != defaults[key]}
        for group in groups
    ]


def from_json(entries: Iterable[Mapping[str, Any]]) -> Groups:
    return tuple(DimensionGroup(**{**entry, "dimensions": tuple(entry["dimensions"])}) for entry in entries)
