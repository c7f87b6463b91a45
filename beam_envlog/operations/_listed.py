"""Matches the rows of a list to episodes, and says afterwards which rows matched none, or too many."""

import dataclasses
import functools
import pickle
import zlib
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog.operations._id_files import Entry, is_heading
from beam_envlog.operations._step import Step

_LISTED_IDS = 3


class Sighting(NamedTuple):
    """Rows of the list whose ids were met in one source."""

    source: str
    matches: bool  # What else these rows say of their episodes is true as well.
    rows: bytes


@dataclass(frozen=True)
class ByListedIds(Step):
    """An id stands for that episode, or for all of its pieces."""

    what_is_listed: ClassVar[str] = "listed ids"

    @property
    def listed(self) -> Sequence[Entry]:
        """The rows, in an order that is the same in every process."""
        raise NotImplementedError

    def may_match_nothing(self, row: int) -> bool:
        return False

    @functools.cached_property
    def _packed(self) -> bytes:
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return zlib.compress(pickle.dumps(arguments), 1)

    def __getstate__(self) -> bytes:
        """Beam pickles a step many times and compresses it slowly, so a long list is packed once."""
        return self._packed

    def __setstate__(self, packed: bytes) -> None:
        vars(self).update(pickle.loads(zlib.decompress(packed)), _packed=packed)

    @functools.cached_property
    def _rows_by_id(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for row, entry in enumerate(self.listed):
            found.setdefault(entry.id, []).append(row)
        return found

    def candidates(self, block: Block) -> Iterator[tuple[int, int, bool]]:
        """Each episode's slot with a row that has its id, and whether the rest of that row matches."""
        listed, rows_by_id = self.listed, self._rows_by_id
        sources, lengths = block.values("source"), block.values("num_steps")
        for slot, (full, whole) in enumerate(zip(block.ids, block.values("id"))):
            if full != whole:
                for row in rows_by_id.get(whole, ()):
                    yield slot, row, listed[row].matches(sources[slot], None)
            for row in rows_by_id.get(full, ()):
                yield slot, row, listed[row].matches(sources[slot], lengths[slot])

    def observe(self, block: Block) -> set[Sighting]:
        seen: dict[tuple[str, bool], list[int]] = {}
        sources = block.values("source")
        for slot, row, matches in self.candidates(block):
            seen.setdefault((sources[slot], matches), []).append(row)
        return {Sighting(*key, np.array(rows, np.int32).tobytes()) for key, rows in seen.items()}

    def warnings_about(self, observed: Set[Any]) -> Iterator[str]:
        listed, matched = self.listed, _matched_rows(observed)
        source_counts = np.bincount(np.concatenate([np.zeros(0, np.int32), *matched.values()]), minlength=len(listed))
        unmatched = np.flatnonzero(source_counts == 0).tolist()
        headings = {row for row in unmatched if listed[row] == Entry(listed[row].id) and is_heading(listed[row].id)}
        sighted = set(np.frombuffer(b"".join(own.rows for own in observed), np.int32).tolist())
        unknown = [
            row for row in unmatched if row not in headings and (row in sighted or not self.may_match_nothing(row))
        ]
        if unknown:
            examples = ", ".join(map(repr, sorted(listed[row].id for row in unknown)[:_LISTED_IDS]))
            counts = f"{len(listed) - len(headings):,} {self.what_is_listed}, {len(unknown):,}"
            message = f"Of the {counts} match no episode, such as {examples}."
            if namesakes := len(sighted.intersection(unknown)):
                message += f" Of these, {namesakes:,} differ only in source or num_steps, as after renumbering."
            yield message
        if shared := np.flatnonzero(source_counts > 1).tolist():
            first = min(shared, key=lambda row: listed[row].id)
            sources = " and ".join(sorted(source for source, rows in matched.items() if first in rows))
            yield (
                f"Of the {self.what_is_listed}, {len(shared):,} match in several sources, such as "
                f"{listed[first].id!r} in {sources}. To mean one of them, give the list a column source."
            )


def _matched_rows(observed: Set[Sighting]) -> dict[str, Array]:
    """For each source, the rows that match an episode of it."""
    parts: dict[str, list[bytes]] = {}
    for sighting in observed:
        if sighting.matches:
            parts.setdefault(sighting.source, []).append(sighting.rows)
    return {source: np.unique(np.frombuffer(b"".join(own), np.int32)) for source, own in parts.items()}
