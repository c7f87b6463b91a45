"""Writes columns as the features of tf.train.Examples."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from isal import isal_zlib

from beam_envlog._formats.rlds._example import pack_integers, pack_rows
from beam_envlog._formats.rlds._features import Feature
from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._system._protobuf import prefix

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
# An encoder takes some rows, and gives a map entry's head and its content.
Encoder = Callable[[int, int], tuple[bytes, Any]]


def encoders(feature: Feature, column: Array) -> Iterator[Encoder]:
    """Prepares a batch's column once, so that each episode costs only a slice."""
    name = feature.name
    if feature.kind == "image":
        yield _items(
            name, column, lambda image: (image if isinstance(image, EncodedImage) else _images.encode(image)).data
        )
    elif feature.dtype == "string":
        yield _items(name, column, lambda text: text if isinstance(text, bytes) else _utf8(text), flatten=True)
    elif feature.shape.count(None) > 1:
        yield _numbers(f"{name}/shape", np.array([value.shape for value in column], np.int64))
        yield _items(f"{name}/value", column, lambda value: value.astype(feature.dtype).tobytes())
    elif None in feature.shape:
        yield _items(name, column, lambda value: value.astype(feature.dtype).tobytes())
    elif feature.encoding == "zlib":
        yield _items(name, column, lambda value: isal_zlib.compress(value.tobytes(), 1))
    elif feature.encoding == "bytes":
        rows = np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
        head = _Head(name, _BYTES_LIST)
        yield lambda start, stop: head(pack_rows(rows[start:stop]))
    else:
        yield _numbers(name, column)


def text_encoder(name: str, texts: list[str]) -> Encoder:
    return _items(name, _columns.object_array(texts), _utf8)


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _items(name: str, column: Array, to_bytes: Callable[[Any], bytes], flatten: bool = False) -> Encoder:
    head = _Head(name, _BYTES_LIST)

    def encode(start: int, stop: int) -> tuple[bytes, Any]:
        items = map(to_bytes, column[start:stop].flat if flatten else column[start:stop])
        return head(b"".join([piece for item in items for piece in (prefix(1, len(item)), item)]))

    return encode


def _numbers(name: str, column: Array) -> Encoder:
    rows = column.reshape(len(column), -1)
    if column.dtype.kind == "f" or column.dtype == bool:  # A bool's byte is its varint.
        content = np.ascontiguousarray(rows, bool if column.dtype == bool else "<f4").view(np.uint8)
        flat, width = content.reshape(-1).data, content.shape[1]
        head = _Head(name, _INT64_LIST if column.dtype == bool else _FLOAT_LIST)
        return lambda start, stop: head(flat[start * width : stop * width])
    head = _Head(name, _INT64_LIST)
    return lambda start, stop: head(pack_integers(rows[start:stop].astype(np.int64, order="C").reshape(-1)))


class _Head:
    """Puts the tags and lengths of a map entry before a list's content. Episodes of one length share them."""

    def __init__(self, name: str, kind: int) -> None:
        key = _utf8(name)
        self._key, self._kind = prefix(1, len(key)) + key, kind
        self._known: dict[int, bytes] = {}

    def __call__(self, content: Any) -> tuple[bytes, Any]:
        size = len(content)
        if (head := self._known.get(size)) is None:
            head = b"" if self._kind == _BYTES_LIST else prefix(1, size)
            head = prefix(self._kind, len(head) + size) + head
            head = self._key + prefix(2, len(head) + size) + head
            head = self._known[size] = prefix(1, len(head) + size) + head
        return head, content
