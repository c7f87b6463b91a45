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
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog.operations._operation import Operation
from beam_envlog.transforms import _flow, _metrics, _shapes
from beam_envlog.transforms._flow import Flow
from beam_envlog.transforms._shapes import ANY

Work = Callable[[EpisodeRange, ReadOptions, Sequence[Operation]], Any]


class _PassFn(beam.DoFn):
    def __init__(self, work: Work, options: ReadOptions, operations: Sequence[Operation]) -> None:
        self._work, self._options, self._operations = work, options, operations

    def process(self, task: Any, **sides: Any) -> Iterator[Any]:
        yield self._work(task.episodes.open(), self._options, task.bound(self._operations, sides))


def over(flow: Flow, work: Work, operations: Sequence[Operation] | None = None) -> Any:
    """A transform from tasks to what `work` gives for each. `operations` may go on beyond the flow's own."""
    flow.is_taken = True
    dofn = _PassFn(work, flow.job_inputs[0].options, flow.operations if operations is None else operations)
    return beam.ParDo(dofn, **flow.side_inputs).with_output_types(ANY)


def with_operation(pipeline: Any, flow: Flow, operation: Operation, side: Any = None) -> Flow:
    """An operation that compares episodes first gets a pass of its own, from which only keys come."""
    if operation.compares_episodes:
        label = f"Rank{len(flow.operations)}"

        def keys(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> Any:
            reading = Pass(episodes.listed_under(operation.only), options, operations, Tally())
            blocks = reading.blocks(_metrics.advancing("ranked"))
            found = [operation.keys(block) for block in blocks]
            _metrics.report_time()
            return [np.concatenate(found)] if found else []

        ranges = _flow.spread_ranges(pipeline, label, flow)
        side = decision(
            ranges | f"{label}Keys" >> over(flow, keys) | f"{label}Each" >> beam.FlatMap(iter), operation, label
        )
    flow.is_taken = True
    return flow.then(operation, side)


def flow_of_job(pipeline: Any, job_input: Plan) -> Flow:
    flow = Flow((dataclasses.replace(job_input, operations=()),), is_ours=True)
    for operation in job_input.operations:
        flow = with_operation(pipeline, flow, operation)
    return flow


def decision(keys: Any, operation: Operation, label: str) -> Any:
    def decide(_: Any, parts: Any) -> Any:
        return operation.decide(parts)

    return _shapes.gather(_shapes.one(keys.pipeline, f"{label}Once"), [keys], f"{label}Decide", decide)


class Summed:
    """What an accumulator has made of some ranges, and their tallies. An accumulator has `add` and `merge`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.accumulator, self.tallies = make(), list[Tally]()

    def merge(self, other: "Summed") -> None:
        self.accumulator.merge(other.accumulator)
        self.tallies += other.tallies


def summed(pipeline: Any, flow: Flow, make: Callable[[], Any], operations: Sequence[Operation] | None = None) -> Any:
    """Gives one `Summed`, of all episodes of a flow that is ours. `make` gives an empty accumulator."""

    def accumulate(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> Summed:
        part, reading = Summed(make), Pass(episodes, options, operations, tally := Tally(episodes.start))
        for block in reading.blocks(_metrics.advancing("read")):
            part.accumulator.add(block)
            _dimensions.note(tally, block)
        part.tallies.append(reading.finish())
        _metrics.report_tally(part.tallies[0])
        return part

    parts = _flow.spread_ranges(pipeline, "", flow) | "Accumulate" >> over(flow, accumulate, operations)
    return _shapes.merged(parts, "Merge", functools.partial(Summed, make))
