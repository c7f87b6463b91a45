"""Gives the ids of sources that would share some the parent folders that tell them apart, as in day2/pick/0."""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from beam_envlog._formats._reader import Source
from beam_envlog._formats._segment import Segment
from beam_envlog._model._facts import stem_of
from beam_envlog._system import _files

_FIRST_STEP = re.compile(r"#\d+\Z")


class _Series:
    """The ids of one source that differ only after their last slash. They all get the same folders, or none."""

    def __init__(self, source: Source, stem: str, is_stored: bool) -> None:
        self.source, self.stem, self.is_stored = source, stem, is_stored
        self.segments: list[Segment] = []
        self.listed: list[str] = []  # The ids of `segments` are listed only if another source has this stem too.
        self.depth = 0

    @functools.cached_property
    def ends(self) -> set[str]:
        ids = itertools.chain(self.listed, *map(_made_ids, self.segments))
        ends = (id[len(self.stem) :] for id in ids)
        return {_FIRST_STEP.sub("", end) if self.is_stored and "#" in end else end for end in ends}

    @functools.cached_property
    def path(self) -> list[str]:
        return [name.rstrip(":") for name in re.split(r"[/\\]", _files.shown(self.source.location)) if name]

    @functools.cached_property
    def folders(self) -> list[str]:
        """Those on the source's path that its ids do not start with already."""
        own = [] if self.is_stored else self.stem.split("/")[:-1]
        path = [*self.path[:-1], self.path[-1].removesuffix(".zip")] if self.path else []
        shared = next((count for count in range(len(own), 0, -1) if path[-count:] == own[:count]), 0)
        return self.path[: len(self.path) - shared]

    @property
    def parents(self) -> str:
        return "".join(f"{name}/" for name in self.folders[len(self.folders) - self.depth :])


def told_apart(sources: Sequence[Source]) -> list[Source]:
    """It decodes no episode, and reads only the lists of ids that datasets of ours keep."""
    if len(sources) < 2:
        return list(sources)
    threads = 16 if any(_files.store_of(source.location).requests_are_slow for source in sources) else 1
    segments = [segment for source in sources for segment in source.segments if segment.num_episodes]
    stored = dict(zip(segments, _files.in_parallel(lambda segment: segment.stored_ids(), segments, threads)))
    every: list[_Series] = []
    by_segment: dict[Segment, list[_Series]] = {}
    for source in sources:
        by_stem: dict[str, _Series] = {}
        for segment in filter(stored.__contains__, source.segments):
            by_segment[segment] = list(_entered(source, segment, stored[segment], by_stem))
        every += by_stem.values()
    while growing := list(_colliding(every)):
        for series in growing:
            series.depth += 1

    def named(segment: Segment) -> Segment:
        parents = {series.stem: series.parents for series in by_segment.get(segment, ()) if series.depth}
        return dataclasses.replace(segment, id_parents=parents) if parents else segment

    return [source._replace(segments=list(map(named, source.segments))) for source in sources]


def _made_ids(segment: Segment) -> Iterable[str]:
    return map(segment.episode_id, range(segment.num_episodes))


def _entered(
    source: Source, segment: Segment, stored: Sequence[str] | None, by_stem: dict[str, _Series]
) -> Iterator[_Series]:
    """Enters a segment's ids into the series of its source, and gives those that it has part in."""

    def series_of(stem: str) -> _Series:
        if stem not in by_stem:
            by_stem[stem] = _Series(source, stem, stored is not None)
        return by_stem[stem]

    if stored is None and (stem := stem_of(segment.episode_id(0))) == stem_of(
        segment.episode_id(segment.num_episodes - 1)
    ):
        series_of(stem).segments.append(segment)
        yield by_stem[stem]
        return
    for stem, ids in itertools.groupby(_made_ids(segment) if stored is None else stored, stem_of):
        series_of(stem).listed += ids
        yield by_stem[stem]


def _colliding(every: Sequence[_Series]) -> Iterator[_Series]:
    """The series that share an id with another, and that a further folder may tell from it."""
    groups: dict[str, list[_Series]] = {}
    for series in every:
        groups.setdefault(series.parents + series.stem if series.depth else series.stem, []).append(series)
    for group in (own for own in groups.values() if len(own) > 1):
        counts = Counter(end for series in group for end in series.ends)
        group = [series for series in group if any(counts[end] > 1 for end in series.ends)]
        places = Counter((*series.folders, series.stem) for series in group)
        for series in group:
            if places[*series.folders, series.stem] > 1:  # A zip file lies beside its folder, and has the same ids.
                series.folders = series.path
        if len({(*series.folders, series.stem) for series in group}) > 1:
            yield from (series for series in group if series.depth < len(series.folders))
