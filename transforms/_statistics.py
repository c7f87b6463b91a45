"""Statistics as a transform."""

from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._analysis.statistics import _scope
from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog._model._gathering import Gatherer
from beam_envlog._passes import _checking, _tally
from beam_envlog._passes._pass import Summed
from beam_envlog.operations._operation import Operation
from beam_envlog.transforms import _flow, _metrics, _passes, _shapes
from beam_envlog.transforms._operation import in_one_window
from beam_envlog.transforms._shapes import ANY, call


class ComputeStatistics(beam.PTransform):
    """Gives one dict of plain JSON values, in one pass. docs/statistics.md describes its keys.

    Of several splits, the fields are summarised over `train`, unless `ReadEpisodes` or a filter names the splits.

        episodes | ComputeStatistics()
    """

    def expand(self, episodes: Any) -> Any:
        flow = _flow.flow_of(episodes)
        is_named = _scope.names_splits(flow.plans, flow.operations)
        if flow.is_ours:
            plan = _checking.checked(flow.plan)
            _checking.refuse_unlike_names(plan)
            _scope.trained_splits(plan)
            summed = _passes.summed(episodes.pipeline, flow, Accumulator, plan.operations)
            return summed | "Describe" >> call(_describe, plan.options.fields, plan.operations, is_named)
        parts = in_one_window(episodes) | "Accumulate" >> beam.ParDo(_AccumulateFn()).with_output_types(ANY)
        return _shapes.merged(parts, "Merge", Accumulator) | "Describe" >> call(Accumulator.result, is_named, True)


def _describe(summed: Summed, fields: Any, operations: Sequence[Operation], splits_are_named: bool) -> Any:
    _checking.after_pass(_tally.total(summed.tallies), fields, operations)
    return summed.accumulator.result(splits_are_named, may_scale=True)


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
