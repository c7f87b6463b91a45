"""Statistics as a transform."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._analysis.statistics._accumulator import Accumulator
from beam_envlog.transforms import _metrics
from beam_envlog.transforms._operation import checked


class ComputeStatistics(beam.PTransform):
    """Gives one dict of plain JSON values, in one pass. docs/transforms.md describes its keys."""

    def expand(self, episodes: Any) -> Any:
        return episodes | "Accumulate" >> beam.ParDo(_AccumulateFn()) | "Merge" >> beam.CombineGlobally(_MergeFn())


class _AccumulateFn(beam.DoFn):
    """Sums up a whole bundle, so that no runner can put episodes into a shuffle."""

    def start_bundle(self) -> None:
        self._accumulator = Accumulator()

    def process(self, episode: Any) -> None:
        self._accumulator.add(checked(episode))

    def finish_bundle(self) -> Iterator[Any]:
        self._accumulator.settle()
        _metrics.report_time()
        yield GlobalWindows.windowed_value(self._accumulator)

    def infer_output_type(self, input_type: Any) -> Any:
        return beam.typehints.Any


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

    def extract_output(self, total: Accumulator) -> dict[str, Any]:
        return total.result()
