"""Completes the operations that depend on what the sources hold, from a look at each source."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog._passes import _preview
from beam_envlog._passes._plan import Plan
from beam_envlog.operations._editing._reordering import Reorder
from beam_envlog.operations._operation import Operation


def with_operations(job_input: Plan, operations: Sequence[Operation]) -> Plan:
    job_input = job_input.then(*operations)
    done: list[Operation] = []
    start_of_shared = _start_of_shared(job_input.operations)
    for count, operation in enumerate(job_input.operations, 1):
        done.append(fitted(operation, [dataclasses.replace(job_input, operations=tuple(done))]))
        if count == start_of_shared:
            done.append(_reorder(dataclasses.replace(job_input, operations=tuple(done))))
    return dataclasses.replace(job_input, operations=tuple(done))


def fitted(operation: Operation, job_inputs: Sequence[Plan]) -> Operation:
    """The operation, for following those that these have."""
    if not operation.awaits_examples:
        return operation
    return operation.fitted(block for job_input in job_inputs for _, block in _examples(job_input))


def _examples(job_input: Plan) -> Iterator[tuple[str, Block]]:
    for source, part in _preview.tried_sources(job_input.episodes):
        yield from ((source, block) for block in _preview.examples(part, job_input.options, job_input.operations))


def _start_of_shared(operations: Sequence[Operation]) -> int:
    """The position after the sources' own operations, and after any that then name dimensions. It is 0 if none has
    any.
    """
    position = max((position + 1 for position, operation in enumerate(operations) if operation.only), default=0)
    while 0 < position < len(operations) and operations[position].only_describes:
        position += 1
    return position


def _reorder(job_input: Plan) -> Reorder:
    named = ((source, own.legend.dimension_names) for source, own in _examples(job_input))
    found = tuple(dict.fromkeys((source, Legend().with_dimension_names(names)) for source, names in named))
    return Reorder(functools.reduce(Legend.union, (legend for _, legend in found), Legend()), found)
