"""Matches the rows of a list to episodes, and refuses a list whose rows match none, or too many."""

import functools
import json
import pickle
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from beam_envlog._lists import _locating
from beam_envlog._lists._id_files import ListRow, is_heading
from beam_envlog._lists._locating import IdIndex, KeysAt, piece_of, whole_of
from beam_envlog._model import _episode_keys, _facts
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._identity import hash_names
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation, Uses

_LISTED_IDS = 3


# What was seen of a list in one source: that source, one of the kinds below, and pairs of a row and an origin.
Sighting = tuple[str, str, bytes]
_MATCH, _NAMESAKE, _ELSEWHERE = "match", "namesake", "elsewhere"
_IDS = "ids"  # In place of pairs, this kind has JSON of the rows that match another id than their own, with that id.


class ByListedIds(Operation):
    """An id, or the end of one, stands for that episode, or for all of its pieces. Where a row has a key, that decides.

    Which of several equal episodes a row means cannot be seen in one block, so `located` finds that out before the
    work. A row that it has left open matches any episode with its key, and is refused afterwards if there were several.

    Attributes:
        sighted: What was seen before the job, of episodes that may not reach the operation. It is None if some of those
            are not known, so that a row may rightly match nothing.
        is_settled: Every row is known to name one episode, so the job need not look.
        meant: For rows with keys, the episodes that `_locating.locate` has found.
        exact: The rows that have the whole id of one episode, and so do not mean another whose id ends in that.
    """

    what_is_listed: ClassVar[str] = "listed ids"
    sighted: frozenset[Sighting] | None = frozenset()
    is_settled = is_located = False
    meant: Mapping[int, tuple[ListRow, ...]] = {}
    exact: frozenset[int] = frozenset()

    @property
    def uses(self) -> Uses:
        return Uses()

    @property
    def listed(self) -> Sequence[ListRow]:
        """The rows, in an order that is the same in every process."""
        raise NotImplementedError

    def around_a_cut(self) -> tuple[Self, Self]:
        """Two lists that do the work of this one: for whole episodes, and for the pieces that they then become."""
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
    def keyed(self) -> dict[int, ListRow]:
        return {row: entry for row, entry in enumerate(self.listed) if entry.key}

    @functools.cached_property
    def _open_rows(self) -> dict[str, list[int]]:
        """By key, the rows that the job must match by that."""
        found: dict[str, list[int]] = {}
        for row, entry in self.keyed.items():
            if row not in self.meant or any(not episode.id for episode in self.meant[row]):
                found.setdefault(entry.key, []).append(row)
        return found

    @functools.cached_property
    def _open_lengths(self) -> set[int | None]:
        return {self.listed[row].num_steps for rows in self._open_rows.values() for row in rows}

    @functools.cached_property
    def _rows_by_name(self) -> dict[tuple[str, str], list[tuple[int, str]]]:
        """By id and source, the rows that mean such an episode, each with the key that it must have, if any."""
        found: dict[tuple[str, str], list[tuple[int, str]]] = {}
        for row, episodes in self.meant.items():
            for episode in (own for own in episodes if own.id):
                found.setdefault((episode.id, episode.source), []).append((row, episode.key))
        return found

    @functools.cached_property
    def needs_keys(self) -> bool:
        """Whether the job must take keys to match some rows."""
        return bool(self._open_rows) or any(episode.key for own in self.meant.values() for episode in own)

    @functools.cached_property
    def _index(self) -> IdIndex:
        return IdIndex((row, entry.id) for row, entry in enumerate(self.listed) if row not in self.meant)

    def located(
        self,
        episodes: Sequence[ListRow],
        keys_at: KeysAt,
        may_be_renamed: bool = False,
        pinned: _locating.Located | None = None,
    ) -> Self:
        """For these episodes, which are all that there are. The arguments are those of `_locating.locate`.

        `pinned` has the rows whose episodes are known already.
        """
        whole, partial, listed = set[int](), set[int](), self.listed
        index = IdIndex((row, entry.id) for row, entry in enumerate(listed) if not entry.key)
        for id, source, num_steps, _ in episodes:
            for row in index.naming(id, source):
                if listed[row].matches(source, num_steps):
                    (whole if listed[row].id == id else partial).add(row)
        meant = dict(pinned or {})
        if keyed := {row: entry for row, entry in self.keyed.items() if row not in meant}:
            meant |= _locating.locate(keyed, episodes, keys_at, may_be_renamed)
        return self.replace(meant=meant, exact=frozenset(whole & partial), is_located=True)

    def effect(self, block: Block) -> list[Hashable]:
        """What a list that has been `located` does to each episode, which is false where it does nothing.

        The block needs only the facts id, key, source, first_step and num_steps.
        """
        raise NotImplementedError

    def _keys(self, block: Block) -> list[str]:
        """It decodes only the episodes whose id or length is listed. The others get no key here."""
        if not self.needs_keys:
            return [""] * len(block)
        if block.knows("key"):
            is_bare = block.is_loaded and not any(block.trees)
            return _facts.taken_keys(block.fact("key")).tolist() if is_bare else _episode_keys.keys_of(block)
        lengths, is_due = self._open_lengths, []
        for id, source, steps, _ in _locating.rows_of(block):
            may_be_long_enough = bool(lengths) and (steps is None or steps in lengths or None in lengths)
            is_due.append(
                may_be_long_enough or (id, source) in self._rows_by_name or bool(self._index.naming(id, source))
            )
        if 2 * sum(is_due) > len(block):  # The job then has them decoded already.
            return _episode_keys.keys_of(block.load())
        taken = (key for part in block.filter(np.array(is_due)) for key in _episode_keys.keys_of(part))
        return [next(taken) if own else "" for own in is_due]

    def candidates(self, block: Block) -> Iterator[tuple[int, int, bool]]:
        """Each episode's slot with a row that has its id or its key, and whether that row means it."""
        listed, index, by_name, open_rows = self.listed, self._index, self._rows_by_name, self._open_rows
        facts = zip(block.ids, *map(block.values, ("id", "source", "num_steps")), self._keys(block))
        for slot, (full, whole, source, length, key) in enumerate(facts):
            for row, needed in by_name.get((whole, source), ()) if by_name else ():
                if (not needed or not key or needed == key) and full.endswith(piece_of(listed[row].id, whole)):
                    yield slot, row, True
            for row in open_rows.get(key, ()):
                if full.endswith(piece_of(listed[row].id, whole)):
                    yield slot, row, True
            for id, steps in ((full, length),) if full == whole else ((whole, None), (full, length)):
                for row in index.naming(id, source):
                    entry = listed[row]
                    if not (entry.key and key) and (entry.id == id or row not in self.exact):
                        # Of a damaged episode only the id is known.
                        yield slot, row, not length or entry.matches(source, steps)

    def sightings(self, block: Block, is_meant: bool = True) -> set[Sighting]:
        """Unless `is_meant`, the operation is not for these episodes, which then only show that a row is no mistake."""
        sources, ids, origins = block.values("source"), block.values("id"), block.values("origin")
        if (is_piece := block.fact("first_step") != _facts.WHOLE).any():  # In a dataset, each has its own origin.
            origins = np.where(is_piece, hash_names(ids).view(np.int64), origins).tolist()
        seen: dict[tuple[str, str], list[tuple[int, int]]] = {(source, _ELSEWHERE): [] for source in set(sources)}
        other_ids: dict[str, list[tuple[int, str]]] = {}
        for slot, row, matches in self.candidates(block):
            kind = _NAMESAKE if not matches else _MATCH if is_meant else _ELSEWHERE
            seen.setdefault((sources[slot], kind), []).append((row, origins[slot]))
            if kind == _MATCH and whole_of(self.listed[row].id, ids[slot]) not in ("", ids[slot]):
                other_ids.setdefault(sources[slot], []).append((row, ids[slot]))
        pairs = {(*key, np.array(own, np.int64).tobytes()) for key, own in seen.items()}
        return pairs | {(source, _IDS, json.dumps(own).encode()) for source, own in other_ids.items()}

    def refuse_shared_ids(self, sightings: Set[Sighting]) -> None:
        """A key without an id stands for all equal episodes."""
        by_source = matches_by_source(sightings)
        rows = np.concatenate([np.zeros(0, np.int64), *(pairs[:, 0] for pairs in by_source.values())])
        if shared := [row for row in np.flatnonzero(np.bincount(rows) > 1).tolist() if self.listed[row].id]:
            first = min(shared, key=lambda row: self.listed[row].id)
            sources = [source or "the source" for source, pairs in sorted(by_source.items()) if first in pairs[:, 0]]
            named = (pair for _, kind, text in sightings if kind == _IDS for pair in json.loads(text))
            ids = sorted({id for row, id in named if row == first})
            which = f" ({', '.join(ids[:_LISTED_IDS])}{', ...' * (len(ids) > _LISTED_IDS)})" if ids else ""
            remedy = "Say which is meant in a column source or num_steps, or by more of its id, with a row for each."
            if self.listed[first].key:
                remedy = "They have the same key. Give that row the id of one and no key, or its key alone to mean all."
            raise UsageError(
                f"{self.title}: of the {self.what_is_listed}, {len(shared):,} match several episodes, such as "
                f"{self.listed[first].id!r} in {' and '.join(sources)}{which}. {remedy}"
            )

    def refuse_unknown_ids(self, sightings: Set[Sighting], excused: Set[ListRow] = frozenset()) -> None:
        """Rows whose source is another dataset are passed over."""
        listed, sources = self.listed, {source for source, _, _ in sightings}
        is_known = np.array([row in excused for row in listed], bool) if excused else np.zeros(len(listed), bool)
        is_known[_pairs(sightings, _MATCH, _ELSEWHERE)[:, 0]] = True
        is_known[[row for row, own in self.meant.items() if own and not piece_of(listed[row].id)]] = True

        @functools.cache
        def is_read(source: str) -> bool:
            return any(ListRow("", source).matches(own, None) for own in sources)

        named = {row.source for row in listed if not is_heading(row.id)}
        is_found = is_known[list(self.keyed)].any()  # A key shows that this is the dataset, wherever it is now.
        if named and not is_found and not any(is_read(source) or _exists(source, sources) for source in named):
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
            examples = ", ".join(map(repr, sorted(listed[row].name for row in unknown)[:_LISTED_IDS]))
            namesakes = len(np.intersect1d(unknown, _pairs(sightings, _NAMESAKE)[:, 0]))
            cause = f" Of these, {namesakes:,} differ only in source or num_steps, as after renumbering." * bool(
                namesakes
            )
            hint = "An id starts with the name of its folder or file, which may have changed."
            if all(listed[row].key for row in unknown):
                hint = "No episode has their keys, so they were deleted, or their numbers have changed."
            raise UsageError(
                f"{self.title}: of the {self.what_is_listed}, {len(unknown):,} match no episode, such as {examples}."
                f"{cause} {hint} Correct or delete "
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


def matches_by_source(sightings: Set[Sighting]) -> dict[str, Array]:
    """For each source, the distinct pairs of a row and an episode that it means."""
    found: dict[str, list[Sighting]] = {}
    for sighting in sightings:
        found.setdefault(sighting[0], []).append(sighting)
    return {source: _pairs(own, _MATCH) for source, own in found.items()}


def _pairs(sightings: Iterable[Sighting], *kinds: str) -> Array:
    joined = b"".join(pairs for _, kind, pairs in sightings if kind in kinds)
    return np.unique(np.frombuffer(joined, np.int64).reshape(-1, 2), axis=0)
