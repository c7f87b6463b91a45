"""Reads single pictures out of a record.

A record has one checksum for all of its steps. So it is checked once, as a whole, and each picture gets its own then.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from beam_envlog._formats._locator import Locator, OpenFiles
from beam_envlog._formats.rlds import _decoding, _mapping
from beam_envlog._formats.rlds._decoding import Example
from beam_envlog._formats.rlds._features import Feature
from beam_envlog._formats.rlds._mapping import Stored
from beam_envlog._model._columns import Array
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError, _MalformedError

_MOST_HEADER_BYTES = 64  # No more than this lies between two items of a list.
_NULL = -1  # This is the size of a row that has no value.


def has_an_item_for_each_row(feature: Feature) -> bool:
    is_packed = feature.kind == "tensor" and feature.encoding in ("bytes", "zlib") and None not in feature.shape
    return feature.depth == 1 and (feature.kind == "image" or is_packed)


@dataclass(frozen=True)
class ItemLocator(Locator):
    stamp: Stamp
    feature: Feature
    stored: Stored | None  # A dataset of ours has this to restore the values.
    items: Array  # For each row, it has the start in the file, the size and the checksum.

    @classmethod
    def of(
        cls, stamp: Stamp, example: Example, position: int, rows: int, feature: Feature, stored: Stored | None
    ) -> "ItemLocator":
        """The example's bytes start at `position` in the file."""
        found, record = [], example.record.obj
        assert isinstance(record, bytes)
        items, (at, _) = example.items(feature.name), example.places[feature.name]
        if len(items) != rows or not isinstance(items, list):
            raise _MalformedError(f"has {len(items)} values for {feature.name} where {rows} are due")
        for item in items:
            at = record.index(item, at, at + _MOST_HEADER_BYTES + len(item)) + len(item)
            found.append((position + at - len(item), len(item), google_crc32c.value(item)))
        table = np.array(found, np.int64)
        if stored and stored.nulls:
            table[example.column(stored.nulls), 1] = _NULL
        return cls(stamp, feature, stored, table)

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        self.stamp.check_if_cheap()
        return [self._value(*self.items[row].tolist()) for row in rows]

    def _value(self, start: int, size: int, checksum: int) -> Any:
        if size == _NULL:
            return None
        item = _files.read(self.stamp.location, start, start + size)
        try:
            if google_crc32c.value(item) != checksum:
                raise _MalformedError("fails its checksum")
            column = _decoding.column_of_items([item], self.feature)
        except _MalformedError as error:
            raise DamageError(f"{_files.shown(self.stamp.location)}: the value at byte {start} {error}") from None
        return (_mapping.restore_column(column, None, self.stored) if self.stored else column)[0]
