"""The Minari output format."""

import contextlib
import json
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats._output import Outputs
from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats._shared._observation import GatherObservation, refuse_earlier_layout
from beam_envlog._formats._writer import DATA, OnePartPerSplit, Part, PartWriter, Place, RefusesSchemas
from beam_envlog._formats.minari import FORMAT, _mapping, _spaces
from beam_envlog._formats.minari._episode_groups import GroupWriter
from beam_envlog._formats.minari._mapping import DATA_FILE, METADATA_FILE
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._model._block import Block
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import require_rows
from beam_envlog.operations._converting._rewards import closed
from beam_envlog.operations._operation import Operation, Reshape

_SPACES = ("observation", "action")
_NO_SPACE = {"type": "Dict", "subspaces": {}}
_SPACE_KEYS = ("observation_space", "action_space")
_MADE_ANEW = ("total_episodes", "total_steps", "dataset_size", "dataset_id", "description", "license", "citation")
_OF_THE_ENVIRONMENT = ("env_spec", "eval_env_spec", "ref_min_score", "ref_max_score", "requirements")
_PEOPLE = ("author", "author_email")


@dataclass(frozen=True)
class CloseEpisodes(Reshape):
    is_implied = True

    @property
    def description(self) -> str:
        return "no action with an observation after it"

    def reshape(self, block: Block) -> Iterator[Block]:
        require_rows(block, "A Minari dataset", "rlds")
        for result in closed(block):
            if name := min(_mapping.GROUPS.keys() - result.columns.keys(), default=None):
                remedy = '`SetField("reward", "0.0")`' if name == "reward" else "`RenameFields`"
                raise UsageError(f"Minari needs the field {name}, which episode {result.ids[0]} lacks. Use {remedy}.")
            _mapping.stored_fields(result.type)
            yield result


@dataclass(frozen=True)
class MinariWriter(RefusesSchemas, OnePartPerSplit):
    format = FORMAT

    @classmethod
    def create(cls, location: str, **options: Any) -> Self:
        _hdf5.library()
        return cls(**options)

    def operations(self) -> Sequence[Operation]:
        return GatherObservation(prefers_plain_vector=True), CloseEpisodes()

    def schema_of_all(self, old: Schema | None, new: Schema) -> Schema:
        if old:
            refuse_earlier_layout(old, new)
        return super().schema_of_all(old, new)

    def check(self, schema: Schema) -> None:
        _mapping.stored_fields(schema.steps)

    def tables(self, schema: Schema) -> tuple[str, ...]:
        self.check(schema)
        return DATA, _sidecar.TABLE

    def signature(self, table: str, schema: Schema, place: Place | None) -> Hashable:
        return schema.steps, _mapping.short_infos(schema.legend), _sidecar.signature(schema)

    def open(self, outputs: Outputs, tables: Sequence[str], schema: Schema, place: Place | None) -> PartWriter:
        return GroupWriter(outputs, schema)

    def path(self, key: str, place: Place) -> str:
        return _beside(place, DATA_FILE) if key == DATA else f"beam_envlog/{place.split}.parquet"

    @staticmethod
    def claims(path: str) -> bool:
        return bool(re.fullmatch(rf"([^/]+/)?data/({DATA_FILE}|{METADATA_FILE})", path))

    def describe(
        self, folder: str, schema: Schema, parts: Sequence[Part], manifest: dict[str, Any]
    ) -> dict[str, bytes]:
        fields, name = _mapping.stored_fields(schema.steps), re.sub(r"[^\w-]", "_", _files.basename(folder))
        described: dict[str, Any] = {
            "data_format": "hdf5",
            "minari_version": _mapping.VERSION,
            "jpeg_encoding": _mapping.uses_jpeg(fields),
        }
        extents = {key: _spaces.joined(part.summary[key] for part in parts) for key in parts[0].summary}
        for key in _SPACES:
            space = (
                _spaces.describe(key, fields, extents, manifest["logs"], described["jpeg_encoding"], schema.legend)
                if extents
                else _NO_SPACE
            )
            described[f"{key}_space"] = json.dumps(space)
        described |= {key: text for key in ("description", "license", "citation") if (text := schema.legend.text(key))}
        carried, left = entries(described, manifest["logs"])
        if left:
            manifest["warnings"].append(
                f"The sources' {', '.join(left)} in {METADATA_FILE} may not hold for this dataset, so only the "
                "manifest "
                "has that."
            )
        described, name = carried | described, with_namespace(folder, name, manifest["logs"])
        files = {}
        for part in parts:
            own = name if part.place.only_split else f"{name}/{part.place.split}"
            counts: dict[str, Any] = {"total_episodes": part.episodes, "total_steps": part.steps - part.episodes}
            counts["dataset_size"] = round(part.files[DATA].size / 1e6, 1)
            dataset_id = own if re.search(r"-v\d+$", own) else f"{own}-v0"
            files[_beside(part.place, METADATA_FILE)] = json_bytes(described | counts | {"dataset_id": dataset_id})
        return files


def _beside(place: Place, name: str) -> str:
    """Minari has no splits, so each is a dataset of its own."""
    return f"data/{name}" if place.only_split else f"{place.split}/data/{name}"


def _stated(logs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """By each source. One of another format says nothing."""
    every = (log["metadata"] if isinstance(log["metadata"], dict) else {} for log in logs)
    return [own if own.keys() & {"minari_version", "dataset_id", *_SPACE_KEYS} else {} for own in every]


def _has_spaces(stated: Mapping[str, Any], described: Mapping[str, Any]) -> bool:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return all(json.loads(stated[key]) == json.loads(described[key]) for key in _SPACE_KEYS)
    return False


def entries(described: Mapping[str, Any], logs: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """Those on which all sources agree, with all their authors, and the names of the others.

    An environment belongs only to a dataset with its spaces.
    """
    stated = _stated(logs)
    every = {key: value for own in stated for key, value in own.items() if key not in (*described, *_MADE_ANEW)}
    kept = {key: value for key, value in every.items() if all(key in own and own[key] == value for own in stated)}
    if not all(_has_spaces(own, described) and own.get("env_spec") == kept.get("env_spec") for own in stated):
        kept = {key: value for key, value in kept.items() if key not in _OF_THE_ENVIRONMENT}
    for key in every.keys() & _PEOPLE:
        lists = (own[key] if isinstance(own[key], list) else [own[key]] for own in stated if own.get(key))
        kept[key] = list(dict.fromkeys(str(name) for names in lists for name in names))
    return kept, sorted(every.keys() - kept.keys())


def with_namespace(folder: str, name: str, logs: Sequence[Mapping[str, Any]]) -> str:
    """Among Minari's own datasets, the namespace must be the folder's. Anywhere else it stays the sources'."""
    root = _files.locate(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets"))
    if folder != root and _files.contains(root, folder):
        namespaces = {_files.relative(folder, root).rpartition("/")[0]}
    else:
        namespaces = {str(own.get("dataset_id") or "").rpartition("/")[0] for own in _stated(logs)}
    return f"{namespaces.pop()}/{name}".lstrip("/") if len(namespaces) == 1 else name
