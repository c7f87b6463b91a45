"""Statistics as a transform."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._gathering import Gatherer
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._tally import Tally
from beam_envlog.operations._step import Step
from beam_envlog.transforms import _flow, _metrics, _passes
from beam_envlog.transforms._flow import ANY, Flow
from beam_envlog.transforms._operation import in_one_window


class ComputeStatistics(beam.PTransform):
    """Gives one dict of plain JSON values, in one pass. docs/statistics.md describes its keys.

    episodes | ComputeStatistics()
    """

    def expand(self, episodes: Any) -> Any:
        if (flow := _flow.flow_of(episodes)).is_ours:
            return merged(by_range(episodes.pipeline, flow) | "Parts" >> beam.Keys().with_output_types(ANY))
        return merged(in_one_window(episodes) | "Accumulate" >> beam.ParDo(_AccumulateFn()).with_output_types(ANY))


def by_range(pipeline: Any, flow: Flow) -> Any:
    """An accumulator and a tally for each range."""
    return _flow.spread_ranges(pipeline, "", flow.job_input.ranges) | "Accumulate" >> _passes.over(flow, _accumulate)


def merged(accumulators: Any) -> Any:
    return combined(accumulators) | "Describe" >> _flow.call(Accumulator.result)


def combined(accumulators: Any) -> Any:
    return accumulators | "Merge" >> beam.CombineGlobally(_MergeFn()).with_output_types(ANY)


def _accumulate(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> tuple[Accumulator, Tally]:
    accumulator, reading = Accumulator(), Pass(episodes, options, steps, Tally(episodes.start))
    for block in reading.blocks(lambda count: _metrics.progress.update(read=count)):
        accumulator.add(block)
    _metrics.report_tally(tally := reading.finish())
    return accumulator, tally


class _AccumulateFn(beam.DoFn):
    """Sums up a whole bundle, so that no runner can put episodes into a shuffle."""

    def start_bundle(self) -> None:
        self._accumulator, self._gatherer = Accumulator(), Gatherer()

    def process(self, episode: Any) -> None:
        for block in self._gatherer.add(episode):
            self._accumulator.add(block)

    def finish_bundle(self) -> Iterator[Any]:
        for block in self._gatherer.finish():
            self._accumulator.add(block)
        _metrics.report_time()
        yield GlobalWindows.windowed_value(self._accumulator)


class _MergeFn(beam.CombineFn):
    def create_accumulator(self) -> Accumulator:
        return Accumulator()

    def add_input(self, total: Accumulator, part: Accumulator) -> Accumulator:
        total.merge(part)
        return total

    def merge_accumulators(self, parts: Iterable[Accumulator]) -> Accumulator:
        total = Accumulator()
        for part in parts:
            total.merge(part)
        return total

    def extract_output(self, total: Accumulator) -> Accumulator:
        return total
