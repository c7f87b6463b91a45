"""LeRobot's scores: values for some frames, in files beside the data. The column `c` of the score `s` is `scores/s/c`.

A frame without a row in the file has no value in those fields.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from beam_envlog._model import _tree, _types
from beam_envlog._model._legend import SCORE, Legend, Note
from beam_envlog._model._roles import NONE
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Leaf
from beam_envlog.errors import UsageError

GROUP = "scores"
INDEX_COLUMNS = ("index", "episode_index", "frame_index")
SCORERS = "scorers"  # Under this key, a legend lists the name and the `info` of each score that is written.
_FORMAT = {b"lerobot.scores.format": b"lerobot.scores", b"lerobot.scores.schema_version": b"1"}
_DATASET, _INFO = b"lerobot.scores.dataset", b"lerobot.scores.info"


class Heading(NamedTuple):
    """What a file says of itself."""

    dataset: dict[str, Any]  # This has the repo_id and the totals of the dataset that was scored.
    info: str  # This is JSON by which the scorer describes itself.

    @classmethod
    def of(cls, metadata: Mapping[bytes, bytes] | None) -> "Heading":
        """Raises ValueError, LookupError or TypeError for a file that is no score."""
        if not metadata or not _FORMAT.items() <= metadata.items():
            raise ValueError("it is no score of LeRobot 0.7")
        return cls(dict(json.loads(metadata[_DATASET])), _canonical(json.loads(metadata[_INFO])))

    def to_metadata(self) -> dict[bytes, bytes]:
        return _FORMAT | {_DATASET: _canonical(self.dataset).encode(), _INFO: self.info.encode()}

    def to_note(self) -> Note:
        dataset = {key: value for key, value in self.dataset.items() if not key.startswith("total_")}
        return Note(details=_canonical({SCORE: [dataset, self.info]}), role=NONE)

    @classmethod
    def in_note(cls, note: Note) -> "Heading":
        return cls(*json.loads(note.details)[SCORE])


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def file_of(name: str) -> str:
    return f"{GROUP}/{name}.parquet"


def name_in(path: str) -> str | None:
    """That of the score which a file at this path would hold."""
    name = path.removeprefix(f"{GROUP}/").removesuffix(".parquet")
    return name if path == file_of(name) and _is_name(name) else None


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and bool(name.strip()) and name[0] != "." and set(name).isdisjoint("/\\:")


def is_score(path: Path, legend: Legend) -> bool:
    """A score that was renamed out of the group, or was given a role, is a field like any other."""
    if len(path) != 3 or path[0] != GROUP or not _is_name(path[1]) or path[2] in INDEX_COLUMNS:
        return False
    note = legend.note(_tree.name_of(path))
    return note.is_score and note.role == NONE


def columns_of(schema: Schema) -> dict[str, dict[str, Leaf]]:
    """Those of each score."""
    found: dict[str, dict[str, Leaf]] = {}
    for path, leaf in _types.leaf_types(schema.steps):
        if is_score(path, schema.legend):
            found.setdefault(path[1], {})[path[2]] = leaf
    return found


def with_scorers(legend: Legend, notes: Mapping[Path, Note]) -> Legend:
    """For episodes with these scores. A union of notes would hide it if two sources had different scorers."""
    entries = {(SCORERS, json.dumps([path[1], Heading.in_note(note).info])): None for path, note in notes.items()}
    legend = legend.with_value(SCORERS, None).with_notes({_tree.name_of(path): note for path, note in notes.items()})
    return legend.replace(dataset=(*legend.dataset, *entries))


def scorers(legend: Legend) -> dict[str, str]:
    """The `info` of each score. Raises unless all episodes agree on it."""
    found: dict[str, str] = {}
    for name, info in map(json.loads, legend.values(SCORERS)):
        if found.setdefault(name, info) != info:
            raise UsageError(
                f"The sources' {file_of(name)} are of different scorers, and one file can name only one. Give each a "
                f"name of its own with `RenameFields`, or leave them out with `drop='{GROUP}/{name}'`."
            )
    return found
