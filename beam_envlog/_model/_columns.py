"""Columns: built from loose values, typed, and brought to a wider type. docs/data-model.md has the rules.

A column is one array `[rows, ...]`. Where values are missing or differ in shape, it is a flat object array of them.
"""

import contextlib
import functools
import json
import math
import operator
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from beam_envlog._model import _ragged, _tree, _types
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._json_text import JsonText, to_json_text
from beam_envlog._model._tree import Tree
from beam_envlog._model._types import NONE, Leaf, Struct, Type
from beam_envlog._system import _machine
from beam_envlog._system._limits import COPIES_IN_FLIGHT
from beam_envlog.errors import UsageError

Array = npt.NDArray[Any]
_SMALL_BYTES = 64 << 20  # Less than this is not worth asking the machine about.
_TEXT_KINDS: dict[frozenset[type], str] = {frozenset([str]): "text", frozenset([bytes]): "bytes", frozenset(): "text"}
_PLAIN_NUMBERS: dict[type, Any] = {float: np.float64, int: np.int64, bool: np.bool_}
_PLAIN_NUMBERS |= {np.dtype(code).type: np.dtype(code).type for code in "?bBhHiIlLqQefd"}
_FLOATS = {float, np.float64}
_SMALLEST_FLOAT32 = np.finfo(np.float32).tiny
_DTYPE_AND_SHAPE, _NBYTES = operator.attrgetter("dtype", "shape"), operator.attrgetter("nbytes")


class _NoArrayFormError(Exception):
    """The value can only be kept as JSON."""


def object_array(items: Sequence[Any] | Array) -> Array:
    return np.fromiter(items, object, len(items))


def is_present(column: Array) -> Array:
    """Which rows are not None. The bytes of an object array are its items' addresses, so none is looked at."""
    if column.dtype != object or column.ndim > 1:
        return np.ones(len(column), bool)
    return np.asarray(np.frombuffer(column.tobytes(), np.uintp) != id(None))


def from_values(values: Sequence[Any]) -> Tree:
    """The columns that hold one value a row."""
    kinds = set(map(type, values))
    if len(kinds) == 1 and (dtype := _PLAIN_NUMBERS.get(next(iter(kinds)))):
        with contextlib.suppress(OverflowError):
            return np.fromiter(values, dtype, len(values))
    if kinds in ({str}, {bytes}):
        return object_array(values)
    if kinds == {dict} and len(values[0]) > 1 and len(set(map(len, values))) == 1:
        with contextlib.suppress(KeyError):  # This works only if all have the same keys.
            return dict(zip(values[0], _columns_of_dicts(values)))
    present = [value for value in values if value is not None]
    if not present:
        return None
    if all(isinstance(value, dict) for value in present):
        every = dict.fromkeys(key for value in present for key in value)
        return {key: from_values([value.get(key) if value else None for value in values]) for key in every}
    if all(isinstance(value, tuple) for value in present):
        positions = range(max(map(len, present)))
        return tuple(from_values([row[i] if row and i < len(row) else None for row in values]) for i in positions)
    try:
        items = [_as_item(value) for value in values]
        leaf = _type_of_items(items, measure=len({getattr(item, "dtype", "") for item in items} - {""}) > 1)
    except _NoArrayFormError:
        return _as_json(values)
    return _as_json(values) if leaf.kind == "json" else _pack(items, leaf)


def _columns_of_dicts(values: Sequence[dict[Any, Any]]) -> Iterable[Tree]:
    """Wide metadata is mostly floats. Each row of them is converted at once, while it is in the processor's cache."""
    row_of, pack, packed = operator.itemgetter(*values[0]), struct.Struct(f"{len(values[0])}d").pack, []
    for row in map(row_of, values):
        if not _FLOATS.issuperset(map(type, row)):
            return map(from_values, zip(*map(row_of, values)))
        packed.append(pack(*row))
    return list(np.frombuffer(b"".join(packed)).reshape(len(values), -1).T.copy())


def to_values(tree: Tree, rows: int) -> list[Any]:
    """The reverse of `from_values`. Keys without a value are left out of their row."""
    if not isinstance(tree, dict | tuple):
        return [None] * rows if tree is None else list(tree)
    parts = [to_values(child, rows) for _, child in _tree.children(tree)]
    shaped = (dict(zip(tree, row)) if isinstance(tree, dict) else row for row in zip(*parts))
    return [_tree.pruned(row) for row in shaped] if parts else [None] * rows


