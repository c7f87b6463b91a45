"""The Beam source."""

import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker

from beam_envlog._episodes import Episodes
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._reader_function import ReaderArgument
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, episodes_of
from beam_envlog._passes import _checking, _lists
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog._read._discovery import Sources
from beam_envlog._read._planning import EpisodeSelection
from beam_envlog._recipe import _loading
from beam_envlog._recipe._flags import with_reading_options
from beam_envlog._recipe._recipe import Recipe
from beam_envlog._system._files import PathLike
from beam_envlog._system._flags import is_given
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import at_least_one, optional_names
from beam_envlog.operations._operation import Operation
from beam_envlog.transforms import _dask, _flow, _metrics, _passes, _shapes
from beam_envlog.transforms._flow import Flow, Tallies, Work
from beam_envlog.transforms._shapes import TALLIES, call

_ELEMENTS_BYTES, _MOST_PARTITIONS = 128 << 20, 1000
_PICKS_AT_A_TIME = 64


@with_reading_options
class ReadEpisodes(beam.PTransform):
    """Reads logs or datasets, split by episode index range. Each worker opens its own reader.

    The sources are listed and their indexes read here, so a log that grows later shifts nothing.

        pipeline | ReadEpisodes("logs/*", fields=["observation", "action"])

    Args:
        sources: A log, a dataset, a folder with such at any depth, a glob, a list of these, or an `Episodes`.
        episodes: The indices to read, as a `range`, a `slice` or `(start, stop)`.
        fields: Names such as "observation/rgb" or "action". Other fields are not decoded.
        alignment: "rlds", or "logged" for rows as EnvLogger stored them.
        skip_damaged: Leave out the episodes that damage touches. A writer lists them in its manifest.
        max_episode_steps: Cut longer episodes into pieces of this many steps.
        num_ranges: How many ranges of equal bytes to start with. A runner may split them further.
        split: Only this split of a dataset, or these.
        final_step: "filler" or "action", for RLDS datasets that do not say what their final rows hold.
        reader: For a format of your own, a function or "module:function". It gets each path that the sources name or
            match, and gives its `Episode`, or None.
    """

    def __init__(
        self,
        sources: Sources | Episodes,
        *,
        episodes: EpisodeSelection = None,
        fields: Iterable[str] | None = None,
        alignment: str = "rlds",
        skip_damaged: bool = False,
        max_episode_steps: int | None = None,
        num_ranges: int | None = None,
        split: str | Iterable[str] | None = None,
        final_step: str = "auto",
        reader: ReaderArgument | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        at_least_one(num_ranges=num_ranges)
        options |= {"episodes": episodes, "split": split, "alignment": alignment, "final_step": final_step}
        self._unordered: tuple[Episodes, Array] | None = None
        if not isinstance(sources, Episodes):
            options |= {"fields": fields, "skip_damaged": skip_damaged, "max_episode_steps": max_episode_steps}
            plan = Recipe.of_keywords(sources, reader=reader, **options).open()
        else:
            plan, order = sources.__plan__()
            is_closed = bool(plan.operations) or order is not None
            changes = {
                "fields": optional_names(fields),
                "skip_damaged": skip_damaged,
                "max_episode_steps": max_episode_steps,
            }
            changes = {name: value for name, value in changes.items() if is_given(value)}
            if late := [*Recipe.of_keywords(None, reader=reader, **options).settings, *(changes if is_closed else ())]:
                raise UsageError(
                    f"Give {late[0].removeprefix('from_')} to open_episodes instead, or name the sources here."
                )
            self._unordered = None if order is None else (sources, order)
            plan = dataclasses.replace(plan, options=dataclasses.replace(plan.options, **changes))  # type: ignore[arg-type]
            plan = _checking.with_fields_checked(plan)
        self._plan = dataclasses.replace(plan, num_ranges=num_ranges)

    def expand(self, begin: Any) -> Any:
        if self._unordered:
            return _read_unordered(begin.pipeline, *self._unordered)
        return _read_plan(begin.pipeline, self._plan)


def _read_plan(pipeline: Any, plan: Plan) -> Any:
    return read(pipeline, _passes.flow_of_job(pipeline, _flow.for_runner(plan, pipeline)))


def _read_unordered(pipeline: Any, episodes: Episodes, indices: Array) -> Any:
    """Writers keep the order of indices, so an index that would break the order of the picks is raised."""
    steps_up = np.arange(len(indices))
    raised = (np.maximum.accumulate(indices - steps_up) + steps_up).tolist()

    def read_some(start: int) -> Iterator[Episode]:
        for position in range(start, min(start + _PICKS_AT_A_TIME, len(raised))):
            yield from (own.replace(index=raised[position]) for own in episodes[position : position + 1])

    starts = _shapes.one(pipeline, "Picks", lambda: list(range(0, len(raised), _PICKS_AT_A_TIME))) | "Starts" >> call(
        iter, many=True
    )
    return _shapes.spread(starts, "Spread") | "Read" >> call(read_some, many=True).with_output_types(Episode)


def read(pipeline: Any, flow: Flow) -> Any:
    """The episodes of a flow that is ours, as elements."""
    plan: Plan = flow.plan
    made: list[Any] = []
    shares = plan.shares
    if _dask.is_used_by(pipeline):  # It holds all elements of a partition in memory at once.
        shares = max(shares, min(plan.episodes.decoded_bytes // _ELEMENTS_BYTES, _MOST_PARTITIONS))
        plan = dataclasses.replace(plan, workers=shares)

    def ranges() -> list[EpisodeRange]:
        if flow.is_taken and not _flow.is_used(made[0]):
            return []
        _lists.checked(plan, may_lack_episodes=any(job.extends for job in _flow.jobs.get(pipeline, ())))
        return plan.ranges()

    transform = beam.ParDo(_ReadFn(plan.options, plan.operations), **flow.side_inputs)
    opened = _flow.spread_ranges(pipeline, "", flow, ranges, shares) | "Unpack" >> call(_opened)
    episodes, tallies = _shapes.with_tallies(opened, "Read", transform)
    made.append(episodes)
    setattr(episodes, _dask.IS_IDLE, lambda: flow.is_taken)
    flow.tallies = (Tallies(tallies, flow.operations),)
    return _flow.attach(episodes, flow)


def _opened(work: Work) -> Work:
    return work._replace(episodes=work.episodes.open())


class _IndexRestrictions(beam.RestrictionProvider):
    def initial_restriction(self, work: Any) -> Any:
        return OffsetRange(work.episodes.start, work.episodes.stop)

    def create_tracker(self, restriction: Any) -> Any:
        return OffsetRestrictionTracker(restriction)

    def restriction_size(self, work: Any, restriction: Any) -> float:
        episodes: EpisodeRange = work.episodes
        return float(restriction.size()) * episodes.decoded_bytes / (episodes.stop - episodes.start)


_TRACKER = beam.DoFn.RestrictionParam(_IndexRestrictions())


class _ReadFn(beam.DoFn):
    def __init__(self, options: ReadOptions, operations: Sequence[Operation] = ()) -> None:
        self._options, self._operations = options, operations
        self._key = uuid.uuid4().hex

    def process(self, work: Any, tracker: Any = _TRACKER, **sides: Any) -> Iterator[Any]:
        assigned = tracker.current_restriction()
        own = work.episodes.part(assigned.start, assigned.stop)
        reading = Pass(own, self._options, work.bound(self._operations, sides), Tally((self._key, assigned.start)))
        claimed = assigned.start - 1
        for item in reading.items():
            indices = item.values("origin") if isinstance(item, Block) else [item.episode_index]
            count = 0
            for index in indices:
                if index != claimed and not tracker.try_claim(index):  # The pieces of a long episode share one claim.
                    break
                claimed, count = index, count + 1
            if count:
                _metrics.advancing("read")(count)
                part = item.filter(np.arange(len(item)) < count)[0] if isinstance(item, Block) else item
                yield from (episode for block in reading.results(part) for episode in episodes_of(block))
            if count < len(indices):
                break
        else:
            tracker.try_claim(assigned.stop)  # The last indices may not be among those picked.
        tally = reading.finish()
        _metrics.report_tally(tally)
        yield beam.pvalue.TaggedOutput(TALLIES, tally)


class ReadRecipe(beam.PTransform):
    """Reads the sources of a recipe and applies its operations. What it says of writing is left to your own sink.

        pipeline | ReadRecipe("examples/cartpole.yaml")

    Args:
        path: A recipe file, or the manifest of a dataset, whose making is then replayed.
        run_code: Let a recipe that may have come with a dataset run the functions that it names.
    """

    def __init__(self, path: PathLike, *, run_code: bool = False) -> None:
        super().__init__()
        self._plan = _loading.load(path, run_code).open()

    def expand(self, begin: Any) -> Any:
        return _read_plan(begin.pipeline, self._plan)
