"""Passes over the ranges of a flow that is ours, each of which gives one small result."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._passes import _fitting, _lists
from beam_envlog._passes._loop import blaming
from beam_envlog._passes._pass import Summed
from beam_envlog._passes._plan import Plan
from beam_envlog.operations._operation import Operation, Survey
from beam_envlog.transforms import _flow, _metrics, _shapes
from beam_envlog.transforms._flow import Flow
from beam_envlog.transforms._shapes import ANY

OfRange = Callable[[EpisodeRange, ReadOptions, Sequence[Operation]], Any]


class _PassFn(beam.DoFn):
    def __init__(self, function: OfRange, options: ReadOptions, operations: Sequence[Operation]) -> None:
        self._function, self._options, self._operations = function, options, operations

    def process(self, work: Any, **sides: Any) -> Iterator[Any]:
        yield self._function(work.episodes.open(), self._options, work.bound(self._operations, sides))


def over(flow: Flow, function: OfRange, operations: Sequence[Operation] | None = None) -> Any:
    """A transform from each `Work` to what `function` gives for it. `operations` may go beyond the flow's own."""
    flow.is_taken = True
    dofn = _PassFn(function, flow.plans[0].options, flow.operations if operations is None else operations)
    return beam.ParDo(dofn, **flow.side_inputs).with_output_types(ANY)


def with_operation(pipeline: Any, flow: Flow, operation: Operation, findings: Any = None) -> Flow:
    """A survey first gets a pass of its own, unless it has its `findings` from elsewhere."""
    side, label = None, f"Survey{len(flow.operations)}"
    operation = _lists.located(operation, flow.plan) if flow.is_ours else operation
    if isinstance(survey := operation, Survey) and survey.sees_all:

        def look(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> list[Any]:
            found = _fitting.findings(survey, episodes, options, operations, _metrics.advancing("ranked"))
            _metrics.report_time()
            return found

        if findings is None:
            ranges = _flow.spread_ranges(pipeline, label, flow)
            findings = ranges | f"{label}Look" >> over(flow, look) | f"{label}Each" >> beam.FlatMap(iter)
        side = fitted(findings, survey, label)
    flow.is_taken = True
    return flow.then(operation, side)


def flow_of_job(pipeline: Any, plan: Plan) -> Flow:
    flow = Flow((dataclasses.replace(plan, operations=()),), is_ours=True)
    for operation in plan.operations:
        flow = with_operation(pipeline, flow, operation)
    return flow


def fitted(findings: Any, survey: Survey, label: str) -> Any:
    def fit(_: Any, found: Any) -> Operation:
        with blaming(survey):
            return survey.replacement(found)

    return _shapes.gather(_shapes.one(findings.pipeline, f"{label}Once"), [findings], f"{label}Fit", fit)


def summed(pipeline: Any, flow: Flow, make: Callable[[], Any], operations: Sequence[Operation] | None = None) -> Any:
    """Gives one `Summed`, of all episodes of a flow that is ours. `make` gives an empty accumulator."""

    def accumulate(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> Summed:
        part = Summed(make)
        part.add(episodes, options, operations, _metrics.advancing("read"))
        _metrics.report_tally(part.tallies[0])
        return part

    parts = _flow.spread_ranges(pipeline, "", flow) | "Accumulate" >> over(flow, accumulate, operations)
    return _shapes.merged(parts, "Merge", functools.partial(Summed, make))
