"""Completes the steps that depend on what the sources hold, from a look at each source."""

import dataclasses
from collections.abc import Sequence

from beam_envlog._passes import _preview
from beam_envlog._passes._job_input import JobInput
from beam_envlog.operations._step import Step


def with_steps(job_input: JobInput, steps: Sequence[Step]) -> JobInput:
    job_input = job_input.then(*steps)
    done: list[Step] = []
    for step in job_input.steps:
        done.append(fitted(step, [dataclasses.replace(job_input, steps=tuple(done))]))
    return dataclasses.replace(job_input, steps=tuple(done))


def fitted(step: Step, job_inputs: Sequence[JobInput]) -> Step:
    """The step, for following those that these have."""
    if not step.awaits_examples:
        return step
    return step.fitted(
        block
        for job_input in job_inputs
        for _, part in _preview.tried_sources(job_input.episodes)
        for block in _preview.examples(part, job_input.options, job_input.steps)
    )
