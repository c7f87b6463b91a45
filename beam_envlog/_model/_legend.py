"""What the rows and fields of some episodes mean."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_envlog._model import _groups, _tree
from beam_envlog.errors import UsageError

ACTION_FIELDS = ("action", "reward", "discount")
FLAGS = ("is_first", "is_last", "is_terminal", "step_type")
METADATA = "metadata"  # This starts the name of anything in an episode's metadata.
TIMESTAMP = "timestamp"
RECORDED_TIME = f"source_{TIMESTAMP}"  # A LeRobot dataset has the true times here, where its clock cannot show them.
RATE_IS_STATED = "rate_is_stated"  # This key of a legend's `dataset` says that the rate overrules recorded times.
EPISODE_RATES = "episode_rates"  # A manifest has this beside the legend where its episodes differ in their rates.
SCORE = "score"  # A note whose details have only this key is that of a score.
_NUMBERED = re.compile(
    r"(?:motor|joint|j|q|dof|axis|dim|dimension|index|value|feature|state|obs|observation|action)?[ _.-]?(\d{1,6})",
    re.IGNORECASE,
)
# The keys are those of a manifest.
_LISTS = {
    "moves": "action_fields",
    "events": "event_fields",
    "tasks": "task_fields",
    "from_task": "from_task_fields",
    "differences": "difference_fields",
    "held": "held_fields",
}


class Note(NamedTuple):
    """The meaning of one field."""

    description: str = ""
    labels: tuple[str, ...] = ()  # These are the names of the numbers 0, 1 and so on.
    dimensions: tuple[str, ...] | None = ()  # These are None where some episodes are known to mean something else.
    details: str = ""  # This is JSON for what only the source's format says of the field, and a copy says again.
    role: str = ""  # A reader or the user has said this. Otherwise `_roles` decides.
    groups: _groups.Groups | None = ()  # As with names, these are None where they do not hold for some episodes.
    is_grey_stack: bool = False  # What looks like the channels of one picture is several grey frames.
    is_placed: bool = False  # The user has moved it away from where trainers look, and it stays there if it can.

    @property
    def is_score(self) -> bool:
        """Whether the field is what a model has said of the rows later, and so no part of what was recorded."""
        return self.details.startswith(f'{{"{SCORE}"')

    def shown(self) -> dict[str, Any]:
        """What it says to people, but for the role, which needs the other fields."""
        own = {"description": self.description, "labels": self.labels, "dimensions": self.dimensions}
        own["groups"] = tuple(map(str, _groups.named(self.groups)))
        return {key: value for key, value in own.items() if value}

    def order_in(self, target: "Note") -> list[int] | None:
        """Where each of the target's dimensions is here, if they are in another order."""
        names, wanted = self.dimensions, target.dimensions
        if names and wanted and names != wanted and is_reordering(names, wanted):
            return [names.index(dimension) for dimension in wanted]
        return None

    def reordered_to(self, target: "Note") -> "Note":
        if (order := self.order_in(target)) is None:
            return self
        return self._replace(dimensions=target.dimensions, groups=_groups.reordered(self.groups, order))

    def forms_in(self, target: "Note") -> dict[str, str]:
        """The rotations that have another form in the target, once the dimensions are in its order."""
        if not self.groups or not target.groups or self.groups == target.groups:
            return {}
        wanted = _groups.forms_wanted(self.reordered_to(target).groups, target.groups)
        return {name: other.rotation or "" for name, other in wanted.items()}

    def with_forms(self, forms: Mapping[str, str]) -> "Note":
        """For the vector whose rotations of these names have those forms."""
        changed = [own for own in self.groups or () if own.name in forms]
        if not self.groups or not changed:
            return self
        names = {place: [name] for place, name in enumerate(self.dimensions or ())}
        for group in changed if names else ():
            old, new = _groups.FORMS[group.rotation or ""], _groups.FORMS[forms[group.name]]
            own = dict(zip(old, (names.pop(place)[0] for place in group.dimensions)))
            is_same = group.rotation == forms[group.name] or len(old) == len(new) == 4
            names[min(group.dimensions)] = [own[part] if is_same else f"{group.name}.{part}" for part in new]
        dimensions = tuple(name for place in sorted(names) for name in names[place]) or self.dimensions
        return self._replace(dimensions=dimensions, groups=_groups.with_forms(self.groups, forms), details="")

    def aligned_to(self, target: "Note") -> "Note":
        """With the target's order of dimensions and forms of rotation. Converted dimensions take its names."""
        forms = self.forms_in(target)
        note = self.reordered_to(target).with_forms(forms)
        if forms and note.dimensions and len(note.dimensions) == len(wanted := target.dimensions or ()):
            new = {place for group in note.groups or () if group.name in forms for place in group.dimensions}
            names = (wanted[place] if place in new else name for place, name in enumerate(note.dimensions))
            return note._replace(dimensions=tuple(names))
        return note

    def union(self, other: "Note") -> "Note":
        other, known = other.aligned_to(self), set(self.labels)
        return Note(
            self.description or other.description,
            (*self.labels, *(label for label in dict.fromkeys(other.labels) if label not in known)),
            agreed_names(self.dimensions, other.dimensions),
            self.details or other.details,
            self.role or other.role,
            _groups.shared(self.groups, other.groups),
            self.is_grey_stack or other.is_grey_stack,
            self.is_placed or other.is_placed,
        )

    def to_json(self) -> dict[str, Any]:
        entries = self._asdict() | {"groups": _groups.to_json(self.groups or ())}
        return {key: value for key, value in entries.items() if value}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Note":
        return cls(
            entry.get("description", ""),
            tuple(entry.get("labels", ())),
            tuple(entry.get("dimensions", ())),
            entry.get("details", ""),
            entry.get("role", ""),
            _groups.from_json(entry.get("groups", ())),
            entry.get("is_grey_stack", False),
            entry.get("is_placed", False),
        )


