"""The entry that a run adds to a manifest's `history`."""

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._model import _facts
from beam_envlog._model._columns import Array
from beam_envlog._write.appending._record import Record

Changes = dict[str, dict[str, Any]]
CHANGES = ("added", "removed", "restored", "relabelled", "replaced")
_MOST_ADDED_IDS = 1000  # The others are few, or are in the recipe's lists anyway.


def changes_of(record: Record, marks: Mapping[str, Array]) -> Changes:
    """For each kind of change that any entry has a mark for, their `count` and their `ids` in the output."""
    found = {}
    for name in (name for name in CHANGES if name in marks):
        if len(rows := np.flatnonzero(marks[name])):
            named = rows[: _MOST_ADDED_IDS if name == "added" else None]
            pairs = zip(record.output_ids(named), record.entries.take(named)["first_step"].tolist())
            ids = [id and _facts.full_id(id, first_step) for id, first_step in pairs]
            found[name] = {"count": len(rows), "ids": list(filter(None, ids))}
    return found


def extended(earlier: Mapping[str, Any] | None, job_id: str, episodes: int, changes: Changes) -> list[dict[str, Any]]:
    """`episodes` is how many the dataset has afterwards."""
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    entry = {"time": time, "job": job_id, "episodes": episodes, **changes}
    return [*(earlier["history"] if earlier else ()), *[entry] * bool(changes)]
