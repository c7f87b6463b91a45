"""The second pass of `diff`: reads the pairs whose digests differ, and compares those fields value by value."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beam_envlog._analysis.difference import _values
from beam_envlog._analysis.difference._gaps import Gap
from beam_envlog._analysis.difference._matching import Pairs
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array

_HELD_BYTES = 64 << 20  # This much of side A is held, while its partners are read from side B.
_Values = tuple[dict[str, Array], dict[str, Any]]  # These are an episode's columns and its single values.


@dataclass
class Findings:
    """`known` is what matching has found, and `changed` has each episode's id and fields by its index on side A."""

    known: dict[str, Any] = field(default_factory=dict)
    changed: dict[int, tuple[str, list[str]]] = field(default_factory=dict)
    gaps: dict[str, Gap] = field(default_factory=dict)

    def merge(self, other: "Findings") -> None:
        self.known |= other.known
        self.changed |= other.changed
        for name, gap in other.gaps.items():
            self.gaps.setdefault(name, Gap()).merge(gap)

    def as_json(self) -> dict[str, Any]:
        known, schema = self.known, self.known["schema"]
        lists = (known["added"], known["removed"], self.changed, *schema.values())
        described = {key: known[key] for key in ("meaning", "episode_meaning", "attributes", "tasks")}
        return {
            "equal": not any((*lists, *described.values())),
            **{key: known[key] for key in ("episodes", "renamed", "added", "removed")},
            "changed": dict(self.changed[index] for index in sorted(self.changed)),
            "fields": {name: self.gaps[name].as_json() for name in sorted(self.gaps)},
            "schema": schema,
            **described,
        }


def compare(pairs: Pairs, options: ReadOptions, on_progress: Callable[[int], None]) -> Findings:
    findings, indices_in_a = Findings(), pairs.a.indices()
    doubtful = [name for place, name in enumerate(pairs.names) if pairs.differs[:, place].any()]
    # Which of two like-named fields has the suffix depends on what is read, so then the same is read as before.
    if not any("~" in name for name in (*doubtful, *(options.fields or ()))):
        options = dataclasses.replace(options, fields=tuple(map(_values.name_to_read, doubtful)))
    for part in pairs.a.split(1 + pairs.a.decoded_bytes // _HELD_BYTES):
        held, rows = dict(_episodes(part, options)), indices_in_a.searchsorted(part.indices())
        row_of = dict(zip(pairs.indices_in_b[rows].tolist(), rows.tolist()))
        for index_in_b, b in _episodes(pairs.b.only(pairs.indices_in_b[rows]), options):
            row = row_of[index_in_b]
            names = [pairs.names[place] for place in np.flatnonzero(pairs.differs[row]).tolist()]
            index = int(indices_in_a[row])
            _compare_episodes(held.pop(index), b, names, index, pairs.ids[row], findings)
            on_progress(1)
    return findings


def _episodes(episodes: EpisodeRange, options: ReadOptions) -> Iterator[tuple[int, _Values]]:
    for run in (run for item in episodes.read(options) if isinstance(item, Block) for run in item.runs()):
        columns, edges = _values.columns_of(run.compacted()), run.bounds.tolist()
        for index, start, stop, singles in zip(run.values("index"), edges, edges[1:], _values.single_values(run)):
            yield index, ({name: column[start:stop] for name, column in columns.items()}, singles)


def _compare_episodes(a: _Values, b: _Values, names: list[str], index: int, id_: str, findings: Findings) -> None:
    """Of episodes of unequal lengths, the rows that both have are compared."""
    length, changed = min(a[1]["num_steps"], b[1]["num_steps"]), []
    for name in names:
        gap = Gap(episodes=1)
        if name in a[0] or name in b[0]:
            columns = (own[name][:length] if name in own else np.full(length, None) for own in (a[0], b[0]))
            if len(rows := np.flatnonzero(gap.differing_rows(*columns))):
                gap.rows, gap.first = len(rows), (index, id_, int(rows[0]))
        elif gap.values_differ(a[1].get(name), b[1].get(name)):
            gap.first = index, id_, None
        if gap.first:
            changed.append(name)
            findings.gaps.setdefault(name, Gap()).merge(gap)
    if changed:
        findings.changed[index] = id_, changed
