"""The counts that a pass over some episodes keeps."""

import dataclasses
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from beam_envlog._formats._segment import Damaged
from beam_envlog._model._legend import Note
from beam_envlog._passes._entries import Entries
from beam_envlog.operations._counting import Counts

# What became of an episode: the position of the operation that dropped it, or one of the words below.
Outcome = int | str
WRITTEN, DAMAGED, NO_STEPS, OTHER_TRANSFORMS = "written", "damaged", "no steps", "other transforms"
READING = -1  # This is the position before the first step.


@dataclass
class Tally:
    """What became of the episodes of one range, or of one bundle in one transform."""

    key: object = field(default_factory=lambda: uuid.uuid4().hex)  # A replay has the same key, and counts once.
    read: int = 0
    written: int = 0
    dropped: Counter[Outcome] = field(default_factory=Counter)
    damaged: list[Damaged] = field(default_factory=list)
    counts: Counts = field(default_factory=Counter)
    sightings: dict[int, set[tuple[str, str, bytes]]] = field(default_factory=dict)  # Each list's are at its position.
    # These are the names that were seen at each position that looks for some, and at READING.
    seen_names: dict[int, set[str]] = field(default_factory=dict)
    fillers: Counter[bool] = field(default_factory=Counter)  # The episodes written, by whether they end in filler.
    shapes: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # A few sources for each field and shape.
    # It has a few sources for each field and what is known of its dimensions.
    dimensions: dict[tuple[str, Note], set[str]] = field(default_factory=dict)
    whites: dict[tuple[str, int], set[str]] = field(default_factory=dict)  # The sources of each camera and scale.
    depths: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # Where each depth map has each dtype.
    dropped_rows: Counter[int] = field(
        default_factory=Counter
    )  # These are by position, for operations that `drops_rows`.
    entries: list[Entries] = field(default_factory=list)  # Only a job that writes makes them.

    def renumbered(self, positions: Sequence[int]) -> "Tally":
        """For a job in which the operation that this tally has at `n` is at `positions[n]`."""
        dropped = {positions[key] if isinstance(key, int) else key: count for key, count in self.dropped.items()}
        sightings = {positions[key]: values for key, values in self.sightings.items()}
        seen = {key if key == READING else positions[key]: values for key, values in self.seen_names.items()}
        rows = Counter({positions[key]: count for key, count in self.dropped_rows.items()})
        return dataclasses.replace(
            self, dropped=Counter(dropped), dropped_rows=rows, sightings=sightings, seen_names=seen
        )


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for tally in {tally.key: tally for tally in tallies}.values():
        result.read, result.written = result.read + tally.read, result.written + tally.written
        result.damaged += tally.damaged
        result.entries += tally.entries
        for name in ("dropped", "dropped_rows", "counts", "fillers"):
            getattr(result, name).update(getattr(tally, name))
        for name in ("sightings", "seen_names", "shapes", "dimensions", "whites", "depths"):
            for key, values in getattr(tally, name).items():
                getattr(result, name).setdefault(key, set()).update(values)
    return result
