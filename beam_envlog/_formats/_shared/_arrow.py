"""Columns to Arrow and back. docs/formats/parquet.md describes the types."""

import functools
import itertools
import json
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_envlog._model import _columns, _images, _ragged, _tree, _types
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import JsonText
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Leaf, Type

_BINARY_ELEMENTS = 1024
_MANY_ROWS = 256
_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")
IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


class Column(NamedTuple):
    path: Path
    leaf: Leaf
    field: Any


@functools.lru_cache(maxsize=64)
def plan_columns(type_: Type, prefix: Path, taken: tuple[str, ...], as_tensors: bool = False) -> list[Column]:
    leaves = list(_types.leaf_types(type_))
    names = _tree.unique_names([_tree.name_of((*prefix, *path)) for path, _ in leaves], taken)
    return [Column(path, leaf, _field(name, leaf, as_tensors)) for name, (path, leaf) in zip(names, leaves)]


def _field(name: str, leaf: Leaf, as_tensors: bool) -> Any:
    if leaf.kind == "image":
        return pa.field(name, IMAGE)
    if leaf.kind == "json":
        return pa.field(name, pa.string(), metadata={"encoding": "json"})
    item = pa.from_numpy_dtype(leaf.dtype) if leaf.kind == "number" else pa.string()
    item = pa.binary() if leaf.kind == "bytes" else item
    sizes = [size for size in leaf.shape if size is not None]
    if leaf.kind == "number" and len(sizes) == len(leaf.shape) > 1:
        if as_tensors and leaf.dense:
            return pa.field(name, pa.fixed_shape_tensor(item, sizes))
        if math.prod(sizes) >= _BINARY_ELEMENTS:
            described = {"dtype": leaf.dtype.name, "shape": json.dumps(sizes)}
            return pa.field(name, pa.binary(math.prod(sizes) * leaf.dtype.itemsize), metadata=described)
    return pa.field(name, nested_lists(item, leaf))


def nested_lists(item: Any, leaf: Leaf) -> Any:
    for size in reversed(leaf.shape):
        # pyarrow cannot read back a null in a fixed-size list, or such a list of no elements.
        item = pa.list_(item, size) if leaf.dense and all(leaf.shape) else pa.list_(item)
    return item


def primitives(values: Array, type_: Any) -> Any:
    """`pa.array` would import pandas, if it is installed, which takes longer than many a conversion."""
    if values.dtype == object and len(values) > _MANY_ROWS:
        # The bytes of such an array are the addresses of its items, so a text that repeats is encoded only once.
        addresses = np.frombuffer(values.tobytes(), np.uintp)
        if len(starts := np.flatnonzero(np.diff(addresses, prepend=0))) < len(values) // 8:
            runs = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(values)))
            return primitives(values[starts], type_).take(primitives(runs, pa.int64()))
    if values.dtype == object:
        items = values.tolist()
        if type_ != pa.binary() and (text := "".join(items)).isascii():
            joined = text.encode()
        else:
            items = items if type_ == pa.binary() else list(map(_utf8, items))
            joined = b"".join(items)
        offsets = _offsets(np.fromiter(map(len, items), np.int64, len(items)))
        return pa.Array.from_buffers(type_, len(items), [None, offsets, pa.py_buffer(joined)])
    content = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(type_, len(values), [None, pa.py_buffer(content)])


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # A path may have bytes that are not UTF-8.


def _offsets(lengths: Array) -> Any:
    if lengths.sum() >= 2**31:
        raise OverflowError("A single row is too large for Parquet.")
    return pa.py_buffer(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32))


def to_arrow(values: Array, column: Column) -> Any:
    leaf, type_ = column.leaf, column.field.type
    if not leaf.nullable:
        return _complete(values, leaf, type_)
    present = _columns.is_present(values)
    compact = _complete(values[present], leaf, type_)
    validity = pa.py_buffer(np.packbits(present, bitorder="little"))
    places = pa.py_buffer(np.maximum(np.cumsum(present) - 1, 0))
    return compact.take(pa.Array.from_buffers(pa.int64(), len(values), [validity, places]))


