"""Reads rows of a LeRobot data file as columns. Their types are those in the file, whatever info.json says."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._manifest import is_inside
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats.lerobot._meta import about
from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import _MalformedError


def read(stamp: Stamp, keys: Sequence[str], start: int, stop: int) -> Any:
    """As an Arrow table. Row groups are kept for a while, as one often holds a whole file."""
    with contextlib.ExitStack() as stack:
        files: list[Any] = []

        def file() -> Any:
            files[:] = files or [
                pq.ParquetFile(
                    stack.enter_context(_files.open_for_reading(stamp.location)), page_checksum_verification=True
                )
            ]
            return files[0]

        if (ends := _cache.chunks.get((stamp, "ends"))) is None:
            ends = np.cumsum([0, *(file().metadata.row_group(n).num_rows for n in range(file().num_row_groups))])
            _cache.chunks.put((stamp, "ends"), ends, ends.nbytes)
        if stop > ends[-1]:
            raise _MalformedError(f"it has {ends[-1]:,} rows, and its episodes need {stop:,}")
        tables = []
        for number in range(int(ends.searchsorted(start, "right")) - 1, int(ends.searchsorted(stop))):
            if (table := _cache.chunks.get((stamp, number, *keys))) is None:
                table = file().reader.read_row_group(
                    number, column_indices=list(_places(file(), keys)), use_threads=False
                )
                _cache.chunks.put((stamp, number, *keys), table, table.nbytes)
            first = max(start - ends[number], 0)
            tables.append(table.slice(first, stop - ends[number] - first))
        return pa.concat_tables(tables)


def _places(file: Any, keys: Sequence[str]) -> Iterator[int]:
    """By position, as pyarrow takes a dot in a name for a path into a struct."""
    if missing := set(keys) - set(file.schema_arrow.names):
        raise _MalformedError(f"it lacks the column {min(missing)}")
    return (place for place, path in enumerate(file.reader.column_paths) if path[0] in keys)


def values(chunks: Any) -> Tree:
    array = chunks.combine_chunks()
    array, shape = array.storage if isinstance(array, pa.ExtensionArray) else array, [len(array)]
    while hasattr(array, "value_lengths") and not array.null_count and len(array):
        sizes = _arrow.to_numpy(array.value_lengths())
        if (sizes != sizes[0]).any():
            break
        array, shape = array.flatten(), [*shape, int(sizes[0])]
    if array.null_count or not (
        pa.types.is_floating(array.type) or pa.types.is_integer(array.type) or array.type == pa.bool_()
    ):
        return _columns.from_values(chunks.to_pylist())
    return _arrow.to_numpy(array).reshape(shape)


def pictures(chunks: Any, folder: str, shape: tuple[int | None, ...] | None) -> Array:
    def picture(stored: Mapping[str, Any]) -> _images.EncodedImage:
        if (content := stored["bytes"]) is None:
            if not is_inside(stored["path"]):
                raise _MalformedError(f"the image {stored['path']!r} lies outside the dataset")
            with about(location := _files.join(folder, stored["path"]), ""):
                content = _files.read(location)
        is_deep = content.startswith(b"\x89PNG") and content[24:26] == b"\x10\x00"  # 16 bits, grey
        return _images.wrap(content, shape or (None, None, None), "uint16" if is_deep else "uint8")

    return _columns.object_array([stored and picture(stored) for stored in chunks.to_pylist()])
