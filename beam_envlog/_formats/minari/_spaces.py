"""Gymnasium spaces in Minari's JSON: the stated ones where they fit the data, or else the data's own extent."""

import contextlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats.minari._mapping import GROUPS, POSITION, Stored
from beam_envlog._model import _roles, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._picture_layout import white_of

Space = dict[str, Any]
Extent = list[Any]  # An extent is the least and the greatest values, or for text the lengths and then the characters.
_POOLED_ELEMENTS = 1024
_MOST_CHOICES = 1 << 16


def extent_of(field: Stored, column: Array) -> Extent:
    if field.leaf.kind == "image":
        limits = np.iinfo(field.leaf.dtype) if field.leaf.dtype.kind == "u" else None
        return [limits.min, limits.max] if limits else [-math.inf, math.inf]
    if field.leaf.kind == "text":
        texts = set(column)
        return [min(map(len, texts)), max(map(len, texts)), "".join(sorted(set("".join(texts))))]
    axis = 0 if column[0].size < _POOLED_ELEMENTS else None
    return [np.fmin.reduce(column, axis).tolist(), np.fmax.reduce(column, axis).tolist()]


def joined(extents: Iterable[Extent]) -> Extent:
    lows, highs, *characters = zip(*extents)
    texts = ["".join(sorted(set("".join(texts)))) for texts in characters]
    return [np.fmin.reduce(np.array(lows), 0).tolist(), np.fmax.reduce(np.array(highs), 0).tolist(), *texts]


def describe(
    name: str,
    fields: Sequence[Stored],
    extents: Mapping[str, Extent],
    logs: Sequence[Mapping[str, Any]],
    as_jpeg: bool,
    legend: Legend,
) -> Space:
    """The space of "observation" or "action"."""
    stated = [_stated(log, name) for log in logs]
    leaves = {}
    for field in fields:
        if field.names[0] == GROUPS[name]:
            extent = extents["/".join(field.names)]
            own = [] if as_jpeg and field.is_image else [_at(space, field.names[1:]) for space in stated]
            leaves[field.names[1:]] = next((space for space in own if _fits(space, field, extent)), None) or _measured(
                field, extent, legend
            )
    return _nested(leaves)


def _nested(leaves: Mapping[tuple[str, ...], Space]) -> Space:
    if () in leaves:
        return leaves[()]
    keys = dict.fromkeys(names[0] for names in leaves)
    children = {key: _nested({names[1:]: leaf for names, leaf in leaves.items() if names[0] == key}) for key in keys}
    if list(children) == [f"{POSITION}{position}" for position in range(len(children))]:
        return {"type": "Tuple", "subspaces": list(children.values())}
    return {"type": "Dict", "subspaces": children}


def _box(field: Stored, low: Any, high: Any) -> Space:
    dtype, shape = field.leaf.dtype, tuple(size or 0 for size in field.leaf.shape)
    low, high = (np.broadcast_to(np.array(bound, dtype), shape).tolist() for bound in (low, high))
    return {"type": "Box", "dtype": dtype.name, "shape": list(shape), "low": low, "high": high}


def _white(field: Stored, extent: Extent, legend: Legend) -> int | None:
    """That of a camera, by whose bounds trainers know a space of pictures. Its brightest frame stands for all."""
    name, dtype, shape = _tree.name_of(field.path), field.leaf.dtype, tuple(size or 0 for size in field.leaf.shape)
    if len(shape) < 2 or 0 in shape:
        return None
    role = legend.note(name).role or _roles.picture_role(name, np.broadcast_to(np.array(extent[1], dtype), shape))
    return white_of(np.array(extent, dtype)) if role == _roles.CAMERA else None


def _measured(field: Stored, extent: Extent, legend: Legend) -> Space:
    low, high, *characters = extent
    if characters:
        return {"type": "Text", "min_length": low, "max_length": high, "charset": characters[0]}
    if white := 255 if field.is_image else _white(field, extent, legend):
        return _box(field, 0, white)
    kind = field.leaf.dtype.kind
    if kind in "iu" and not field.leaf.shape and high - min(low, 0) < _MOST_CHOICES:
        return {"type": "Discrete", "dtype": "int64", "start": min(low, 0), "n": high - min(low, 0) + 1}
    if kind == "f":  # A dimension without a number has no bounds.
        low, high = (np.where(np.isnan(bound), end, bound) for bound, end in ((low, -np.inf), (high, np.inf)))
    return _box(field, low, high)


def _stated(log: Mapping[str, Any], name: str) -> Any:
    """What a source says of this space: Minari's JSON, or dm_env's specs."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return json.loads(log["metadata"][f"{name}_space"])
    return _from_spec((log.get("specs") or {}).get(f"{name}_spec"))


def _from_spec(spec: Any) -> Space | None:
    if isinstance(spec, list):
        return {"type": "Tuple", "subspaces": list(map(_from_spec, spec))}
    if not isinstance(spec, dict):
        return None
    if "shape" not in spec or not isinstance(spec.get("dtype"), str):
        return {"type": "Dict", "subspaces": {key: _from_spec(child) for key, child in spec.items()}}
    if "num_values" in spec:
        return {"type": "Discrete", "dtype": "int64", "start": 0, "n": spec["num_values"]}
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        shape, dtype = np.ravel(spec["shape"] or []).tolist(), np.dtype(str(spec["dtype"]))
        ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = (np.array(spec.get(key, end), dtype) for key, end in zip(("minimum", "maximum"), ends))
        return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}
    return None


def _at(space: Any, names: Sequence[str]) -> Any:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for name in names:
            space = space["subspaces"][int(name.removeprefix(POSITION)) if space["type"] == "Tuple" else name]
        return space
    return None


def _fits(space: Any, field: Stored, extent: Extent) -> bool:
    """Also brings a Box that fits to its full form."""
    low, high, *characters = extent
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if space["type"] == "Text" or characters:
            return (
                bool(characters)
                and space["min_length"] <= low <= high <= space["max_length"]
                and set(characters[0]) <= set(space["charset"])
            )
        if space["type"] == "Box":
            if (tuple(space["shape"]), space["dtype"]) != (field.leaf.shape, field.leaf.dtype.name):
                return False
            space.update(_box(field, space["low"], space["high"]))
            return bool((np.array(space["low"]) <= low).all() and (np.array(space["high"]) >= high).all())
        counts = (
            np.full(space["n"], 2) if space["type"] == "MultiBinary" else np.array(space.get("nvec", space.get("n")))
        )
        start = np.array(space.get("start", 0))
        is_whole = field.leaf.dtype.kind in "biu" and counts.shape == field.leaf.shape
        return is_whole and bool((start <= low).all() and (high < start + counts).all())
    return False
