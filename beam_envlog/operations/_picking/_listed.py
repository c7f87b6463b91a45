"""Matches the rows of a list to episodes, and refuses a list whose rows match none, or too many."""

import functools
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import ClassVar

import numpy as np

from beam_envlog._lists._id_files import ListRow, is_heading
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation, Uses

_LISTED_IDS = 3


# What was seen of a list in one source: that source, one of the kinds below, and pairs of a row and an origin.
Sighting = tuple[str, str, bytes]
_MATCH, _NAMESAKE, _ELSEWHERE = "match", "namesake", "elsewhere"


class ByListedIds(Operation):
    """An id stands for that episode, or for all of its pieces.

    Attributes:
        sighted: What was seen before the job, of episodes that may not reach the operation. It is None if some of those
            are not known, so that a row may rightly match nothing.
        is_settled: Every row is known to name one episode, so the job need not look.
    """

    what_is_listed: ClassVar[str] = "listed ids"
    sighted: frozenset[Sighting] | None = frozenset()
    is_settled = False

    @property
    def uses(self) -> Uses:
        return Uses()

    @property
    def listed(self) -> Sequence[ListRow]:
        """The rows, in an order that is the same in every process."""
        raise NotImplementedError

    def may_match_nothing(self, row: int) -> bool:
        return False

    @functools.cached_property
    def _packed(self) -> bytes:
        return zlib.compress(pickle.dumps(self._attributes()), 1)

    def __getstate__(self) -> bytes:
        """Beam pickles an operation many times and compresses it slowly, so a long list is packed once."""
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
                # Of a damaged episode only the id is known.
                yield slot, row, not lengths[slot] or listed[row].matches(sources[slot], lengths[slot])

    def sightings(self, block: Block, is_meant: bool = True) -> set[Sighting]:
        """Unless `is_meant`, the operation is not for these episodes, which then only show that a row is no mistake."""
        sources, origins = block.values("source"), block.values("origin")
        seen: dict[tuple[str, str], list[tuple[int, int]]] = {(source, _ELSEWHERE): [] for source in set(sources)}
        for slot, row, matches in self.candidates(block):
            kind = _NAMESAKE if not matches else _MATCH if is_meant else _ELSEWHERE
            seen.setdefault((sources[slot], kind), []).append((row, origins[slot]))
        return {(*key, np.array(pairs, np.int64).tobytes()) for key, pairs in seen.items()}

    def refuse_shared_ids(self, sightings: Set[Sighting]) -> None:
        by_source = {source: _pairs(own, _MATCH) for source, own in _by_source(sightings).items()}
        rows = np.concatenate([np.zeros(0, np.int64), *(pairs[:, 0] for pairs in by_source.values())])
        if shared := np.flatnonzero(np.bincount(rows) > 1).tolist():
            first = min(shared, key=lambda row: self.listed[row].id)
            sources = [source or "the source" for source, pairs in sorted(by_source.items()) if first in pairs[:, 0]]
            raise UsageError(
                f"{self.title}: of the {self.what_is_listed}, {len(shared):,} match several episodes, such as "
                f"{self.listed[first].id!r} in {' and '.join(sources)}. Say which is meant in a column source or "
                "num_steps, with a row for each."
            )

    def refuse_unknown_ids(self, sightings: Set[Sighting]) -> None:
        """Rows whose source is another dataset are passed over."""
        listed, sources = self.listed, {source for source, _, _ in sightings}
        is_known = np.zeros(len(listed), bool)
        is_known[_pairs(sightings, _MATCH, _ELSEWHERE)[:, 0]] = True

        @functools.cache
        def is_read(source: str) -> bool:
            return any(ListRow("", source).matches(own, None) for own in sources)

        named = {row.source for row in listed if not is_heading(row.id)}
        if named and not any(is_read(source) or _exists(source, sources) for source in named):
            raise UsageError(
                f"{self.title}: all {self.what_is_listed} are for other sources, such as {min(named)!r}, and those "
                "are not "
                "there. If the dataset was moved, correct the column source. If that column holds no paths, rename it."
            )
        unknown = [
            row
            for row in np.flatnonzero(~is_known).tolist()
            if is_read(listed[row].source) and not is_heading(listed[row].id) and not self.may_match_nothing(row)
        ]
        if unknown:
            examples = ", ".join(map(repr, sorted(listed[row].id for row in unknown)[:_LISTED_IDS]))
            namesakes = len(np.intersect1d(unknown, _pairs(sightings, _NAMESAKE)[:, 0]))
            cause = f" Of these, {namesakes:,} differ only in source or num_steps, as after renumbering." * bool(
                namesakes
            )
            raise UsageError(
                f"{self.title}: of the {self.what_is_listed}, {len(unknown):,} match no episode, such as {examples}."
                f"{cause} An id starts with the name of its folder or file, which may have changed. Correct or delete "
                "those rows. If they are for another dataset, name that in a column source."
            )


def _exists(source: str, neighbours: Iterable[str]) -> bool:
    """A row's source is the end of a path, which may start in the current folder or in one above those that are
    read.
    """
    folders = {folder for own in neighbours for folder in Path(own).parents}
    return "://" in source or any((folder / source).exists() for folder in (Path(), *folders))


def of_source(name: str) -> Sighting:
    """Says only that this source is read."""
    return name, _ELSEWHERE, b""


def as_elsewhere(sightings: Set[Sighting]) -> frozenset[Sighting]:
    """So that the job, which meets the same episodes again, counts none twice."""
    return frozenset((source, _ELSEWHERE if kind == _MATCH else kind, pairs) for source, kind, pairs in sightings)


def _by_source(sightings: Set[Sighting]) -> dict[str, list[Sighting]]:
    found: dict[str, list[Sighting]] = {}
    for sighting in sightings:
        found.setdefault(sighting[0], []).append(sighting)
    return found


def _pairs(sightings: Iterable[Sighting], *kinds: str) -> Array:
    joined = b"".join(pairs for _, kind, pairs in sightings if kind in kinds)
    return np.unique(np.frombuffer(joined, np.int64).reshape(-1, 2), axis=0)
