"""A thin transform for each function in `beam_envlog.operations`, which documents the arguments."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np

from beam_envlog import operations
from beam_envlog._formats._segment import field_names
from beam_envlog._model._episode import Episode
from beam_envlog._system._files import PathLike
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, at_least_one, within_unit
from beam_envlog.operations._expression import parse
from beam_envlog.operations._fields import checked_dtype
from beam_envlog.operations._normalizing import check_method, load_statistics
from beam_envlog.operations._pictures import check_encoding
from beam_envlog.transforms._operation import ANY_IMAGE, Operation

Condition = str | Callable[[Episode], Any]
_BARE_EPISODE = Episode({"is_first": np.array([True, False])})  # shows what is wrong with an expression on any data


def _kept_if(predicate: Callable[[Episode], Any], episode: Episode) -> Episode | None:
    result = predicate(episode)
    if isinstance(result, np.ndarray) and result.size != 1:
        raise UsageError(f"A filter must give one boolean, not an array of shape {result.shape}. Use .any() or .all().")
    return episode if result else None


def _describe(condition: Condition) -> tuple[str, set[str]]:
    if isinstance(condition, str):
        return condition, parse(condition).names
    code = getattr(condition, "__code__", None)
    name = getattr(condition, "__name__", type(condition).__name__)
    return f"{name} at line {code.co_firstlineno}" if code and name == "<lambda>" else name, set()


def _optional(fields: Names | None) -> tuple[str, ...] | None:
    return None if fields is None else field_names(fields)


def _pairs(mapping: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={value}" for key, value in mapping.items())


class FilterEpisodes(Operation):
    """Keeps the episodes for which an expression or a function is true.

    Steps are decoded only if the condition looks at them, at `total_reward` or at `ending`.
    """

    def __init__(self, condition: Condition) -> None:
        text, names = _describe(condition)
        if isinstance(condition, str):
            condition = partial(operations.matches, expression=condition)
            condition(_BARE_EPISODE)
        super().__init__(f"where {text}", partial(_kept_if, condition), names, drops=True)


class SampleEpisodes(Operation):
    """Keeps a stable, seeded fraction of the episodes. See `operations.in_sample`."""

    def __init__(self, fraction: float, seed: int = 0) -> None:
        within_unit(fraction=fraction)
        predicate = partial(operations.in_sample, fraction=fraction, seed=seed)
        super().__init__(f"sample {fraction} with seed {seed}", partial(_kept_if, predicate), drops=True)


class CutEpisodes(Operation):
    """Cuts episodes after each row where a condition holds. See `operations.cut_episode`."""

    def __init__(self, condition: Condition, first_only: bool = False) -> None:
        text, names = _describe(condition)
        function = partial(operations.cut_episode, condition=condition, first_only=first_only)
        if isinstance(condition, str):
            function(_BARE_EPISODE)
        super().__init__(f"{'end' if first_only else 'cut'} at {text}", function, names, cuts=not first_only)


class SelectFields(Operation):
    """Keeps these fields and the flags. See `operations.select_fields`."""

    def __init__(self, fields: Names) -> None:
        names = field_names(fields)
        super().__init__(f"select {','.join(names)}", partial(operations.select_fields, fields=names), names)


class DropFields(Operation):
    """Removes these fields. See `operations.drop_fields`."""

    def __init__(self, fields: Names) -> None:
        names = field_names(fields)
        super().__init__(f"drop {','.join(names)}", partial(operations.drop_fields, fields=names), names)


class RenameFields(Operation):
    """Renames fields, given `{old: new}`. See `operations.rename_fields`."""

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__(f"rename {_pairs(names)}", partial(operations.rename_fields, names=dict(names)), names)


class CastFields(Operation):
    """Casts fields, given `{name: dtype}`. See `operations.cast_fields`."""

    def __init__(self, dtypes: Mapping[str, Any]) -> None:
        checked = {name: checked_dtype(dtype) for name, dtype in dtypes.items()}
        super().__init__(f"cast {_pairs(checked)}", partial(operations.cast_fields, dtypes=checked), checked)


class FlattenField(Operation):
    """Joins a group of fields into one vector. See `operations.flatten_field`."""

    def __init__(self, field: str = "observation") -> None:
        super().__init__(f"flatten {field}", partial(operations.flatten_field, field=field), [field])


class ToTransitions(Operation):
    """Makes n-step transitions, and drops episodes of one step. See `operations.to_transitions`."""

    def __init__(self, n: int = 1, gamma: float = 1.0) -> None:
        at_least_one(n=n)
        within_unit(gamma=gamma)
        function = partial(operations.to_transitions, n=n, gamma=gamma)
        super().__init__(f"{n}-step transitions with gamma {gamma}", function, drops=True)


class ToRLlib(Operation):
    """Makes the transitions that RLlib's offline API reads. See `operations.to_rllib`."""

    def __init__(self) -> None:
        super().__init__("transitions for RLlib", operations.to_rllib, ["action", "reward"], drops=True)


