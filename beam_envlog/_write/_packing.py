"""The form of what a job keeps in its output folder and reads back: JSON, and the bytes of arrays.

Anyone may have written to that folder, so nothing in this form is imported or called. A record has one of the names
that its `Packer` was made with, and is filled in field by field.

Values are packed a list at a time. A list of records or of dicts becomes a list for each field, so that JSON's encoder
and NumPy do the work for each item. A node is the name of a `_Unpacking` method, followed by its arguments.
"""

import collections.abc
import dataclasses
import itertools
import json
import math
import operator
import typing
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model._columns import Array, object_array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._json_text import JsonText

# Each file in this form starts so, for whoever finds one in a folder.
HEADING = b"beam_envlog: JSON and arrays of a job that has not ended".ljust(80)
Node = list[Any]
_IN_JSON = frozenset([type(None), bool, int, str])
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
# A user's metadata may hold subclasses, which writers take for these types too.
_BASES: tuple[type, ...] = (str, bytes, int, float, dict, tuple, list)
_FEW = 16
_LARGE_BYTES = 64 << 10
_ALIGNMENT = 16
_flat = itertools.chain.from_iterable


class _Record(NamedTuple):
    kind: Any
    fields: tuple[str, ...]
    left_out: tuple[str, ...]  # These hold functions, and come back as None.


class Packer:
    """Knows these named tuples, dataclasses and classes with slots, and all that their annotations mention."""

    def __init__(self, *kinds: type) -> None:
        self._records: dict[str, _Record] = {}
        pending = list(kinds)
        while pending:
            if (name := _name_of(kind := pending.pop())) not in self._records:
                hints = {field: set(_mentioned(hint)) for field, hint in typing.get_type_hints(kind).items()}
                left_out = tuple(field for field, own in hints.items() if collections.abc.Callable in own)
                fields = tuple(field for field in _fields_of(kind) if field not in left_out)
                self._records[name] = _Record(kind, fields, left_out)
                pending += [own for field in fields for own in hints.get(field, ()) if is_record(own)]

    def pack(self, value: Any, large_bytes: float = _LARGE_BYTES) -> list[memoryview]:
        """The first piece has the JSON and all that is small. The others are large arrays, where they lie."""
        packing = _Packing(self._records, large_bytes)
        node = packing.node([value])
        text = json.dumps(node, ensure_ascii=False, check_circular=False, separators=(",", ":"))
        first = b"".join([*packing.small, text.encode(errors="surrogatepass"), packing.size.to_bytes(8, "little")])
        return [memoryview(first), *packing.large]

    def to_bytes(self, value: Any) -> bytes:
        return bytes(self.pack(value, float("inf"))[0])

    def unpack(self, first: Any, *large: Any) -> Any:
        """Raises ValueError for what is not in this form."""
        small = memoryview(bytearray(first))
        try:
            node = json.loads(str(small[int.from_bytes(small[-8:], "little") : -8], "utf-8", "surrogatepass"))
            (value,) = _Unpacking(self._records, [small, *large]).values(node)
        except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError(error) from None
        return value


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def _name_of(kind: type) -> str:
    """Two records may have one name in different modules."""
    return f"{kind.__module__.rpartition('.')[2].lstrip('_')} {kind.__name__}"


def _fields_of(kind: Any) -> Sequence[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None) or [*_flat(vars(base).get("__slots__", ()) for base in kind.__mro__)]


def _mentioned(hint: Any) -> Iterator[Any]:
    if not isinstance(hint, list):
        yield typing.get_origin(hint) or hint
    for argument in typing.get_args(hint):
        yield from _mentioned(argument)


