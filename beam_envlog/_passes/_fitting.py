"""Completes the steps that depend on what the sources hold, from a look at each source."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog._passes import _preview
from beam_envlog._passes._job_input import JobInput
from beam_envlog.operations._reordering import Reorder
from beam_envlog.operations._step import Step


def with_steps(job_input: JobInput, steps: Sequence[Step]) -> JobInput:
    job_input = job_input.then(*steps)
    done: list[Step] = []
    start_of_shared = _start_of_shared(job_input.steps)
    for count, step in enumerate(job_input.steps, 1):
        done.append(fitted(step, [dataclasses.replace(job_input, steps=tuple(done))]))
        if count == start_of_shared:
            done.append(_reorder(dataclasses.replace(job_input, steps=tuple(done))))
    return dataclasses.replace(job_input, steps=tuple(done))


def fitted(step: Step, job_inputs: Sequence[JobInput]) -> Step:
    """The step, for following those that these have."""
    if not step.awaits_examples:
        return step
    return step.fitted(block for job_input in job_inputs for _, block in _examples(job_input))


def _examples(job_input: JobInput) -> Iterator[tuple[str, Block]]:
    for source, part in _preview.tried_sources(job_input.episodes):
        yield from ((source, block) for block in _preview.examples(part, job_input.options, job_input.steps))


def _start_of_shared(steps: Sequence[Step]) -> int:
    """The position after the sources' own steps, and after any that then name dimensions. It is 0 if none has any."""
    position = max((position + 1 for position, step in enumerate(steps) if step.only), default=0)
    while 0 < position < len(steps) and steps[position].only_describes:
        position += 1
    return position


def _reorder(job_input: JobInput) -> Reorder:
    named = ((source, own.legend.dimension_names) for source, own in _examples(job_input))
    found = tuple(dict.fromkeys((source, Legend().with_dimension_names(names)) for source, names in named))
    return Reorder(functools.reduce(Legend.union, (legend for _, legend in found), Legend()), found)
