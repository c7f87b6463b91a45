"""Takes the features of one tf.train.Example into columns, by TFDS's rules."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._formats._segment import episode_memory_limit
from beam_envlog._formats.rlds._example import join_features, parse_example, parse_feature
from beam_envlog._formats.rlds._features import Feature
from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._system._limits import MAX_TENSOR_BYTES
from beam_envlog.errors import _MalformedError

_MISFITS = (ValueError, TypeError, AttributeError, OverflowError, zlib.error)


def _misfit(feature: Feature) -> _MalformedError:
    return _MalformedError(f"holds values for {feature.name} that do not fit its feature")


class Example:
    def __init__(self, record: bytes) -> None:
        self.record, self.places = memoryview(record), parse_example(record)

    def size_of(self, name: str) -> int:
        start, stop = self.places.get(name, (0, 0))
        return stop - start

    def items(self, name: str) -> Any:
        if name not in self.places:
            raise _MalformedError(f"lacks the feature {name}")
        start, stop = self.places[name]
        items = parse_feature(self.record[start:stop])
        return [] if items is None else items

    def stored_values(self, name: str) -> Array:
        """For a feature of a type that is not known."""
        items = self.items(name)
        return items if isinstance(items, np.ndarray) else _columns.object_array(_strings(items, None))

    def column(self, feature: Feature, as_text: bool | None = None) -> Array:
        """A row for each step, or one row for a feature outside the steps.

        Strings become text if `as_text`, or by default if all of them are UTF-8.
        """
        try:
            rows = self._rows(feature, as_text)
        except _MISFITS:
            raise _misfit(feature) from None
        return (
            rows
            if feature.key[0] == "steps" or not feature.depth
            else _columns.object_array([_as_pixels(rows, feature)])
        )

    def _rows(self, feature: Feature, as_text: bool | None) -> Array:
        if feature.encoding in ("bytes", "zlib") and feature.shape.count(None) > 1:
            shapes = self._nested(f"{feature.name}/shape", feature.depth)[0].reshape(-1, len(feature.shape))
            items, levels = self._nested(f"{feature.name}/value", feature.depth)
            rows = _columns.object_array(_raw_arrays(items, feature, shapes))
        else:
            items, levels = self._nested(feature.name, feature.depth)
            rows = _elements(items, feature, as_text)
        for lengths in reversed(levels):
            if lengths.min(initial=0) < 0 or lengths.sum() != len(rows) or lengths.max(initial=0) > len(rows):
                raise ValueError
            parts = [rows[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(lengths).tolist()])]
            rows = _columns.object_array([_as_pixels(part, feature) for part in parts])
        return rows

    def _nested(self, name: str, depth: int) -> tuple[Any, list[Array]]:
        """The flat items, and the row lengths of each sequence inside the outermost."""
        if depth < 2:
            return self.items(name), []
        levels = [np.asarray(self.items(f"{name}/ragged_row_lengths_{level}"), np.int64) for level in range(depth - 1)]
        return self.items(f"{name}/ragged_flat_values"), levels


class Examples(Example):
    """Several examples of `lengths` rows as if they were one, which makes one column for a whole block."""

    def __init__(self, examples: Sequence[Example], lengths: Array) -> None:
        self._examples, self._lengths = examples, lengths
        self._records = [example.record for example in examples]

    def items(self, name: str) -> Any:
        joined = join_features(self._records, [example.places.get(name) for example in self._examples])
        parts = [] if joined else [example.items(name) for example in self._examples]
        counts = np.array(joined[1] if joined else list(map(len, parts)), np.int64)
        is_by_row = "/ragged_" not in name or name.endswith("/ragged_row_lengths_0")
        if is_by_row and (counts * self._lengths.sum() != counts.sum() * self._lengths).any():
            raise _MalformedError(f"has too many or too few values for {name}")
        if joined:
            return joined[0]
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate(parts, casting="no")
        return list(itertools.chain.from_iterable(parts))


def column_of_items(items: list[bytes], feature: Feature) -> Array:
    """For a feature that has one item for each row."""
    try:
        return _elements(items, feature, None)
    except _MISFITS:
        raise _misfit(feature) from None


def _elements(items: Any, feature: Feature, as_text: bool | None) -> Array:
    if feature.kind == "image":
        return _columns.object_array([_images.wrap(_bytes(item), feature.shape, feature.dtype) for item in items])
    shape: Any = tuple(-1 if size is None else size for size in feature.shape)
    if feature.encoding != "none":
        size = math.prod(shape) * np.dtype(feature.dtype).itemsize
        if feature.encoding == "bytes" and None not in feature.shape and set(map(len, items)) <= {size}:
            return np.frombuffer(b"".join(items), feature.dtype).reshape(len(items), *shape)
        arrays = _raw_arrays(items, feature, [shape] * len(items))
        return _columns.object_array(arrays) if None in feature.shape or not arrays else np.stack(arrays)
    if feature.dtype == "string":
        values = _columns.object_array(_strings(list(map(_bytes, items)), as_text))
    elif len(items) and (items.dtype.kind == "f") != (np.dtype(feature.dtype).kind == "f"):
        raise TypeError
    else:
        with np.errstate(all="ignore"):
            values = np.asarray(items).astype(feature.dtype, copy=False)
    if None in feature.shape:  # Only a feature outside any sequence can have an unknown dimension here.
        return values.reshape(1, *shape)
    return values.reshape(len(values) // max(math.prod(shape), 1), *shape)


def _as_pixels(items: Array, feature: Feature) -> Array:
    """A sequence of images becomes one array, even if it is empty."""
    if feature.kind != "image" or not all(isinstance(item, _images.EncodedImage) for item in items):
        return items
    if not len(items):
        return np.zeros((0, *(size or 0 for size in feature.shape)), feature.dtype)
    return _columns.stack_if_regular(_columns.object_array([image.pixels() for image in items]))


def _bytes(item: Any) -> bytes:
    if not isinstance(item, bytes):
        raise TypeError
    return item


def _strings(items: list[bytes], as_text: bool | None) -> list[Any]:
    if as_text is not False:
        with contextlib.suppress(UnicodeDecodeError):
            return [item.decode() for item in items]
    return items


def inflated_bytes(feature: Feature) -> int:
    """The least that one compressed item takes. Any other is no larger in memory than its record allows."""
    if feature.encoding != "zlib" or None in feature.shape:
        return 0
    return math.prod(filter(None, feature.shape)) * np.dtype(feature.dtype).itemsize


def check_inflated_size(size: int) -> None:
    if size > episode_memory_limit():
        raise _MalformedError(
            f"inflates to {size / 2**30:,.1f} GiB or more, which is too much for this machine's memory"
        )


def _raw_arrays(items: Sequence[bytes], feature: Feature, shapes: Any) -> list[Array]:
    check_inflated_size(len(items) * inflated_bytes(feature))
    arrays, total = [], 0
    for item, shape in zip(items, shapes, strict=True):
        arrays.append(_raw(item, feature, shape))
        check_inflated_size(total := total + arrays[-1].nbytes)
    return arrays


def _raw(item: bytes, feature: Feature, shape: Any) -> Array:
    if feature.encoding == "zlib":
        count = math.prod(map(int, shape)) if min(shape, default=0) >= 0 else MAX_TENSOR_BYTES
        stream = zlib.decompressobj()
        item = stream.decompress(item, min(count * np.dtype(feature.dtype).itemsize, MAX_TENSOR_BYTES) + 1)
        if not stream.eof:
            raise ValueError
    return np.frombuffer(_bytes(item), feature.dtype).reshape(shape)
