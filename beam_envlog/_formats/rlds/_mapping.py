"""How each of our fields is stored as a TFDS feature, and restored. docs/formats/rlds.md describes the forms."""

import base64
import functools
import json
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.rlds._cameras import is_channel_first
from beam_envlog._formats.rlds._features import STEPS, Feature, Key
from beam_envlog._model import _columns, _images, _roles, _tree, _types
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import JsonText, to_json_text
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Leaf, Struct, Type

_NESTED_METADATA = "episode_metadata"
_LARGE_TENSOR = 1024


class Stored(NamedTuple):
    path: Path
    leaf: Leaf
    feature: Feature
    nulls: Feature | None  # A nullable field has this mask beside it.

    @property
    def moves_channels(self) -> bool:
        """Whether the field has its channels first, and its images have them last."""
        return self.feature.kind == "image" and self.leaf.kind == "number" and self.feature.shape != self.leaf.shape


class Mapping(NamedTuple):
    steps: tuple[Stored, ...]
    metadata: tuple[Stored, ...]
    identity: tuple[Feature, ...]  # These give TFDS's users the episode's index and id.

    @property
    def features(self) -> list[Feature]:
        stored = (feature for item in (*self.steps, *self.metadata) for feature in (item.feature, item.nulls))
        return [*filter(None, stored), *self.identity]


def rounded(schema: Schema) -> Schema:
    """The schema with float32 in place of float64."""

    def narrow(_: Path, leaf: Leaf) -> Leaf:
        return replace(leaf, seen=frozenset(["float32"])) if leaf.kind == "number" and leaf.dtype == float else leaf

    return Schema(_types.map_types(narrow, schema.steps), _types.map_types(narrow, schema.metadata), schema.legend)


@functools.lru_cache(maxsize=64)
def plan_mapping(schema: Schema, for_vla: bool) -> Mapping:
    schema = rounded(schema) if for_vla else schema
    names = _Names()
    top = {str(key) for key, _ in schema.steps.fields} if isinstance(schema.steps, Struct) else set()
    custom = dict(schema.steps.fields).get("custom_data") if isinstance(schema.steps, Struct) else None
    hoists = isinstance(custom, Struct) and not custom.is_tuple

    def step_path(path: Path) -> Path:  # As in TFDS's own converter, custom data sits beside the observation.
        return path[1:] if hoists and path[0] == "custom_data" and str(path[1]) not in top else path

    def metadata_path(path: Path) -> Path:
        if for_vla:
            return path if path[:1] == (_NESTED_METADATA,) and path[1:] else (_NESTED_METADATA, *(path or ["value"]))
        return path if path and isinstance(path[0], str) and path[0] != STEPS else ("metadata", *path)

    def store(type_: Type, placed: Any, depth: int) -> tuple[Stored, ...]:
        leaves = list(_types.leaf_types(type_))
        keys = [names.claim(placed(path)) for path, _ in leaves]
        return tuple(
            Stored(
                path,
                leaf,
                _feature(key, leaf, for_vla, schema.legend.note(_tree.name_of(path)).role if depth else "")._replace(
                    depth=depth
                ),
                Feature(names.beside(key, "_is_null"), "tensor", "bool", depth=depth) if leaf.nullable else None,
            )
            for key, (path, leaf) in zip(keys, leaves)
        )

    steps = store(schema.steps, lambda path: (STEPS, *step_path(path)), 1)
    metadata = store(schema.metadata, metadata_path, 0)
    index, name = (names.claim(metadata_path((field,))) for field in ("episode_index", "episode_id"))
    return Mapping(steps, metadata, (Feature(index, "tensor", "int64"), Feature(name, "text", "string")))


class _Names:
    """Hands out keys that stay distinct when TFDS joins them with slashes."""

    def __init__(self) -> None:
        self._groups: dict[Path, Key] = {(): ()}
        self._used: set[str] = set()

    def claim(self, path: Path) -> Key:
        return self._fresh(self._group(path[:-1]), str(path[-1]))

    def beside(self, key: Key, suffix: str) -> Key:
        return self._fresh(key[:-1], key[-1] + suffix)

    def _group(self, path: Path) -> Key:
        if path not in self._groups:
            self._groups[path] = self.claim(path)
        return self._groups[path]

    def _fresh(self, group: Key, name: str) -> Key:
        prefix = "".join(f"{part}/" for part in group)
        (joined,) = _tree.unique_names([prefix + name], self._used) if prefix + name in self._used else [prefix + name]
        self._used.add(joined)
        return (*group, joined[len(prefix) :])


