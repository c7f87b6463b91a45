"""The frozen list of everything that will be read, and its division into ranges of episodes."""

import bisect
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_envlog._formats._opening import plan_dataset
from beam_envlog._formats._segment import Damaged, ReadOptions, Segment, Source
from beam_envlog._formats.envlogger._log import plan_logs
from beam_envlog._model._episode import Episode
from beam_envlog._read._discovery import Sources, discover
from beam_envlog._system import _files
from beam_envlog.errors import DataWarning, UsageError

_MOST_WARNINGS = 10
_MOST_SEGMENTS_IN_RANGE = 5000
EpisodeSelection = range | slice | tuple[int | None, int | None] | None


class EpisodeRange(NamedTuple):
    """Episodes `start` to `stop`, with all that a worker needs to read them."""

    start: int
    stop: int
    segments: Sequence[Segment]
    first_indices: Sequence[int]

    def read(self, options: ReadOptions, run: object) -> Iterator[Episode | Damaged]:
        for segment, first in zip(self.segments, self.first_indices):
            start, stop = max(self.start - first, 0), min(self.stop - first, segment.num_episodes)
            if start < stop:
                yield from segment.read(start, stop, first, options, run)


@dataclass(frozen=True)
class Plan:
    sources: tuple[Source, ...]
    segments: tuple[Segment, ...]
    first_indices: tuple[int, ...]  # of each segment, then the number of episodes
    roots: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def num_episodes(self) -> int:
        return self.first_indices[-1]

    @property
    def folders(self) -> list[str]:
        """The places that belong to the sources, also those that links lead to."""
        return [*self.roots, *(source.location for source in self.sources)]

    def warn(self) -> None:
        extra = len(self.notes) - _MOST_WARNINGS
        for note in [*self.notes[:_MOST_WARNINGS], *[f"There are {extra:,} more warnings like these."] * (extra > 0)]:
            warnings.warn(note, DataWarning, stacklevel=3)

    def check(self, options: ReadOptions) -> None:
        if options.alignment == "logged":
            for source in self.sources:
                if source.format != "envlogger":
                    name = _files.shown(source.location)
                    raise UsageError(f"{name}: a dataset keeps the alignment it was written in. Leave --alignment out.")

    def select(self, episodes: EpisodeSelection) -> range:
        if not isinstance(episodes, range | slice | tuple | None):
            raise UsageError(f"episodes is a range, a slice or (start, stop), not {episodes!r}.")
        if isinstance(episodes, range):
            episodes = slice(episodes.start, episodes.stop, episodes.step)
        chosen = episodes if isinstance(episodes, slice) else slice(*episodes or (None, None))
        if chosen.step not in (None, 1):
            raise UsageError(f"A range of episodes has no step, but this one has {chosen.step}. Use a filter instead.")
        return range(self.num_episodes)[chosen]

    def range(self, start: int, stop: int) -> EpisodeRange:
        if start >= stop:
            return EpisodeRange(start, start, (), ())
        span = slice(bisect.bisect_right(self.first_indices, start) - 1, bisect.bisect_left(self.first_indices, stop))
        return EpisodeRange(start, stop, self.segments[span], self.first_indices[span])

    def decoded_bytes(self, start: int, stop: int) -> int:
        return round(sum(size for _, _, size in self._weigh(start, stop)))

    def _weigh(self, start: int, stop: int) -> Iterator[tuple[Segment, int, float]]:
        whole = self.range(start, stop)
        for segment, first in zip(whole.segments, whole.first_indices):
            if start <= first and first + segment.num_episodes <= stop:
                yield segment, first, segment.decoded_bytes
            else:
                yield segment, first, float(segment.episode_bytes()[max(start - first, 0) : stop - first].sum())

    def split(self, start: int, stop: int, count: int) -> list[EpisodeRange]:
        """Cuts episodes into about `count` ranges of equal bytes, inside segments as well as between them."""
        weighed = list(self._weigh(start, stop))
        share = max(sum(size for _, _, size in weighed), 1) / count
        cuts, done = {start, stop}, 0.0
        for number, (segment, first, size) in enumerate(weighed):
            targets = (
                np.arange(max(1, np.ceil(done / share)), min(count, np.ceil((done + size) / share))) * share - done
            )
            if len(targets) and size < share / 50:  # not worth reading its index for
                cuts.add(max(first, start))
            elif len(targets):
                edges = np.cumsum([0, *segment.episode_bytes()[max(start - first, 0) : stop - first].tolist()])
                middles = (edges[:-1] + edges[1:]) / 2 * (size / max(edges[-1], 1))
                cuts.update((max(first, start) + middles.searchsorted(targets)).tolist())
            if number and number % _MOST_SEGMENTS_IN_RANGE == 0:  # keeps each range a small element
                cuts.add(first)
            done += size
        return [self.range(*edges) for edges in itertools.pairwise(sorted(cuts))] if start < stop else []


def make_plan(sources: Sources) -> Plan:
    found = discover(sources)
    notes = list(found.notes)
    planned: list[tuple[Source, Sequence[Segment]]] = [*plan_logs(found.logs(), notes)]
    planned += _files.in_parallel(plan_dataset, found.datasets.values())
    planned.sort(key=lambda item: _files.shown(item[0].location))
    segments = tuple(segment for _, own in planned for segment in own if segment.num_episodes)
    return Plan(
        tuple(source for source, _ in planned),
        segments,
        tuple(itertools.accumulate((segment.num_episodes for segment in segments), initial=0)),
        tuple(found.roots),
        tuple(notes),
    )
