"""The Zarr output format: format 2, which is what diffusion_policy's ReplayBuffer loads."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats._output import Outputs
from beam_envlog._formats._writer import DATA, FitsInZip, OnePartPerSplit, PartWriter, Place, RefusesSchemas
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._formats.zarr import FORMAT
from beam_envlog._model import _columns, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS
from beam_envlog._model._schema import Schema
from beam_envlog._model._types import Leaf
from beam_envlog._system import _installation
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._thinning import DropFiller
from beam_envlog.operations._operation import Operation

ENDS = "meta/episode_ends"
_META = "meta"
_ROOT = f"{_META}/root"  # This key stands for the root's .zgroup, as each file must belong to a table.
_GROUP = json_bytes({"zarr_format": 2})
_CHUNK_BYTES = 2 << 20  # diffusion_policy aims at this size too.
_MOST_CHUNK_ROWS = 1 << 14
_COMPRESSOR = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1, "blocksize": 0}


def group_of(split: str, is_only_split: bool) -> str:
    """A replay buffer has no splits, so each is one of its own."""
    return "" if is_only_split else f"{split}.zarr"


def arrays_of(schema: Schema) -> dict[str, tuple[_tree.Path, Leaf]]:
    """A ReplayBuffer has no groups under data/, so the parts of a field's name are joined by underscores."""
    leaves = [(path, leaf) for path, leaf in _types.leaf_types(schema.steps) if path[0] not in FLAGS[:3]]
    names = (re.sub(r"[^\w.-]|^\.", "_", "_".join(map(str, path))) or "_" for path, _ in leaves)
    return dict(zip(_tree.unique_names(names), leaves))


class _ArrayWriter:
    def __init__(self, outputs: Outputs, key: str, leaf: Leaf) -> None:
        self._outputs, self._key, self._dtype = outputs, key, leaf.dtype
        self._shape = tuple(size or 0 for size in leaf.shape)
        rows = _CHUNK_BYTES // max(math.prod(self._shape) * self._dtype.itemsize, 1)
        self._chunk = self._blank(max(1, min(rows, _MOST_CHUNK_ROWS)))
        self._filters = [{"id": "vlen-utf8" if leaf.kind == "text" else "vlen-bytes"}] * self._dtype.hasobject
        self._rows = 0

    def _blank(self, rows: int) -> Array:
        return np.full((rows, *self._shape), None if self._dtype.hasobject else 0, self._dtype)

    def add(self, column: Array) -> None:
        while len(column):
            place = self._rows % len(self._chunk)
            piece, column = np.split(column, [len(self._chunk) - place])
            self._chunk[place : place + len(piece)] = _columns.decoded(piece)
            self._rows += len(piece)
            if self._rows % len(self._chunk) == 0:
                self._flush()

    def _flush(self) -> None:
        numcodecs, content = _installation.require("numcodecs", "Zarr"), self._chunk
        for codec in (*self._filters, _COMPRESSOR):
            content = numcodecs.get_codec(codec).encode(content)
        number = (self._rows - 1) // len(self._chunk)
        self._outputs.put(f"{self._key}/{number}{'.0' * len(self._shape)}", bytes(content))

    def close(self) -> None:
        if filled := self._rows % len(self._chunk):
            self._chunk[filled:] = self._blank(1)  # The last chunk has the full size too, unless it is the only one.
            self._chunk = self._chunk[: self._rows]
            self._flush()
        described = {"zarr_format": 2, "shape": [self._rows, *self._shape], "chunks": list(self._chunk.shape)}
        described |= {"dtype": self._dtype.str, "order": "C", "fill_value": None}
        described |= {"compressor": _COMPRESSOR, "filters": self._filters or None}
        self._outputs.put(f"{self._key}/.zarray", json_bytes(described))


class _BufferWriter:
    def __init__(self, outputs: Outputs, schema: Schema) -> None:
        self._outputs, self._sidecar = outputs, _sidecar.open_writer(outputs, schema)
        arrays = arrays_of(schema).items()
        self._arrays = {path: _ArrayWriter(outputs, f"{DATA}/{name}", leaf) for name, (path, leaf) in arrays}
        self._ends, self._rows = _ArrayWriter(outputs, ENDS, Leaf("number", (), frozenset(["int64"]))), 0

    def write(self, blocks: Sequence[Block], schema: Schema) -> None:
        self._sidecar.write(blocks, schema)
        for block in blocks:
            for path, array in self._arrays.items():
                array.add(_tree.get(block.columns, path))
            self._ends.add(self._rows + block.bounds[1:])
            self._rows += block.num_rows

    def close(self) -> None:
        writers: list[Any] = [self._sidecar, self._ends, *self._arrays.values()]
        for writer in writers:
            writer.close()
        for key in (f"{DATA}/.zgroup", f"{_META}/.zgroup", _ROOT):
            self._outputs.put(key, _GROUP)


@dataclass(frozen=True)
class ZarrWriter(RefusesSchemas, OnePartPerSplit, FitsInZip):
    format = FORMAT

    @classmethod
    def create(cls, location: str, **options: Any) -> Self:
        _installation.require("numcodecs", "Zarr")
        return cls(**options)

    def operations(self) -> Sequence[Operation]:
        return (DropFiller(),)

    def check(self, schema: Schema) -> None:
        if schema.legend.rows != "rlds":
            raise UsageError(f"A replay buffer holds steps, and these rows are {schema.legend.rows}. Write Parquet.")
        for path, leaf in arrays_of(schema).values():
            name = _tree.name_of(path)
            if leaf.kind == "json" or leaf.nullable or not all(leaf.shape):
                remedy = f"`fill={name!r}` or " * (leaf.nullable and leaf.kind != "json")
                raise UsageError(
                    f"A replay buffer needs a value of one shape in every row, and {name} is {leaf.label}"
                    f"{' with gaps' * leaf.nullable}. Use {remedy}`drop={name!r}`."
                )

    def tables(self, schema: Schema) -> tuple[str, ...]:
        self.check(schema)
        return DATA, _META, _sidecar.TABLE

    def signature(self, table: str, schema: Schema, place: Place | None) -> Hashable:
        return schema.steps, _sidecar.signature(schema)

    def open(self, outputs: Outputs, tables: Sequence[str], schema: Schema, place: Place | None) -> PartWriter:
        return _BufferWriter(outputs, schema)

    def path(self, key: str, place: Place) -> str:
        if key == _sidecar.TABLE:
            return f"beam_envlog/{place.split}.parquet"
        return f"{group_of(place.split, place.only_split)}/{'.zgroup' if key == _ROOT else key}".lstrip("/")

    @staticmethod
    def claims(path: str) -> bool:
        return bool(re.fullmatch(r"([^/]+\.zarr/)?(data|meta)/[^/]+/(\.zarray|zarr\.json|[\d.]+)", path))
