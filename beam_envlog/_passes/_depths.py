"""Refuses a depth map that is in whole numbers here and in floats there, as millimetres and metres are."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _images, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._schema import Schema
from beam_envlog.errors import UsageError

Depths = dict[tuple[str, str], set[str]]  # For each field and dtype, this has a few places in which it was seen.


def note(depths: Depths, block: Block) -> None:
    for run in block.runs() if any(map(_may_be_pictures, _tree.leaves(tuple(block.trees)))) else ():
        for path, field in _roles.pictures(run.legend, run.columns).items():
            if field.is_depth and hasattr(value := _images.first_value(_tree.get(run.columns, path)), "dtype"):
                depths.setdefault((field.name, np.dtype(value.dtype).name), {f"the episode {run.values('id')[0]}"})


def _may_be_pictures(leaf: tuple[Any, Any]) -> bool:
    column = leaf[1]
    return bool(column.ndim > 2 or _columns.is_encoded(column))


def refuse_all(depths: Depths, earlier: tuple[str, Schema] | None = None) -> None:
    """`earlier` is the name and the schema of a dataset that these episodes join."""
    leaves = dict(earlier[1].leaves()) if earlier else {}
    for name in sorted({name for name, _ in depths}):
        places = {dtype: min(own) for (field, dtype), own in depths.items() if field == name}
        refuse(name, places | ({leaves[name].dtype.name: earlier[0]} if earlier and name in leaves else {}))


def refuse(name: str, places: Mapping[str, str]) -> None:
    """`places` has one for each dtype. Single bytes are too coarse for millimetres, and hold masks."""
    whole = [own for own in sorted(places) if np.dtype(own).kind in "iu" and np.dtype(own).itemsize > 1]
    floats = [own for own in sorted(places) if np.dtype(own).kind == "f"]
    if whole and floats:
        raise UsageError(
            f"The depth map {name} is {whole[0]} in {places[whole[0]]}, as millimetres are, and {floats[0]} in "
            f"{places[floats[0]]}, as metres are. Convert them with a recipe in which each kind is a source, and give "
            f"the one in millimetres a step of its own: 'set: {name} = {name.replace('/', '.')} / 1000'."
        )
