"""Reads rows of a LeRobot data file as columns. Their types are those in the file, whatever info.json says."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._manifest import is_inside
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats.lerobot import _depth
from beam_envlog._formats.lerobot.reading._meta import about
from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import to_json_text
from beam_envlog._model._tree import Tree
from beam_envlog._system import _cache, _files
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import _MalformedError

_FOOTER_GROWTH = 16  # A parsed footer takes about this many times its stored size.
_BATCH_ROWS = 16_384  # To decode a large row group in one piece, Arrow takes several times its size.
_UNQUESTIONED_BYTES, _MOST_GROWTH = 256 << 20, 1000


class Contents(NamedTuple):
    footer: Any
    ends: Array  # It has the first row of each row group, and then the number of rows.
    keys: list[str]


def contents_of(stamp: Stamp) -> Contents:
    contents: Contents | None = _cache.chunks.get((stamp, "contents"))
    if contents is None:
        with _files.open_for_reading(stamp.location) as source:
            return _kept_contents(stamp, pq.ParquetFile(source))
    return contents


def _kept_contents(stamp: Stamp, file: Any) -> Contents:
    footer = file.metadata
    ends = np.cumsum([0, *(footer.row_group(number).num_rows for number in range(footer.num_row_groups))])
    contents = Contents(footer, ends, file.schema_arrow.names)
    _cache.chunks.put((stamp, "contents"), contents, _FOOTER_GROWTH * footer.serialized_size)
    return contents


def read(stamp: Stamp, keys: Sequence[str], start: int, stop: int, may_return: bool) -> tuple[Any, Contents]:
    """As an Arrow table. One row group often holds a whole file, so it is kept until its last row has been read.

    It stays after that if the caller `may_return` for other rows of it.
    """
    with contextlib.ExitStack() as stack:
        contents = _cache.chunks.get((stamp, "contents"))

        @functools.cache
        def file() -> Any:
            source = stack.enter_context(_files.open_for_reading(stamp.location))
            return pq.ParquetFile(source, metadata=contents and contents.footer, page_checksum_verification=True)

        contents = contents or _kept_contents(stamp, file())
        ends = contents.ends
        if stop > ends[-1]:
            raise _MalformedError(f"it has {ends[-1]:,} rows, and its episodes need {stop:,}")
        places, tables = functools.cache(lambda: list(_places(file(), keys))), []
        for number in range(int(ends.searchsorted(start, "right")) - 1, int(ends.searchsorted(stop))):
            if ends[number] == ends[number + 1]:
                continue
            if (table := _cache.chunks.get(name := (stamp, number, *keys))) is None:
                _check_growth(contents.footer, [number], places())
                table = pa.Table.from_batches(file().reader.iter_batches(_BATCH_ROWS, [number], places(), False))
            if may_return or stop < ends[number + 1]:
                _cache.chunks.put(name, table, table.nbytes)
            else:
                _cache.chunks.discard(name)
            first = max(start - ends[number], 0)
            tables.append(table.slice(first, stop - ends[number] - first))
        return pa.concat_tables(tables), contents


def whole_columns(location: str, keys: Sequence[str]) -> dict[str, Array]:
    """Those of them that the file has."""
    with _files.open_for_reading(location) as source:
        file = pq.ParquetFile(source, page_checksum_verification=True)
        present = [key for key in keys if key in file.schema_arrow.names]
        _check_growth(file.metadata, range(file.num_row_groups), places := list(_places(file, present)))
        table = file.reader.read_all(column_indices=places, use_threads=False)
    return {key: values(table[key]) if table.num_rows else np.zeros(0) for key in present}


def first_rows(location: str, first_row: int, count: int) -> tuple[Any, Any]:
    """The file's schema, and some of its first rows without their pictures."""
    with _files.open_for_reading(location) as source:
        file = pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False)
        keys = [field.name for field in file.schema_arrow if not is_picture(field.type)]
        _check_growth(file.metadata, range(file.num_row_groups)[:1], list(_places(file, keys)))
        batches = file.reader.iter_batches(
            first_row + count, range(file.num_row_groups), list(_places(file, keys)), False
        )
        return file.schema_arrow, pa.Table.from_batches([next(batches)]).slice(first_row)


def _check_growth(footer: Any, groups: Iterable[int], places: Sequence[int]) -> None:
    """Runs of one value take almost no room in a file. Real rows differ, if only in their numbers and times."""
    stored = decoded = 0
    for group in map(footer.row_group, groups):
        stored += sum(group.column(place).total_compressed_size for place in range(group.num_columns))
        decoded += sum(max(8 * own.num_values, own.total_uncompressed_size) for own in map(group.column, places))
    if decoded > max(_UNQUESTIONED_BYTES, _MOST_GROWTH * stored):
        raise _MalformedError(f"its {stored:,} bytes claim to hold {decoded:,}, over {_MOST_GROWTH:,} times as many")


def is_picture(type_: Any) -> bool:
    return bool(pa.types.is_struct(type_) and {"bytes", "path"} == {field.name for field in type_})


def messages(chunks: Any) -> Array:
    """An empty list stays one."""
    return _columns.object_array(list(map(to_json_text, chunks.to_pylist())))


def _places(file: Any, keys: Sequence[str]) -> Iterator[int]:
    """By position, as pyarrow takes a dot in a name for a path into a struct."""
    if missing := set(keys) - set(file.schema_arrow.names):
        raise _MalformedError(f"it lacks the column {min(missing)}")
    return (place for place, path in enumerate(file.reader.column_paths) if path[0] in keys)


def values(chunks: Any) -> Tree:
    array = chunks.combine_chunks()
    array, shape = array.storage if isinstance(array, pa.ExtensionArray) else array, [len(array)]
    while hasattr(array, "value_lengths") and not array.null_count and len(array):
        sizes, items = _sizes_and_items(array)
        if (sizes != sizes[0]).any():
            break
        array, shape = items, [*shape, int(sizes[0])]
    if array.null_count or not (
        pa.types.is_floating(array.type) or pa.types.is_integer(array.type) or array.type == pa.bool_()
    ):
        return _columns.from_values(chunks.to_pylist())
    return _arrow.to_numpy(array).reshape(shape)


def _sizes_and_items(lists: Any) -> tuple[Array, Any]:
    """Arrow's own methods import all its compute functions, which takes longer than to read most tables."""
    if pa.types.is_fixed_size_list(lists.type):
        offsets = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    elif pa.types.is_list(lists.type):
        offsets = _arrow.to_numpy(lists.offsets)
    else:
        return _arrow.to_numpy(lists.value_lengths()), lists.flatten()
    return np.diff(offsets), lists.values[int(offsets[0]) : int(offsets[-1])]


def pictures(chunks: Any, folder: str, shape: tuple[int | None, ...] | None) -> Array:
    def picture(stored: Mapping[str, Any]) -> _images.EncodedImage:
        if (content := stored["bytes"]) is None:
            if not is_inside(stored["path"]):
                raise _MalformedError(f"the image {stored['path']!r} lies outside the dataset")
            with about(location := _files.join(folder, stored["path"]), ""):
                content = _files.read(location)
        if content.startswith(_depth.TIFF_STARTS):
            return _depth.Tiff.of(content)
        is_deep = content.startswith(b"\x89PNG") and content[24:26] == b"\x10\x00"  # 16 bits, grey
        return _images.wrap(content, shape or (None, None, None), "uint16" if is_deep else "uint8")

    return _columns.object_array([stored and picture(stored) for stored in chunks.to_pylist()])
