"""The Minari output format."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats._output import Outputs
from beam_envlog._formats._shared import _hdf5, _sidecar
from beam_envlog._formats._writer import DATA, Part, PartWriter, Place, Writer
from beam_envlog._formats.minari import _carried, _layout, _spaces
from beam_envlog._formats.minari._groups import GroupWriter
from beam_envlog._formats.minari._layout import DATA_FILE, METADATA_FILE
from beam_envlog._model._block import Block
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import require_rows
from beam_envlog.operations._rewards import closed
from beam_envlog.operations._step import Step

_SPACES = ("observation", "action")
_NO_SPACE = {"type": "Dict", "subspaces": {}}


@dataclass(frozen=True)
class CloseEpisodes(Step):
    is_implied = drops = True

    @property
    def description(self) -> str:
        return "no action with an observation after it"

    def change(self, block: Block) -> Iterator[Block]:
        require_rows(block, "A Minari dataset", "rlds")
        for result in closed(block):
            if name := min(_layout.GROUPS.keys() - result.columns.keys(), default=None):
                remedy = '`SetField("reward", "0.0")`' if name == "reward" else "`RenameFields`"
                raise UsageError(f"Minari needs the field {name}, which episode {result.ids[0]} lacks. Use {remedy}.")
            _layout.stored_fields(result.type)
            yield result


@dataclass(frozen=True)
class MinariWriter(Writer):
    name = "minari"
    needs_place = one_part = refuses_some_schemas = True

    @classmethod
    def create(cls, location: str, **options: Any) -> Self:
        _hdf5.library()
        return cls(**options)

    def steps(self) -> Sequence[Step]:
        return (CloseEpisodes(),)

    def check(self, schema: Schema) -> None:
        _layout.stored_fields(schema.steps)

    def tables(self, schema: Schema) -> tuple[str, ...]:
        self.check(schema)
        return DATA, _sidecar.TABLE

    def signature(self, table: str, schema: Schema, place: Place | None) -> Hashable:
        return schema.steps, _layout.short_infos(schema.legend), _sidecar.signature(schema)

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
        fields, name = _layout.stored_fields(schema.steps), re.sub(r"[^\w-]", "_", _files.basename(folder))
        described: dict[str, Any] = {
            "data_format": "hdf5",
            "minari_version": _layout.VERSION,
            "jpeg_encoding": _layout.uses_jpeg(fields),
        }
        extents = {key: _spaces.joined(part.summary[key] for part in parts) for key in parts[0].summary}
        for key in _SPACES:
            space = (
                _spaces.describe(key, fields, extents, manifest["logs"], described["jpeg_encoding"])
                if extents
                else _NO_SPACE
            )
            described[f"{key}_space"] = json.dumps(space)
        described |= {key: text for key in ("description", "license", "citation") if (text := schema.legend.text(key))}
        carried, left = _carried.entries(described, manifest["logs"])
        if left:
            manifest["warnings"].append(
                f"The sources' {', '.join(left)} in {METADATA_FILE} may not hold for this dataset, so only the "
                "manifest "
                "has that."
            )
        described, name = carried | described, _carried.with_namespace(folder, name, manifest["logs"])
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
