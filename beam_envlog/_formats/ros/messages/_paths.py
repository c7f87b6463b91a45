"""Paths into a message, such as `pose.position`, `points[0].positions`, `axes[0:3]` and `poses[:].position.x`."""

import re
from typing import Any, NamedTuple

from beam_envlog._formats.ros.messages._types import Type
from beam_envlog.errors import UsageError, _MalformedError, _suggestion

Step = str | int | slice
Steps = tuple[Step, ...]
_INDEX = r"-?\d{1,10}"
_STEP = re.compile(rf"\[(?P<index>{_INDEX})\]|\[(?P<start>{_INDEX})?:(?P<end>{_INDEX})?\]|(?:^|\.)(?P<name>[^.\[\]]+)")
_MOST_OFFERED = 2000


class Place(NamedTuple):
    """A part of a message. `types` has the message's own, and then the type after each step."""

    steps: Steps
    types: tuple[Type, ...]

    @property
    def type(self) -> Type:
        return self.types[-1]

    @property
    def holder(self) -> Type:
        return self.types[-2] if self.steps else Type()

    @property
    def name(self) -> str:
        return self.steps[-1] if self.steps and isinstance(self.steps[-1], str) else ""

    @property
    def is_many(self) -> bool:
        return any(isinstance(step, slice) for step in self.steps)

    def __str__(self) -> str:
        return "".join(map(_written, self.steps)).removeprefix(".")

    def at(self, step: Step) -> "Place":
        own = self.type.fields[step] if isinstance(step, str) else self.type.item or Type()
        return Place((*self.steps, step), (*self.types, own))

    def first(self, count: int) -> "Place":
        return Place(self.steps[:count], self.types[: count + 1])


def _written(step: Step) -> str:
    if isinstance(step, slice):
        return f"[{step.start or ''}:{'' if step.stop is None else step.stop}]"
    return f".{step}" if isinstance(step, str) else f"[{step}]"


def below(place: Place) -> list[str]:
    """The paths in it, the shortest first."""
    places = [place]
    for own in places:
        if len(places) < _MOST_OFFERED:
            inner = own.at(0) if own.type.item else own
            places += map(inner.at, inner.type.fields)
    return [str(own) for own in places[1:]]


def find(root: Type, path: str, topic: str) -> Place:
    place, position = Place((), (root,)), 0
    while position < len(path):
        if not (found := _STEP.match(path, position)):
            raise UsageError(f"{topic}: {path!r} is not a path. Write one as pose.position, axes[0] or axes[0:3].")
        position, name, index = found.end(), found["name"], found["index"]
        if name and place.type.item and re.fullmatch(_INDEX, name):
            name, index = None, name
        if name:
            while place.type.item:
                place = place.at(slice(None))
            if name not in place.type.fields:
                raise UsageError(f"{topic} has no {path!r}. {_suggestion(path, below(place.first(0)))}")
            place = place.at(name)
        elif not place.type.item:
            raise UsageError(f"{topic}: {str(place) or 'the message'} is not an array. Remove {found[0]}.")
        elif index is None:
            place = place.at(slice(*(int(end) if end else None for end in (found["start"], found["end"]))))
        elif (length := place.type.length) is not None and not -length <= int(index) < length:
            raise UsageError(f"{topic}: {place} has {length} items, so it has no item {index}. Choose another.")
        else:
            place = place.at(int(index))
    return place


def value_at(value: Any, steps: Steps) -> Any:
    """After a slice, it is a list with the value in each item."""
    for position, step in enumerate(steps):
        if isinstance(step, str):
            value = value[step]
            continue
        if isinstance(value, str):
            raise _MalformedError("it has text in place of an array")
        ends = (step.start or 0, step.stop or 0) if isinstance(step, slice) else (step + (step >= 0),)
        if max(map(abs, ends)) > len(value):
            raise _MalformedError(f"an array of {len(value)} items has no {_written(step)}")
        value = value[step]
        if isinstance(step, slice) and (rest := steps[position + 1 :]):
            return [value_at(item, rest) for item in value]
    return value