class ToWindows(Operation):
    """Makes windows of fixed length, and drops episodes too short for one. See `operations.to_windows`."""

    def __init__(self, length: int, stride: int | None = None, pad: bool = False) -> None:
        at_least_one(length=length, stride=stride)
        function = partial(operations.to_windows, length=length, stride=stride, pad=pad)
        super().__init__(f"{'padded ' * pad}windows of {length} every {stride or length}", function, drops=True)


class StackFrames(Operation):
    """Stacks each value with those before it. See `operations.stack_frames`."""

    def __init__(self, count: int, fields: Names = "observation", axis: int = 0) -> None:
        names = field_names(fields)
        function = partial(operations.stack_frames, count=count, fields=names, axis=axis)
        function(_BARE_EPISODE)
        super().__init__(f"stack {count} of {','.join(names)} on axis {axis}", function, names)


class AddReturnsToGo(Operation):
    """Adds the field `return_to_go`. See `operations.add_returns_to_go`."""

    def __init__(self, gamma: float = 1.0) -> None:
        within_unit(gamma=gamma)
        super().__init__(f"returns to go with gamma {gamma}", partial(operations.add_returns_to_go, gamma=gamma))


class Normalize(Operation):
    """Scales fields by statistics, or by a JSON file of them. See `operations.normalize`."""

    def __init__(
        self, statistics: Mapping[str, Any] | PathLike, fields: Names | None = None, method: str = "standard"
    ) -> None:
        check_method(method)
        loaded = load_statistics(statistics) if isinstance(statistics, str | os.PathLike) else statistics
        names = _optional(fields)
        function = partial(operations.normalize, statistics={"fields": loaded["fields"]}, fields=names, method=method)
        super().__init__(f"normalize {','.join(names or ['observation', 'action'])} ({method})", function, names or ())


class ResizeImages(Operation):
    """Resizes images. See `operations.resize_images`."""

    def __init__(self, height: int, width: int, fields: Names | None = None) -> None:
        at_least_one(height=height, width=width)
        names = _optional(fields)
        function = partial(operations.resize_images, height=height, width=width, fields=names)
        super().__init__(f"resize {','.join(names or ['images'])} to {height}x{width}", function, names or [ANY_IMAGE])


class EncodeImages(Operation):
    """Has writers store images as PNG or JPEG. See `operations.encode_images`."""

    def __init__(self, encoding: str = "png", fields: Names | None = None, quality: int = 95) -> None:
        check_encoding(encoding, quality)
        names = _optional(fields)
        function = partial(operations.encode_images, encoding=encoding, fields=names, quality=quality)
        super().__init__(f"encode {','.join(names or ['images'])} as {encoding}", function, names or [ANY_IMAGE])


class ToSteps(beam.PTransform):
    """Turns episodes into one dict for each step. See `operations.to_steps`."""

    def expand(self, episodes: Any) -> Any:
        return episodes | beam.FlatMap(operations.to_steps).with_output_types(beam.typehints.Any)
