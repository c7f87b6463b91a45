"""Reads rows of one of our Parquet files, from just the row groups that hold them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._shared import _arrow
from beam_envlog._formats._shared._arrow import Column
from beam_envlog._model import _columns, _tree, _types
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files
from beam_envlog._system._cache import fetched_property
from beam_envlog._system.stores._store import is_access_error
from beam_envlog.errors import DamageError


class RowsError(DamageError):
    """Rows `start` to `stop` cannot be read."""

    start = stop = 0


def shared(cache: Any, opening: Hashable, name: Hashable, load: Callable[[], tuple[Any, int]]) -> Any:
    """What `load` gives, with its size, is kept for other readers of the same opening, unless that is None."""
    if opening is None or (value := cache.get((opening, name))) is None:
        value, size = load()
        if opening is not None:
            cache.put((opening, name), value, size)
    return value


@contextlib.contextmanager
def opened(location: str, content: bytes = b"", footer: Any = None) -> Iterator[Any]:
    try:
        with pa.BufferReader(content) if content else _files.open_for_reading(location) as source:
            joins_reads = _files.store_of(location).requests_are_slow and not content
            yield pq.ParquetFile(source, metadata=footer, page_checksum_verification=True, pre_buffer=joins_reads)
    except (OSError, pa.ArrowException, KeyError, ValueError) as error:
        if is_access_error(error):  # Skipping damage must not pass over a file that cannot be reached.
            raise
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise DamageError(f"{_files.shown(location)}: the file is damaged: {cause}") from None


def places_of(file: Any, names: set[str]) -> list[int]:
    """Columns are asked for by position, as pyarrow takes a dot in a name for a path into a struct."""
    counts = (
        (field.name, field.type.num_fields if pa.types.is_struct(field.type) else 1) for field in file.schema_arrow
    )
    return [place for place, name in enumerate(name for name, count in counts for _ in range(count)) if name in names]


class RowGroups:
    """Some columns of a file of `count` rows. It shares its footer with the opening, and if `cached` its rows too."""

    def __init__(
        self,
        location: str,
        count: int,
        columns: list[Column],
        type_: _types.Type,
        opening: Hashable,
        cached: bool,
        content: bytes = b"",
    ) -> None:
        self._location, self._count, self._columns, self._type = location, count, columns, type_
        self._opening, self._cached, self._content = opening, cached, content
        self._last: tuple[int, Tree] = (-1, None)

    @fetched_property
    def _footer(self) -> tuple[Any, Array]:
        def load() -> tuple[Any, int]:
            with opened(self._location, self._content) as file:
                footer = file.metadata
                ends = np.cumsum([0, *(footer.row_group(number).num_rows for number in range(footer.num_row_groups))])
                if ends[-1] != self._count:
                    raise ValueError(f"it has {ends[-1]} rows, and its episodes have {self._count}")
            return (footer, ends), 4 * footer.serialized_size

        found: tuple[Any, Array] = shared(_cache.indexes, self._opening, (self._location, "footer"), load)
        return found

    def rows(self, start: int, stop: int) -> Tree:
        ends, parts = self._footer[1], []
        for number in range(int(ends.searchsorted(start, "right")) - 1, int(ends.searchsorted(stop))):
            if self._last[0] != number:
                name, opening = (self._location, number, self._type), self._opening if self._cached else None
                self._last = number, shared(_cache.chunks, opening, name, functools.partial(self._load, number))
            parts.append(_tree.sliced(self._last[1], slice(max(start - ends[number], 0), stop - ends[number])))
        return parts[0] if len(parts) == 1 else _columns.concatenate(parts)

    def _load(self, number: int) -> tuple[Tree, int]:
        footer, ends = self._footer
        try:
            with opened(self._location, self._content, footer) as file:
                places = places_of(file, {column.field.name for column in self._columns})
                table = file.reader.read_row_group(number, column_indices=places, use_threads=False)
                arrays = {c.path: _arrow.from_arrow(table[c.field.name], c.leaf) for c in self._columns}
        except DamageError as error:
            failure = RowsError(f"{error}, in row group {number}")
            failure.start, failure.stop = ends[number : number + 2]
            raise failure from None
        return _types.build_tree(self._type, lambda path, _: arrays[path]), table.nbytes