# This note marks a timestamp that is LeRobot's own.
CLOCK = Note("Seconds since the episode's first frame, as LeRobot counts them.")


def is_reordering(names: Sequence[str] | None, others: Sequence[str] | None) -> bool:
    """Whether both name the same dimensions. Names that repeat can be matched only in the same order."""
    if names is None or others is None:
        return False
    return names == others or (len(set(names)) == len(names) == len(others) and set(names) == set(others))


def agreed_names(names: tuple[str, ...] | None, others: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """The names of a vector that has these in one source and those in another, or None if they contradict each other.

    Names in another order become the first ones. No names, and names such as motor_0, contradict nothing.
    """
    if names is None or others is None:
        return None
    if not names or not others or is_reordering(names, others):
        return names or others
    if len(names) != len(others):
        return None
    agreed = []
    for position, (name, other) in enumerate(zip(names, others)):
        if name != other and not _only_numbers(other, position) and not _only_numbers(name, position):
            return None
        agreed.append(name if _only_numbers(other, position) else other)
    return tuple(agreed) if len(set(agreed)) == len(agreed) else None


def _only_numbers(name: str, position: int) -> bool:
    """Whether the name says no more than the position does, counted from 0 or from 1."""
    return bool((match := _NUMBERED.fullmatch(name)) and int(match[1]) - position in (0, 1))


@dataclass(frozen=True)
class Legend:
    """What the episodes of one source mean. A dataset's legend is the union of those of its episodes.

    Attributes:
        rows: What a row is: "rlds", "logged", "transitions", "rllib" or "windows".
        action_fields: The fields that go with the action, and so have no value in a filler row.
        notes: The meaning of fields and of metadata, by name.
        dataset: The description, license, citation, fps and robot_type. A key repeats where merged sources differ.
        event_fields: Flags for what a row's action led to. Where rows are folded into one, any of them sets it.
        task_fields: The fields or metadata that have been set as the task, the latest first, and then the unusual
            names that steps have moved or copied it to.
        difference_fields: Action fields that were computed as the difference to the next row.
        held_fields: Actions of no known kind that kept their values where rows were dropped, as deltas must not.
        from_task_fields: What steps have computed from the task, and so would not fit a corrected one.
    """

    rows: str = "rlds"
    action_fields: tuple[str, ...] = ACTION_FIELDS
    notes: tuple[tuple[str, Note], ...] = ()
    dataset: tuple[tuple[str, Any], ...] = ()
    event_fields: tuple[str, ...] = ()
    task_fields: tuple[str, ...] = ()
    difference_fields: tuple[str, ...] = ()
    held_fields: tuple[str, ...] = ()
    from_task_fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, notes: Mapping[str, Note], **dataset: Any) -> "Legend":
        return cls(dataset=tuple((key, value) for key, value in dataset.items() if value)).with_notes(notes)

    def goes_with_action(self, path: _tree.Path) -> bool:
        return _tree.is_within(_tree.name_of(path), self.action_fields)

    def note(self, name: str) -> Note:
        return next((note for known, note in self.notes if known == name), Note())

    def values(self, key: str) -> list[Any]:
        return [value for known, value in self.dataset if known == key]

    def text(self, key: str) -> str:
        return "\n\n".join(map(str, self.values(key)))

    @property
    def fps(self) -> float | None:
        rates = self.values("fps")
        return float(rates[0]) if len(rates) == 1 else None

    @property
    def dimension_names(self) -> dict[str, tuple[str, ...]]:
        return {name: note.dimensions for name, note in self.notes if note.dimensions}

    @property
    def groups(self) -> dict[str, _groups.Groups]:
        return {name: note.groups for name, note in self.notes if note.groups}

    @property
    def vectors(self) -> dict[str, Note]:
        """What is known of the dimensions of each field, which all sources of a job must agree on."""
        known = ((name, note) for name, note in self.notes if note.dimensions or note.groups)
        return {name: Note(dimensions=note.dimensions or (), groups=note.groups or ()) for name, note in known}

    def with_groups(self, groups: Mapping[str, _groups.Groups | None]) -> "Legend":
        return self.with_notes({name: self.note(name)._replace(groups=own) for name, own in groups.items()})

    def with_value(self, key: str, value: Any) -> "Legend":
        """With this one value for a key of `dataset`, or with none."""
        others = tuple(entry for entry in self.dataset if entry[0] != key)
        return self.replace(dataset=others if value is None else (*others, (key, value)))

    def with_dimension_names(self, names: Mapping[str, Sequence[str] | None]) -> "Legend":
        given = {name: None if own is None else tuple(own) for name, own in names.items()}
        return self.with_notes({name: self.note(name)._replace(dimensions=own) for name, own in given.items()})

    def in_order(self, names: Mapping[str, Sequence[str]]) -> "Legend":
        """For the vectors with their dimensions in the order of these names."""
        notes = {name: self.note(name).reordered_to(Note(dimensions=tuple(own))) for name, own in names.items()}
        return self.with_notes(notes).with_dimension_names(names)

    def replace(self, **changes: Any) -> "Legend":
        return dataclasses.replace(self, **changes)

    def with_notes(self, notes: Mapping[str, Note]) -> "Legend":
        joined = dict(self.notes) | dict(notes)
        return self.replace(notes=tuple((name, joined[name]) for name in sorted(joined) if joined[name] != Note()))

    def with_notes_moved(self, move: Callable[[str], str | None]) -> "Legend":
        moved = {new: note for name, note in self.notes if (new := move(name)) is not None}
        kinds = ("event_fields", "task_fields", "difference_fields", "held_fields", "from_task_fields")
        lists = {kind: tuple(filter(None, map(move, getattr(self, kind)))) for kind in kinds}
        return self.replace(notes=(), **lists).with_notes(moved)

    def without_notes(self, *groups: str) -> "Legend":
        return self.with_notes_moved(lambda name: None if _tree.is_within(name, groups) else name)

    def union(self, other: "Legend") -> "Legend":
        """Labels keep the numbers that they have here."""
        if self == other:
            return self
        if self.rows != other.rows:
            raise UsageError(f"Rows of two kinds, {self.rows} and {other.rows}, cannot share a dataset. Write two.")
        joined = {name: (*getattr(self, name), *getattr(other, name)) for name in ("dataset", *_LISTS.values())}
        notes = {name: self.note(name).union(note) for name, note in other.notes}
        return self.replace(**{name: tuple(dict.fromkeys(items)) for name, items in joined.items()}).with_notes(notes)

    def renumberings(self, target: "Legend") -> dict[str, list[int]]:
        """For each field whose labels have other numbers in `target`, the new number of each."""
        found = {}
        for name, note in self.notes:
            labels = target.note(name).labels
            if note.labels != labels[: len(note.labels)]:
                numbers = {label: number for number, label in enumerate(labels)}
                found[name] = [numbers[label] for label in note.labels]
        return found

    def realigned(self, target: "Legend") -> list[str]:
        """The fields whose dimensions are in another order in `target`, or whose rotations are in another form."""
        pairs = ((name, note, target.note(name)) for name, note in self.notes if note.dimensions or note.groups)
        return [name for name, note, wanted in pairs if note.order_in(wanted) or note.forms_in(wanted)]

    def is_aligned_with(self, target: "Legend") -> bool:
        """Whether the same numbers mean the same under both."""
        return self is target or not (self.renumberings(target) or self.realigned(target))

    def to_json(self) -> dict[str, Any]:
        fields = {name: note.to_json() for name, note in self.notes}
        lists = {key: list(names) for key, name in _LISTS.items() if (names := getattr(self, name)) or key == "moves"}
        stated = dict.fromkeys([RATE_IS_STATED] if self.values(RATE_IS_STATED) else [], True)
        return self.dataset_json() | stated | lists | {"fields": fields}

    def dataset_json(self) -> dict[str, Any]:
        keys = (key for key, _ in self.dataset if key != RATE_IS_STATED)
        return {key: values if len(values := self.values(key)) > 1 else values[0] for key in keys}

    @classmethod
    def from_json(cls, rows: str, described: Mapping[str, Any]) -> "Legend":
        notes = {name: Note.from_json(note) for name, note in described.get("fields", {}).items()}
        dataset = tuple(
            (key, value)
            for key, values in described.items()
            if key not in (*_LISTS, "fields", EPISODE_RATES)
            for value in (values if isinstance(values, list) else [values])
        )
        lists: dict[str, Any] = {name: tuple(described[key]) for key, name in _LISTS.items() if key in described}
        return cls(rows, dataset=dataset, **lists).with_notes(notes)
