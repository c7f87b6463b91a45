"""The stages of a job as Beam transforms. Only receipts cross a shuffle; docs/architecture.md describes the stages."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._episode import Episode
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._passes._tally import Tally
from beam_envlog._write import _publishing, _stages
from beam_envlog._write._job import Job, Staged
from beam_envlog._write._publishing import Provenance
from beam_envlog._write._stages import Prepared
from beam_envlog._write.appending._updating import Update
from beam_envlog._write.folder import _folder
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog._write.staging._staging import EpisodeStager
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation
from beam_envlog.transforms import _flow, _metrics, _passes, _shapes
from beam_envlog.transforms._flow import Flow
from beam_envlog.transforms._operation import in_one_window
from beam_envlog.transforms._parcel import Parcel, parcels
from beam_envlog.transforms._shapes import ANY, call

_LEAST_SHARES = 4
_Work = list[Blueprint] | Tally


class _Plan(NamedTuple):
    """Each stage opens only what it needs, as all but `outline` grow with the number of shards."""

    outline: Parcel[Provenance]
    terms: Parcel[dict[str, Any] | None]
    update: Parcel[Update | None]
    ranges: Parcel[list[Parcel[EpisodeRange]]]

    @classmethod
    def of(cls, provenance: Provenance, ranges: Sequence[EpisodeRange], pipeline: Any) -> "_Plan":
        outline = provenance._replace(operations=(), terms=None, update=None)  # An element cannot hold lambdas.
        return cls(
            Parcel(outline, pipeline),
            Parcel(provenance.terms, pipeline),
            Parcel(provenance.update, pipeline),
            parcels(ranges, pipeline),
        )

    def provenance(self, operations: Sequence[Operation]) -> Provenance:
        return self.outline.open()._replace(operations=operations, update=self.update.open())


def write(pipeline: Any, prepared: Prepared, flow: Flow, episodes: Any = None) -> Any:
    """Gives the path of the manifest. `episodes` is used only if the flow is not ours."""
    job, provenance, ranges, is_done = prepared
    flow.is_taken = flow.is_ours
    if is_done:
        return _shapes.one(pipeline, "Once") | "Tidy" >> call(_tidy, job, provenance.remembered).with_output_types(str)
    plan = _shapes.one(pipeline, "Plan", lambda: _Plan.of(provenance, ranges, pipeline))
    tallies: Sequence[_flow.Tallies]
    if flow.is_ours:
        shares = min(len(ranges), flow.plan.then(*job.writer.operations()).shares)
        spread = _flow.spread_work(plan, "Claim", flow, functools.partial(_claim, job), shares)
        staged, tallies = (
            spread | "Stage" >> _passes.over(flow, functools.partial(_stage, job), provenance.operations),
            (),
        )
    else:
        stage = _StageFn(job, len(flow.operations), _has_held_out_splits(flow) and not job.sharding.splits)
        staged, tallies = in_one_window(episodes) | "Stage" >> beam.ParDo(stage).with_output_types(ANY), flow.tallies
    lay_out = functools.partial(
        _lay_out, job, provenance.operations, [flow.positions_of(own.operations) for own in tallies]
    )
    laid_out = _shapes.gather(plan, [staged, *(own.collection for own in tallies)], "LayOut", lay_out, many=True)
    assembled = _shapes.spread(laid_out, "Spread", _LEAST_SHARES) | "Assemble" >> call(_assemble, job)
    published = _shapes.gather(plan, [assembled], "Publish", functools.partial(_publish, job, provenance.operations))
    published.element_type = str
    return published


def _has_held_out_splits(flow: Flow) -> bool:
    return any(span.segment.split not in (None, DEFAULT_SPLIT) for plan in flow.plans for span in plan.episodes.spans)


def _manifest_path(job: Job) -> str:
    return job.manifest_location.encode(errors="backslashreplace").decode()  # Beam wants valid Unicode


def _tidy(_: Any, job: Job, remembered: bytes | None) -> str:
    _stages.tidy(job, remembered)
    return _manifest_path(job)


def _claim(job: Job, plan: _Plan) -> list[Parcel[EpisodeRange]]:
    _stages.begin(job, plan.terms.open())
    return plan.ranges.open()


def _report(staged: Staged) -> Staged:
    _metrics.report_tally(staged.tally)
    _metrics.count("steps_staged", sum(receipt.steps for receipt in staged.receipts))
    return staged


def _stage(job: Job, episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> Staged:
    return _report(_stages.stage(job, episodes, options, operations, _metrics.advancing("read")))


class _StageFn(beam.DoFn):
    def __init__(self, job: Job, earlier_operations: int, needs_splits: bool) -> None:
        self._job, self._earlier_operations, self._needs_splits = job, earlier_operations, needs_splits

    def start_bundle(self) -> None:
        _folder.announce(self._job)
        operations = [*self._job.sharding.operations(), *self._job.writer.operations()]
        self._stager = EpisodeStager(self._job, operations, self._earlier_operations)

    def process(self, episode: Any) -> None:
        if self._needs_splits and isinstance(episode, Episode) and not (episode.split or episode.source):
            raise UsageError(
                f"Episode {episode.id} was made anew and has no split, so held-out data could become {DEFAULT_SPLIT}. "
                "Give it one with .replace(split=...), or use `MapEpisodes`, which passes the split on."
            )
        self._stager.add(episode)

    def finish_bundle(self) -> Iterator[Any]:
        yield GlobalWindows.windowed_value(_report(self._stager.finish()))


def _lay_out(
    job: Job,
    operations: Sequence[Operation],
    positions: list[list[int]],
    plan: _Plan,
    staged: Iterable[Staged],
    *tallies: Iterable[Tally],
) -> list[_Work]:
    """`positions` has, for each collection of tallies, where its operations stand among those of the job."""
    renumbered = (tally.renumbered(own) for own, collection in zip(positions, tallies) for tally in collection)
    blueprints, tally = _stages.lay_out(job, plan.provenance(operations), staged, renumbered)
    _metrics.advance("to assemble", sum(blueprint.part.episodes for blueprint in blueprints if blueprint.tables))
    # The tally comes first. A runner that calls this again once all is published then deals it to the same place.
    return [tally, *_stages.batches(blueprints)]


def _assemble(item: _Work, job: Job) -> _Work:
    if isinstance(item, Tally):
        return item
    assembled = _stages.assemble(job, item, _metrics.advancing("assembled"))
    _metrics.report_time()
    return assembled


def _publish(job: Job, operations: Sequence[Operation], plan: _Plan, results: Iterable[_Work]) -> str:
    items = list(results)
    tally = next(item for item in items if isinstance(item, Tally))
    blueprints = [blueprint for item in items if isinstance(item, list) for blueprint in item]
    _publishing.publish(job, plan.provenance(operations)._replace(terms=plan.terms.open()), blueprints, tally)
    return _manifest_path(job)
