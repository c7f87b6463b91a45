"""Lets each `Survey` look at the data, and puts what it then becomes in its place."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog._passes import _preview, _unused
from beam_envlog._passes._loop import blaming
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog.operations._editing._describing import SetGroups
from beam_envlog.operations._editing._reordering import Reorder
from beam_envlog.operations._operation import ANY_IMAGE, Describe, Filter, Operation, Survey, needs_a_pass
from beam_envlog.operations._picking._scored import MeasureScores, scoring_for

Mapper = Callable[[Callable[[EpisodeRange], Any], Sequence[EpisodeRange]], Iterable[Any]]


def with_operations(plan: Plan, operations: Sequence[Operation]) -> Plan:
    """Fits those for which an episode of each source will do. The others wait for a pass."""
    operations = list(_with_scoring(plan, operations))
    done, plan = list(plan.operations), plan.then(*operations)
    start_of_shared = _start_of_shared(operations) or _end_of_statements(plan, len(done))
    for count, operation in enumerate(operations, 1):
        done.append(on_examples(operation, [dataclasses.replace(plan, operations=tuple(done))]))
        if count == start_of_shared:
            done.append(_reorder(dataclasses.replace(plan, operations=tuple(done))))
    return dataclasses.replace(plan, operations=tuple(done))


def _with_scoring(plan: Plan, operations: Sequence[Operation]) -> Iterator[Operation]:
    for position, operation in enumerate(operations):
        if scoring := scoring_for(operation):
            before = (*plan.operations, *operations[:position])
            yield scoring if scoring.needs_pictures else scoring.replace(unread=_idle_pictures(plan, before))
        yield operation


def _idle_pictures(plan: Plan, operations: Sequence[Operation]) -> tuple[str, ...]:
    """The stored pictures on which neither these operations depend, nor which episodes there are."""
    named = [name for operation in operations for name in operation.uses.names]
    if plan.options.skip_damaged or ANY_IMAGE in named or any(operation.uses.anything for operation in operations):
        return ()
    idle, others = set[str](), set[str]()
    for _, block in _examples(dataclasses.replace(plan, operations=())):
        pictures = {own.name for own in _roles.pictures(block.legend, block.columns).values()}
        rest = set(_tree.column_names(block.columns).values()) - pictures
        if not _tree.overlaps(_roles.OBSERVATION, rest):  # Without an observation, another state would be guessed.
            rest |= {name for name in pictures if _tree.is_within(name, [_roles.OBSERVATION])}
        idle, others = idle | pictures, others | rest
    return tuple(sorted(name for name in idle - others if not _tree.overlaps(name, named)))


def on_examples(operation: Operation, plans: Sequence[Plan]) -> Operation:
    """The operation, for following those that these have."""
    if not isinstance(operation, Survey) or operation.sees_all:
        return operation
    return operation.replacement(operation.look(block) for plan in plans for _, block in _examples(plan))


def on_all(
    plan: Plan, operations: Sequence[Operation], ranges: Sequence[EpisodeRange] = (), map_: Mapper = map
) -> list[Operation]:
    """Runs the passes that these operations of the plan wait for, without Beam."""
    done: list[Operation] = []
    for operation in operations:
        if isinstance(operation, Survey) and needs_a_pass(operation):
            look = functools.partial(findings, operation, options=plan.options, operations=tuple(done))
            found = list(itertools.chain.from_iterable(map_(look, ranges or [plan.episodes])))
            with blaming(operation):
                operation = operation.replacement(found)
        done.append(operation)
    return done


def with_scores_judged(plan: Plan) -> Plan:
    """For showing episodes apart from the pass that counted them. Only scores that change values need be known."""
    if all(isinstance(own, Filter) or not own.uses.scores for own in plan.operations):
        return plan
    return dataclasses.replace(plan, operations=tuple(on_all(plan, plan.operations)))


def findings(
    survey: Survey,
    episodes: EpisodeRange,
    options: ReadOptions,
    operations: Sequence[Operation],
    on_progress: Callable[[int], None] = lambda count: None,
) -> list[Any]:
    """What a survey finds in one range, after these operations."""
    episodes = episodes.listed_under(survey.only)
    if isinstance(survey, MeasureScores):
        options = dataclasses.replace(options, unused=(*options.unused, *survey.unread))
    elif not survey.uses.anything:
        options, operations = _unused.least_for(survey.uses.names, episodes, options, operations)
    return list(map(survey.look, Pass(episodes, options, operations, Tally()).blocks(on_progress)))


def _examples(plan: Plan) -> Iterator[tuple[str, Block]]:
    for source, part in _preview.tried_sources(plan.episodes):
        yield from ((source, block) for block in _preview.examples(part, plan.options, plan.operations))


def _start_of_shared(operations: Sequence[Operation]) -> int:
    """The position after the sources' own operations and any that then name dimensions, or 0 if none has any."""
    position = max((position + 1 for position, operation in enumerate(operations) if operation.only), default=0)
    rest = itertools.takewhile(lambda own: isinstance(own, Describe), operations[position:])
    return position and position + len(list(rest))


def _end_of_statements(plan: Plan, first: int) -> int:
    """Where stated groups have kept rotations from being converted as they are read, that is done after them."""
    stated = list(itertools.takewhile(lambda own: isinstance(own, Describe), plan.operations))[first:]
    return len(stated) if len(plan.sources) > 1 and any(isinstance(own, SetGroups) for own in stated) else 0


def _reorder(plan: Plan) -> Reorder:
    found = tuple(dict.fromkeys((source, Legend().with_notes(own.legend.vectors)) for source, own in _examples(plan)))
    return Reorder(functools.reduce(Legend.union, (legend for _, legend in found), Legend()), found)
