"""The Parquet output format."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._output import Output, Outputs
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats._writer import DATA, Part, Place, WritesDirectly
from beam_envlog._formats.parquet import FORMAT, _tables
from beam_envlog._formats.parquet._reading import PartReader
from beam_envlog._formats.parquet._tables import EPISODES
from beam_envlog._model import _columns, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Tree

ROW_GROUP_BYTES = 32 << 20
# A reader decodes whole row groups, so they end with the first episode past this size. Wide tables need more.
_ENOUGH_BYTES, _ENOUGH_COLUMN_BYTES = 4 << 20, 64 << 10
_PAGE_BYTES = 1 << 20
_WIDE_BYTES = 4096
_FACT_BYTES = 32  # An id, a source or an ending takes about this much.
_TABLES = (DATA, EPISODES)


@dataclass(frozen=True)
class ParquetWriter(WritesDirectly):
    format = FORMAT

    def tables(self, schema: Schema) -> tuple[str, ...]:
        return _TABLES

    def signature(self, table: str, schema: Schema, place: Place | None) -> Hashable:
        forms = tuple(
            (column.path, column.leaf.kind, column.leaf.dtype) for column in _tables.columns_of(table, schema)
        )
        return forms, _tables.arrow_schema(table, schema).serialize().to_pybytes()

    def open(self, outputs: Outputs, tables: Sequence[str], schema: Schema, place: Place | None) -> "_PartWriter":
        return _PartWriter({table: _TableWriter(outputs.stream(table), table, schema) for table in tables})

    def read_part(self, part: Part, schema: Schema, with_steps: bool) -> Callable[[int, int], list[Block]]:
        reader = PartReader(part.files[DATA].location, part.files[EPISODES], schema, ReadOptions(), None, False)
        return lambda start, stop: [reader.block(start, stop, reader.facts(start, stop), with_steps)]

    def path(self, key: str, place: Place) -> str:
        return f"{key}/{place.split}/part-{place.number:05d}-of-{place.total:05d}.parquet"

    @staticmethod
    def claims(path: str) -> bool:
        return path in _TABLES or (path.split("/")[0] in _TABLES and path.endswith(".parquet"))

    def describe(
        self, folder: str, schema: Schema, parts: Sequence[Part], manifest: dict[str, Any]
    ) -> dict[str, bytes]:
        manifest["columns"] = {table: [c.field.name for c in _tables.columns_of(table, schema)] for table in _TABLES}
        return {}


class _PartWriter:
    def __init__(self, tables: dict[str, "_TableWriter"]) -> None:
        self._tables = tables

    def write(self, blocks: Sequence[Block], schema: Schema) -> None:
        for table in self._tables.values():
            table.follow(schema)
        for block in blocks:
            if DATA in self._tables:
                steps = block.positions + block.by_row(np.maximum(block.fact("first_step"), 0))
                self._tables[DATA].add([block.by_row(block.fact("index")), steps], block.columns, block.bounds[1:])
            if EPISODES in self._tables:
                metadata, ends = block.metadata_columns(schema.metadata), np.arange(len(block)) + 1
                self._tables[EPISODES].add(_tables.fact_columns(block), metadata, ends)

    def close(self) -> None:
        for table in self._tables.values():
            table.close()


class _TableWriter:
    def __init__(self, output: Output, table: str, schema: Schema) -> None:
        self._output, self._table = output, table
        self._writer: Any = None
        self._pending: list[Any] = []
        self._pending_bytes = 0
        self._followed: Schema | None = None
        self.follow(schema)

    def follow(self, schema: Schema) -> None:
        """The file's columns stay the same, but a field may have become nullable."""
        if schema is not self._followed:
            self._followed, self._columns = schema, _tables.columns_of(self._table, schema)
            self._schema = _tables.arrow_schema(self._table, schema)

    def add(self, fixed: list[Array], tree: Tree, ends: Array) -> None:
        """`ends` are the rows before which an episode ends."""
        values = [_tree.get(tree, column.path) for column in self._columns]
        own_sizes = [*map(_columns.row_sizes, values), *(_FACT_BYTES if c.dtype == object else 8 for c in fixed)]
        sizes = np.full(len(fixed[0]), sum(size for size in own_sizes if isinstance(size, int)), np.int64)
        for varying in (size for size in own_sizes if not isinstance(size, int)):
            sizes += varying
        sizes[0] += self._pending_bytes  # The first slice fills up the row group that is under way.
        enough = min(ROW_GROUP_BYTES, max(_ENOUGH_BYTES, _ENOUGH_COLUMN_BYTES * len(values)))
        for start, stop in _cuts(sizes, ends, enough):
            own = values if stop - start == len(sizes) else [column[start:stop] for column in values]
            arrays = itertools.chain(
                (_arrow.primitives(column[start:stop], field.type) for column, field in zip(fixed, self._schema)),
                map(_arrow.to_arrow, own, self._columns),
            )
            self._pending.append(pa.RecordBatch.from_arrays(list(arrays), schema=self._schema))
            self._pending_bytes = int(sizes[start:stop].sum())
            if stop < len(sizes) or self._pending_bytes >= enough:
                self._flush()

    def _flush(self) -> None:
        table = pa.Table.from_batches(self._pending, self._schema)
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


def _cuts(sizes: Array, ends: Array, enough: int) -> Iterator[tuple[int, int]]:
    totals, start = np.concatenate([[0], np.cumsum(sizes)]), 0
    at_ends = totals[ends]
    while start < len(sizes):
        stop = int(ends[min(at_ends.searchsorted(totals[start] + enough), len(ends) - 1)])
        stop = len(sizes) if totals[-1] - totals[stop] < enough // 2 else stop
        stop = max(start + 1, min(stop, int(totals.searchsorted(totals[start] + ROW_GROUP_BYTES, "right")) - 1))
        yield start, stop
        start = stop


def _encodings(table: Any) -> dict[str, Any]:
    dictionary, statistics, encodings, widest = [], [], {}, 1
    for field, column in zip(table.schema, table.columns):
        path, type_ = field.name, getattr(field.type, "storage_type", field.type)
        while pa.types.is_list(type_) or pa.types.is_fixed_size_list(type_):
            path, type_ = f"{path}.list.element", type_.value_type
        if pa.types.is_string(type_) and field not in _tables.DISTINCT_TEXTS:
            dictionary.append(path)
        elif type_ in (pa.float32(), pa.float64()):
            encodings[path] = "BYTE_STREAM_SPLIT"
        elif field in _tables.STEP_FIELDS:
            encodings[path] = "DELTA_BINARY_PACKED"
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
        # The second form of page spares Arrow a copy of the values, and makes narrow columns larger.
        "data_page_version": "2.0" if widest >= _WIDE_BYTES else "1.0",
        "write_batch_size": max(1, min(4096, _PAGE_BYTES // widest)),  # Pages are only cut between batches.
    }
