"""Where each field of a schema lies in an episode's group."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beam_envlog._model import _tree, _types
from beam_envlog._model._legend import FLAGS, Legend
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Leaf, Struct, Type
from beam_envlog.errors import UsageError

DATA_FILE, METADATA_FILE = "main_data.hdf5", "metadata.json"
GROUPS = {"observation": "observations", "action": "actions", "reward": "rewards"}
VERSION = "0.5.4"  # We write as this release of Minari does.
INFOS, POSITION = "infos", "_index_"
SHORT = '{"minari": "short"}'  # These details mark an info that had a row for each action, and none for the reset.
_LEAST_IMAGE_SIDE = 32


class Stored(NamedTuple):
    path: Path
    leaf: Leaf
    names: tuple[str, ...]
    nulls: tuple[str, ...] | None  # These name the bools that say where it has no value.

    @property
    def has_closing_row(self) -> bool:
        return self.names[0] in (GROUPS["observation"], INFOS)

    @property
    def is_image(self) -> bool:
        """As Minari sees it."""
        is_spaced = self.names[0] in ("observations", "actions")
        return is_spaced and is_image_shape(self.leaf.shape) and self.leaf.dtype == np.uint8


def short_infos(legend: Legend) -> frozenset[str]:
    return frozenset(name for name, note in legend.notes if note.details == SHORT and name in legend.action_fields)


def is_image_shape(shape: Sequence[int | None]) -> bool:
    return len(shape) in (2, 3) and min(size or 0 for size in shape[:2]) >= _LEAST_IMAGE_SIDE


@functools.lru_cache(maxsize=16)
def stored_fields(steps: Type) -> list[Stored]:
    """Raises for a field that Minari cannot hold."""
    leaves = [(path, leaf) for path, leaf in _types.leaf_types(steps) if path[0] not in FLAGS]
    wanted = ["/".join(_names(steps, path)) for path, _ in leaves]
    names = _tree.unique_names([*wanted, *(f"{name}_is_null" for name in wanted)])
    fields = [
        Stored(path, leaf, tuple(name.split("/")), tuple(nulls.split("/")) if leaf.nullable else None)
        for (path, leaf), name, nulls in zip(leaves, names, names[len(wanted) :])
    ]
    groups = {field.names[:depth] for field in fields for depth in range(1, len(field.names))}
    for field in fields:
        if cause := "has the name of a group" if field.names in groups else _obstacle(field):
            name = _tree.name_of(field.path)
            raise UsageError(
                f"{name} {cause}, which Minari cannot store. Leave it out with `DropFields`, or change it."
            )
    return fields


def _names(steps: Type, path: Path) -> list[str]:
    names, type_ = [], steps
    for key in path:
        assert isinstance(type_, Struct)
        levels = str(key).split("/")  # A key may hold slashes, as dm_control's walker/position does.
        if "\0" in str(key) or {"", "."} & set(levels):
            raise UsageError(f"HDF5 cannot have the key {key!r} of {_tree.name_of(path)}. Use `RenameFields`.")
        names += [f"{POSITION}{key}"] if type_.is_tuple else levels
        type_ = dict(type_.fields)[key]
    if path[0] in GROUPS:
        return [GROUPS[path[0]], *names[1:]]
    return [INFOS, *names[path[0] == "custom_data" and len(path) > 1 :]]


def _obstacle(field: Stored) -> str | None:
    leaf, is_info = field.leaf, field.names[0] == INFOS
    if None in leaf.shape or leaf.kind == "bytes":
        return "holds bytes" if leaf.kind == "bytes" else "varies in shape"
    if field.names[0] == GROUPS["reward"] and (len(field.names) > 1 or leaf.kind != "number"):
        return "is a reward that is not plain numbers"
    if not is_info and (leaf.kind == "json" or (leaf.kind == "text" and leaf.shape)):
        return "is neither numbers nor one text"
    return "is missing in some steps" if leaf.nullable and not is_info else None


def uses_jpeg(fields: list[Stored]) -> bool:
    """Minari has one switch for all images, so they are files only if every one is a JPEG already."""
    images = [field.leaf for field in fields if field.is_image]
    return bool(images) and all(
        leaf.kind == "image" and leaf.encoding == "jpeg" and leaf.shape[2:] in ((), (3,)) for leaf in images
    )
