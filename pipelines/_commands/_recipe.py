"""Turns flags into steps, in the one order in which flags apply."""

import dataclasses
from types import SimpleNamespace
from typing import Any

from beam_envlog._formats._segment import ReadOptions
from beam_envlog._passes._job_input import JobInput
from beam_envlog._read._plan import Plan
from beam_envlog._system._flags import Flag, is_given
from beam_envlog.errors import UsageError
from beam_envlog.operations import _registry
from beam_envlog.operations._registry import StepFlag
from beam_envlog.operations._step import Step
from beam_envlog.pipelines import _console


def check_flags(flags: SimpleNamespace) -> None:
    values, users = vars(flags), dict[Flag, list[StepFlag]]()
    for declared, _ in _registry.step_flags():
        for companion in declared.companions:
            users.setdefault(companion, []).append(declared)
    for companion, own in users.items():
        if (
            is_given(values.get(companion.key))
            and companion.default is None
            and not any(f.is_among(values) for f in own)
        ):
            raise UsageError(f"{companion.name} does nothing without {' or '.join(sorted(f.spelling for f in own))}.")
    if not flags.max_episode_steps:
        return
    asked = _registry.asked_for(values)
    if comparing := [flag.spelling for flag, step_class in asked if step_class.compares_episodes]:
        raise UsageError(f"{comparing[0]} compares whole episodes, and --max-episode-steps cuts them. Use two runs.")
    if spanning := [flag.spelling for flag, step_class in asked if step_class.spans_rows]:
        _console.warn(
            f"{spanning[0]} sees each piece of --max-episode-steps alone, and makes nothing that spans a cut."
        )


def step_classes(flags: SimpleNamespace) -> list[type[Step]]:
    """What the steps need is known from these before the user's code is loaded."""
    return [step_class for _, step_class in _registry.asked_for(vars(flags))]


def make_job_input(flags: SimpleNamespace, plan: Plan) -> JobInput:
    options = ReadOptions(flags.fields, flags.alignment, flags.skip_damaged, flags.max_episode_steps)
    job_input = plan.job_input(options, flags.episodes, flags.from_split)
    plan.warn()
    return job_input


def make_steps(flags: SimpleNamespace) -> list[Step]:
    return _registry.from_flags(vars(flags))


def make_flow(pipeline: Any, job_input: JobInput) -> Any:
    from beam_envlog.transforms import _passes
    from beam_envlog.transforms._flow import Flow

    flow = Flow((dataclasses.replace(job_input, steps=()),), is_ours=True)
    for step in job_input.steps:
        flow = _passes.with_step(pipeline, flow, step)
    return flow