def _feature(key: Key, leaf: Leaf, for_vla: bool, role: str) -> Feature:
    """`role` is one that has been stated."""
    ragged = None in leaf.shape
    if leaf.kind == "json" or leaf.jagged or (ragged and leaf.kind in ("text", "bytes")):
        return Feature(key, "text", "string")
    if leaf.kind in ("text", "bytes"):
        return Feature(key, "text" if leaf.kind == "text" and not leaf.shape else "tensor", "string", leaf.shape)
    dtype = leaf.dtype.name
    if leaf.kind == "image":
        shape = leaf.shape if len(leaf.shape) == 3 else (*leaf.shape, 1)
        return Feature(key, "image", dtype, shape, _file_kind(leaf))
    if ragged:  # TFDS cannot decode raw uint32 or uint64
        return Feature(key, "tensor", "int64" if dtype in ("uint32", "uint64") else dtype, leaf.shape, "bytes")
    sizes = [size or 0 for size in leaf.shape]
    if role == _roles.CAMERA and dtype == "uint8" and is_channel_first(leaf.shape):
        return Feature(key, "image", dtype, (*leaf.shape[1:], leaf.shape[0]), "png")
    is_picture = role in _roles.PICTURES if role else min(sizes[:2], default=0) >= _images.LEAST_SIDE
    if len(sizes) == 3 and is_picture and _images.can_encode(leaf.shape, leaf.dtype):
        return Feature(key, "image", dtype, leaf.shape, "png")
    if 0 in sizes or (dtype == "float64" and leaf.bits > 32):  # TFDS would round these to float32
        return Feature(key, "tensor", dtype, leaf.shape, "bytes")
    packs = not for_vla and leaf.dtype.itemsize <= 2 and math.prod(sizes) >= _LARGE_TENSOR
    return Feature(key, "tensor", dtype, leaf.shape, "zlib" if packs else "none")


def store_column(column: Array, stored: Stored) -> Array:
    """The column as its feature holds it, with a stand-in for each null."""
    leaf, feature = stored.leaf, stored.feature
    if feature.kind == "text" and (leaf.kind == "json" or leaf.shape):
        return _columns.object_array([to_json_text(value) for value in column])
    if leaf.nullable:
        blank = _blank(leaf, feature)
        column = _columns.object_array([blank if value is None else value for value in column])
    if leaf.kind == "image" or None in leaf.shape or (leaf.kind != "number" and not leaf.nullable):
        return column
    with np.errstate(over="ignore"):
        column = np.array(column.tolist(), leaf.dtype) if leaf.nullable else column.astype(leaf.dtype, copy=False)
    return np.moveaxis(column, 1, -1) if stored.moves_channels else column


def _blank(leaf: Leaf, feature: Feature) -> Any:
    if leaf.kind == "image":
        pixels = np.zeros([size or 1 for size in feature.shape], leaf.dtype)
        return _images.encode(pixels.view(np.uint8) if leaf.dtype.kind == "f" else pixels, _file_kind(leaf) or "png")
    zero = {"text": "", "bytes": b""}.get(leaf.kind, 0)
    return np.full([size or 0 for size in leaf.shape], np.array(zero, leaf.dtype), leaf.dtype)[()]


def restore_column(column: Array, nulls: Array | None, stored: Stored) -> Array:
    """The reverse of `store_column`. The result has the form that the leaf's type calls for."""
    leaf, feature = stored.leaf, stored.feature
    present = column if nulls is None else column[~nulls]
    if leaf.kind == "json":
        present = _columns.object_array([JsonText(text) for text in present])
    elif feature.kind == "text" and leaf.shape:
        present = _columns.object_array([_from_lists(json.loads(text), leaf, len(leaf.shape)) for text in present])
    elif leaf.kind == "image":
        rank = len(leaf.shape)
        present = _columns.object_array(
            [_images.EncodedImage(image.data, image.shape[:rank], image.dtype) for image in present]
        )
    elif feature.kind == "image":
        frames = [np.moveaxis(image.pixels(), -1, 0) if stored.moves_channels else image.pixels() for image in present]
        present = np.ascontiguousarray(np.stack(frames)) if frames else present
    elif leaf.kind == "number" and feature.dtype != leaf.dtype.name:
        present = _columns.object_array([value.astype(leaf.dtype) for value in present])
    if nulls is None:
        return present
    restored = np.full(len(column), None, object)
    restored[~nulls] = _columns.object_array(present)
    return restored


def _from_lists(lists: list[Any], leaf: Leaf, rank: int) -> Array:
    if rank > 1:
        return _columns.stack_if_regular(_columns.object_array([_from_lists(item, leaf, rank - 1) for item in lists]))
    return np.array([base64.b64decode(item["base64"]) for item in lists] if leaf.kind == "bytes" else lists, leaf.dtype)


def to_json(mapping: Mapping) -> dict[str, Any]:
    """For the manifest: the keys of each field, in the order of its structure."""
    return {
        part: [{"feature": item.feature.key, "nulls": item.nulls and item.nulls.key} for item in items]
        for part, items in (("steps", mapping.steps), ("metadata", mapping.metadata))
    }


def from_json(described: dict[str, Any], schema: Schema, features: list[Feature]) -> Mapping:
    by_key = {feature.key: feature for feature in features}

    def restore(type_: Type, entries: list[dict[str, Any]]) -> tuple[Stored, ...]:
        return tuple(
            Stored(path, leaf, by_key[tuple(entry["feature"])], entry["nulls"] and by_key[tuple(entry["nulls"])])
            for (path, leaf), entry in zip(_types.leaf_types(type_), entries, strict=True)
        )

    return Mapping(restore(schema.steps, described["steps"]), restore(schema.metadata, described["metadata"]), ())


def _file_kind(leaf: Leaf) -> str:
    """Empty where the files may be of either kind."""
    return leaf.encoding if leaf.encoding in ("png", "jpeg") else ""
