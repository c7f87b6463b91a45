"""LeRobot's features, and the fields that they stand for."""

import base64
import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from beam_envlog._formats._shared import _arrow
from beam_envlog._formats.lerobot import _scores
from beam_envlog._model import _tree, _types
from beam_envlog._model._legend import TIMESTAMP, Note
from beam_envlog._model._roles import ACTION, STATE
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Leaf
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import UsageError

INDICES = ("frame_index", "episode_index", "index", "task_index")
TASK, TASK_INDEX = "task", "task_index"
CAMERAS = "cameras"  # Under this key, a legend lists the pictures that keep a name outside observation.images.
# Under this key, a legend lists the metadata that stood in the list of episodes, and goes there again.
ENTRIES = "episode_entries"
ENDS = ("next.done", "next.success", "next.truncated")
VECTORS = {STATE: "observation.state", ACTION: "action"}  # Each role has the key of the one feature that holds it.
IMAGES = "observation.images"
_REWARD = "next.reward"
_MOST_DIMENSIONS = 5


class Feature(NamedTuple):
    key: str
    path: Path
    leaf: Leaf
    details: Mapping[str, Any] = {}  # These are what a LeRobot source said of it besides.

    @property
    def is_language(self) -> bool:
        """LeRobot keeps a list of messages for each row in such a column, which is JSON text to us."""
        return self.leaf.kind == "json" and "language" in self.details

    @property
    def is_depth(self) -> bool:
        return self.leaf.kind == "image" and self.leaf.dtype != "uint8"

    @property
    def dtype(self) -> str:
        if self.is_language:
            return "language"
        if self.leaf.kind == "image":
            return VIDEO if self.leaf.encoding == VIDEO else "image"
        return "string" if self.leaf.kind == "text" else self.leaf.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(size or 0 for size in self.leaf.shape)
        if self.leaf.kind == "image":
            return (*shape[:2], 3 if self.dtype == VIDEO else shape[2] if len(shape) == 3 else 1)
        return shape or (1,)

    @property
    def column(self) -> _arrow.Column:
        if self.is_language:
            stored = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.details["language"])))
            return _arrow.Column(self.path, self.leaf, stored.field(0).with_name(self.key))
        item = pa.string() if self.leaf.kind == "text" else pa.from_numpy_dtype(self.leaf.dtype)
        type_ = _arrow.IMAGE if self.leaf.kind == "image" else _arrow.nested_lists(item, self.leaf)
        return _arrow.Column(self.path, self.leaf, pa.field(self.key, type_))


def details_of(note: Note) -> dict[str, Any]:
    return dict(json.loads(note.details).get("lerobot", {})) if note.details else {}


def with_details(note: Note, **more: Any) -> Note:
    return note._replace(details=as_details(details_of(note) | more))


def as_details(details: Mapping[str, Any]) -> str:
    return json.dumps({"lerobot": details}, sort_keys=True) if details else ""


def key_of(path: Iterable[Any]) -> str:
    key = ".".join(map(str, path)).replace("/", ".")
    return f"next.{key}" if key.partition(".")[0] == "reward" else key


def paths_of(keys: Iterable[str]) -> dict[str, Path]:
    """Dots nest, except after a name that is itself a feature."""
    listed = list(keys)
    has_reward = any(key.partition(".")[0] == "reward" for key in listed)
    names = {
        key: key.removeprefix("next.") if f"{key}.".startswith(f"{_REWARD}.") and not has_reward else key
        for key in listed
    }
    known, paths = set(names.values()), {}
    for key, name in names.items():
        parts = name.split(".")
        depth = next((depth for depth in range(1, len(parts)) if ".".join(parts[:depth]) in known), len(parts))
        paths[key] = (*parts[: depth - 1], ".".join(parts[depth - 1 :]))
    return paths


@functools.lru_cache(maxsize=16)
def features_of(schema: Schema) -> list[Feature]:
    """Of prepared episodes, and then the five that every dataset has. Raises for a field that LeRobot cannot hold."""
    features = [
        Feature(key_of(path), path, leaf, details_of(schema.legend.note(_tree.name_of(path))))
        for path, leaf in _types.leaf_types(schema.steps)
        if path != (TASK_INDEX,) and not _scores.is_score(path, schema.legend)
    ]
    for name, leaves in _scores.columns_of(schema).items():
        for key in (key for key, leaf in leaves.items() if leaf.kind not in ("number", "text")):
            raise UsageError(
                f"{_scores.GROUP}/{name}/{key} is neither numbers nor text in all episodes, so it cannot be a score. "
                "Leave it out with `DropFields`."
            )
    for feature in features:
        if (problem := _obstacle(feature.leaf)) and not (feature.is_language and not feature.leaf.nullable):
            name = _tree.name_of(feature.path)
            raise UsageError(f"{name} {problem[0]}, which LeRobot cannot store. {problem[1]}")
    dtypes = {TIMESTAMP: "float32"} | dict.fromkeys(INDICES, "int64")
    return features + [Feature(key, (key,), Leaf("number", seen=frozenset([dtype]))) for key, dtype in dtypes.items()]


def _obstacle(leaf: Leaf) -> tuple[str, str] | None:
    drop = "Leave it out with `DropFields`"
    if leaf.nullable:
        return "is missing in some steps", f"{drop}, or keep only the episodes that have it."
    if None in leaf.shape:
        return "varies in shape", "Use `ResizeImages`." if leaf.kind == "image" else f"{drop}."
    if leaf.kind in ("json", "bytes") or (leaf.kind == "text" and leaf.shape):
        return "is neither numbers nor one text", f"{drop}."
    if len(leaf.shape) > _MOST_DIMENSIONS or 0 in leaf.shape:
        return f"has the shape {list(leaf.shape)}", f"{drop}."
    return None
