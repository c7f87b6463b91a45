"""What the HDF5 readers share in saying which fields are the state, and how the dimensions of a vector are grouped."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_fields import Coding
from beam_envlog._model import _roles, _tree
from beam_envlog._model._groups import ABSOLUTE, FORMS, DimensionGroup, Groups
from beam_envlog._model._legend import Legend

Widths = Mapping[str, int]  # By field. It is 0 for single numbers, and where episodes differ.


class Part(NamedTuple):
    """Some neighbouring dimensions. Of those without a name, nothing is said."""

    name: str | None
    width: int
    kind: str | None = None
    rotation: str | None = None
    angle_scale: float = 1.0
    is_formless: bool = False


def laid_out(parts: Iterable[Part], width: int | None) -> Groups:
    """The groups of these parts, one after the other. There are none unless they fill the vector."""
    groups, start = [], 0
    for part in parts:
        if part.width < 0:
            return ()
        if part.name and part.width:
            places = tuple(range(start, start + part.width))
            groups.append(DimensionGroup(part.name, places, *part[2:]))
        start += part.width
    return tuple(groups) if start == width else ()


def position(thing: str) -> Part:
    return Part(f"{thing}_position".lstrip("_"), 3, ABSOLUTE)


def rotation(thing: str, form: str) -> Part:
    return Part(f"{thing}_rotation".lstrip("_"), len(FORMS[form]), ABSOLUTE, form)


def pose(thing: str, form: str) -> list[Part]:
    return [position(thing), rotation(thing, form)]


def widths_of(episodes: Iterable[tuple[Mapping[Names, Any], Mapping[Names, Names]]], coding: Coding) -> Widths:
    """Of the fields that hold a number or a vector in each row. An episode has its datasets, and their paths."""
    widths: dict[str, int] = {}
    for fields, paths in episodes:
        for names, node in fields.items():
            if _hdf5.holds_numbers(node) and len(node.shape) < 3 and node.shape[1:] != (0,) and not coding.has(names):
                name, width = _tree.name_of(paths[names]), sum(node.shape[1:])
                widths[name] = width if widths.get(name, width) == width else 0
    return widths


def first_picture(dataset: Any) -> Any:
    """The first row of a dataset of numbers that may be pictures, or None. Bytes are not read, as their shape
    decides.
    """
    if not _hdf5.holds_numbers(dataset) or len(dataset.shape) < 3 or 0 in dataset.shape:
        return None
    if dataset.dtype == np.uint8:
        return np.broadcast_to(np.uint8(0), dataset.shape[1:])
    return _hdf5.read(dataset, slice(0, 1))[0]


def described(legend: Legend, widths: Widths, state: Iterable[str], groups: Mapping[str, Groups]) -> Legend:
    """Without any `state`, that is left to be decided."""
    if state := list(state):
        legend = _roles.with_state(legend, state, (n for n in widths if _tree.is_within(n, [_roles.OBSERVATION])))
    return legend.with_groups({name: own for name, own in groups.items() if own})
