"""The Parquet output format."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._format import DATA, Output, StoredFile, Types
from beam_envlog._formats._segment import ReadOptions, group_by_size
from beam_envlog._formats.parquet import _arrow, _tables
from beam_envlog._formats.parquet._arrow import Column
from beam_envlog._formats.parquet._reading import PartReader
from beam_envlog._formats.parquet._tables import EPISODE_FIELDS, EPISODES, STEP_FIELDS
from beam_envlog._model import _batch, _columns, _tree
from beam_envlog._model._batch import Batch
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Tree

ROW_GROUP_BYTES = 32 << 20
_PAGE_BYTES = 1 << 20


class ParquetFormat:
    name = "parquet"
    tables = (DATA, EPISODES)

    def signature(self, table: str, types: Types) -> Hashable:
        return tuple(
            (column.path, column.leaf.kind, column.leaf.dtype, column.field) for column in _columns_of(table, types)
        )

    def writer(self, outputs: Mapping[str, Output], types: Types) -> "_Writer":
        return _Writer(outputs, types)

    def part_reader(
        self, files: Mapping[str, StoredFile], types: Types, count: int, with_steps: bool
    ) -> Callable[[int, int], list[Batch]]:
        reader = PartReader(files[DATA].location, files[EPISODES], types, ReadOptions(), None)
        return lambda start, stop: [reader.batch(start, stop, with_steps)]

    def file_name(self, table: str, split: str, number: int, count: int) -> str:
        return f"{table}/{split}/part-{number:05d}-of-{count:05d}.parquet"

    def claims(self, path: str) -> bool:
        return path in self.tables or (path.split("/")[0] in self.tables and path.endswith(".parquet"))

    def describe(self, types: Types, manifest: dict[str, Any]) -> dict[str, bytes]:
        manifest["columns"] = {
            table: [column.field.name for column in _columns_of(table, types)] for table in self.tables
        }
        return {}


def _columns_of(table: str, types: Types) -> list[Column]:
    return _tables.step_columns(types) if table == DATA else _tables.metadata_columns(types)


class _Writer:
    def __init__(self, outputs: Mapping[str, Output], types: Types) -> None:
        self._tables = {table: _TableWriter(output, table) for table, output in outputs.items()}
        self._plan(types)

    def _plan(self, types: Types) -> None:
        for name, table in self._tables.items():
            table.columns = _columns_of(name, types)

    def write(self, batches: Sequence[Batch], types: Types) -> None:
        self._plan(types)
        for batch in batches:
            if table := self._tables.get(DATA):
                starts = np.repeat(batch.bounds[:-1] - batch.first_steps, batch.lengths)
                fixed = [np.repeat(batch.about["index"], batch.lengths), np.arange(len(starts)) - starts]
                table.add(fixed, batch.columns)
            if table := self._tables.get(EPISODES):
                facts = batch.about | {"num_steps": batch.lengths}
                table.add([facts[name] for name in EPISODE_FIELDS], _batch.metadata_columns(batch, types.metadata))

    def close(self) -> None:
        for table in self._tables.values():
            table.close()


class _TableWriter:
    """Writes row groups of about equal bytes."""

    def __init__(self, output: Output, table: str) -> None:
        self._output = output
        self._fixed = STEP_FIELDS if table == DATA else list(EPISODE_FIELDS.values())
        self.columns: list[Column] = []
        self._writer: Any = None
        self._pending: list[Any] = []
        self._pending_bytes = 0

    def add(self, fixed: list[Array], tree: Tree) -> None:
        values = [_tree.get(tree, column.path) for column in self.columns]
        sizes = np.zeros(len(fixed[0]), np.int64)
        for column in [*fixed, *values]:
            sizes += _columns.row_sizes(column)
        # The first slice fills up the row group that is under way.
        sizes[0] += self._pending_bytes
        schema = _arrow.make_schema(self._fixed, self.columns)
        for start, stop in group_by_size(sizes, ROW_GROUP_BYTES):
            arrays = itertools.chain(
                (_arrow.primitives(column[start:stop], field.type) for column, field in zip(fixed, self._fixed)),
                (_arrow.to_arrow(column[start:stop], planned) for column, planned in zip(values, self.columns)),
            )
            self._pending.append(pa.RecordBatch.from_arrays(list(arrays), schema=schema))
            self._pending_bytes = int(sizes[start:stop].sum())
            if stop < len(sizes) or self._pending_bytes >= ROW_GROUP_BYTES:
                self._flush()

    def _flush(self) -> None:
        table = pa.Table.from_batches(self._pending, _arrow.make_schema(self._fixed, self.columns))
        if self._writer is None:
            self._sink = pa.BufferedOutputStream(pa.PythonFile(self._output, "w"), _PAGE_BYTES)
            self._writer = pq.ParquetWriter(self._sink, table.schema, **_encodings(table))
        if table.num_rows:
            self._writer.write_table(table, row_group_size=table.num_rows)
        self._pending, self._pending_bytes = [], 0

    def close(self) -> None:
        self._flush()
        self._writer.close()
        self._sink.detach()


def _encodings(table: Any) -> dict[str, Any]:
    dictionary, statistics, encodings, widest = [], [], {}, 1
    for field, column in zip(table.schema, table.columns):
        path, type_ = field.name, getattr(field.type, "storage_type", field.type)
        while pa.types.is_list(type_) or pa.types.is_fixed_size_list(type_):
            path, type_ = f"{path}.list.element", type_.value_type
        if pa.types.is_string(type_):
            dictionary.append(path)
        elif type_ in (pa.float32(), pa.float64()):
            encodings[path] = "BYTE_STREAM_SPLIT"
        if pa.types.is_primitive(field.type) or pa.types.is_string(field.type):
            statistics.append(path)
        elif not pa.types.is_primitive(type_):
            widest = max(widest, column.nbytes // max(table.num_rows, 1))
    # Options go by dotted path, so a name such as "a.list.element" could hand one column another's encoding.
    clash = any(".list.element" in name for name in table.schema.names)
    return {
        "compression": "zstd",
        "use_dictionary": not clash and dictionary,
        "column_encoding": None if clash else encodings,
        "write_statistics": statistics,
        "write_page_checksum": True,
        "data_page_size": _PAGE_BYTES,
        "write_batch_size": max(1, min(4096, _PAGE_BYTES // widest)),  # pages are only cut between batches
    }
