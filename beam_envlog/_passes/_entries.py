"""A table with an entry for each source episode: what it is known by, and what became of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._model._facts import WHOLE

# An outcome is the position of the operation that dropped the episode, or one of these.
WRITTEN, DAMAGED, EMPTY = -1, -2, -3
FILTERED = -4  # An earlier release did not note which operation it was.
NEW = -5  # No job has read it yet.

OPEN = 1  # It may still have been being recorded.
STORED_KEY = 2  # Its source gave the key, which therefore says nothing of the numbers that it has there.
RICH = 4  # No other recording would have the same numbers by chance.
UNREADABLE = 8  # It was damaged when its source was last looked at.
VACATED = 16  # Its source was seen without it, so its name may have gone to another episode.
DUE = 32  # It is to be run through the recipe again, as soon as a source has it.
REMOVED = 64  # The output has had it.
UPGRADED = 128  # An earlier release has converted it, so the output may have another key for it.
UNPLACED = 256  # An earlier release has converted it, and it is not known which episode of the output it became.

NO_ORIGIN = -1
UNKNOWN = 0  # This stands for a hash that was not taken.
CONTENT = ("key", "details", "pictures", "start", "scores", "length")
NAMING = ("id", "source", "first_step")
COLUMNS: dict[str, tuple[Any, Any]] = {
    "origin": (np.int64, NO_ORIGIN),
    "outcome": (np.int32, WRITTEN),
    "flags": (np.int16, 0),
    "segment": (np.int32, 0),
    "number": (np.int64, 0),  # This is its place in the segment.
    "id": (object, ""),  # This lacks parent folders. It is empty in a log, where the number gives it.
    "source": (object, ""),  # A record has this only where it is not the source that was read.
    "first_step": (np.int64, WHOLE),
    "first_id": (object, ""),  # The output has this id and this source for it, if they are others than it has now.
    "first_source": (object, ""),
    "key": (np.uint64, UNKNOWN),
    "details": (np.uint64, UNKNOWN),  # This and the next three are as `_fingerprints` takes them.
    "pictures": (np.uint64, UNKNOWN),
    "start": (np.uint64, UNKNOWN),
    "scores": (np.uint64, 0),
    "length": (np.int64, 0),
}


@dataclass(eq=False)
class Entries:
    """A column takes no room until it is asked for, as the episodes of a log need few."""

    count: int
    columns: dict[str, Array] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Array:
        if name not in self.columns:
            dtype, default = COLUMNS[name]
            self.columns[name] = np.full(self.count, default, dtype)
        return self.columns[name]

    def has(self, flags: int) -> Array:
        """Which entries have any of these flags."""
        return np.asarray(self["flags"] & flags != 0)

    def take(self, rows: Array) -> "Entries":
        return Entries(len(rows), {name: values[rows] for name, values in self.columns.items()})

    def copy(self, names: Iterable[str], rows: Array, other: "Entries", its_rows: Array) -> None:
        """Sets these columns in some rows to the values of another table."""
        for name in names:
            if name in self.columns or name in other.columns:
                self[name][rows] = other[name][its_rows]

    @classmethod
    def join(cls, parts: Sequence["Entries"]) -> "Entries":
        names = [name for name in COLUMNS if any(name in part.columns for part in parts)]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        return cls(sum(part.count for part in parts), columns)
