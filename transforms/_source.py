"""The Beam source."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker

from beam_envlog._formats._segment import Damaged, ReadOptions, field_names
from beam_envlog._model._episode import Episode
from beam_envlog._read._discovery import Sources
from beam_envlog._read._plan import EpisodeRange, EpisodeSelection, Plan, make_plan
from beam_envlog._write._job import Tally
from beam_envlog.operations._common import at_least_one
from beam_envlog.transforms import _flow, _metrics

_LARGEST_RANGE_BYTES = 1 << 30
_SMALLEST_RANGE_BYTES = 1 << 20
_LEAST_RANGES = 16


class ReadEpisodes(beam.PTransform):
    """Reads logs or datasets, split by episode index range. Each worker opens its own reader.

    The sources are listed and their indexes read here, so a log that grows later shifts nothing.

    Args:
        sources: A log, a Parquet or RLDS dataset, a folder with such at any depth, a glob, or a list of these.
        episodes: The indices to read, as a `range`, a `slice` or `(start, stop)`.
        fields: Names such as "observation/rgb" or "action". Other fields are not decoded.
        alignment: "rlds", or "logged" for rows as EnvLogger stored them.
        skip_damaged: Leave out the episodes that damage touches. A writer lists them in its manifest.
        max_episode_steps: Cut longer episodes into pieces of this many steps.
        num_ranges: How many ranges of equal bytes to start with. A runner may split them further.
    """

    def __init__(
        self,
        sources: Sources,
        *,
        episodes: EpisodeSelection = None,
        fields: Iterable[str] | None = None,
        alignment: str = "rlds",
        skip_damaged: bool = False,
        max_episode_steps: int | None = None,
        num_ranges: int | None = None,
    ) -> None:
        super().__init__()
        at_least_one(num_ranges=num_ranges)
        names = None if fields is None else field_names(fields)
        self._options = ReadOptions(names, alignment, skip_damaged, max_episode_steps)
        self._plan = sources if isinstance(sources, Plan) else make_plan(sources)
        self._plan.check(self._options)
        self._plan.warn()
        self._indices, self._num_ranges = self._plan.select(episodes), num_ranges

    def _ranges(self) -> list[EpisodeRange]:
        start, stop = self._indices.start, self._indices.stop
        size = self._plan.decoded_bytes(start, stop)
        count = max(1, math.ceil(size / _LARGEST_RANGE_BYTES), min(_LEAST_RANGES, size // _SMALLEST_RANGE_BYTES))
        return self._plan.split(start, stop, self._num_ranges or count)

    def expand(self, pipeline: Any) -> Any:
        start, stop, parts = self._indices.start, self._indices.stop, self._ranges()
        ranges = pipeline | "Ranges" >> beam.Create(parts, reshuffle=False).with_output_types(beam.typehints.Any)
        # Unlike a BoundedSource's splits, this spreads the work on every runner.
        spread = ranges | "Spread" >> beam.Reshuffle() if len(parts) > 1 else ranges
        options = vars(self._options) | {"episodes": [start, max(start, stop)]}
        reading = _flow.Reading(self._plan, len(self._indices), options)
        flow = _flow.Flow((reading,), only_ours=True, cuts=self._options.max_episode_steps is not None)
        return _flow.apply(spread, "Read", _ReadFn(self._options), flow, tallies=self._options.skip_damaged)


class _IndexRestrictions(beam.RestrictionProvider):
    def initial_restriction(self, episodes: EpisodeRange) -> Any:
        return OffsetRange(episodes.start, episodes.stop)

    def create_tracker(self, restriction: Any) -> Any:
        return OffsetRestrictionTracker(restriction)

    def restriction_size(self, episodes: EpisodeRange, restriction: Any) -> float:
        segments = episodes.segments
        return (
            float(restriction.size()) * sum(s.decoded_bytes for s in segments) / sum(s.num_episodes for s in segments)
        )


_TRACKER = beam.DoFn.RestrictionParam(_IndexRestrictions())


class _ReadFn(beam.DoFn):
    def __init__(self, options: ReadOptions) -> None:
        self._options = options

    def start_bundle(self) -> None:
        self._damaged: list[Damaged] = []

    def process(self, episodes: EpisodeRange, tracker: Any = _TRACKER) -> Iterator[Episode]:
        assigned = tracker.current_restriction()
        claimed, progress = assigned.start - 1, _metrics.progress
        for item in episodes._replace(start=assigned.start, stop=assigned.stop).read(self._options, object()):
            index = item.episode_index if isinstance(item, Damaged) else item._index
            if index != claimed:  # the pieces of a long episode share one claim
                if not tracker.try_claim(index):
                    break
                claimed = index
                progress["read"] += 1
            if isinstance(item, Damaged):
                self._damaged.append(item)
            else:
                yield item
        _metrics.count("episodes_read", claimed + 1 - assigned.start)

    def finish_bundle(self) -> Iterator[Any]:
        _metrics.report_time()
        if self._damaged:
            yield _flow.tally_output(Tally("damaged", 0, self._damaged))
