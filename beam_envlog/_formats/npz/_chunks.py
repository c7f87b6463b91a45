"""The replay chunks of DreamerV3. Each names its successor, and an episode can run through several."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import KeepsState, Lister, Listing
from beam_envlog._formats._segment import LostSegment, ReadOptions, Segment
from beam_envlog._formats.npz import _archive, _dreamer
from beam_envlog._formats.npz._archive import Archive, ArrayHeader
from beam_envlog._model import _tree
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._columns import Array
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError, _MalformedError

NAME = re.compile(r"\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<rows>\d{1,18})\.npz")
MOVED = "reward is moved up a row, to that on which its action was taken."
MOST_EPISODES = 1 << 20  # This limits all the chunks of a folder.
_SEGMENT_EPISODES = 64


class ChunkFile(NamedTuple):
    stamp: Stamp
    opening: str
    id: str
    successor: str
    fields: Mapping[str, ArrayHeader]
    unreadable: tuple[_tree.Path, ...]
    rows: int
    firsts: Array  # These are the rows on which an episode starts.
    lasts: Array

    @classmethod
    def of(cls, stamp: Stamp, archive: Archive, headers: Mapping[str, ArrayHeader]) -> "ChunkFile":
        name = NAME.fullmatch(_files.basename(stamp.location))
        assert name
        fields = {key: header for key, header in headers.items() if header.is_readable}
        # An early release saved its whole buffer, of which the name says how much was filled.
        rows, stored = int(name["rows"]), headers["is_first"].rows or 0
        if stored < rows:
            raise _MalformedError(f"is_first does not have the {rows:,} rows that the file's name states")
        named = {key: headers[key] for key in ("action", "reward")} | fields
        if uneven := [key for key, header in named.items() if header.rows != stored or key not in fields]:
            raise _MalformedError(f"{uneven[0]} does not have numbers in each of the {stored:,} rows of is_first")
        flags = [archive.marks(key, headers[key])[:rows] for key in ("is_first", "is_last")]
        if max(map(np.count_nonzero, flags)) > MOST_EPISODES:
            raise _MalformedError(f"it is past the limit of {MOST_EPISODES:,} episodes")
        unreadable, (firsts, lasts) = _dreamer.unreadable_among(headers), map(np.flatnonzero, flags)
        return cls(stamp, archive.opening, name["id"], name["successor"], fields, unreadable, rows, firsts, lasts)


class ChunkRows(NamedTuple):
    chunk: ChunkFile
    rows: range


class Recorded(NamedTuple):
    """One episode."""

    stretches: list[ChunkRows]

    @property
    def length(self) -> int:
        return sum(len(stretch.rows) for stretch in self.stretches)

    def id_in(self, folder: str) -> str:
        chunk, rows = self.stretches[0]
        return f"{_files.basename(folder)}/{chunk.id}/{rows.start}"

    @property
    def has_start(self) -> bool:
        return _holds(self.stretches[0].chunk.firsts, self.stretches[0].rows.start)

    @property
    def has_end(self) -> bool:
        return _holds(self.stretches[-1].chunk.lasts, self.stretches[-1].rows.stop - 1)


def _holds(rows: Array, row: int) -> bool:
    place = rows.searchsorted(row)
    return bool(place < len(rows) and rows[place] == row)


def _chains(chunks: Sequence[ChunkFile]) -> Iterator[list[ChunkFile]]:
    """A chunk that was saved while it filled is there several times, and only the longest counts."""
    by_id = {chunk.id: chunk for chunk in sorted(chunks, key=lambda chunk: chunk.rows)}
    successors = {chunk.successor for chunk in by_id.values()}
    # Chunks that name each other in a circle have no first, and come last.
    for name in sorted(dict.fromkeys(chunk.id for chunk in chunks), key=lambda name: name in successors):
        chain = []
        while name in by_id:
            chain.append(by_id.pop(name))
            name = chain[-1].successor
        yield chain


def episodes_in(chunks: Sequence[ChunkFile]) -> list[Recorded]:
    found: list[Recorded] = []
    for chain in _chains(chunks):
        first_of_chain = len(found)
        for chunk in chain:
            firsts = set(chunk.firsts.tolist())
            for start, stop in itertools.pairwise(sorted({0, *firsts, chunk.rows})):
                if start in firsts or len(found) == first_of_chain:
                    found.append(Recorded([]))
                found[-1].stretches.append(ChunkRows(chunk, range(start, stop)))
    return found


@dataclass(frozen=True, eq=False, kw_only=True)
class ChunkedEpisodes(KeepsState):
    episodes: Sequence[Recorded]

    def episode_id(self, number: int) -> str:
        return self.episodes[number].id_in(self.source or "")

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        opened: dict[Stamp, Archive] = {}  # Only the latest stays open.

        def read(chunk: ChunkFile, rows: range, names: Sequence[str]) -> dict[str, Array]:
            with _archive.naming_damage(chunk.stamp):
                archive = (None if cached else opened.pop(chunk.stamp, None)) or Archive(chunk.stamp, chunk.opening)
                arrays = {name: archive.read(name, chunk.fields[name], rows) for name in names}
            opened.clear()
            opened[chunk.stamp] = archive
            return arrays

        def block(episode: Recorded) -> Block:
            fields = episode.stretches[0].chunk.fields
            paths = _dreamer.paths_of(fields)
            names = [name for name in fields if _dreamer.is_needed(paths[name], options)]
            for chunk, _ in episode.stretches:
                _archive.refuse_unreadable(chunk.stamp.location, chunk.unreadable, options)
                if chunk.fields.keys() != fields.keys():
                    raise DamageError(f"{_files.shown(chunk.stamp.location)}: the chunk before it has other arrays")
                _archive.check_size(chunk.stamp.location, map(chunk.fields.__getitem__, names), episode.length)
            parts = [read(chunk, rows, names) for chunk, rows in episode.stretches]
            with _archive.naming_damage(episode.stretches[-1].chunk.stamp):
                arrays = {name: np.concatenate([part[name] for part in parts]) for name in names}
            return _dreamer.as_block(arrays, paths, ("reward", "discount"), episode.has_end, self.legend)

        def listing(start: int, stop: int) -> Listing:
            facts: dict[str, Any] = {"num_steps": [own.length for own in self.episodes[start:stop]], "has_filler": True}
            return Listing(facts, lambda low, high: stacked(list(map(block, self.episodes[low:high]))))

        return listing


def segments_of(folder: str, episodes: Sequence[Recorded]) -> Iterator[Segment]:
    for has_start, run in itertools.groupby(episodes, lambda episode: episode.has_start):
        if has_start:
            yield from _whole_segments(folder, list(run))
            continue
        for episode in run:
            cause = "it goes on with an episode whose earlier chunk is missing"
            location = episode.stretches[0].chunk.stamp.location
            yield LostSegment.of(location, 1, None, cause, ids=[episode.id_in(folder)], source=folder)


def _whole_segments(folder: str, episodes: Sequence[Recorded]) -> Iterator[Segment]:
    for first in range(0, len(episodes), _SEGMENT_EPISODES):
        own = episodes[first : first + _SEGMENT_EPISODES]
        stretches = [stretch for episode in own for stretch in episode.stretches]
        yield ChunkedEpisodes(
            location=stretches[0].chunk.stamp.location,
            source=folder,
            stamps=tuple(dict.fromkeys(chunk.stamp for chunk, _ in stretches)),
            num_episodes=len(own),
            num_steps=sum(episode.length for episode in own),
            stored_bytes=sum(chunk.stamp.size * len(rows) // chunk.rows for chunk, rows in stretches),
            decoded_bytes=sum(len(rows) * h.row_bytes for chunk, rows in stretches for h in chunk.fields.values()),
            legend=_dreamer.legend_of({name: h for chunk, _ in stretches for name, h in chunk.fields.items()}),
            episodes=own,
        )