def as_columns(tree: Any) -> Tree:
    """Checks and normalises columns that come from outside. The arrays returned are read-only."""
    if isinstance(tree, np.ndarray) and tree.ndim and tree.dtype.kind in "biuf" and tree.itemsize <= 8:
        return frozen(tree if tree.dtype.isnative else tree.astype(tree.dtype.newbyteorder("=")))
    if isinstance(tree, Mapping):
        return {key: as_columns(child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map(as_columns, tree))
    if tree is None:
        return None
    if not isinstance(tree, list):
        array = np.asarray(tree)
        if not array.ndim:
            raise UsageError(f"A field needs one value for each step, not the single value {tree!r}.")
        if array.dtype.kind in "biuf" and array.itemsize <= 8:
            return as_columns(array)
        if array.dtype.kind not in "OUS":
            raise UsageError(f"Arrays of dtype {array.dtype} cannot be stored. Cast them to numbers or text.")
        tree = array.astype(object, copy=False)
        if text_kind(tree) or _are_images(tree):
            return frozen(tree)
    return _tree.map_leaves(frozen, from_values(list(tree)))


def _are_images(values: Array) -> bool:
    starts_so = not len(values) or isinstance(values[0], EncodedImage)
    return starts_so and all(issubclass(kind, EncodedImage) for kind in set(map(type, values.tolist())))


def frozen(array: Array) -> Array:
    if array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array


def private_copy(column: Array) -> Array:
    """A read-only copy, also of the arrays inside."""
    if column.dtype != object:
        return frozen(column.copy())
    items = [private_copy(item) if isinstance(item, np.ndarray) else item for item in column.flat]
    return frozen(object_array(items).reshape(column.shape))


def is_regular(column: Array) -> bool:
    """Whether any run of its rows has the type that the whole has."""
    if column.dtype != object or text_kind(column):
        return True
    if not isinstance(first := column.flat[0], EncodedImage):
        return False
    values = column.ravel().tolist()
    return first.is_plainly_like(values) or len(set(map(_type_key, values))) == 1


def text_kind(array: Array) -> str | None:
    if array.size and type(array.flat[0]) not in (str, bytes):
        return None
    return _TEXT_KINDS.get(frozenset(map(type, array.flat)))


def _as_item(value: Any) -> Any:
    """One row's value as a NumPy scalar or array, text, bytes, an image or None."""
    if value is None or type(value) in (str, bytes, JsonText) or isinstance(value, EncodedImage):
        return value
    if isinstance(value, str | bytes):
        return str(value) if isinstance(value, str) else bytes(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return value if value.ndim else np.asarray(value)[()]
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return np.bool_(value) if isinstance(value, bool) else np.int64(value)
    if isinstance(value, float):
        return np.float64(value)
    # PyTorch's tensors are of this kind.
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        return _as_item(np.asarray(value))
    if isinstance(value, np.ndarray):
        value = value.astype(object, copy=False)
        if not value.ndim or text_kind(value):
            return value if value.ndim else _as_item(value[()])
    elif not isinstance(value, list):
        raise _NoArrayFormError
    if not len(value):
        return None
    items = [_as_item(item) for item in value]
    leaf = _type_of_items(items, measure=True)
    if leaf.kind == "image" and not leaf.nullable:
        return _as_item([image.pixels() for image in items])
    if leaf.nullable or leaf.kind in ("json", "image"):
        raise _NoArrayFormError
    return _pack(items, leaf)


def stack_if_regular(parts: Array) -> Array:
    """One array with one more dimension if the parts agree in shape, else the object array of them."""
    jagged = any(part.dtype == object and not text_kind(part) for part in parts)
    return np.stack(list(parts)) if len({part.shape for part in parts}) == 1 and not jagged else parts


def _as_json(values: Iterable[Any]) -> Array:
    return object_array([None if value is None else to_json_text(value) for value in values])


def _pack(items: Sequence[Any], leaf: Leaf) -> Array:
    if leaf.kind == "number":
        dtype = leaf.dtype
        items = [_cast_item(item, dtype) for item in items]
    if leaf.dense and leaf.shape:
        return np.stack(items)
    return np.array(items, leaf.dtype) if leaf.dense and leaf.kind == "number" else object_array(items)


def _cast_item(item: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(item, EncodedImage):
        item = item.pixels()
    if item is None or item.dtype == dtype:
        return item
    return object_array([_cast_item(part, dtype) for part in item]) if item.dtype == object else item.astype(dtype)


def float_bits(values: Array) -> int:
    """The width of the smallest float that holds every value exactly, as `Leaf.bits`."""
    if not values.size or values.itemsize < 4 or values.dtype == np.float32:
        return 32
    if values.dtype.kind == "f":
        if math.isfinite(first := values.item(0)) and math.frexp(first)[0] * 2**24 % 1:
            return 64
        flat = values.reshape(-1)
        with np.errstate(over="ignore", invalid="ignore"):
            # The first few values nearly always decide.
            for part in (flat[:64], flat[64:]) if len(flat) > 4096 else (flat,):
                narrow = part.astype(np.float32)
                narrow[np.abs(narrow) < _SMALLEST_FLOAT32] *= 0  # TensorFlow flushes these to zero.
                if narrow.astype(np.float64).tobytes() != part.tobytes():
                    return 64
        return 32
    largest = max(int(values.max()), -int(values.min()))
    if largest <= 2**53:
        return 32 if largest <= 2**24 else 64
    return 64 if all(int(float(value)) == int(value) for value in values.flat) else 128


@functools.lru_cache(maxsize=4096)
def _number_type(dtype: np.dtype[Any], shape: tuple[int, ...], bits: int) -> Leaf:
    return Leaf("number", shape, frozenset([dtype.name]), bits=bits)


def _type_of_item(item: Any) -> Leaf:
    if item is None:
        return NONE
    if isinstance(item, JsonText):
        return Leaf("json", seen=frozenset([item.type_name]))
    if isinstance(item, str | bytes):
        return Leaf("text" if isinstance(item, str) else "bytes")
    if isinstance(item, EncodedImage):
        return Leaf("image", item.shape, frozenset([item.dtype]), encoding=item.encoding)
    if item.dtype != object:
        return _number_type(item.dtype, item.shape, 32)
    if kind := text_kind(item):
        return Leaf(kind, item.shape)
    inner = _type_of_items(item, measure=False)
    return replace(inner, shape=(len(item), *inner.shape), jagged=True)


def numbers_in(item: Any) -> Iterable[Array]:
    if isinstance(item, np.ndarray | np.generic):
        return [number for part in item.flat for number in numbers_in(part)] if item.dtype == object else [item.ravel()]
    return []


def _type_key(item: Any) -> Any:
    """Equal only for items of one type, and far quicker than finding that type."""
    if isinstance(item, np.ndarray):
        return id(item) if item.dtype.hasobject else (item.dtype, item.shape)
    if isinstance(item, EncodedImage):
        return item.shape, item.dtype, item.encoding
    return item.type_name if type(item) is JsonText else type(item)


def _type_of_numbers(column: Array, measure: bool) -> Type | None:
    """The quick way for an object array of numbers of one dtype, with gaps or of several shapes."""
    if packed := _ragged.packed(column):
        bits = float_bits(packed.values) if measure else 32
        return _types.union_of(_number_type(packed.values.dtype, (size,), bits) for size in packed.extremes)
    items = column[is_present(column)].tolist()
    kinds, shapes = set(map(type, items)), {()}
    if kinds == {np.ndarray}:
        dtypes, shapes = map(set, zip(*set(map(_DTYPE_AND_SHAPE, items))))
        if len(dtypes) > 1 or items[0].dtype == object:
            return None
    elif len(kinds) != 1 or not isinstance(items[0], np.number | np.bool_):
        return None
    dtype, bits = items[0].dtype, 32
    if measure and dtype.itemsize >= 4 and dtype != np.float32:
        for part in (items[:8], items):  # For floats, the first few nearly always decide.
            bits = float_bits(np.concatenate(part, axis=None) if kinds == {np.ndarray} else np.array(part, dtype))
            if bits == 64 and dtype.kind == "f":
                break
    return _types.union_of(
        [*(_number_type(dtype, shape, bits) for shape in shapes), *[NONE] * (len(items) < len(column))]
    )


def _type_of_items(items: Sequence[Any] | Array, measure: bool) -> Leaf:
    samples = {_type_key(item): item for item in items}
    types = set(map(_type_of_item, samples.values()))
    if measure and any(leaf.kind == "number" for leaf in types):
        by_type: dict[Any, list[Any]] = {}
        for item in items:
            if isinstance(item, np.generic):
                by_type.setdefault(type(item), []).append(item)
            elif item is not None:
                for numbers in numbers_in(item):
                    by_type.setdefault(numbers.dtype.name, []).append(numbers)
        groups = (np.concatenate(parts) if isinstance(key, str) else np.array(parts) for key, parts in by_type.items())
        bits = max(map(float_bits, groups), default=32)
        types = {replace(leaf, bits=bits) if leaf.kind == "number" else leaf for leaf in types}
    result = _types.union_of(types)
    assert isinstance(result, Leaf)
    return result


def type_of(tree: Tree, measure: bool = True) -> Type:
    """The type of some columns. Without `measure`, `Leaf.bits` is not worked out, which saves a pass over the data."""
    if tree is None:
        return NONE
    if isinstance(tree, dict | tuple):
        fields = {key: type_of(child, measure) for key, child in _tree.children(tree)}
        return _types.struct(fields, isinstance(tree, tuple))
    if tree.dtype != object:
        return _number_type(tree.dtype, tree.shape[1:], float_bits(tree) if measure else 32)
    kind = text_kind(tree)
    return Leaf(kind, tree.shape[1:]) if kind else _type_of_numbers(tree, measure) or _type_of_items(tree, measure)


def signature(tree: Tree) -> Any:
    """A quick key that is equal only for columns that can be joined as they are."""
    if isinstance(tree, dict | tuple):
        parts = tuple([(key, part) for key, child in _tree.children(tree) if (part := signature(child))])
        return parts and (isinstance(tree, tuple), parts)
    return (
        () if tree is None else type_of(tree, measure=False) if tree.dtype.hasobject else (tree.dtype, tree.shape[1:])
    )


def conform(tree: Tree, have: Type, want: Type, rows: int) -> Tree:
    """Brings columns of type `have` to `want`, which is a union that includes it."""
    if want == NONE:
        return None
    if isinstance(want, Struct):
        known = dict(have.fields) if isinstance(have, Struct) else {}
        built = {key: conform(_tree.get(tree, (key,)), known.get(key, NONE), child, rows) for key, child in want.fields}
        return tuple(built.get(position) for position in range(max(built) + 1)) if want.is_tuple else built
    if have == NONE:
        return np.full(rows, None, object)
    if isinstance(have, Struct) or (want.kind == "json" and have.kind != "json"):
        return _as_json(to_values(tree, rows))
    if have.dense and want.dense:
        return tree.astype(want.dtype, copy=False)
    if (have.dense, have.kind, have.dtype) == (want.dense, want.kind, want.dtype):
        return tree
    return _pack(list(tree), want)


def concatenate(trees: Sequence[Tree]) -> Tree:
    """Joins columns of one type."""
    first = _tree.pruned(trees[0])
    if len(trees) == 1:
        return first
    return _tree.map_paths(lambda path, _: np.concatenate([_tree.get(tree, path) for tree in trees]), first)


def is_encoded(column: Array) -> bool:
    return column.dtype == object and isinstance(next((v for v in column.flat if v is not None), None), EncodedImage)


def decoded(column: Array, name: str = "A field") -> Array:
    """The column with pixels in place of encoded images. Raises if they cannot fit in memory."""
    if not is_encoded(column):
        return column
    if (size := pixel_bytes(column)) > _SMALL_BYTES and size > (room := _machine.usable_memory() // COPIES_IN_FLIGHT):
        raise UsageError(
            f"{name} takes {size / 2**30:,.1f} GiB as pixels, which is too much for this machine's memory. Take up "
            f"to {max(1, len(column) * room // size):,} of its {len(column):,} rows at a time, with "
            "episode.slice(start, stop) or `max_episode_steps=`, or make the pictures smaller with `ResizeImages`."
        )
    if not is_regular(column):
        return frozen(from_values([None if image is None else image.pixels() for image in column]))
    if (whole := column[0].pixels_of_all(column)) is not None:
        return frozen(whole)
    pixels = np.empty((len(column), *column[0].shape), column[0].dtype)
    for row, image in enumerate(column):
        pixels[row] = image.pixels()
    return frozen(pixels)


def zero_like(value: Any) -> Any:
    if type(value) is JsonText:
        return to_json_text(zero_like(json.loads(value)))
    if isinstance(value, EncodedImage):
        return np.zeros(value.shape, value.dtype)
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return np.zeros_like(value)
        return object_array([zero_like(item) for item in value.flat]).reshape(value.shape)
    if isinstance(value, dict):
        return {key: zero_like(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(zero_like, value))
    return None if value is None else type(value)()


def is_zero(column: Array) -> Array:
    """Which rows hold nothing but zeros, empty text or None."""
    if column.dtype == object:
        return np.array([equal(value, zero_like(value)) for value in column], bool)
    return np.asarray(~column.any(axis=tuple(range(1, column.ndim))))


def blanked(column: Array, rows: Array) -> Array:
    """A copy with zeros or empty text in these rows."""
    result = column.copy()
    if column.dtype != object:
        result[rows] = 0
    for row in rows.tolist() if column.dtype == object else ():
        result[row] = zero_like(column[row])
    return result


def extended(column: Array, count: int = 1) -> Array:
    """The column followed by `count` rows of zeros or empty text."""
    if column.dtype != object:
        return np.concatenate([column, np.zeros((count, *column.shape[1:]), column.dtype)])
    zero = zero_like(next((value for value in column[::-1] if value is not None), None))
    return np.concatenate([column, np.stack([zero] * count) if column.ndim > 1 else object_array([zero] * count)])


def row_sizes(column: Array) -> int | list[int] | Array:
    """The bytes of each row, or of every row if they are alike."""
    if column.dtype != object:
        return column[:1].nbytes
    if packed := _ragged.packed(column):
        return packed.lengths * packed.values.itemsize
    items = column[is_present(column)].tolist() if column.ndim == 1 else []
    kinds = set(map(type, items if column.ndim == 1 else column))
    if all(issubclass(kind, np.generic) for kind in kinds):
        return 8 + 8 * len(items) // max(len(column), 1)
    if len(items) == len(column) and kinds == {np.ndarray} and items[0].dtype != object:
        return list(map(_NBYTES, items))
    kinds |= {type(None)} if len(items) < len(column) else set()
    return [8 + size for size in map(len if kinds <= {str, bytes} else size_in_bytes, column)]


def size_in_bytes(tree: Any) -> int:
    if isinstance(tree, np.ndarray):
        if tree.dtype != object:
            return tree.nbytes
        sizes = row_sizes(tree if tree.ndim == 1 else tree.ravel())
        return sizes * tree.size if isinstance(sizes, int) else int(np.sum(sizes))
    if type(tree) is dict and _PLAIN_NUMBERS.keys() >= set(map(type, tree.values())):
        return 8 * len(tree)
    if isinstance(tree, dict | tuple):
        return sum(size_in_bytes(child) for _, child in _tree.children(tree))
    if isinstance(tree, EncodedImage):
        return tree.nbytes
    return len(tree) if isinstance(tree, str | bytes) else 0 if tree is None else 8


def pixel_bytes(tree: Tree) -> int:
    """The size once images are decoded."""
    return sum(
        sum(image.pixel_bytes for image in column if image is not None) if is_encoded(column) else size_in_bytes(column)
        for _, column in _tree.leaves(tree)
    )


_PLAIN_TYPES = frozenset([type(None), bool, int, float, str, bytes])


def equal(a: Any, b: Any) -> bool:
    """Equality of nested values, under which NaN equals NaN."""
    if type(a) in _PLAIN_TYPES and type(b) in _PLAIN_TYPES:
        return bool(a == b or (a != a and b != b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    a, b = (value[()] if isinstance(value, np.ndarray) and not value.ndim else value for value in (a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if a.dtype == object:
            return all(map(equal, a.flat, b.flat))
        return bool((a == b).all()) or np.array_equal(a, b, equal_nan=True)  # Looking for NaN takes far longer.
    if isinstance(a, np.ndarray | list | tuple) and isinstance(b, np.ndarray | list | tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    if isinstance(a, np.ndarray | dict | list | tuple) or isinstance(b, np.ndarray | dict | list | tuple):
        return False
    return bool(a == b or (a != a and b != b))
