"""What the rows and fields of some episodes mean."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_envlog._model import _tree
from beam_envlog.errors import UsageError

ACTION_FIELDS = ("action", "reward", "discount")
FLAGS = ("is_first", "is_last", "is_terminal", "step_type")
METADATA = "metadata"  # starts the name of anything in an episode's metadata


class Note(NamedTuple):
    """The meaning of one field."""

    description: str = ""
    labels: tuple[str, ...] = ()  # the name of each number
    dimensions: tuple[str, ...] | None = ()  # None where merged sources disagree

    def union(self, other: "Note") -> "Note":
        names = {self.dimensions, other.dimensions} - {()}
        known = set(self.labels)
        return Note(
            self.description or other.description,
            (*self.labels, *(label for label in dict.fromkeys(other.labels) if label not in known)),
            None if len(names) > 1 else next(iter(names), ()),
        )


@dataclass(frozen=True)
class Legend:
    rows: str = "rlds"  # what a row is: "rlds", "logged", "transitions", "rllib" or "windows"
    action_fields: tuple[str, ...] = ACTION_FIELDS  # the fields that a filler row has no value for
    notes: tuple[tuple[str, Note], ...] = ()  # by the field's name
    # description, license, citation, fps and robot_type. A key repeats where merged sources differ.
    dataset: tuple[tuple[str, Any], ...] = ()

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

    def replace(self, **changes: Any) -> "Legend":
        return dataclasses.replace(self, **changes)

    def with_notes(self, notes: Mapping[str, Note]) -> "Legend":
        joined = dict(self.notes) | dict(notes)
        return self.replace(notes=tuple((name, joined[name]) for name in sorted(joined) if joined[name] != Note()))

    def with_notes_moved(self, move: Callable[[str], str | None]) -> "Legend":
        moved = {new: note for name, note in self.notes if (new := move(name)) is not None}
        return self.replace(notes=()).with_notes(moved)

    def without_notes(self, *groups: str) -> "Legend":
        return self.with_notes_moved(lambda name: None if _tree.is_within(name, groups) else name)

    def union(self, other: "Legend") -> "Legend":
        """Labels keep the numbers that they have here."""
        if self == other:
            return self
        if self.rows != other.rows:
            raise UsageError(f"Rows of two kinds, {self.rows} and {other.rows}, cannot share a dataset. Write two.")
        action_fields, dataset = (
            tuple(dict.fromkeys(both))
            for both in (self.action_fields + other.action_fields, self.dataset + other.dataset)
        )
        notes = {name: self.note(name).union(note) for name, note in other.notes}
        return self.replace(action_fields=action_fields, dataset=dataset).with_notes(notes)

    def renumberings(self, target: "Legend") -> dict[str, list[int]]:
        """For each field whose labels have other numbers in `target`, the new number of each."""
        found = {}
        for name, note in self.notes:
            labels = target.note(name).labels
            if note.labels != labels[: len(note.labels)]:
                numbers = {label: number for number, label in enumerate(labels)}
                found[name] = [numbers[label] for label in note.labels]
        return found

    def to_json(self) -> dict[str, Any]:
        fields = {name: {key: value for key, value in note._asdict().items() if value} for name, note in self.notes}
        dataset = {key: values if len(values := self.values(key)) > 1 else values[0] for key, _ in self.dataset}
        return dataset | {"moves": list(self.action_fields), "fields": fields}

    @classmethod
    def from_json(cls, rows: str, described: Mapping[str, Any]) -> "Legend":
        notes = {
            name: Note(note.get("description", ""), tuple(note.get("labels", ())), tuple(note.get("dimensions", ())))
            for name, note in described.get("fields", {}).items()
        }
        dataset = tuple(
            (key, value)
            for key, values in described.items()
            if key not in ("moves", "fields")
            for value in (values if isinstance(values, list) else [values])
        )
        return cls(rows, tuple(described.get("moves", ACTION_FIELDS)), dataset=dataset).with_notes(notes)
