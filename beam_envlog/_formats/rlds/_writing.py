"""The TFRecord output format: a TFDS dataset folder."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_envlog._formats._manifest import json_bytes, structure_of
from beam_envlog._formats._output import Output, Outputs
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._segment_reading import read_episodes
from beam_envlog._formats._shared._observation import GatherObservation, refuse_earlier_layout
from beam_envlog._formats._writer import DATA, Part, Place, RefusesSchemas, WritesDirectly
from beam_envlog._formats.rlds import FORMAT, _cameras, _encoding, _features, _mapping, _tfrecord
from beam_envlog._formats.rlds._encoding import Encoder
from beam_envlog._formats.rlds._features import Feature
from beam_envlog._formats.rlds._mapping import Mapping, Stored
from beam_envlog._formats.rlds._planning import DATASET_INFO, FEATURES, FILE_TEMPLATE, METADATA
from beam_envlog._formats.rlds._reading import RecordFile
from beam_envlog._formats.rlds._schemes import FACT_NAMES, FACTS_KEY, OwnScheme, packed_ids
from beam_envlog._model import _columns, _legend, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog._system._limits import MAX_CHUNK_BYTES
from beam_envlog._system._protobuf import prefix
from beam_envlog.errors import Error, UsageError
from beam_envlog.operations._converting._rounding import require_harmless_rounding
from beam_envlog.operations._editing._thinning import DropFiller
from beam_envlog.operations._operation import Edit, Operation

_NAME, _VERSION = r"[a-z][a-z0-9_]*", r"(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)"


@dataclass(frozen=True)
class AddMissingFlags(Edit):
    """RLDS requires them, and an episode that was made by hand may have none."""

    is_implied = True

    @property
    def description(self) -> str:
        return "add RLDS's flags"

    def apply(self, block: Block) -> Iterator[Block]:
        is_made_by_hand = block.legend.rows == "rlds" and not block.fact("source").all()
        return super().apply(block) if is_made_by_hand else iter([block])

    def edit(self, block: Block) -> Block:
        return block.with_columns(_rows.new_flags(block.bounds, block.fact("ending") == "terminated") | block.columns)


@dataclass(frozen=True)
class CheckRounding(Edit):
    is_implied = True

    @property
    def description(self) -> str:
        return "check the rounding to float32"

    def edit(self, block: Block) -> Block:
        for path, column in _tree.leaves(block.columns):
            if column.dtype == np.float64:
                require_harmless_rounding(_tree.name_of(path), column, block.bounds, "The vla preset")
        return block


@dataclass(frozen=True)
class TFRecordWriter(WritesDirectly, RefusesSchemas):
    dataset: str
    version: str
    preset: str | None = None
    format = FORMAT

    @classmethod
    def create(cls, location: str, name: str | None = None, version: str | None = None, **options: Any) -> Self:
        """By default the name and version are those in a path that ends in `<name>/<x.y.z>`."""
        folder = _files.basename(location)
        if re.fullmatch(_VERSION, folder):
            version, folder = version or folder, _files.basename(_files.parent(location))
        if name is None:
            name = re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9_]+", "_", folder.lower())).rstrip("_") or "dataset"
        if not re.fullmatch(_NAME, name):
            raise UsageError(f"TFDS wants a name in lower snake case that starts with a letter, not {name!r}.")
        if version is not None and not re.fullmatch(_VERSION, version):
            raise UsageError(f"TFDS wants a version such as 1.0.0, not {version!r}.")
        return cls(name, version or "1.0.0", **options)

    @property
    def _for_vla(self) -> bool:
        return self.preset == "vla"

    def options(self) -> dict[str, Any]:
        return {"name": self.dataset, "dataset_version": self.version} | (
            {"preset": self.preset} if self.preset else {}
        )

    def operations(self) -> Sequence[Operation]:
        arranging = (GatherObservation(is_optional=not self._for_vla), _cameras.PrepareCameras(self._for_vla))
        if self._for_vla:
            return AddMissingFlags(), DropFiller(), *arranging, CheckRounding()
        return AddMissingFlags(), *arranging

    def check(self, schema: Schema) -> None:
        if self._for_vla:
            _cameras.require_images(schema)

    def schema_of_all(self, old: Schema | None, new: Schema) -> Schema:
        if old:
            refuse_earlier_layout(old, new)
        self.check(schema := super().schema_of_all(old, new))
        return schema

    def signature(self, table: str, schema: Schema, place: Place | None) -> Hashable:
        mapping = _mapping.plan_mapping(schema, self._for_vla)
        stored = (*mapping.steps, *mapping.metadata)
        return tuple((item.path, item.leaf.kind, item.leaf.dtype, item.feature, item.nulls) for item in stored)

    def open(self, outputs: Outputs, tables: Sequence[str], schema: Schema, place: Place | None) -> "_PartWriter":
        return _PartWriter(outputs.stream(DATA), self._for_vla)

    def read_part(self, part: Part, schema: Schema, with_steps: bool) -> Callable[[int, int], list[Block]]:
        location, size, digest = part.files[DATA]
        file = RecordFile(
            location=location,
            stamps=(),
            num_episodes=part.episodes,
            stored_bytes=size,
            decoded_bytes=part.decoded_bytes,
            legend=schema.legend,
            scheme=OwnScheme(self._stored(schema), _mapping.plan_mapping(schema, self._for_vla)),
            plan_id=digest,
            keeps_indices=True,
        )
        return lambda start, stop: [
            block.load() for block in read_episodes(file, start, stop, 0, ReadOptions()) if isinstance(block, Block)
        ]

    def _stored(self, schema: Schema) -> Schema:
        return _mapping.rounded(schema) if self._for_vla else schema

    def path(self, key: str, place: Place) -> str:
        return f"{self.dataset}-{place.split}.tfrecord-{place.number:05d}-of-{place.total:05d}"

    @staticmethod
    def claims(path: str) -> bool:
        return path in (FEATURES, DATASET_INFO, METADATA) or ("/" not in path and ".tfrecord-" in path)

    def describe(
        self, folder: str, schema: Schema, parts: Sequence[Part], manifest: dict[str, Any]
    ) -> dict[str, bytes]:
        mapping = _mapping.plan_mapping(schema, self._for_vla)
        manifest["features"], manifest["structure"] = _mapping.to_json(mapping), structure_of(self._stored(schema))
        rounded = [name for name, leaf in schema.leaves() if leaf.dtype == float and leaf.bits > 32]
        if self._for_vla and rounded:
            manifest["warnings"].append(f"The vla preset rounded to float32: {', '.join(rounded)}.")
        for file, part in zip(manifest["files"], parts, strict=True):
            file["ids"] = part.summary
        splits = []
        for split in manifest["splits"]:
            own = [file for file in manifest["files"] if file["split"] == split]
            sizes = {"shardLengths": [str(f["episodes"]) for f in own], "numBytes": str(sum(f["size"] for f in own))}
            splits.append({"name": split, "filepathTemplate": FILE_TEMPLATE, **sizes})
        info = {"name": self.dataset, "version": self.version, "fileFormat": "tfrecord", "splits": splits}
        features, label_files = _annotated(mapping, schema.legend)
        files = {FEATURES: _features.to_json(features), DATASET_INFO: info | _credits(schema.legend)}
        if len(manifest["logs"]) == 1 and isinstance(metadata := manifest["logs"][0]["metadata"], dict) and metadata:
            files[METADATA] = metadata
        return label_files | {path: json_bytes(content) for path, content in files.items()}


class _PartWriter:
    def __init__(self, output: Output, for_vla: bool) -> None:
        self._output, self._for_vla, self._ids = output, for_vla, list[str]()

    def write(self, blocks: Sequence[Block], schema: Schema) -> None:
        mapping = _mapping.plan_mapping(schema, self._for_vla)
        for block in blocks:
            self._ids += block.values("id")
            by_step = list(_encoders(mapping.steps, block.columns))
            by_episode = list(_encoders(mapping.metadata, block.metadata_columns(schema.metadata)))
            for feature, values in zip(mapping.identity, (block.fact("index"), _columns.object_array(block.ids))):
                by_episode += _encoding.encoders(feature, values)
            facts = zip(*(block.ids if name == "id" else block.values(name) for name in FACT_NAMES))
            by_episode.append(_encoding.text_encoder(FACTS_KEY, list(map(json.dumps, facts))))
            bounds = block.bounds.tolist()
            for slot in range(len(block)):
                pieces = [piece for encode in by_step for piece in encode(bounds[slot], bounds[slot + 1])]
                pieces += [piece for encode in by_episode for piece in encode(slot, slot + 1)]
                if (size := sum(map(len, pieces))) > MAX_CHUNK_BYTES - 16:
                    fitting = max(1, (int(block.lengths[slot]) << 30) // size)
                    raise Error(
                        f"Episode {block.fact('index')[slot]} ({block.ids[slot]}) takes {size / 2**30:.1f} GiB, and "
                        f"one record holds 2 GiB. Use `max_episode_steps={fitting}` to cut it."
                    )
                for piece in _tfrecord.frame(prefix(1, size), *pieces):
                    self._output.write(piece)

    def close(self) -> str:
        return packed_ids(self._ids)


def _encoders(fields: Sequence[Stored], columns: Tree) -> Iterator[Encoder]:
    for stored in fields:
        column = _tree.get(columns, stored.path)
        yield from _encoding.encoders(stored.feature, _mapping.store_column(column, stored))
        if stored.nulls:
            yield from _encoding.encoders(stored.nulls, np.array([value is None for value in column], bool))


def _annotated(mapping: Mapping, legend: Legend) -> tuple[list[Feature], dict[str, bytes]]:
    """The features with their meaning, and the files that name their labels."""
    notes = {
        item.feature: legend.note(_tree.name_of((*prefix, *item.path)))
        for prefix, items in (((), mapping.steps), ((_legend.METADATA,), mapping.metadata))
        for item in items
    }
    features, files = [], {}
    for feature in mapping.features:
        note = notes.get(feature, Note())
        dimensions = f"Dimensions: {', '.join(note.dimensions)}." if note.dimensions else ""
        feature = feature._replace(description=note.description or dimensions)
        fits = all(label and label == label.strip() and "\n" not in label for label in note.labels)
        if note.labels and fits and (feature.dtype, feature.shape) == ("int64", ()):
            feature = feature._replace(classes=len(note.labels))
            files[feature.labels_file] = "".join(f"{label}\n" for label in note.labels).encode()
        features.append(feature)
    return features, files


def _credits(legend: Legend) -> dict[str, Any]:
    info: dict[str, Any] = {key: text for key in ("description", "citation") if (text := legend.text(key))}
    return info | ({"redistributionInfo": {"license": legend.text("license")}} if legend.values("license") else {})
