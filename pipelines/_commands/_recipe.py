"""Turns flags into transforms, in the one order in which flags apply."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from beam_envlog import transforms
from beam_envlog._read._plan import Plan
from beam_envlog.pipelines._commands._user_code import UserFunction
from beam_envlog.transforms._operation import Operation


def make_source(flags: SimpleNamespace, plan: Plan, num_ranges: int | None) -> transforms.ReadEpisodes:
    names = ("episodes", "fields", "alignment", "skip_damaged", "max_episode_steps")
    sources: Any = plan
    return transforms.ReadEpisodes(sources, num_ranges=num_ranges, **{name: getattr(flags, name) for name in names})


def make_filters(flags: SimpleNamespace) -> Iterator[Operation]:
    if flags.sample is not None:
        yield transforms.SampleEpisodes(flags.sample, flags.seed)
    yield from map(transforms.FilterEpisodes, flags.where)


def make_conversions(flags: SimpleNamespace) -> Iterator[Operation]:
    gamma = 1.0 if flags.gamma is None else flags.gamma
    if flags.end_at is not None:
        yield transforms.CutEpisodes(flags.end_at, first_only=True)
    if flags.cut_at is not None:
        yield transforms.CutEpisodes(flags.cut_at)
    for reference in flags.maps:
        yield Operation(f"map {reference}", UserFunction(reference), drops=True, cuts=True)
    if flags.returns_to_go:
        yield transforms.AddReturnsToGo(gamma)
    if flags.resize:
        yield transforms.ResizeImages(*flags.resize, fields=flags.image_fields)  # type: ignore[misc]
    if flags.normalize is not None:
        yield transforms.Normalize(flags.normalize, flags.normalize_fields, flags.normalize_method or "standard")
    yield from map(transforms.FlattenField, flags.flatten or ())
    if flags.stack_frames:
        axis = -1 if flags.stack_axis == "last" else 0
        yield transforms.StackFrames(flags.stack_frames, flags.stack_fields or "observation", axis)
    if flags.transitions:
        yield transforms.ToTransitions(flags.transitions, gamma)
    if flags.preset == "rllib":
        yield transforms.ToRLlib()
    if flags.window:
        yield transforms.ToWindows(flags.window, flags.stride, flags.pad)
    if flags.select:
        yield transforms.SelectFields(flags.select)
    if flags.drop:
        yield transforms.DropFields(flags.drop)
    if flags.rename:
        yield transforms.RenameFields(flags.rename)
    if flags.cast:
        yield transforms.CastFields(flags.cast)
    if flags.images:
        yield transforms.EncodeImages(flags.images, flags.image_fields, flags.jpeg_quality or 95)


def make_sink(flags: SimpleNamespace) -> Any:
    names = ("num_shards", "shard_size", "shuffle", "seed", "splits", "overwrite")
    shared = {name: getattr(flags, name) for name in names}
    if flags.format == "parquet":
        return transforms.WriteEpisodesToParquet(flags.output, **shared)
    naming = {"name": flags.name, "version": flags.dataset_version, "preset": flags.preset}
    return transforms.WriteEpisodesToTFRecord(flags.output, **naming, **shared)


def chain(pipeline: Any, source: Any, operations: list[Operation]) -> Any:
    episodes = pipeline | source
    for number, operation in enumerate(operations, 1):
        episodes = episodes | f"{number}. {operation.default_label()}" >> operation
    return episodes
