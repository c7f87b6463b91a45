"""Passes over the ranges of a flow that is ours, each of which gives one small result."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._passes import _dimensions
from beam_envlog._passes._job_input import JobInput
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._tally import Tally
from beam_envlog.operations._step import Step
from beam_envlog.transforms import _flow, _metrics, _shapes
from beam_envlog.transforms._flow import Flow
from beam_envlog.transforms._shapes import ANY

Work = Callable[[EpisodeRange, ReadOptions, Sequence[Step]], Any]


class _PassFn(beam.DoFn):
    def __init__(self, work: Work, options: ReadOptions, steps: Sequence[Step]) -> None:
        self._work, self._options, self._steps = work, options, steps

    def process(self, task: Any, **sides: Any) -> Iterator[Any]:
        yield self._work(task.episodes.open(), self._options, task.bound(self._steps, sides))


def over(flow: Flow, work: Work, steps: Sequence[Step] | None = None) -> Any:
    """A transform from tasks to what `work` gives for each. `steps` may go on beyond the flow's own."""
    flow.is_taken = True
    dofn = _PassFn(work, flow.job_inputs[0].options, flow.steps if steps is None else steps)
    return beam.ParDo(dofn, **flow.side_inputs).with_output_types(ANY)


def with_step(pipeline: Any, flow: Flow, step: Step, side: Any = None) -> Flow:
    """A step that compares episodes first gets a pass of its own, from which only keys come."""
    if step.compares_episodes:
        label = f"Rank{len(flow.steps)}"

        def keys(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> Any:
            reading = Pass(episodes.listed_under(step.only), options, steps, Tally())
            blocks = reading.blocks(_metrics.advancing("ranked"))
            found = [step.keys(block) for block in blocks]
            _metrics.report_time()
            return [np.concatenate(found)] if found else []

        ranges = _flow.spread_ranges(pipeline, label, flow)
        side = decision(ranges | f"{label}Keys" >> over(flow, keys) | f"{label}Each" >> beam.FlatMap(iter), step, label)
    flow.is_taken = True
    return flow.then(step, side)


def flow_of_job(pipeline: Any, job_input: JobInput) -> Flow:
    flow = Flow((dataclasses.replace(job_input, steps=()),), is_ours=True)
    for step in job_input.steps:
        flow = with_step(pipeline, flow, step)
    return flow


def decision(keys: Any, step: Step, label: str) -> Any:
    def decide(_: Any, parts: Any) -> Any:
        return step.decide(parts)

    return _shapes.gather(_shapes.one(keys.pipeline, f"{label}Once"), [keys], f"{label}Decide", decide)


class Summed:
    """What an accumulator has made of some ranges, and their tallies. An accumulator has `add` and `merge`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.accumulator, self.tallies = make(), list[Tally]()

    def merge(self, other: "Summed") -> None:
        self.accumulator.merge(other.accumulator)
        self.tallies += other.tallies


def summed(pipeline: Any, flow: Flow, make: Callable[[], Any], steps: Sequence[Step] | None = None) -> Any:
    """Gives one `Summed`, of all episodes of a flow that is ours. `make` gives an empty accumulator."""

    def accumulate(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> Summed:
        part, reading = Summed(make), Pass(episodes, options, steps, tally := Tally(episodes.start))
        for block in reading.blocks(_metrics.advancing("read")):
            part.accumulator.add(block)
            _dimensions.note(tally, block)
        part.tallies.append(reading.finish())
        _metrics.report_tally(part.tallies[0])
        return part

    parts = _flow.spread_ranges(pipeline, "", flow) | "Accumulate" >> over(flow, accumulate, steps)
    return _shapes.merged(parts, "Merge", functools.partial(Summed, make))
