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
from beam_envlog._model._episode import episodes_of
from beam_envlog._passes import _checking, _fitting, _lists
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog._read._discovery import Sources
from beam_envlog._read._planning import EpisodeSelection, make_plan
from beam_envlog._recipe import _loading
from beam_envlog._system._files import PathLike
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import at_least_one, optional_names
from beam_envlog.operations._operation import Operation
from beam_envlog.transforms import _dask, _flow, _metrics, _passes, _shapes
from beam_envlog.transforms._flow import Flow, Tallies, Work
from beam_envlog.transforms._shapes import TALLIES, call

_ELEMENTS_BYTES, _MOST_PARTITIONS = 128 << 20, 1000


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
        episode_ends: For D4RL files whose flags mislead: "timeouts" alone, or the environment's limit of operations.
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
        episode_ends: str | int | None = None,
        reader: ReaderArgument | None = None,
    ) -> None:
        super().__init__()
        at_least_one(num_ranges=num_ranges)
        options = ReadOptions(optional_names(fields), alignment, skip_damaged, max_episode_steps)
        if isinstance(sources, Episodes):
            if (episodes, split, alignment, final_step, episode_ends, reader) != (
                None,
                None,
                "rlds",
                "auto",
                None,
                None,
            ):
                raise UsageError(
                    "Give episodes, split, alignment, episode_ends, final_step and reader to open_episodes instead."
                )
            job_input = sources.__job_input__()[0]
            own = job_input.options
            options = ReadOptions(
                options.fields or own.fields, own.alignment, skip_damaged or own.skip_damaged, max_episode_steps
            )
        else:
            plan = make_plan(sources, final_step, episode_ends, reader)
            job_input = plan.job_input(options, episodes, split)
            plan.warn()
        options = _checking.checked_fields(job_input.episodes, options)
        self._job_input = dataclasses.replace(job_input, options=options, num_ranges=num_ranges)

    def expand(self, begin: Any) -> Any:
        job_input = _flow.for_runner(self._job_input, begin.pipeline)
        return read(begin.pipeline, Flow((job_input,), is_ours=True))


def read(pipeline: Any, flow: Flow) -> Any:
    """The episodes of a flow that is ours, as elements."""
    job_input: Plan = flow.job_input
    made: list[Any] = []
    shares = job_input.shares
    if _dask.is_used_by(pipeline):  # It holds all elements of a partition in memory at once.
        shares = max(shares, min(job_input.episodes.decoded_bytes // _ELEMENTS_BYTES, _MOST_PARTITIONS))
        job_input = dataclasses.replace(job_input, workers=shares)

    def ranges() -> list[EpisodeRange]:
        if flow.is_taken and not _flow.is_used(made[0]):
            return []
        _lists.checked(job_input, may_lack_episodes=any(job.extends for job in _flow.jobs.get(pipeline, ())))
        return job_input.ranges()

    transform = beam.ParDo(_ReadFn(job_input.options, job_input.operations), **flow.side_inputs)
    opened = _flow.spread_ranges(pipeline, "", flow, ranges, shares) | "Unpack" >> call(_opened)
    episodes, tallies = _shapes.with_tallies(opened, "Read", transform)
    made.append(episodes)
    setattr(episodes, _dask.IS_IDLE, lambda: flow.is_taken)
    flow.tallies = (Tallies(tallies, flow.operations),)
    return _flow.attach(episodes, flow)


def _opened(task: Work) -> Work:
    return task._replace(episodes=task.episodes.open())


class _IndexRestrictions(beam.RestrictionProvider):
    def initial_restriction(self, task: Any) -> Any:
        return OffsetRange(task.episodes.start, task.episodes.stop)

    def create_tracker(self, restriction: Any) -> Any:
        return OffsetRestrictionTracker(restriction)

    def restriction_size(self, task: Any, restriction: Any) -> float:
        episodes: EpisodeRange = task.episodes
        return float(restriction.size()) * episodes.decoded_bytes / (episodes.stop - episodes.start)


_TRACKER = beam.DoFn.RestrictionParam(_IndexRestrictions())


class _ReadFn(beam.DoFn):
    def __init__(self, options: ReadOptions, operations: Sequence[Operation] = ()) -> None:
        self._options, self._operations = options, operations
        self._key = uuid.uuid4().hex

    def process(self, task: Any, tracker: Any = _TRACKER, **sides: Any) -> Iterator[Any]:
        assigned = tracker.current_restriction()
        own = task.episodes.part(assigned.start, assigned.stop)
        reading = Pass(own, self._options, task.bound(self._operations, sides), Tally((self._key, assigned.start)))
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
        run_code: Let a manifest run the functions that it names. A recipe file always does.
    """

    def __init__(self, path: PathLike, *, run_code: bool = False) -> None:
        super().__init__()
        recipe = _loading.load(path, run_code)
        if not recipe.sources:
            raise UsageError(f"{recipe.file} lists no sources. Add them under the key sources.")
        job_input = _fitting.with_operations(recipe.job_input(recipe.plan()), recipe.operations())
        # The sink, which may append, checks the lists of ids.
        self._job_input = _checking.checked(job_input, is_append=True)

    def expand(self, begin: Any) -> Any:
        job_input = _flow.for_runner(self._job_input, begin.pipeline)
        return read(begin.pipeline, _passes.flow_of_job(begin.pipeline, job_input))