def _complete(values: Array, leaf: Leaf, type_: Any) -> Any:
    """Converts a column without nulls."""
    if leaf.kind == "image":
        content = primitives(_columns.object_array([image.data for image in values]), pa.binary())
        return pa.StructArray.from_arrays([content, pa.nulls(len(values), pa.string())], fields=list(IMAGE))
    if isinstance(type_, pa.FixedShapeTensorType):
        return pa.ExtensionArray.from_storage(type_, _nested(values.reshape(len(values), -1), leaf, type_.storage_type))
    if pa.types.is_fixed_size_binary(type_):
        block = values if leaf.dense else np.array(values.tolist(), leaf.dtype)
        return pa.Array.from_buffers(type_, len(values), [None, pa.py_buffer(np.ascontiguousarray(block))])
    return _nested(values, leaf, type_)


def _nested(values: Array, leaf: Leaf, type_: Any) -> Any:
    if not pa.types.is_nested(type_):
        return primitives(values.astype(leaf.dtype, copy=False), type_)
    if values.ndim > 1:
        lengths = np.full(len(values), values.shape[1])
        inner = values.reshape(len(values) * values.shape[1], *values.shape[2:])
    elif packed := _ragged.packed(values):
        inner, lengths = packed
    else:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if len({(dtype, shape[1:]) for dtype, shape in set(map(_DTYPE_AND_SHAPE, values))}) == 1:
            inner = np.concatenate(list(values))
        else:
            inner = _columns.object_array([item for value in values for item in value])
    buffers = [None] if pa.types.is_fixed_size_list(type_) else [None, _offsets(lengths)]
    return pa.Array.from_buffers(type_, len(values), buffers, children=[_nested(inner, leaf, type_.value_type)])


def from_arrow(chunks: Any, leaf: Leaf) -> Array:
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    values = _values(array.drop_null() if array.null_count else array, leaf)
    if leaf.dense:
        return values
    column = np.full(len(array), None, object)
    column[to_numpy(array.is_valid())] = _columns.object_array(values)
    return column


def to_numpy(array: Any) -> Array:
    """Converts primitives without nulls, and without importing pandas."""
    if pa.types.is_string(array.type) or pa.types.is_binary(array.type):
        return _columns.object_array(array.to_pylist())
    content, rows = array.buffers()[1] or b"", slice(array.offset, array.offset + len(array))
    if array.type == pa.bool_():
        return np.unpackbits(np.frombuffer(content, np.uint8), bitorder="little")[rows].view(bool)
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    return np.frombuffer(content, f"{kind}{array.type.byte_width}", rows.stop)[rows]


def _values(array: Any, leaf: Leaf) -> Array:
    if leaf.kind == "image":
        files = array.field("bytes").to_pylist()
        return _columns.object_array([_images.wrap(data, leaf.shape, leaf.dtype.name) for data in files])
    if leaf.kind == "json":
        return _columns.object_array([JsonText(text) for text in array.to_pylist()])
    shape: Any = (len(array), *leaf.shape)
    if pa.types.is_fixed_size_binary(array.type):
        start = array.offset * array.type.byte_width
        return np.frombuffer(array.buffers()[1] or b"", leaf.dtype, math.prod(shape), start).reshape(shape)
    if None in shape:
        return _varying(array, leaf.shape, leaf.dtype)
    while pa.types.is_nested(array.type):
        array = array.flatten()
    return to_numpy(array).reshape(shape)


def _varying(array: Any, shape: tuple[int | None, ...], dtype: np.dtype[Any]) -> Array:
    if not shape:
        return to_numpy(array)
    inner, offsets = _varying(array.flatten(), shape[1:], dtype), to_numpy(array.offsets)
    rows = [inner[start:stop] for start, stop in itertools.pairwise((offsets - offsets[0]).tolist())]
    if len(shape) > 1:
        empty = np.zeros((0, *(size or 0 for size in shape[1:])), dtype)
        rows = [_columns.stack_if_regular(row) if len(row) else empty for row in rows]
    return _columns.object_array(rows)
