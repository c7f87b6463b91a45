"""Structures of numbers, such as poses and twists, as vectors with names and groups."""

from collections import Counter
from collections.abc import Iterator

from beam_envlog._formats.ros.messages._paths import Place
from beam_envlog._formats.ros.messages._types import Type
from beam_envlog._model import _groups
from beam_envlog._model._groups import ABSOLUTE, VELOCITY, DimensionGroup
from beam_envlog._model._legend import Note
from beam_envlog._system._limits import MAX_FIELDS

_FRAMES = ("frame_id", "child_frame_id", "parent_frame_id")
_POSES = ({"position", "orientation"}, {"translation", "rotation"})


def content(own: Type) -> list[str]:
    """The fields that say more than when, in which frame and how surely something was measured."""

    def is_aside(name: str, part: Type) -> bool:
        is_time = name in ("stamp", "timestamp") and bool(part.time_fields)
        is_preface = name in ("header", "layout") and bool(part.fields)
        return is_time or is_preface or name in _FRAMES or (name.endswith("covariance") and bool(part.item))

    if set(own.fields) in (set("xyz"), set("xyzw")):  # JSON has its keys in any order.
        return [name for name in "xyzw" if name in own.fields]
    names = [name for name, part in own.fields.items() if not is_aside(name, part)]
    for usual in (["position", "orientation"], ["translation", "rotation"], ["linear", "angular"]):
        names = usual if set(names) == set(usual) else names
    return names


def unwrapped(place: Place) -> Place:
    """A `PoseStamped` stands for its pose, and a `String` for its text."""
    while len(names := content(place.type)) == 1:
        place = place.at(names[0])
    return place


def leaves(place: Place) -> list[Place] | None:
    """Each number in a structure, unless it has text, or an array of no fixed length."""
    found: list[Place] = []
    for leaf in _walk(place):
        if not leaf.type.is_number or len(found) == MAX_FIELDS:
            return None
        found.append(leaf)
    return found


def _walk(place: Place) -> Iterator[Place]:
    steps = range(place.type.length) if place.type.length else content(place.type)
    if not steps:
        yield place
    for step in steps:
        yield from _walk(place.at(step))


def _meaning(place: Place) -> tuple[str | None, str | None] | None:
    """The kind and the form of rotation, if it is a point, a direction or a quaternion."""
    holder, parts = place.holder, set(place.type.fields)
    kind = ABSOLUTE if any(pose <= set(holder.fields) and place.name in pose for pose in _POSES) else None
    if parts == set("xyzw") and ("Quaternion" in place.type.name or place.name in ("orientation", "rotation")):
        return kind or (ABSOLUTE if holder.name == "Imu" else None), "quat_xyzw"
    if parts != set("xyz"):
        return None
    # An acceleration has the same fields as a twist.
    is_twist = holder.name == "Twist" or (not holder.name and place.steps[-2:-1] == ("twist",))
    if is_twist or place.name in ("linear_velocity", "angular_velocity"):
        return VELOCITY, "rotvec" if place.name.startswith("angular") else None
    return (None if place.name in ("orientation", "rotation") else kind), None


def note(whole: Place, each: list[Place]) -> Note:
    def long_name(place: Place) -> str:
        return "_".join(map(str, place.steps[len(whole.steps) :]))

    holders = [leaf.first(len(leaf.steps) - 1) for leaf in each]
    meanings = {own.steps: (own, meaning) for own in holders if (meaning := _meaning(own))}
    uses = Counter(own.name for own, _ in meanings.values())
    names = [str(leaf).removeprefix(str(whole)).removeprefix(".") for leaf in each]
    groups = []
    for start, holder in enumerate(holders):
        if found := meanings.pop(holder.steps, None):
            (kind, rotation), parts = found[1], content(holder.type)
            name = holder.name if holder.name and uses[holder.name] == 1 else long_name(holder)
            if name := name or ("orientation" if rotation else ""):
                groups.append(DimensionGroup(name, tuple(range(start, start + len(parts))), kind, rotation))
                names[start : start + len(parts)] = [f"{name}.{part}" for part in parts]
    return Note(dimensions=tuple(names), groups=_groups.in_order(groups))
