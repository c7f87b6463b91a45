"""Cameras that an HDF5 file holds as a JPEG or PNG file in each row."""

from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog.errors import DamageError, _MalformedError

# Each kind of file has its first bytes and its last.
_MARKS = {"JPEG": (b"\xff\xd8\xff", b"\xff\xd9"), "PNG": (b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82")}
_PNG_BITS = slice(24, 25)


class PictureFormat(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "uint8"
    kind: str = "JPEG"
    image_type: type[EncodedImage] = EncodedImage

    def picture(self, row: Any) -> EncodedImage:
        return self.image_type(_file_in(row), self.shape, self.dtype)


def _file_in(row: Any) -> bytes:
    """Both kinds of file end in a byte that is not zero, so all zeros at the end are padding."""
    content = row.tobytes() if isinstance(row, np.ndarray | np.void) else row
    return bytes(content).rstrip(b"\0") if isinstance(content, bytes) else b""


def _kind_and_dtype(file: bytes) -> tuple[str | None, str]:
    kind = next((kind for kind, (start, _) in _MARKS.items() if file.startswith(start)), None)
    return kind, "uint16" if kind == "PNG" and file[_PNG_BITS] == b"\x10" else "uint8"


def _values(dataset: Any, rows: slice) -> Any:
    count = rows.stop - rows.start
    _hdf5.check_room(dataset, count * _hdf5.row_bytes(dataset), count)
    values = _hdf5.library().Dataset(dataset, readonly=True)[rows]
    return values[:, 0] if values.shape[1:] == (1,) else values


def format_of(dataset: Any) -> PictureFormat | None:
    """Goes by the first row. It is None for other data, and for pictures that cannot be decoded exactly."""
    shape, dtype = dataset.shape or (0,), dataset.dtype
    may_hold = dtype == np.uint8 if shape[1:] not in ((), (1,)) else dtype.kind in "SOV" and not dtype.names
    if not may_hold or len(shape) > 2 or not shape[0]:
        return None
    file = _file_in(_values(dataset, slice(0, 1))[0])
    kind, pixel_type = _kind_and_dtype(file)
    if kind is None:
        return None
    try:
        size = _images.wrap(file, (None, None, None), pixel_type).shape
    except DamageError:
        raise _MalformedError(f"the first picture of a camera is no {kind} file that can be read") from None
    return PictureFormat(size, pixel_type, kind) if _images.can_encode(size, np.dtype(pixel_type)) else None


def pictures(dataset: Any, names: Names, stored: PictureFormat, rows: slice) -> Array:
    files = list(map(_file_in, _values(dataset, rows)))
    for row, file in enumerate(files, rows.start):
        kind, dtype = _kind_and_dtype(file)
        if kind is None or _MARKS[kind][1] not in file[-64:]:  # Some encoders leave a few bytes after the end.
            raise _MalformedError(f"row {row} of {'/'.join(names)} is no whole {stored.kind} file")
        if dtype != stored.dtype:
            raise _MalformedError(f"row {row} of {'/'.join(names)} holds {dtype}, and its first row {stored.dtype}")
    return _columns.object_array(list(map(stored.picture, files)))
