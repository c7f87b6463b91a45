"""Turns flags into steps, in the one order in which flags apply."""

import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._images import DEFAULT_QUALITY
from beam_envlog._passes._job_input import JobInput
from beam_envlog._read._plan import Plan
from beam_envlog.errors import UsageError
from beam_envlog.operations._cutting import CutEpisodes
from beam_envlog.operations._fields import (
    CastFields,
    DropFields,
    FlattenField,
    RenameFields,
    SelectFields,
    checked_dtypes,
)
from beam_envlog.operations._filtering import FilterByIds, FilterEpisodes, SampleEpisodes
from beam_envlog.operations._id_files import read_ids
from beam_envlog.operations._mapping import MapEpisodes
from beam_envlog.operations._normalizing import Normalize, load_statistics
from beam_envlog.operations._pictures import EncodeImages, ResizeImages
from beam_envlog.operations._ranking import DedupeEpisodes, TopEpisodes
from beam_envlog.operations._rewards import AddReturnsToGo, ToRLlib, ToTransitions
from beam_envlog.operations._setting import SetField
from beam_envlog.operations._step import Step
from beam_envlog.operations._thinning import DropFiller, KeepEvery, KeepSteps
from beam_envlog.operations._user_code import UserFunction
from beam_envlog.operations._windows import StackFrames, ToWindows
from beam_envlog.pipelines import _console

_COMPANIONS = {  # a flag that does nothing without one of the others
    "by": ("top",),
    "per": ("top",),
    "sum_fields": ("every", "keep_steps"),
    "gamma": ("returns_to_go", "transitions"),
    "resize_method": ("resize",),
    "normalize_fields": ("normalize",),
    "normalize_method": ("normalize",),
    "clip": ("normalize",),
    "stack_fields": ("stack_frames",),
    "stack_axis": ("stack_frames",),
    "stride": ("window",),
    "pad": ("window",),
    "jpeg_quality": ("images",),
    "image_fields": ("images", "resize"),
}
_SPANNING = ("keep_steps", "every", "returns_to_go", "stack_frames", "transitions", "window")


def _flag(name: str) -> str:
    return f"--{name}".replace("_", "-")


def check_flags(flags: SimpleNamespace) -> None:
    given = {name for name, value in vars(flags).items() if value is not None and value is not False}
    for name, needed in _COMPANIONS.items():
        if name in given and given.isdisjoint(needed):
            raise UsageError(f"{_flag(name)} does nothing without {' or '.join(map(_flag, needed))}.")
    if not flags.max_episode_steps:
        return
    for name in sorted(given & {"top", "dedupe"}):
        raise UsageError(f"{_flag(name)} compares whole episodes, and --max-episode-steps cuts them. Use two runs.")
    spanning = [name for name in _SPANNING if name in given] or (
        ["preset"] if vars(flags).get("preset") == "rllib" else []
    )
    for name in spanning[:1]:
        _console.warn(
            f"{_flag(name)} sees each piece of --max-episode-steps alone, and makes nothing that spans a cut."
        )


def make_job_input(flags: SimpleNamespace, plan: Plan) -> JobInput:
    options = ReadOptions(flags.fields, flags.alignment, flags.skip_damaged, flags.max_episode_steps)
    job_input = plan.job_input(options, flags.episodes, flags.from_split)
    plan.warn()
    return job_input


def make_steps(flags: SimpleNamespace) -> Iterator[Step]:
    """`stats` has no flags that convert."""
    yield from _picking(flags)
    yield from _editing(flags)
    if hasattr(flags, "output"):
        yield from _converting(flags)
    elif flags.drop_filler:
        yield DropFiller()


def _picking(flags: SimpleNamespace) -> Iterator[Step]:
    if flags.ids is not None:
        yield FilterByIds(read_ids(flags.ids))
    if flags.exclude_ids is not None:
        yield FilterByIds(read_ids(flags.exclude_ids), exclude=True)
    if flags.sample is not None:
        yield SampleEpisodes(flags.sample, flags.seed)
    yield from map(FilterEpisodes, flags.where)
    if flags.dedupe:
        yield DedupeEpisodes()
    if flags.top is not None:
        yield TopEpisodes(flags.top, "total_reward" if flags.by is None else flags.by, flags.per)


def _editing(flags: SimpleNamespace) -> Iterator[Step]:
    if flags.end_at is not None:
        yield CutEpisodes(flags.end_at, first_only=True)
    if flags.cut_at is not None:
        yield CutEpisodes(flags.cut_at)
    yield from (SetField(name, expression) for name, expression in flags.sets)
    if flags.keep_steps is not None:
        yield KeepSteps(flags.keep_steps, flags.sum_fields or ())
    if flags.every:
        yield KeepEvery(flags.every, flags.sum_fields or ())
    yield from (MapEpisodes(UserFunction(reference)) for reference in flags.maps)


def _converting(flags: SimpleNamespace) -> Iterator[Step]:
    gamma = 1.0 if flags.gamma is None else flags.gamma
    if flags.returns_to_go:
        yield AddReturnsToGo(gamma)
    # The preset's writer drops filler too, but cannot reach it inside a window.
    if flags.drop_filler or (flags.preset == "vla" and not flags.transitions):
        yield DropFiller()
    if flags.resize:
        yield ResizeImages(flags.resize[0], flags.resize[1], flags.image_fields, flags.resize_method)
    if flags.normalize is not None:
        statistics = load_statistics(flags.normalize)["fields"]
        yield Normalize(statistics, flags.normalize_fields, flags.normalize_method or "standard", flags.clip)
    yield from map(FlattenField, flags.flatten or ())
    if flags.stack_frames:
        yield StackFrames(
            flags.stack_frames, flags.stack_fields or ("observation",), -1 if flags.stack_axis == "last" else 0
        )
    if flags.transitions:
        yield ToTransitions(flags.transitions, gamma)
    if flags.preset == "rllib":
        yield ToRLlib()
    if flags.window:
        yield ToWindows(flags.window, flags.stride, flags.pad)
    if flags.select:
        yield SelectFields(flags.select)
    if flags.drop:
        yield DropFields(flags.drop)
    if flags.rename:
        yield RenameFields(flags.rename)
    if flags.cast:
        yield CastFields(checked_dtypes(flags.cast))
    if flags.images:
        yield EncodeImages(flags.images, flags.image_fields, flags.jpeg_quality or DEFAULT_QUALITY)


def make_flow(pipeline: Any, job_input: JobInput) -> Any:
    from beam_envlog.transforms import _passes
    from beam_envlog.transforms._flow import Flow

    flow = Flow((dataclasses.replace(job_input, steps=()),), is_ours=True)
    for step in job_input.steps:
        flow = _passes.with_step(pipeline, flow, step)
    return flow
