"""The cameras of an episode: padded JPEG files, or raw frames that are too many to hold at once."""

import hashlib
from typing import Any

import numpy as np

from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError, _MalformedError

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_LARGE_FRAME_BYTES = 128 << 10  # Smaller raw frames are an ordinary column.
_LEAST_ROWS_READ = 8


def _file_in(row: Any) -> bytes:
    """A JPEG file ends in a byte that is not zero, so all zeros at the end are padding."""
    return (row.tobytes() if isinstance(row, np.ndarray) else bytes(row)).rstrip(b"\0")


def _rows(dataset: Any, rows: slice) -> Any:
    count = rows.stop - (rows.start or 0)
    _hdf5.check_room(dataset, count * _hdf5.row_bytes(dataset), count)
    return _hdf5.library().Dataset(dataset, readonly=True)[rows]


def holds_jpegs(dataset: Any) -> bool:
    rank, dtype = len(dataset.shape or ()), dataset.dtype
    may_hold = (rank == 2 and dtype == np.uint8) or (rank == 1 and dtype.kind in "SO")
    return may_hold and dataset.shape[0] > 0 and _file_in(_rows(dataset, slice(1))[0]).startswith(_JPEG_START)


def holds_large_frames(dataset: Any) -> bool:
    is_image = _images.can_encode((dataset.shape or ())[1:], dataset.dtype)
    return is_image and _hdf5.row_bytes(dataset) >= _LARGE_FRAME_BYTES


def jpeg_shape(dataset: Any) -> tuple[int, ...]:
    try:
        return _images.wrap(_file_in(_rows(dataset, slice(1))[0]), (None, None, None), "uint8").shape
    except DamageError:
        raise _MalformedError("the first picture of a camera is no JPEG file that can be read") from None


class SwappedJpeg(EncodedImage):
    """A JPEG that has red and blue in each other's place. As a file, it is a PNG of the true pixels."""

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


def jpegs(dataset: Any, names: Names, shape: tuple[int, ...], rows: slice, kind: type[EncodedImage]) -> Array:
    files = list(map(_file_in, _rows(dataset, rows)))
    for row, file in enumerate(files, rows.start):
        # Some encoders leave a few bytes after the end.
        if not file.startswith(_JPEG_START) or _JPEG_END not in file[-64:]:
            raise _MalformedError(f"row {row} of {'/'.join(names)} is no whole JPEG file")
    return _columns.object_array([kind(file, shape, "uint8") for file in files])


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
