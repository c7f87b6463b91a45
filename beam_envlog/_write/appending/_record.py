"""What a dataset remembers of every source episode that it was made from, written or not."""

import base64
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _facts
from beam_envlog._model._columns import Array, object_array
from beam_envlog._passes import _entries, _tally
from beam_envlog._passes._entries import COLUMNS, Entries
from beam_envlog._passes._tally import Outcome
from beam_envlog._system import _stored_paths

_WORDS = {
    _entries.WRITTEN: _tally.WRITTEN,
    _entries.DAMAGED: _tally.DAMAGED,
    _entries.EMPTY: _tally.NO_STEPS,
    _entries.FILTERED: "filtered",
}
_NAMED_IDS = 3
_LOCATIONS = ("source", "first_source")


class Seen(NamedTuple):
    """A segment as it was when its episodes were last looked at.

    Attributes:
        first_id: The id that it makes for its first episode. A dataset of ours stores its ids, and has none here.
        parents: The folders that the plan has put before its ids, by their stems.
        mark: A hash of the names, sizes and times of its own files.
        shared_mark: The same for the files that all segments of its source depend on.
        lineage: For a dataset of ours, the job that began it.
    """

    source: str
    format: str = ""
    is_log: bool = False
    first_id: str = ""
    parents: Mapping[str, str] = {}
    mark: str = ""
    shared_mark: str = ""
    lineage: str = ""


class Record(NamedTuple):
    """An entry's segment is a place in `segments`, and an outcome from 0 on is a place in `titles`."""

    segments: Sequence[Seen]
    entries: Entries
    titles: Sequence[str] = ()

    def of_segments(self, name: str, rows: Array | slice = slice(None)) -> Array:
        """An attribute of each entry's segment."""
        values = object_array([getattr(seen, name) for seen in self.segments])
        return np.asarray(values[self.entries["segment"][rows]])

    @property
    def are_logged(self) -> Array:
        return np.asarray(np.array([seen.is_log for seen in self.segments], bool)[self.entries["segment"]])

    def plain_ids(self, rows: Array) -> list[str]:
        stems = [_facts.stem_of(seen.first_id) if seen.is_log else None for seen in self.segments]
        entries = self.entries.take(rows)
        columns = (entries[name].tolist() for name in ("segment", "number", "id"))
        return [id if stems[segment] is None else f"{stems[segment]}{number}" for segment, number, id in zip(*columns)]

    def ids(self, rows: Array) -> list[str]:
        """As their sources gave them when they were last listed."""
        pairs = zip(self.plain_ids(rows), self.of_segments("parents", rows))
        return [parents.get(_facts.stem_of(id), "") + id if parents else id for id, parents in pairs]

    def output_ids(self, rows: Array) -> list[str]:
        return [first or id for first, id in zip(self.entries.take(rows)["first_id"], self.ids(rows))]

    def named(self, marks: Array) -> str:
        """The marked entries, for a message."""
        ids = self.output_ids(np.flatnonzero(marks)[:_NAMED_IDS])
        return ", ".join(ids) + f" and {marks.sum() - len(ids):,} more" * int(marks.sum() > len(ids))

    def homes(self, rows: Array) -> list[str]:
        """Their fact `source`. For the episodes of a dataset of ours, that is what it was made from."""
        return [own or read for own, read in zip(self.entries.take(rows)["source"], self.of_segments("source", rows))]

    def outcomes(self, rows: Array, num_operations: int) -> list[Outcome]:
        """In the terms of a tally, for a record whose titles start with those of the job's operations."""
        codes = self.entries["outcome"][rows].tolist()
        return [_WORDS[code] if code < 0 else code if code < num_operations else self.titles[code] for code in codes]

    def retitled(self, outcomes: Sequence[Outcome], titles: Sequence[str]) -> "Record":
        """For a job whose operations have these titles. Each title so far has a position there, or stays a text."""
        codes, every = self.entries["outcome"], list(titles)
        changed = codes.copy()
        for code in np.unique(codes[codes >= 0]).tolist():
            if isinstance(outcome := outcomes[code], str):
                every.append(outcome)
            changed[codes == code] = len(every) - 1 if isinstance(outcome, str) else outcome
        return Record(self.segments, Entries(self.entries.count, self.entries.columns | {"outcome": changed}), every)

    def to_json(self, output: str) -> dict[str, Any]:
        """In the order of the origins, and without the segments that have no entries."""
        entries, store = self.entries, functools.cache(lambda place: place and _stored_paths.stored(place, output))
        if (np.diff(entries["origin"]) < 0).any():
            entries = entries.take(np.argsort(entries["origin"], kind="stable"))
        is_used = np.bincount(entries["segment"], minlength=len(self.segments)) > 0
        columns = entries.columns | {"segment": (np.cumsum(is_used) - 1)[entries["segment"]]}
        sources = list({seen.source for seen in self.segments if seen.source})
        names = [n for n in COLUMNS if n == "origin" or (n in columns and (columns[n] != COLUMNS[n][1]).any())]
        return {
            "segments": [[store(seen.source), *seen[1:]] for seen, used in zip(self.segments, is_used) if used],
            "columns": {name: _packed(name, columns[name], store) for name in names},
            "titles": list(map(_stored_paths.TextStorer(output, sources), self.titles)),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], output: str) -> "Record":
        restore = functools.cache(functools.partial(_stored_paths.restored, output=output))
        columns = {name: _unpacked(name, packed, restore) for name, packed in stored["columns"].items()}
        return cls(
            [Seen(restore(source), *rest) for source, *rest in stored["segments"]],
            Entries(len(columns["origin"]), columns),
            [_stored_paths.restored_text(title, output) for title in stored["titles"]],
        )


def _packed(name: str, values: Array, store: Callable[[str], str]) -> Any:
    if name in _LOCATIONS:
        places = {place: number for number, place in enumerate(dict.fromkeys(values.tolist()))}
        return [list(map(store, places)), _packed("number", np.array([places[own] for own in values]), store)]
    if values.dtype == object:
        return values.tolist()
    if values.dtype.kind == "i":  # Neighbours differ by little.
        values = np.diff(values, prepend=0)
        values = values.astype(np.min_scalar_type(-int(np.abs(values).max(initial=0)) - 1))
    return [values.dtype.str, base64.b64encode(values.tobytes()).decode()]


def _unpacked(name: str, packed: Any, restore: Callable[[str], str]) -> Array:
    if name in _LOCATIONS:
        return np.asarray(object_array(list(map(restore, packed[0])))[_unpacked("number", packed[1], restore)])
    if (dtype := COLUMNS[name][0]) is object:
        return object_array(packed)
    values = np.frombuffer(base64.b64decode(packed[1]), np.dtype(str(packed[0])))
    return np.asarray(values.astype(dtype) if dtype is np.uint64 else np.cumsum(values, dtype=dtype))
