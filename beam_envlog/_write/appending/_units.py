"""What is known again as a whole: a dataset, or one shard of a log. Its files show whether it has changed."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from beam_envlog._formats._abilities import may_grow
from beam_envlog._formats._range import Span
from beam_envlog._formats._reader import Source
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files, _stamps
from beam_envlog._system._stamps import Stamp

# A job hashes this much of its sources in advance, which takes a moment. Of more it keeps only sizes and times.
_MOST_HASHED_BYTES = 64 << 20


class Mark(NamedTuple):
    size: int
    modified: float
    digest: str = ""  # It covers every byte, or is empty.


class Unit(NamedTuple):
    location: str
    spans: Sequence[Span]
    marks: Mapping[str, Mark]  # They are by location.
    sample: str  # Equal files have the same, but so can others.

    @property
    def num_episodes(self) -> int:
        return sum(span.segment.num_episodes for span in self.spans)

    @property
    def may_grow(self) -> bool:
        return may_grow(self.spans[0].segment)

    def name_of(self, file: str) -> str:
        return _files.shown(file).removeprefix(_files.shown(self.location))

    def hashed(self, files: Sequence[str]) -> "Unit":
        digests = _files.in_parallel(lambda file: _stamps.whole_digest(file, self.marks[file].size), files)
        marks = {file: self.marks[file]._replace(digest=digest) for file, digest in zip(files, digests)}
        return self._replace(marks={**self.marks, **marks})


def units_of(plan: Plan) -> list[Unit]:
    owners = {id(segment): source for source in plan.sources for segment in source.segments}

    def location(span: Span) -> str:
        return span.segment.location if may_grow(span.segment) else owners[id(span.segment)].location

    groups = (list(spans) for _, spans in itertools.groupby(plan.episodes.spans, location))
    return [_unit(location(spans[0]), spans, owners[id(spans[0].segment)]) for spans in groups]


def _unit(location: str, spans: list[Span], source: Source) -> Unit:
    stamps: set[Stamp] = {stamp for span in spans for stamp in span.segment.stamps}
    marks = {s.location: Mark(s.size, s.modified, s.digest if s.covers_every_byte else "") for s in sorted(stamps)}
    sampled = sorted(stamp.digest for stamp in stamps if stamp.is_read)
    if may_grow(spans[0].segment):  # A shard's other files change only along with their sizes.
        sampled += [str(spans[0].segment.stored_bytes), str(spans[0].segment.num_episodes)]
    else:
        marks |= {file: Mark(*entry) for file, entry in source.other_files}
    return Unit(location, spans, marks, hashlib.sha256(" ".join(sampled).encode()).hexdigest()[:24])


def with_cheap_digests(units: Sequence[Unit]) -> list[Unit]:
    """With the digests that let a file be known after it was copied or touched, where they cost little."""
    found, left = [], _MOST_HASHED_BYTES
    for unit in units:
        files = [file for file, mark in unit.marks.items() if not mark.digest]
        size = sum(unit.marks[file].size for file in files)
        is_cheap = size <= left and not _files.store_of(unit.location).requests_are_slow
        found.append(unit.hashed(files) if files and is_cheap else unit)
        left -= size * is_cheap
    return found


def are_same(unit: Unit, marks: Mapping[str, Mark], sample: str, trusts_times: bool) -> bool | None:
    """Whether its files are those of these marks, which are by name. None if they look so, and nothing can show it."""
    now = {unit.name_of(file): (file, mark) for file, mark in unit.marks.items()}
    if sample != unit.sample or {n: mark.size for n, (_, mark) in now.items()} != {n: m.size for n, m in marks.items()}:
        return False
    return have_same_bytes(unit, unit.marks, marks, trusts_times)


def have_same_bytes(unit: Unit, files: Iterable[str], marks: Mapping[str, Mark], trusts_times: bool) -> bool | None:
    """As `are_same`, for those of these files that have a mark of their size."""
    named = ((unit.name_of(file), file, unit.marks[file]) for file in files)
    now = {name: (file, mark) for name, file, mark in named if name in marks and marks[name].size == mark.size}
    doubted = [name for name, (_, mark) in now.items() if not trusts_times or mark.modified != marks[name].modified]
    if not all(marks[name].digest for name in doubted):
        return None
    hashed = unit.hashed([now[name][0] for name in doubted if not now[name][1].digest])
    return all(hashed.marks[now[name][0]].digest == marks[name].digest for name in doubted)
