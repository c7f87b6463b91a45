"""Messages in CDR, which ROS 2 uses, and in the encoding of ROS 1.

rosbags decodes only whole messages, by running code that it makes from the file's definitions. This reads a stamp or
the names of joints alone, and checks each length against the message.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from beam_envlog._formats.ros.messages._decoder import Data
from beam_envlog._formats.ros.messages._types import STRING, Codec, Type
from beam_envlog._model._columns import Array
from beam_envlog.errors import _MalformedError

_CDR_HEADER = 4
_MOST_PADDING = 3
_MOST_SIZES, _MOST_LAYOUTS_OF_A_SIZE = 64, 16
_Found = TypeVar("_Found")


@functools.cache
def _number(order: str, plain: str) -> tuple[struct.Struct, np.dtype[Any]]:
    dtype = np.dtype(plain)
    code = {"int64": "q", "uint64": "Q", "int32": "i", "uint32": "I"}.get(plain, dtype.char)
    return struct.Struct(order + code), dtype.newbyteorder("<" if order == "<" else ">")


class _Walk:
    """One pass through a message. `spans` gets the places of its lengths and texts, which fix those of all else."""

    def __init__(self, data: Data, is_cdr: bool) -> None:
        self._data, self._is_cdr = data, is_cdr
        if is_cdr and bytes(data[:2]) not in (b"\0\0", b"\0\1"):
            raise _MalformedError("it is not plain CDR")
        self._order = ">" if is_cdr and not data[1] else "<"
        self._count = _number(self._order, "uint32")[0].unpack_from
        self._at = _CDR_HEADER * is_cdr
        self.spans = [(0, 2)] if is_cdr else []

    def whole(self, root: Type) -> Any:
        message = self._value(root)
        if len(self._data) - self._at > _MOST_PADDING * self._is_cdr:
            raise _MalformedError("it is longer than its definition says")
        return message

    def _take(self, size: int, count: int = 1) -> int:
        start = self._at + ((_CDR_HEADER - self._at) % size if self._is_cdr and count else 0)
        self._at = start + size * count
        if self._at > len(self._data):
            raise _MalformedError("it is shorter than it claims")
        return start

    def _value(self, own: Type) -> Any:
        if own.plain == STRING:
            start = self._take(4)
            text = self._data[self._take(1, self._count(self._data, start)[0]) : self._at]
            self.spans.append((start, self._at))
            if self._is_cdr and len(text) and text[-1]:
                raise _MalformedError("a text in it has no end")
            return str(text[:-1] if self._is_cdr else text, "utf-8", "surrogateescape")
        if own.plain:
            number = _number(self._order, own.plain)[0]
            return number.unpack_from(self._data, self._take(number.size))[0]
        if own.item:
            return self._array(own.item, own.length)
        if not own.fields and self._is_cdr:
            self._take(1)
        return {name: self._value(part) for name, part in own.fields.items()}

    def _array(self, item: Type, length: int | None) -> Any:
        if length is None:
            length = self._count(self._data, start := self._take(4))[0]
            self.spans.append((start, self._at))
        if item.is_number:
            dtype = _number(self._order, item.plain)[1]
            stored = np.dtype(np.uint8) if dtype.kind == "b" else dtype
            values = np.frombuffer(self._data, stored, length, self._take(dtype.itemsize, length))
            return values != 0 if dtype.kind == "b" else values
        if not (self._is_cdr or item.plain or item.fields):
            return []
        if length > len(self._data) - self._at:
            raise _MalformedError("it is shorter than it claims")
        return [self._value(item) for _ in range(length)]


def _stencil(spans: list[tuple[int, int]]) -> Callable[[Data], tuple[bytes, ...]]:
    """Cuts these spans out of a message in one call. CDR's padding is left out, as it may hold anything."""
    parts: list[list[int]] = []
    before = 0
    for start, end in spans:
        if parts and start == before:
            parts[-1][1] += end - start
        else:
            parts.append([start - before, end - start])
        before = end
    return struct.Struct("<" + "".join(f"{gap}x{size}s" for gap, size in parts)).unpack_from


class Binary(Codec):
    def __init__(self, root: Type, is_cdr: bool) -> None:
        super().__init__(root)
        self._is_cdr = is_cdr
        self._stamp_at = self._fixed_place_of_stamp()
        self._little, self._big = (struct.Struct(order + ("iI" if is_cdr else "II")).unpack_from for order in "<>")

    def _fixed_place_of_stamp(self) -> int | None:
        own, at = self.root, _CDR_HEADER * self._is_cdr
        for wanted in self.stamp_path:
            for name, part in own.fields.items():
                if name == wanted:
                    break
                if part.plain != "uint32":  # ROS 1 has a serial number before the stamp.
                    return None
                at += 4
            own = own.fields[wanted]
        return at if own.name == "Time" and list(own.fields) == ["sec", "nanosec"] and _is_two_words(own) else None

    def read(self, data: Data) -> Any:
        return _Walk(data, self._is_cdr).whole(self.root)

    def stamp(self, data: Data) -> int | None:
        if self._stamp_at is None or (self._is_cdr and data[1] > 1):
            return super().stamp(data)
        seconds, nanoseconds = (self._big if self._is_cdr and not data[1] else self._little)(data, self._stamp_at)
        return int(seconds * 1_000_000_000 + nanoseconds)

    def by_layout(self, find: Callable[[Any, Data], _Found]) -> Callable[[Data], _Found]:
        known: dict[int, list[tuple[Callable[[Data], Any], Any, _Found]]] = {}

        def found_in(data: Data) -> _Found:
            for cut, expected, found in known.get(len(data), ()):
                if cut(data) == expected:
                    return found
            walk = _Walk(data, self._is_cdr)
            found, cut = find(walk.whole(self.root), data), _stencil(walk.spans)
            if len(known) > _MOST_SIZES:
                known.clear()
            known[len(data)] = [(cut, cut(data), found), *known.get(len(data), ())][:_MOST_LAYOUTS_OF_A_SIZE]
            return found

        return found_in


def extent(values: Array, data: Data) -> tuple[np.dtype[Any], int, int]:
    """The dtype, count and offset of an array of floats that was read from `data`, for `np.frombuffer`."""
    return (
        values.dtype,
        len(values),
        values.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data if len(values) else 0,
    )


def _is_two_words(time: Type) -> bool:
    return all(part.plain in ("int32", "uint32") for part in time.fields.values())
