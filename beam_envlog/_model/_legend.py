"""What the rows and fields of some episodes mean."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_envlog._model import _tree
from beam_envlog.errors import UsageError

ACTION_FIELDS = ("action", "reward", "discount")
FLAGS = ("is_first", "is_last", "is_terminal", "step_type")
METADATA = "metadata"  # This starts the name of anything in an episode's metadata.
TIMESTAMP = "timestamp"
RECORDED_TIME = f"source_{TIMESTAMP}"  # A LeRobot dataset has the true times here, where its clock cannot show them.
RATE_IS_STATED = "rate_is_stated"  # This key of a legend's `dataset` says that the rate overrules recorded times.
EPISODE_RATES = "episode_rates"  # A manifest has this beside the legend where its episodes differ in their rates.
_NUMBERED = re.compile(
    r"(?:motor|joint|j|q|dof|axis|dim|dimension|index|value|feature|state|obs|observation|action)?[ _.-]?(\d{1,6})",
    re.IGNORECASE,
)
# The keys are those of a manifest.
_LISTS = {
    "moves": "action_fields",
    "events": "event_fields",
    "tasks": "task_fields",
    "differences": "difference_fields",
}


class Note(NamedTuple):
    """The meaning of one field."""

    description: str = ""
    labels: tuple[str, ...] = ()  # These are the names of the numbers 0, 1 and so on.
    dimensions: tuple[str, ...] | None = ()  # These are None where some episodes are known to mean something else.
    details: str = ""  # This is JSON for what only the source's format says of the field, and a copy says again.

    def shown(self) -> dict[str, Any]:
        """What it says to people."""
        return {key: value for key, value in self._asdict().items() if value and key != "details"}

    def union(self, other: "Note") -> "Note":
        dimensions = agreed_names(self.dimensions, other.dimensions)
        known = set(self.labels)
        labels = (*self.labels, *(label for label in dict.fromkeys(other.labels) if label not in known))
        return Note(self.description or other.description, labels, dimensions, self.details or other.details)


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
        task_fields: The fields or metadata that have been set as the task, the latest first.
        difference_fields: Action fields that were computed as the difference to the next row.
    """

    rows: str = "rlds"
    action_fields: tuple[str, ...] = ACTION_FIELDS
    notes: tuple[tuple[str, Note], ...] = ()
    dataset: tuple[tuple[str, Any], ...] = ()
    event_fields: tuple[str, ...] = ()
    task_fields: tuple[str, ...] = ()
    difference_fields: tuple[str, ...] = ()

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

    def with_value(self, key: str, value: Any) -> "Legend":
        """With this one value for a key of `dataset`, or with none."""
        others = tuple(entry for entry in self.dataset if entry[0] != key)
        return self.replace(dataset=others if value is None else (*others, (key, value)))

    def with_dimension_names(self, names: Mapping[str, Sequence[str] | None]) -> "Legend":
        given = {name: None if own is None else tuple(own) for name, own in names.items()}
        return self.with_notes({name: self.note(name)._replace(dimensions=own) for name, own in given.items()})

    def replace(self, **changes: Any) -> "Legend":
        return dataclasses.replace(self, **changes)

    def with_notes(self, notes: Mapping[str, Note]) -> "Legend":
        joined = dict(self.notes) | dict(notes)
        return self.replace(notes=tuple((name, joined[name]) for name in sorted(joined) if joined[name] != Note()))

    def with_notes_moved(self, move: Callable[[str], str | None]) -> "Legend":
        moved = {new: note for name, note in self.notes if (new := move(name)) is not None}
        kinds = ("event_fields", "task_fields", "difference_fields")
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

    def reorderings(self, target: "Legend") -> dict[str, list[int]]:
        """For each field whose dimensions are in another order in `target`, where each of them is now."""
        found = {}
        for name, names in self.dimension_names.items():
            wanted = target.note(name).dimensions
            if wanted and wanted != names and is_reordering(names, wanted):
                found[name] = [names.index(dimension) for dimension in wanted]
        return found

    def is_aligned_with(self, target: "Legend") -> bool:
        """Whether the same numbers mean the same under both."""
        return self is target or not (self.renumberings(target) or self.reorderings(target))

    def to_json(self) -> dict[str, Any]:
        fields = {name: {key: value for key, value in note._asdict().items() if value} for name, note in self.notes}
        lists = {key: list(names) for key, name in _LISTS.items() if (names := getattr(self, name)) or key == "moves"}
        stated = dict.fromkeys([RATE_IS_STATED] if self.values(RATE_IS_STATED) else [], True)
        return self.dataset_json() | stated | lists | {"fields": fields}

    def dataset_json(self) -> dict[str, Any]:
        keys = (key for key, _ in self.dataset if key != RATE_IS_STATED)
        return {key: values if len(values := self.values(key)) > 1 else values[0] for key in keys}

    @classmethod
    def from_json(cls, rows: str, described: Mapping[str, Any]) -> "Legend":
        notes = {
            name: Note(
                note.get("description", ""),
                tuple(note.get("labels", ())),
                tuple(note.get("dimensions", ())),
                note.get("details", ""),
            )
            for name, note in described.get("fields", {}).items()
        }
        dataset = tuple(
            (key, value)
            for key, values in described.items()
            if key not in (*_LISTS, "fields", EPISODE_RATES)
            for value in (values if isinstance(values, list) else [values])
        )
        lists: dict[str, Any] = {name: tuple(described[key]) for key, name in _LISTS.items() if key in described}
        return cls(rows, dataset=dataset, **lists).with_notes(notes)
