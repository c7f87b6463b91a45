"""The replay chunks of DreamerV3. Each names its successor, and an episode can run through several."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._segment import Lister, Listing, ReadOptions, Segment
from beam_envlog._formats.npz import _archive, _dreamer
from beam_envlog._formats.npz._archive import Archive, Header
from beam_envlog._model._block import Block, stacked
from beam_envlog._model._columns import Array
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import _MalformedError

NAME = re.compile(r"\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<rows>\d{1,18})\.npz")
MOVED = "reward is moved up a row, to that on which its action was taken."
_SEGMENT_EPISODES = 64


class Chunk(NamedTuple):
    stamp: Stamp
    id: str
    successor: str
    fields: Mapping[str, Header]
    rows: int
    firsts: Array  # These are the rows on which an episode starts.
    lasts: Array

    @classmethod
    def of(cls, stamp: Stamp, archive: Archive, headers: Mapping[str, Header]) -> "Chunk":
        name = NAME.fullmatch(_files.basename(stamp.location))
        assert name
        fields = {key: header for key, header in headers.items() if header.is_readable}
        # An early release saved its whole buffer, of which the name says how much was filled.
        rows = min(int(name["rows"]), fields["is_first"].rows or 0)
        if uneven := [key for key, header in fields.items() if (header.rows or 0) < rows]:
            raise _MalformedError(f"{uneven[0]} does not have the {rows:,} rows of is_first")
        flags = (archive.read(key, fields[key], range(rows)) for key in ("is_first", "is_last"))
        return cls(stamp, name["id"], name["successor"], fields, rows, *map(np.flatnonzero, flags))


class Stretch(NamedTuple):
    chunk: Chunk
    rows: range


class Recorded(NamedTuple):
    """One episode."""

    stretches: list[Stretch]

    @property
    def length(self) -> int:
        return sum(len(stretch.rows) for stretch in self.stretches)

    @property
    def has_start(self) -> bool:
        return self.stretches[0].rows.start in self.stretches[0].chunk.firsts

    @property
    def has_end(self) -> bool:
        return self.stretches[-1].rows.stop - 1 in self.stretches[-1].chunk.lasts


def _chains(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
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


def episodes_in(chunks: Sequence[Chunk]) -> list[Recorded]:
    found: list[Recorded] = []
    for chain in _chains(chunks):
        for place, chunk in enumerate(chain):
            for start, stop in itertools.pairwise(sorted({0, *chunk.firsts.tolist(), chunk.rows})):
                if start in chunk.firsts or not place or not found:
                    found.append(Recorded([]))
                found[-1].stretches.append(Stretch(chunk, range(start, stop)))
    return found


@dataclass(frozen=True, eq=False, kw_only=True)
class ChunkedEpisodes(Segment):
    episodes: Sequence[Recorded]

    def episode_id(self, number: int) -> str:
        chunk, rows = self.episodes[number].stretches[0]
        return f"{_files.basename(self.source or '')}/{chunk.id}/{rows.start}"

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        opened: dict[Stamp, Archive] = {}  # Only the latest stays open.

        def read(chunk: Chunk, rows: range) -> dict[str, Array]:
            with _archive.naming_damage(chunk.stamp):
                archive = (None if cached else opened.pop(chunk.stamp, None)) or Archive(chunk.stamp)
                wanted = (name for name in chunk.fields if _dreamer.is_needed(name, options))
                arrays = {name: archive.read(name, chunk.fields[name], rows) for name in wanted}
            opened.clear()
            opened[chunk.stamp] = archive
            return arrays

        def block(episode: Recorded) -> Block:
            parts = list(itertools.starmap(read, episode.stretches))
            with _archive.naming_damage(episode.stretches[-1].chunk.stamp):
                arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            moved = ("reward", "discount")
            return _dreamer.as_block(arrays, moved, episode.has_end, self.source_name, self.legend)

        def listing(start: int, stop: int) -> Listing:
            facts: dict[str, Any] = {"num_steps": [own.length for own in self.episodes[start:stop]], "has_filler": True}
            return Listing(facts, lambda low, high: stacked(list(map(block, self.episodes[low:high]))))

        return listing


def segments_of(folder: str, episodes: Sequence[Recorded]) -> Iterator[Segment]:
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
            episodes=own,
        )
