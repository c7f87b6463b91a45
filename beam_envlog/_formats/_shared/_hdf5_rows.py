"""Reads single rows of a dataset in an HDF5 file that stays open."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from beam_envlog._formats._abilities import Locator, OpenFiles
from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_pictures import PictureFormat
from beam_envlog._model import _columns
from beam_envlog._system._stamps import Stamp

_MOST_OPEN_DATASETS = 256


class _OpenFile:
    def __init__(self, stamp: Stamp) -> None:
        self._h5py, self._file = _hdf5.library(), _hdf5.open_file(stamp)
        self._datasets: LRUCache[Names, tuple[Any, ...]] = LRUCache(_MOST_OPEN_DATASETS)
        self._lock = threading.Lock()  # Threads share each dataset's selection, which is slow to make anew.

    def row(self, names: Names, number: int) -> Any:
        with self._lock:
            dataset, dtype, in_memory, shape, one_row, chosen = self._datasets.get(names) or self._open(names)
            values = np.empty((1, *shape), dtype)
            chosen.select_hyperslab((number, *[0] * len(shape)), values.shape)
            dataset.read(one_row, chosen, values, in_memory)
        return values[0]

    def _open(self, names: Names) -> tuple[Any, ...]:
        # The locator's maker has followed this path link by link, and so knows that it stays in the file.
        dataset = self._h5py.h5d.open(self._file.id, "/".join(names).encode(errors="surrogateescape"))
        dtype, shape = dataset.dtype, dataset.shape[1:]
        spaces = self._h5py.h5s.create_simple((1, *shape)), dataset.get_space()
        found = dataset, dtype, self._h5py.h5t.py_create(dtype), shape, *spaces
        # An open dataset of pixels in chunks would keep megabytes of them.
        if dtype.hasobject or dataset.get_offset() is not None:
            self._datasets[names] = found
        return found


@dataclass(frozen=True)
class RowLocator(Locator):
    stamp: Stamp
    names: Names  # They lead from the root to the dataset.
    count: int  # It has this many rows.
    closing: Names | None = None  # The last row of this dataset follows them. Without one, filler does.
    picture: PictureFormat | None = None  # Each row is a file with such a picture.
    first: int = 0  # This many stored rows come before those that it gives.

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        self.stamp.check_if_cheap()
        with _hdf5.naming_damage(self.stamp):
            file = files.get(self.stamp, lambda: _OpenFile(self.stamp))
            return [self._value(file, row) for row in rows]

    def _value(self, file: _OpenFile, row: int) -> Any:
        is_stored = row < self.count
        value = file.row(self.names if is_stored else self.closing or self.names, self.first + min(row, self.count - 1))
        if self.picture:
            value = self.picture.picture(value)
        elif not value.dtype.isnative:
            value = value.astype(value.dtype.newbyteorder("="))
        return value if is_stored or self.closing else _columns.zero_like(value)
