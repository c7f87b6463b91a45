"""Scales fields by saved statistics."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._formats._segment import field_names
from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._tree import Path
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, change_fields, ends_in_filler, map_numbers

METHODS = ("standard", "quantile")


def load_statistics(path: PathLike) -> dict[str, Any]:
    """Reads what `stats --json` printed, in any encoding that a shell or an editor saves JSON in."""
    import json

    location = _files.locate(path)
    remedy = "Make it with: beam-envlog stats SOURCE --json > FILE"
    try:
        statistics = json.loads(_files.read(location))
    except (OSError, ValueError) as error:
        raise UsageError(f"{_files.shown(location)}: cannot read statistics ({error}). {remedy}") from None
    fields = statistics.get("fields") if isinstance(statistics, dict) else None
    if not isinstance(fields, dict) or not all(isinstance(field, dict) for field in fields.values()):
        raise UsageError(f"{_files.shown(location)}: this JSON holds no statistics of fields. {remedy}")
    return dict(statistics)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise UsageError(f"The method is one of {', '.join(METHODS)}, not {method!r}.")


def normalize(
    episode: Episode, statistics: Mapping[str, Any], fields: Names | None = None, method: str = "standard"
) -> Episode:
    """Scales each dimension to mean 0 and deviation 1, or with "quantile" so that q01 is -1 and q99 is 1.

    `statistics` is what `ComputeStatistics` gives. The fields are by default the observation and the action. Integers
    are scaled only if named themselves, as they are mostly pixels or choices. A constant dimension becomes 0.
    """
    check_method(method)
    named = () if fields is None else field_names(fields)

    def change(path: Path, column: Array) -> Array:
        name = _tree.name_of(path)
        if name not in named and _columns.is_encoded(column):
            return column
        scale = functools.partial(_scale, name, statistics["fields"], method, name in named)
        scaled = map_numbers(scale, _columns.decoded(column))
        if scaled is not column and ends_in_filler(episode, path):
            scaled[-1] = _columns.zero_like(scaled[-1])
        return scaled

    return change_fields(episode, named or ("observation", "action"), change)


def _scale(name: str, known: Mapping[str, Any], method: str, even_integers: bool, values: Array) -> Array:
    if values.dtype.kind != "f" and not even_integers:
        return values
    try:
        # A dimension without a finite value has null for its statistics, and is left as it is.
        first, second = (
            np.array(known[name][key], float) for key in (("mean", "std") if method == "standard" else ("q01", "q99"))
        )
        centre, spread = (first, second) if method == "standard" else ((first + second) / 2, (second - first) / 2)
        scaled = (values - np.nan_to_num(centre)) / np.where(spread > 0, spread, 1)
        if scaled.shape != values.shape:
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise UsageError(
            f"The statistics have nothing for {name} of shape {values.shape[1:]}. Compute them on data like this."
        ) from None
    return np.asarray(scaled, np.float64 if values.dtype == np.float64 else np.float32)
