"""The cameras of an episode: files with swapped colours, or raw frames that are too many to hold at once."""

import hashlib
from typing import Any

import numpy as np

from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._system._stamps import Stamp

_LARGE_FRAME_BYTES = 128 << 10  # Smaller raw frames are an ordinary column.
_LEAST_ROWS_READ = 8


def holds_large_frames(dataset: Any) -> bool:
    is_image = _images.can_encode((dataset.shape or ())[1:], dataset.dtype)
    return is_image and _hdf5.row_bytes(dataset) >= _LARGE_FRAME_BYTES


class SwappedPicture(EncodedImage):
    """One that has red and blue in each other's place. As a file, it is a PNG of the true pixels."""

    __slots__ = ()

    @property
    def data(self) -> bytes:
        return _images.encode(self.pixels()).data

    @property
    def encoding(self) -> str:
        return "png"

    @property
    def nbytes(self) -> int:
        """What it will take, as every writer needs its pixels."""
        return self.pixel_bytes

    def stored_digest(self) -> bytes:
        return hashlib.sha256(b"swapped" + self._data).digest()

    def picture(self) -> Any:
        from PIL import Image

        return Image.merge("RGB", super().picture().split()[::-1])


class _FrameReader:
    """Reads a few neighbouring frames at a time, and keeps only those."""

    def __init__(self, stamp: Stamp, names: Names, dataset: Any) -> None:
        self._stamp, self._names, self._length = stamp, names, dataset.shape[0]
        chunks = _hdf5.library().Dataset(dataset, readonly=True).chunks
        self._step = chunks[0] * -(-_LEAST_ROWS_READ // chunks[0]) if chunks else _LEAST_ROWS_READ
        self._held: tuple[int, Any] = (-1, None)

    def frames(self, start: int, stop: int) -> Array:
        self._stamp.check_if_cheap()
        with _hdf5.opened(self._stamp) as root:
            rows = None if stop - start == self._length else slice(start, stop)
            frames: Array = _hdf5.read(_hdf5.at(root, self._names), rows)
        return frames.astype(frames.dtype.newbyteorder("="), copy=False)

    def frame(self, row: int) -> Array:
        first, frames = self._held
        if first != row - row % self._step:
            first = row - row % self._step
            frames = self.frames(first, min(first + self._step, self._length))
        self._held = (first, frames) if row < self._length - 1 else (-1, None)
        return np.asarray(frames[row - first])


class RawFrame(EncodedImage):
    """It stays in its HDF5 file until someone needs its pixels. As a file, it is a PNG of them."""

    __slots__ = ("_camera", "_row")

    def __init__(self, camera: _FrameReader, row: int, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(b"", shape, dtype)
        self._camera, self._row = camera, row

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedImage, (self.data, self.shape, self.dtype)

    @property
    def data(self) -> bytes:
        return _images.encode(self.pixels()).data

    @property
    def encoding(self) -> str:
        return "png"

    @property
    def nbytes(self) -> int:
        return self.pixel_bytes

    def stored_digest(self) -> bytes:
        return hashlib.sha256(self.pixels().data).digest()

    def pixels(self) -> Array:
        return self._camera.frame(self._row)

    def pixels_of_all(self, column: Array) -> Array | None:
        places = [(getattr(own, "_camera", None), getattr(own, "_row", None)) for own in column]
        is_one_run = places == [(self._camera, self._row + place) for place in range(len(column))]
        return self._camera.frames(self._row, self._row + len(column)) if is_one_run else None


def raw_frames(stamp: Stamp, names: Names, dataset: Any, rows: slice) -> Array:
    camera, shape, dtype = _FrameReader(stamp, names, dataset), dataset.shape[1:], dataset.dtype.name
    return _columns.object_array([RawFrame(camera, row, shape, dtype) for row in range(rows.start, rows.stop)])