class _Packing:
    def __init__(self, records: dict[str, _Record], large_bytes: float) -> None:
        self._records, self._large_bytes = records, large_bytes
        self.small: list[bytes] = []
        self.size = 0  # This is that of the small buffers.
        self.large: list[memoryview] = []

    def node(self, values: Sequence[Any]) -> Node:
        if (
            len(values) > _FEW
            and values[0] is values[-1]
            and all(map(operator.is_, values, itertools.repeat(values[0])))
        ):
            return ["same", self.node(values[:1]), len(values)]
        kinds = set(map(type, values))
        if kinds <= _IN_JSON and (len(values) <= _FEW or str not in kinds):
            return ["json", values]
        if len(kinds) > 1:
            return self._mixed(values, kinds)
        (kind,) = kinds
        if kind is float or issubclass(kind, np.number | np.bool_):
            numbers = self._array(np.fromiter(values, kind, len(values)))
            return ["floats" if kind is float else "scalars", numbers]
        if len(values) > 1 and kind is not dict:
            # Equal texts are stored once. So is an object that many hold, such as the clip of an episode's frames.
            keys = values if kind is str else list(map(id, values))
            if len(set(keys)) < len(values):
                distinct = dict(zip(keys, values))
                places = dict(zip(distinct, itertools.count()))
                picks = np.fromiter(map(places.__getitem__, keys), np.int32, len(values))
                return ["repeated", self._of_kind(list(distinct.values()), kind), self._array(picks)]
        return self._of_kind(values, kind)

    def _mixed(self, values: Sequence[Any], kinds: set[type]) -> Node:
        if len(values) <= _FEW:
            return ["joined", [self.node([value]) for value in values]]
        numbers = dict(zip(kinds, itertools.count()))
        picks = np.fromiter(map(numbers.__getitem__, map(type, values)), np.int32, len(values))
        every = object_array(values)
        return ["mixed", [self.node(every[picks == own].tolist()) for own in numbers.values()], self._array(picks)]

    def _of_kind(self, values: Sequence[Any], kind: type) -> Node:
        if kind is np.ndarray:
            return self._arrays(values)
        if kind is str or kind is JsonText:
            return ["json" if kind is str else "json_texts", values]
        if kind is dict or kind is Counter:
            return self._dicts(values) if kind is dict else ["counters", self._dicts(values)]
        if kind is bytes:
            return ["bytes", self._array(np.frombuffer(b"".join(values), np.uint8)), list(map(len, values))]
        if kind is range:
            return ["ranges", [(own.start, own.stop, own.step) for own in values]]
        if _COLLECTIONS.get(kind.__name__) is kind:
            return ["collections", kind.__name__, self.node(list(_flat(values))), list(map(len, values))]
        if (record := self._records.get(name := _name_of(kind))) and record.kind is kind:
            columns = [self.node(list(map(operator.attrgetter(field), values))) for field in record.fields]
            return ["records", name, columns]
        return self.node(list(map(_simplifier(kind), values)))

    def _dicts(self, values: Sequence[dict[Any, Any]]) -> Node:
        keys, rows = list(values[0]), map(dict.values, values)
        if len(values) == 1 or set(map(type, keys)) != {str} or not all(map(keys.__eq__, map(list, values))):
            return ["dicts", self.node(list(_flat(values))), self.node(list(_flat(rows))), list(map(len, values))]
        if len(keys) > len(values):
            return ["wide_table", keys, self.node(list(_flat(rows)))]
        return ["table", keys, list(map(self.node, zip(*rows)))]

    def _arrays(self, values: Sequence[Array]) -> Node:
        first = values[0]
        if len(values) > _FEW and first.nbytes < self._large_bytes and first.dtype.kind in "biuf":
            forms = {(own.dtype, own.ndim and own.shape[1:]) for own in values}
            if len(forms) == 1 and first.ndim:
                return ["rows", self._array(np.concatenate(values, dtype=first.dtype)), list(map(len, values))]
        return ["arrays", list(map(self._array, values))]

    def _array(self, array: Array) -> Node:
        """Its shape, and then its items, or its dtype and the piece and position of its bytes."""
        if array.dtype.kind not in "biufcSU" or not array.itemsize:
            return [array.shape, self.node(array.astype(object, copy=False).ravel().tolist())]
        if array.nbytes >= self._large_bytes:
            self.large.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            return [array.shape, array.dtype.str, len(self.large), 0]
        start, padding = self.size, -array.nbytes % _ALIGNMENT
        self.small += [array.tobytes(), bytes(padding)]
        self.size += array.nbytes + padding
        return [array.shape, array.dtype.str, 0, start]


def _simplifier(kind: type) -> Callable[[Any], Any]:
    """For a type that has no form of its own."""
    if issubclass(kind, EncodedImage) and kind is not EncodedImage:
        return lambda image: EncodedImage(image.data, image.shape, image.dtype)
    is_ours = is_record(kind) and kind.__module__.startswith("beam_envlog.")
    for base in () if is_ours else _BASES:
        if issubclass(kind, base):
            return base
    if hasattr(kind, "__array__"):
        return np.asarray
    raise TypeError(f"A value of type {kind.__name__} cannot be kept as plain data.")


