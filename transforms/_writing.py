"""The stages of a job as Beam steps. Only receipts cross a shuffle; docs/architecture.md describes the stages."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._formats._manifest import MANIFEST
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._gathering import Gatherer
from beam_envlog._passes._tally import Tally
from beam_envlog._system import _files
from beam_envlog._write import _stages
from beam_envlog._write._job import Job, Staged
from beam_envlog._write._stages import Prepared
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog._write.publishing import _folder, _publishing
from beam_envlog._write.publishing._publishing import Provenance
from beam_envlog._write.staging._staging import Stager
from beam_envlog.operations._step import Step
from beam_envlog.transforms import _flow, _metrics, _passes
from beam_envlog.transforms._flow import ANY, Flow
from beam_envlog.transforms._operation import in_one_window
from beam_envlog.transforms._parcel import Parcel, parcels

_Plan = tuple[Parcel[Provenance], Parcel[list[Parcel[EpisodeRange]]]]
_Work = list[Blueprint] | Tally


def write(pipeline: Any, prepared: Prepared, flow: Flow, episodes: Any = None) -> Any:
    """Gives the path of the manifest. `episodes` is used only if the flow is not ours."""
    job, provenance, ranges, is_done = prepared
    flow.is_taken = flow.is_ours
    start = pipeline | "Start" >> beam.Impulse()
    if is_done:
        return start | "Tidy" >> _flow.call(_tidy, job).with_output_types(str)
    # Steps may hold lambdas, which an element cannot.
    plan = start | "Plan" >> _flow.give(
        lambda: [(Parcel(provenance._replace(steps=()), pipeline), parcels(ranges, pipeline))]
    )
    if flow.is_ours:
        spread = plan | "Claim" >> _flow.call(_claim, job, many=True) | "Share" >> beam.Reshuffle()
        staged, tallies = spread | "Stage" >> _passes.over(flow, functools.partial(_stage, job), provenance.steps), ()
    else:
        staged = in_one_window(episodes) | "Stage" >> beam.ParDo(_StageFn(job)).with_output_types(ANY)
        tallies = flow.tallies
    laid_out = plan | "LayOut" >> _flow.call(_lay_out, job, *map(beam.pvalue.AsIter, (staged, *tallies)), many=True)
    assembled = laid_out | "Spread" >> beam.Reshuffle() | "Assemble" >> _flow.call(_assemble, job)
    publish = _flow.call(_publish, job, provenance.steps, beam.pvalue.AsIter(assembled))
    return plan | "Publish" >> publish.with_output_types(str)


def _manifest_path(job: Job) -> str:
    return _files.join(job.output, MANIFEST).encode(errors="backslashreplace").decode()  # Beam wants valid Unicode


def _tidy(_: Any, job: Job) -> str:
    _stages.tidy(job)
    return _manifest_path(job)


def _claim(plan: _Plan, job: Job) -> list[Parcel[EpisodeRange]]:
    _stages.begin(job, plan[0].open().terms)
    return plan[1].open()


def _report(staged: Staged) -> Staged:
    _metrics.report_tally(staged.tally)
    _metrics.count("steps_staged", sum(receipt.steps for receipt in staged.receipts))
    return staged


def _stage(job: Job, episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> Staged:
    return _report(_stages.stage(job, episodes, options, steps, lambda count: _metrics.progress.update(read=count)))


class _StageFn(beam.DoFn):
    def __init__(self, job: Job) -> None:
        self._job = job

    def start_bundle(self) -> None:
        _folder.announce(self._job)
        self._gatherer, self._tally = Gatherer(), Tally()
        self._stager = Stager(self._job, self._tally)

    def process(self, episode: Any) -> None:
        for block in self._gatherer.add(episode):
            _stages.stage_block(self._job, self._stager, self._tally, block)

    def finish_bundle(self) -> Iterator[Any]:
        for block in self._gatherer.finish():
            _stages.stage_block(self._job, self._stager, self._tally, block)
        yield GlobalWindows.windowed_value(_report(self._stager.finish()))


def _lay_out(plan: _Plan, job: Job, staged: Iterable[Staged], *tallies: Any) -> list[_Work]:
    blueprints, tally = _stages.lay_out(job, plan[0].open(), staged, itertools.chain.from_iterable(tallies))
    _metrics.progress["to assemble"] = sum(blueprint.part.episodes for blueprint in blueprints if blueprint.tables)
    return [*_stages.batches(blueprints), tally]


def _assemble(item: _Work, job: Job) -> _Work:
    if isinstance(item, Tally):
        return item
    assembled = _stages.assemble(job, item, lambda count: _metrics.progress.update(assembled=count))
    _metrics.report_time()
    return assembled


def _publish(plan: _Plan, job: Job, steps: Sequence[Step], results: Iterable[_Work]) -> str:
    items = list(results)
    tally = next(item for item in items if isinstance(item, Tally))
    blueprints = [blueprint for item in items if isinstance(item, list) for blueprint in item]
    _publishing.publish(job, plan[0].open()._replace(steps=steps), blueprints, tally)
    return _manifest_path(job)
