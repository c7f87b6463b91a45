"""The base of every transform that wraps a step."""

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
from beam_envlog.operations._step import Step
from beam_envlog.transforms import _dask, _flow, _metrics, _passes, _shapes, _source
from beam_envlog.transforms._flow import Tallies
from beam_envlog.transforms._shapes import TALLIES, call


class Operation(beam.PTransform):
    """`side` is a PCollection of one value, which the step is bound to."""

    def __init__(self, step: Step, side: Any = None) -> None:
        super().__init__()
        self._step, self._side = step, side

    def default_label(self) -> str:
        # With the arguments in it, two transforms of one class need no labels. A slash would nest it.
        return f"{type(self).__name__}({self._step.description})".replace("/", ".")

    def expand(self, episodes: Any) -> Any:
        # Each use of the transform gets a step of its own, and with that counts of its own.
        flow, step, side = _flow.flow_of(episodes), copy.copy(self._step), self._side
        if step.awaits_examples:
            step = _fitting.fitted(step, [job_input.then(*flow.steps) for job_input in flow.job_inputs])
        if flow.is_ours:
            own = flow.job_input.then(step)
            step = _checking.with_names_checked(own.episodes, own.options, own.steps, len(flow.steps))[-1]
            return _source.read(episodes.pipeline, _passes.with_step(episodes.pipeline, flow, step, side))
        if step.awaits_side_data and _dask.is_used_by(episodes.pipeline):
            raise UsageError(
                f"On Dask, `{type(step).__name__}` would compute all that comes before it again for each partition. "
                "Apply it before Beam's own transforms, or use `MapEpisodes` in their place."
            )
        step = _checking.after_users_transforms(step, flow.job_inputs)
        if step.compares_episodes:
            keys = in_one_window(episodes) | "Keys" >> call(_keys, step)
            side = _passes.decision(keys, step, "")
        is_global = isinstance(episodes.windowing.windowfn, GlobalWindows)
        sides = [] if side is None else [beam.pvalue.AsSingleton(side)]
        results, tallies = _shapes.with_tallies(episodes, "Apply", beam.ParDo(_ApplyFn(step, is_global), *sides))
        tallies = (*flow.tallies, Tallies(in_one_window(tallies, "TalliesInOneWindow"), (step,)))
        return _flow.attach(results, dataclasses.replace(flow, steps=(*flow.steps, step), tallies=tallies, sides={}))


def in_one_window(collection: Any, label: str = "InOneWindow") -> Any:
    return collection if collection.windowing.is_default() else collection | label >> beam.WindowInto(GlobalWindows())


def _keys(episode: Episode, step: Step) -> Any:
    return step.keys(block_of(episode))


class _ApplyFn(beam.DoFn):
    """For episodes that come through the user's own transforms, one at a time."""

    def __init__(self, step: Any, is_global: bool) -> None:
        self._step, self._is_global = step, is_global

    def start_bundle(self) -> None:
        self._tally = Tally()

    def process(self, episode: Any, *sides: Any) -> Iterator[Any]:
        step, tally = self._step.bound(*sides) if sides else self._step, self._tally
        for block in Loop([step], tally).run(block_of(episode)):
            yield from episodes_of(block)
        # The end of a bundle lies in no window, so under windowing each tally leaves with its episode.
        if not self._is_global and (tally.dropped or tally.sightings or tally.seen_names or tally.counts):
            yield beam.pvalue.TaggedOutput(TALLIES, self._tally)
            self._tally = Tally()

    def finish_bundle(self) -> Iterator[Any]:
        _metrics.report_tally(self._tally)
        if self._is_global:
            yield beam.pvalue.TaggedOutput(TALLIES, GlobalWindows.windowed_value(self._tally))
