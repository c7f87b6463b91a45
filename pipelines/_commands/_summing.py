"""Passes the episodes of a recipe through an accumulator, and says what its operations left out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from beam_envlog._model._tree import unique_names
from beam_envlog._passes import _accounting, _checking, _fitting, _tally
from beam_envlog._passes._pass import Summed
from beam_envlog._passes._plan import Plan
from beam_envlog._recipe._recipe import Recipe
from beam_envlog.operations._counting import as_warnings
from beam_envlog.operations._operation import Operation
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._runners import _computing, _local


class Sum(NamedTuple):
    plan: Plan
    accumulator: Any
    dropped: dict[str, int]


def sum_up(
    recipe: Recipe,
    beam_options: Sequence[str],
    make: Callable[[Plan], Callable[[], Any]],
    complete: Callable[[Plan], Plan] | None = None,
) -> Sum:
    """`make` gives, for the job with its operations, the function that makes an empty accumulator.

    `complete` gives the plan its operations, where those are not just the recipe's.
    """
    plan, operation_classes = recipe.plan(), [request.operation_class for request in recipe.requests]
    with _computing.computer([plan], operation_classes, recipe.flags.workers, beam_options) as computer:
        plan = _checking.checked((complete or recipe.completed)(computer.planned(plan)))
        _checking.refuse_unlike_names(plan)
        for remark in plan.reorderings():
            _console.note(f"Note: {remark}")
        summed = _on_beam(computer, plan, make(plan)) if computer.runner else _alone(plan, make(plan))
    _checking.after_pass(tally := _tally.total(summed.tallies), plan.options.fields, plan.operations)
    return Sum(plan, summed.accumulator, _report(tally, plan.operations))


def _on_beam(computer: _computing.Computer, plan: Plan, empty: Callable[[], Any]) -> Any:
    from beam_envlog.transforms import _passes

    flow = _passes.flow_of_job(computer.pipeline, plan)
    return computer.result(_passes.summed(computer.pipeline, flow, empty), plan.episodes.count)


def _alone(plan: Plan, empty: Callable[[], Any]) -> Summed:
    with _local.working_alone(plan.episodes.count) as (advance, _):
        summed, fitted = Summed(empty), _fitting.on_all(plan, plan.operations)
        summed.add(plan.episodes, plan.options, fitted, functools.partial(advance, "read"))
    return summed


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
