"""The TFRecord output format: a TFDS dataset folder."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._format import DATA, Output, StoredFile, Types
from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats.rlds import _encoding, _features, _mapping, _tfrecord
from beam_envlog._formats.rlds._encoding import Encoder
from beam_envlog._formats.rlds._mapping import Stored
from beam_envlog._formats.rlds._planning import DATASET_INFO, FEATURES, FILE_TEMPLATE, METADATA
from beam_envlog._formats.rlds._reading import staged_part_reader
from beam_envlog._formats.rlds._schemes import FACT_NAMES, FACTS_KEY
from beam_envlog._model import _batch, _tree, _types
from beam_envlog._model._batch import Batch
from beam_envlog._model._tree import Tree
from beam_envlog._system import _files
from beam_envlog._system._limits import MAX_CHUNK_BYTES
from beam_envlog._system._protobuf import prefix
from beam_envlog.errors import Error, UsageError

_NAME, _VERSION = r"[a-z][a-z0-9_]*", r"(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)"


@dataclass(frozen=True)
class TFRecordFormat:
    dataset: str
    version: str
    for_vla: bool
    name = "tfrecord"
    tables = (DATA,)

    @classmethod
    def for_folder(cls, output: str, name: str | None, version: str | None, preset: str | None) -> "TFRecordFormat":
        """By default the name and version are those in a path that ends in `<name>/<x.y.z>`."""
        folder = _files.basename(output)
        if re.fullmatch(_VERSION, folder):
            version, folder = version or folder, _files.basename(_files.parent(output))
        if name is None:
            name = re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9_]+", "_", folder.lower())).rstrip("_") or "dataset"
        if not re.fullmatch(_NAME, name):
            raise UsageError(f"TFDS wants a name in lower snake case that starts with a letter, not {name!r}.")
        if version is not None and not re.fullmatch(_VERSION, version):
            raise UsageError(f"TFDS wants a version such as 1.0.0, not {version!r}.")
        if preset not in (None, "vla"):
            raise UsageError(f"The only preset for TFRecord is 'vla', not {preset!r}.")
        return cls(name, version or "1.0.0", preset == "vla")

    def signature(self, table: str, types: Types) -> Hashable:
        mapping = _mapping.plan_mapping(types, self.for_vla)
        stored = (*mapping.steps, *mapping.metadata)
        return tuple((item.path, item.leaf.kind, item.leaf.dtype, item.feature, item.nulls) for item in stored)

    def writer(self, outputs: Mapping[str, Output], types: Types) -> "_Writer":
        return _Writer(outputs[DATA], self.for_vla)

    def part_reader(
        self, files: Mapping[str, StoredFile], types: Types, count: int, with_steps: bool
    ) -> Callable[[int, int], list[Batch]]:
        mapping = _mapping.plan_mapping(types, self.for_vla)
        return staged_part_reader(files[DATA], _mapping.rounded(types) if self.for_vla else types, mapping, count)

    def file_name(self, table: str, split: str, number: int, count: int) -> str:
        return f"{self.dataset}-{split}.tfrecord-{number:05d}-of-{count:05d}"

    def claims(self, path: str) -> bool:
        return path in (FEATURES, DATASET_INFO, METADATA) or (path.startswith(self.dataset) and ".tfrecord-" in path)

    def describe(self, types: Types, manifest: dict[str, Any]) -> dict[str, bytes]:
        mapping = _mapping.plan_mapping(types, self.for_vla)
        manifest["features"] = _mapping.to_json(mapping)
        manifest["options"] |= {"name": self.dataset, "dataset_version": self.version}
        if self.for_vla:
            stored = _mapping.rounded(types)
            manifest["structure"] = {
                "steps": _types.to_json(stored.steps),
                "metadata": _types.to_json(stored.metadata),
            }
            manifest["options"]["preset"] = "vla"
            leaves = [*_types.leaf_types(types.steps), *_types.leaf_types(types.metadata, ("metadata",))]
            names = [_tree.name_of(path) for path, leaf in leaves if leaf.dtype == float and leaf.bits > 32]
            manifest["warnings"] += [f"The vla preset rounded to float32: {', '.join(names)}."] * bool(names)
        splits = []
        for split in manifest["splits"]:
            own = [file for file in manifest["files"] if file["split"] == split]
            sizes = {"shardLengths": [str(f["episodes"]) for f in own], "numBytes": str(sum(f["size"] for f in own))}
            splits.append({"name": split, "filepathTemplate": FILE_TEMPLATE, **sizes})
        info = {"name": self.dataset, "version": self.version, "fileFormat": "tfrecord", "splits": splits}
        files = {FEATURES: _features.to_json(mapping.features), DATASET_INFO: info}
        if len(manifest["logs"]) == 1 and isinstance(metadata := manifest["logs"][0]["metadata"], dict) and metadata:
            files[METADATA] = metadata
        return {path: json_bytes(content) for path, content in files.items()}


class _Writer:
    def __init__(self, output: Output, for_vla: bool) -> None:
        self._output, self._for_vla = output, for_vla

    def write(self, batches: Sequence[Batch], types: Types) -> None:
        mapping = _mapping.plan_mapping(types, self._for_vla)
        for batch in batches:
            about = batch.about
            by_step = list(_encoders(mapping.steps, batch.columns))
            by_episode = list(_encoders(mapping.metadata, _batch.metadata_columns(batch, types.metadata)))
            for feature, name in zip(mapping.identity, ("index", "id")):
                by_episode += _encoding.encoders(feature, about[name])
            facts = zip(batch.lengths.tolist(), *(about[name].tolist() for name in FACT_NAMES))
            by_episode.append(_encoding.text_encoder(FACTS_KEY, list(map(json.dumps, facts))))
            bounds = batch.bounds.tolist()
            for slot in range(len(batch)):
                pieces = [piece for encode in by_step for piece in encode(bounds[slot], bounds[slot + 1])]
                pieces += [piece for encode in by_episode for piece in encode(slot, slot + 1)]
                if (size := sum(map(len, pieces))) > MAX_CHUNK_BYTES - 16:
                    steps = bounds[slot + 1] - bounds[slot]
                    raise Error(
                        f"Episode {about['index'][slot]} ({about['id'][slot]}) takes {size / 2**30:.1f} GiB, and one "
                        f"record holds 2 GiB. Use --max-episode-steps {max(1, (steps << 30) // size)} to cut it."
                    )
                for piece in _tfrecord.frame(b"".join([prefix(1, size), *pieces])):
                    self._output.write(piece)

    def close(self) -> None:
        pass


def _encoders(fields: Sequence[Stored], columns: Tree) -> Iterator[Encoder]:
    for stored in fields:
        column = _tree.get(columns, stored.path)
        yield from _encoding.encoders(stored.feature, _mapping.store_column(column, stored))
        if stored.nulls:
            yield from _encoding.encoders(stored.nulls, np.array([value is None for value in column], bool))