def _cut(items: Any, lengths: Iterable[int]) -> Iterator[Any]:
    ends = list(itertools.accumulate(lengths))
    return map(items.__getitem__, map(slice, [0, *ends], ends))


class _Unpacking:
    def __init__(self, records: dict[str, _Record], pieces: Sequence[Any]) -> None:
        self._records, self._pieces = records, pieces

    def values(self, node: Node) -> list[Any]:
        found = _NODES[node[0]](self, *node[1:])
        return found if type(found) is list else list(found)

    def _array(self, node: Node) -> Array:
        if len(node) == 2:
            return object_array(self.values(node[1])).reshape(node[0])
        shape, dtype, piece, start = node
        # Unlike the array's constructor, frombuffer refuses to take bytes for the addresses of objects.
        return np.frombuffer(self._pieces[piece], np.dtype(str(dtype)), math.prod(shape), start).reshape(shape)

    def json(self, values: list[Any]) -> Iterable[Any]:
        return values

    def json_texts(self, texts: list[str]) -> Iterable[Any]:
        return map(JsonText, texts)

    def floats(self, numbers: Node) -> Iterable[Any]:
        return typing.cast(list[float], self._array(numbers).tolist())

    def scalars(self, numbers: Node) -> Iterable[Any]:
        return self._array(numbers)

    def ranges(self, bounds: list[list[int]]) -> Iterable[Any]:
        return itertools.starmap(range, bounds)

    def bytes(self, content: Node, lengths: list[int]) -> Iterable[Any]:
        return map(memoryview.tobytes, _cut(self._array(content).data, lengths))

    def arrays(self, nodes: list[Node]) -> Iterable[Any]:
        return map(self._array, nodes)

    def rows(self, joined: Node, lengths: list[int]) -> Iterable[Any]:
        return _cut(self._array(joined), lengths)

    def same(self, one: Node, count: int) -> Iterable[Any]:
        return self.values(one) * count

    def repeated(self, distinct: Node, picks: Node) -> Iterable[Any]:
        return map(self.values(distinct).__getitem__, self._array(picks).tolist())

    def joined(self, nodes: list[Node]) -> Iterable[Any]:
        return _flat(map(self.values, nodes))

    def mixed(self, nodes: list[Node], picks: Node) -> Iterable[Any]:
        by_kind = [iter(self.values(node)) for node in nodes]
        return map(next, map(by_kind.__getitem__, self._array(picks).tolist()))

    def collections(self, name: str, items: Node, lengths: list[int]) -> Iterable[Any]:
        return map(_COLLECTIONS[name], _cut(self.values(items), lengths))

    def dicts(self, keys: Node, items: Node, lengths: list[int]) -> Iterable[Any]:
        return map(dict, map(zip, _cut(self.values(keys), lengths), _cut(self.values(items), lengths)))

    def table(self, keys: list[str], columns: list[Node]) -> Iterable[Any]:
        return map(dict, map(zip, itertools.repeat(keys), zip(*map(self.values, columns))))

    def wide_table(self, keys: list[str], items: Node) -> Iterable[Any]:
        flat = self.values(items)
        return (dict(zip(keys, flat[start : start + len(keys)])) for start in range(0, len(flat), len(keys)))

    def counters(self, dicts: Node) -> Iterable[Any]:
        return map(Counter, self.values(dicts))

    def records(self, name: str, nodes: list[Node]) -> Iterable[Any]:
        kind, fields, left_out = self._records[name]
        columns = list(map(self.values, nodes))
        if issubclass(kind, tuple):
            return map(kind._make, zip(*columns, strict=True))
        made = list(map(object.__new__, [kind] * len(columns[0])))
        assign = object.__setattr__ if dataclasses.is_dataclass(kind) else setattr  # A dataclass may be frozen.
        for field, column in zip((*fields, *left_out), [*columns, *[[None] * len(made)] * len(left_out)], strict=True):
            deque(map(assign, made, itertools.repeat(field), column), 0)
        return made


_NODES = {name: method for name, method in vars(_Unpacking).items() if name[0] != "_" and name != "values"}
