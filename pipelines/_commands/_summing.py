"""Passes the episodes of a recipe through an accumulator, and says what its operations left out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from beam_envlog._model._tree import unique_names
from beam_envlog._passes import _accounting, _checking, _fitting, _tally
from beam_envlog._passes._plan import Plan
from beam_envlog._read._planning import Opening
from beam_envlog._recipe._recipe import Recipe
from beam_envlog.operations._counting import as_warnings
from beam_envlog.operations._operation import Operation
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._runners import _computing

# It gives a job input its operations, and checks all that can be checked before any work.
Prepare = Callable[[Plan, Sequence[Operation]], Plan]


class Sum(NamedTuple):
    job_input: Plan
    accumulator: Any
    dropped: dict[str, int]


def with_checked_operations(job_input: Plan, operations: Sequence[Operation]) -> Plan:
    return _checking.checked(_fitting.with_operations(job_input, operations))


def sum_up(
    recipe: Recipe,
    plan: Opening,
    beam_options: Sequence[str],
    make: Callable[[Plan], Callable[[], Any]],
    prepare: Prepare = with_checked_operations,
) -> Sum:
    """`make` gives, for the job with its operations, the function that makes an empty accumulator."""
    job_input, operation_classes = recipe.job_input(plan), [request.operation_class for request in recipe.requests]
    with _computing.computer([job_input], operation_classes, recipe.flags.workers, beam_options) as computer:
        from beam_envlog.transforms import _passes

        job_input = prepare(computer.planned(job_input), recipe.operations())
        _checking.refuse_unlike_names(job_input)
        for remark in job_input.reorderings():
            _console.note(f"Note: {remark}")
        empty, flow = make(job_input), _passes.flow_of_job(computer.pipeline, job_input)
        summed = computer.result(_passes.summed(computer.pipeline, flow, empty), job_input.episodes.count)
    _checking.after_pass(tally := _tally.total(summed.tallies), job_input.options.fields, job_input.operations)
    return Sum(job_input, summed.accumulator, _report(tally, job_input.operations))


def _report(tally: _tally.Tally, operations: Sequence[Operation]) -> dict[str, int]:
    """Returns how many episodes were left out for each cause."""
    drops = _accounting.named_drops(tally.dropped, operations)
    dropped = dict(zip(unique_names(name for name, _ in drops), (count for _, count in drops)))
    dropped |= {"damaged": len(tally.damaged)} if tally.damaged else {}
    for warning in as_warnings(tally.counts):
        _console.warn(warning)
    for name, count in dropped.items():
        _console.note(f"{count:,} dropped by: {name}")
    for position, count in sorted((+tally.dropped_rows).items()):
        _console.note(f"{_console.counted(count, 'row')} dropped by: {operations[position].title}")
    return dropped
