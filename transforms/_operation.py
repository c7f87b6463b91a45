"""The base of every transform that wraps an operation."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._passes import _checking, _fitting
from beam_envlog._passes._loop import Loop
from beam_envlog._passes._tally import Tally
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation
from beam_envlog.transforms import _dask, _flow, _metrics, _passes, _shapes, _source
from beam_envlog.transforms._flow import Tallies
from beam_envlog.transforms._shapes import TALLIES, call


class Applying(beam.PTransform):
    """`side` is a PCollection of one value, which the operation is bound to."""

    def __init__(self, operation: Operation, side: Any = None) -> None:
        super().__init__()
        self._operation, self._side = operation, side

    def default_label(self) -> str:
        # With the arguments in it, two transforms of one class need no labels. A slash would nest it.
        return f"{type(self).__name__}({self._operation.description})".replace("/", ".")

    def expand(self, episodes: Any) -> Any:
        # Each use of the transform gets an operation of its own, and with that counts of its own.
        flow, operation, side = _flow.flow_of(episodes), copy.copy(self._operation), self._side
        if operation.awaits_examples:
            operation = _fitting.fitted(operation, [job_input.then(*flow.operations) for job_input in flow.job_inputs])
        if flow.is_ours:
            own = flow.job_input.then(operation)
            operation = _checking.with_names_checked(own.episodes, own.options, own.operations, len(flow.operations))[
                -1
            ]
            return _source.read(episodes.pipeline, _passes.with_operation(episodes.pipeline, flow, operation, side))
        if operation.awaits_side_data and _dask.is_used_by(episodes.pipeline):
            raise UsageError(
                f"On Dask, `{type(operation).__name__}` would compute all that comes before it again for each "
                "partition. "
                "Apply it before Beam's own transforms, or use `MapEpisodes` in their place."
            )
        operation = _checking.after_users_transforms(operation, flow.job_inputs)
        if operation.compares_episodes:
            keys = in_one_window(episodes) | "Keys" >> call(_keys, operation)
            side = _passes.decision(keys, operation, "")
        is_global = isinstance(episodes.windowing.windowfn, GlobalWindows)
        sides = [] if side is None else [beam.pvalue.AsSingleton(side)]
        results, tallies = _shapes.with_tallies(episodes, "Apply", beam.ParDo(_ApplyFn(operation, is_global), *sides))
        tallies = (*flow.tallies, Tallies(in_one_window(tallies, "TalliesInOneWindow"), (operation,)))
        return _flow.attach(
            results, dataclasses.replace(flow, operations=(*flow.operations, operation), tallies=tallies, sides={})
        )


def in_one_window(collection: Any, label: str = "InOneWindow") -> Any:
    return collection if collection.windowing.is_default() else collection | label >> beam.WindowInto(GlobalWindows())


def _keys(episode: Episode, operation: Operation) -> Any:
    return operation.keys(block_of(episode))


class _ApplyFn(beam.DoFn):
    """For episodes that come through the user's own transforms, one at a time."""

    def __init__(self, operation: Any, is_global: bool) -> None:
        self._operation, self._is_global = operation, is_global

    def start_bundle(self) -> None:
        self._tally = Tally()

    def process(self, episode: Any, *sides: Any) -> Iterator[Any]:
        operation, tally = self._operation.bound(*sides) if sides else self._operation, self._tally
        for block in Loop([operation], tally).run(block_of(episode)):
            yield from episodes_of(block)
        # The end of a bundle lies in no window, so under windowing each tally leaves with its episode.
        if not self._is_global and (tally.dropped or tally.sightings or tally.seen_names or tally.counts):
            yield beam.pvalue.TaggedOutput(TALLIES, self._tally)
            self._tally = Tally()

    def finish_bundle(self) -> Iterator[Any]:
        _metrics.report_tally(self._tally)
        if self._is_global:
            yield beam.pvalue.TaggedOutput(TALLIES, GlobalWindows.windowed_value(self._tally))
