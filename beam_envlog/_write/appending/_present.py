"""The episodes that a job's sources have now. They are read only as far as they are asked about."""

import contextlib
import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np
import xxhash

from beam_envlog._formats import _keying
from beam_envlog._formats._abilities import frame_places, may_grow
from beam_envlog._formats._range import EpisodeRange, Span
from beam_envlog._formats._reader import Source
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._model._block import Block, spans
from beam_envlog._model._columns import Array
from beam_envlog._passes import _entries
from beam_envlog._passes._entries import CONTENT, NAMING, UNREADABLE, Entries
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._recording import Recorder
from beam_envlog._passes._unused import without_unused
from beam_envlog._system import _files
from beam_envlog._write.appending._record import Record, Seen
from beam_envlog.errors import DamageError

# Each of these depths includes those before it. Only the last decodes pictures, to find the damaged ones.
LISTED, NUMBERS, PICTURES, CHECKED = range(1, 5)
OF_THE_SOURCE = _entries.OPEN | _entries.STORED_KEY | _entries.RICH | UNREADABLE  # A look decides these flags.


def segments_of(plan: Plan) -> list[Seen]:
    """One for each span. It reads nothing."""
    owners = {id(segment): source for source in plan.sources for segment in source.segments}
    shared_marks = {source.location: _shared_mark(source) for source in plan.sources}
    repeats, found = Counter[tuple[str, str]](), []
    for segment, *_ in plan.episodes.spans:
        source = owners[id(segment)]
        first_id = "" if source.logs is not None else segment.episode_id(0)
        stamps = [(_name_in(source, stamp.location), *stamp[1:]) for stamp in segment.stamps]
        counts = segment.num_episodes, segment.num_steps, segment.stored_bytes
        mark = _hash(_name_in(source, segment.location), stamps, counts, frame_places(segment))
        repeats[source.location, mark] += 1  # The segments of one file may look alike.
        marks = f"{mark}{repeats[source.location, mark]}", shared_marks[source.location]
        parents, lineage = dict(segment.id_parents or {}), source.history[0]["job"] if source.history else ""
        found.append(Seen(segment.source_name, source.format, may_grow(segment), first_id, parents, *marks, lineage))
    return found


def _hash(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())


def _name_in(source: Source, location: str) -> str:
    return "" if location == source.location else _files.basename(location)


def _shared_mark(source: Source) -> str:
    """The other files of a log's shard change only along with their sizes, which its own mark has."""
    return "" if source.is_log else _hash([(_name_in(source, file), *entry) for file, entry in source.other_files])


class Present:
    """The first `count` entries of its `record` are those of the plan's episodes, in their order."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.count = plan, plan.episodes.count
        self.segments = [span.segment for span in plan.episodes.spans]
        starts, stops = np.array([span[2:] for span in plan.episodes.spans], np.int64).reshape(-1, 2).T
        columns = {
            "segment": np.repeat(np.arange(len(starts), dtype=np.int32), stops - starts),
            "number": spans(starts, stops - starts),
            "outcome": np.full(self.count, _entries.NEW, np.int32),
        }
        self.record = Record(segments_of(plan), Entries(self.count, columns))
        self.depths = np.zeros(self.count, np.int8)

    def rows_by_source(self, rows: Array) -> dict[str, Array]:
        """For sorted rows."""
        groups: dict[str, list[Array]] = {}
        for place, own in self.rows_by_segment(rows):
            groups.setdefault(self.record.segments[place].source, []).append(own)
        return {source: np.concatenate(own) for source, own in groups.items()}

    def rows_by_segment(self, rows: Array) -> Iterator[tuple[int, Array]]:
        places = self.record.entries["segment"][rows]
        for own in np.split(rows, np.flatnonzero(np.diff(places)) + 1) if len(rows) else ():
            yield int(self.record.entries["segment"][own[0]]), own

    def runs(self, rows: Array, origins: Array) -> Iterator[tuple[int, Span]]:
        """The spans that read these rows under these rising origins, each with the place of its segment."""
        segments, numbers = (self.record.entries[name][rows] for name in ("segment", "number"))
        is_cut = (np.diff(segments) != 0) | (np.diff(numbers) != 1) | (np.diff(origins) != 1)
        for first, end in itertools.pairwise(
            [0, *(np.flatnonzero(is_cut) + 1).tolist(), len(rows)] if len(rows) else ()
        ):
            place, start = int(segments[first]), int(numbers[first])
            yield place, Span(self.segments[place], int(origins[first]) - start, start, start + end - first)

    def range_of(self, rows: Array, origins: Array | None = None) -> EpisodeRange:
        """By default, the rows are the origins."""
        runs = self.runs(rows, rows if origins is None else origins)
        return EpisodeRange(tuple(span for _, span in runs), self.plan.episodes.meaning)

    def options_for(self, segment: Segment) -> ReadOptions:
        """As the job reads it, but no damage stops a look."""
        options = without_unused(self.plan.options, self.plan.operations, segment.listed_as)
        return dataclasses.replace(options, skip_damaged=True, checks_pictures=False)

    def look(self, rows: Array, depth: int) -> None:
        """Fills in the entries of these sorted rows."""
        with warnings.catch_warnings(action="ignore"):  # The job gives them, for the episodes that it reads.
            for part in self.range_of(rows[self.depths[rows] < depth]).by_listing():
                self._list(part) if depth == LISTED else self._read(part, depth)

    def _list(self, part: EpisodeRange) -> None:
        entries = self.record.entries
        self.depths[part.indices()] = LISTED
        for span in part.spans:
            segment, seen = span.segment, self.record.segments[entries["segment"][span.indices.start]]
            if seen.is_log:
                continue
            rows = slice(span.indices.start, span.indices.stop)
            entries["id"][rows] = list(map(segment.episode_id, range(span.start, span.stop)))
            if seen.first_id and segment.lists_by_reading:
                continue
            with contextlib.suppress(DamageError):
                for item in EpisodeRange((span,), segment.legend).read(ReadOptions()):
                    if isinstance(item, Block):
                        own = item.fact("origin")
                        entries["id"][own], entries["length"][own] = item.plain_ids, item.lengths
                        entries["source"][own] = np.where(item.fact("source") == seen.source, "", item.fact("source"))
                        entries["first_step"][own] = item.fact("first_step")

    def _read(self, part: EpisodeRange, depth: int) -> None:
        segment, entries = part.spans[0].segment, self.record.entries
        options, unread = self.options_for(segment), _keying.pictures_of(segment) if depth == NUMBERS else ()
        options = dataclasses.replace(options, unused=(*options.unused, *unread), checks_pictures=depth == CHECKED)
        recorder = Recorder(part, self.plan.options, self.plan.operations, is_thorough=True, takes_pictures=not unread)
        for item in map(recorder.watched, part.read(options)):
            if isinstance(item, Block):
                item.load()
        found = recorder.finish()
        rows, is_damaged = found["origin"], found.has(UNREADABLE)
        if "source" in found.columns:
            found["source"][found["source"] == segment.source_name] = ""
        whole, unnamed = np.flatnonzero(~is_damaged), np.flatnonzero(is_damaged & (self.depths[rows] < LISTED))
        entries.copy(
            [*NAMING, *(name for name in CONTENT if name != "pictures" or not unread)], rows[whole], found, whole
        )
        entries.copy(["id"], rows[unnamed], found, unnamed)
        entries["flags"][rows[whole]] &= ~OF_THE_SOURCE
        entries["flags"][rows] |= found["flags"]
        self.depths[rows] = depth if unread else max(depth, PICTURES)
