"""What a dataset remembers of each unit that it was made from, and of the episodes in it."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._passes._tally import DAMAGED, Outcome, Tally

NOT_READ = -1


class Known(NamedTuple):
    """A unit as it was when it was last read.

    Attributes:
        files: The size, time and digest of each, by its name within the unit.
        episodes: For each its fingerprint and a hash of its id. After them come those that have left the unit, with 0
            for the id. It is None if no fingerprints were taken.
        pending: By row, the origin and the outcome of each episode that was damaged or still being recorded.
        origins: While a job runs, the origin under which it reads each row.
    """

    location: str
    files: Mapping[str, Sequence[Any]]
    sample: str
    episodes: Array | None = None
    pending: Mapping[int, tuple[int, Outcome]] = {}
    origins: Array | None = None

    def to_json(self) -> list[Any]:
        table = None if self.episodes is None else base64.b64encode(self.episodes.astype("<u8").tobytes()).decode()
        return [*self[:3], table, [[row, *entry] for row, entry in self.pending.items()]]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Known":
        location, files, sample, table, pending = stored
        episodes = None if table is None else np.frombuffer(base64.b64decode(table), "<u8").reshape(-1, 2)
        return cls(location, files, sample, episodes, {row: (origin, outcome) for row, origin, outcome in pending})


def completed(units: Sequence[Known], tally: Tally) -> list[Known]:
    """With what the job has found. Work that it took over may have come without fingerprints."""
    starts = sorted(tally.fingerprints)
    values = np.concatenate([np.zeros(0, np.uint64), *map(tally.fingerprints.__getitem__, starts)])
    read = np.concatenate([np.zeros(0, np.int64), *(s + np.arange(len(tally.fingerprints[s])) for s in starts)])
    outcomes = tally.outcomes | {episode.episode_index: DAMAGED for episode in tally.damaged}
    undecided, found = np.array(sorted(outcomes), np.int64), []
    for unit in units:
        if unit.origins is not None and unit.episodes is not None:
            rows = np.flatnonzero(unit.origins != NOT_READ)
            origins = unit.origins[rows]
            places, episodes = read.searchsorted(origins), unit.episodes.copy()
            if (places < len(read)).all() and np.array_equal(read[places], origins):
                episodes[rows, 0] = values[places]
                marks = np.isin(origins, undecided) if len(undecided) else np.zeros(len(rows), bool)
                pairs = zip(rows[marks].tolist(), origins[marks].tolist())
                pending = {**unit.pending, **{row: (origin, outcomes[origin]) for row, origin in pairs}}
                unit = unit._replace(episodes=episodes, pending=pending)
            else:
                unit = unit._replace(episodes=None)
        found.append(unit._replace(origins=None))
    return found
