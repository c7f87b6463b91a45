"""Images that stay encoded until someone needs their pixels."""

import functools
import hashlib
import importlib
import io
import math
import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from beam_envlog.errors import DamageError

LEAST_SIDE = 8  # Smaller arrays are taken for tables of numbers.
DEFAULT_QUALITY = 95
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_PNG_DEPTH_AT = 24
_PNG_UP_FILTER = 2
_MOST_SIDE = 4096  # Larger pictures gain nothing, and go through Pillow's check of their size.
_START, _BASELINE_FRAME = b"\xff\xd8", 0xC0
_SEGMENT = struct.Struct(">BBHBHHB")  # After its length comes what a frame's header says.
# These are tables, comments and the segments of applications. Each says how long it is.
_PASSED_OVER = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))


class EncodedImage:
    """A PNG or JPEG file, with the shape and dtype of the array that it stands for."""

    __slots__ = ("_data", "dtype", "shape")

    def __init__(self, data: bytes, shape: tuple[int, ...], dtype: str) -> None:
        self._data, self.shape, self.dtype = data, shape, dtype

    @property
    def data(self) -> bytes:
        return self._data

    @property
    def encoding(self) -> str:
        return "png" if self._data.startswith(b"\x89PNG") else "jpeg" if self._data.startswith(b"\xff\xd8") else ""

    @property
    def nbytes(self) -> int:
        """What it takes in memory."""
        return len(self._data)

    @property
    def pixel_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def stored_digest(self) -> bytes:
        """Two pictures for which this is equal have the same pixels. It decodes nothing."""
        return hashlib.sha256(self._data).digest()

    def fingerprint(self) -> bytes:
        """What shows an append that its source was edited. Unlike a digest, it may differ for equal pictures."""
        return self._data if type(self) is EncodedImage else self.stored_digest()

    def picture(self) -> Any:
        """Decoded, as Pillow's image."""
        if self.dtype == "uint8" and (plain := plain_picture(self._data, self.shape)):
            return plain
        image = _open(self._data)
        try:
            # The size is checked before the memory that it claims is touched.
            if (image.height, image.width) != self.shape[:2]:
                raise ValueError(f"its header says {image.height} by {image.width}")
            image.decodermaxblock = len(self._data)  # The file is decoded in one piece.
            image.load()
            if self.dtype == "uint16":
                if not image.mode.startswith("I") or self.shape[2:] not in ((), (1,)):
                    raise ValueError("16-bit colour is not supported")
                return image
            # TFDS keeps a float's four bytes in the four channels.
            mode = "RGBA" if self.dtype == "float32" else _MODES[self.shape[2] if len(self.shape) == 3 else 1]
            if self.dtype == "float32" and self.shape[2:] not in ((), (1,)):
                raise ValueError("floats have only one channel")
            return image if image.mode == mode else image.convert(mode)
        except (OSError, ValueError, SyntaxError, KeyError) as error:
            raise DamageError(f"An image of shape {self.shape} cannot be decoded ({error}). Drop its field.") from None

    @property
    def is_lossy_video(self) -> bool:
        return False

    def pixels_of_all(self, column: npt.NDArray[Any]) -> npt.NDArray[Any] | None:
        """Those of a column that starts with it, if they can be had sooner in one piece."""
        return None

    def scaled(self, height: int, width: int, is_smooth: bool) -> npt.NDArray[Any] | None:
        """Its pixels at another size, if its decoder can give those sooner than all of them."""
        return None

    def is_plainly_like(self, others: list[Any]) -> bool:
        """Whether it can tell at a glance that they all have its type."""
        return False

    def as_example(self) -> Any:
        """What shows the type and the role of its field."""
        return self

    def check(self) -> None:
        """Raises DamageError if it cannot be decoded."""
        self.pixels()

    def pixels(self) -> npt.NDArray[Any]:
        may_be_plain = type(self) is EncodedImage and self.dtype == "uint8"  # A subclass may change its `picture`.
        if may_be_plain and (plain := plain_pixels(self._data, self.shape)) is not None:
            return plain
        values = np.asarray(self.picture())
        return (
            values.view("<f4")
            if self.dtype == "float32"
            else values.astype(np.uint16)
            if self.dtype == "uint16"
            else values
        ).reshape(self.shape)


class FutureJpeg(EncodedImage):
    """Pixels that become a JPEG file only if they are written as they are, so that no later step sees the loss."""

    __slots__ = ("_pixels",)

    def __init__(self, pixels: npt.NDArray[Any]) -> None:
        super().__init__(b"", pixels.shape, pixels.dtype.name)
        self._pixels = pixels

    @property
    def data(self) -> bytes:
        return encode(self._pixels, "jpeg").data

    @property
    def encoding(self) -> str:
        return "jpeg"

    @property
    def nbytes(self) -> int:
        return self._pixels.nbytes

    def stored_digest(self) -> bytes:
        return hashlib.sha256(self._pixels.tobytes()).digest()

    def pixels(self) -> npt.NDArray[Any]:
        return self._pixels


def _open(data: bytes) -> Any:
    from PIL import Image

    try:
        return Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "BMP", "GIF"))
    except (OSError, Image.DecompressionBombError):
        raise DamageError("An image is not a PNG or JPEG file that can be read. Drop its field.") from None


def wrap(data: bytes, shape: tuple[int | None, ...], dtype: str) -> EncodedImage:
    """Takes what `shape` leaves open from the file's header."""
    known = tuple(size for size in shape if size is not None)
    if len(known) < len(shape):
        image = _open(data)
        found = (image.height, image.width, 3 if image.mode == "P" else len(image.getbands()))
        known = tuple(actual if size is None else size for size, actual in zip(shape, found))
    return EncodedImage(data, known, dtype)


def of_file(data: bytes) -> EncodedImage:
    """With the shape and dtype that the file's header gives."""
    image = _open(data)
    if data.startswith(b"\x89PNG") and data[_PNG_DEPTH_AT] == 16:
        if not image.mode.startswith("I"):
            raise DamageError("A PNG file has 16-bit colour, which cannot be decoded exactly. Give it as an array.")
        return EncodedImage(data, (image.height, image.width, 1), "uint16")
    channels = {"1": 1, "L": 1, "LA": 4, "RGBA": 4}.get(image.mode, 3)
    return EncodedImage(data, (image.height, image.width, channels), "uint8")


def can_encode(shape: tuple[int | None, ...], dtype: np.dtype[Any], encoding: str = "png") -> bool:
    channels = 1 if len(shape) == 2 else shape[2] if len(shape) == 3 else None
    if 0 in shape:
        return False
    if encoding == "jpeg":
        return dtype == np.uint8 and channels in (1, 3)
    return (dtype == np.uint8 and channels in (1, 3, 4)) or (dtype == np.uint16 and channels == 1)


def encode(pixels: npt.NDArray[Any], encoding: str = "png", quality: int = DEFAULT_QUALITY) -> EncodedImage:
    if encoding == "png":
        return EncodedImage(_png(pixels), pixels.shape, pixels.dtype.name)
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(file, encoding, quality=quality)
    return EncodedImage(file.getvalue(), pixels.shape, pixels.dtype.name)


def _png(pixels: npt.NDArray[Any]) -> bytes:
    """One filter and isal's deflate are about ten times as quick as Pillow, at about the same size."""
    from isal import isal_zlib

    def chunk(kind: bytes, content: bytes) -> list[bytes]:
        checksum = isal_zlib.crc32(content, isal_zlib.crc32(kind))
        return [len(content).to_bytes(4), kind, content, checksum.to_bytes(4)]

    height, width, channels = np.atleast_3d(pixels).shape
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).reshape(height, -1).view(np.uint8)
    filtered = np.empty((height, rows.shape[1] + 1), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _PNG_UP_FILTER, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, _PNG_COLOUR_TYPES[channels], 0, 0, 0)
    content = isal_zlib.compress(filtered.data, 1)
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunk(b"IHDR", header), *chunk(b"IDAT", content), *chunk(b"IEND", b"")])


def pixels_of(value: Any) -> Any:
    return value.pixels() if isinstance(value, EncodedImage) else value


def thinning_step(shape: tuple[int, ...]) -> int:
    """Statistics of a large picture take one row and column in this many, as LeRobot's do."""
    return max(shape[:2]) // 150 if max(shape[:2]) >= 300 else 1


def thinned(value: Any) -> npt.NDArray[Any]:
    """A sample of a picture's pixels, in which none is blended."""
    if (step := thinning_step(value.shape)) > 1 and isinstance(value, EncodedImage):
        height, width = (2 * -(-side // (2 * step)) for side in value.shape[:2])
        if (scaled := value.scaled(height, width, is_smooth=False)) is not None:
            return scaled
    return np.asarray(pixels_of(value)[::step, ::step])


def first_value(column: npt.NDArray[Any]) -> Any:
    first = next((value for value in column if value is not None), None)
    return first.as_example() if isinstance(first, EncodedImage) else first


def is_plain(data: bytes, shape: tuple[int, ...]) -> bool:
    """Whether it has three channels of 8 bits and this size. The decoder trusts the size that it is told."""
    if data[:2] != _START or shape[2:] != (3,) or not 0 < min(shape) <= max(shape) <= _MOST_SIDE:
        return False
    position, last = 2, len(data) - _SEGMENT.size
    while position <= last:
        mark, kind, length, bits, height, width, channels = _SEGMENT.unpack_from(data, position)
        if mark != 0xFF or length < 2 or kind not in _PASSED_OVER:
            is_frame = mark == 0xFF and length >= 2 and kind == _BASELINE_FRAME
            return is_frame and bits == 8 and (height, width, channels) == shape
        position += 2 + length
    return False


def plain_picture(data: bytes, shape: tuple[int, ...]) -> Any:
    """Pillow's image, or None for any other file, and for a damaged one."""
    from PIL import Image

    if not is_plain(data, shape):
        return None
    image = Image.new("RGB", (shape[1], shape[0]), None)
    try:
        image.frombytes(data, "jpeg", "RGB", "")
    except ValueError:
        return None
    return image


@functools.cache
def _simplejpeg() -> Any:
    try:
        return importlib.import_module("simplejpeg")
    except ImportError:
        return None


def plain_pixels(data: bytes, shape: tuple[int, ...]) -> npt.NDArray[Any] | None:
    """Those that Pillow gives, in half the time. It is None without simplejpeg, and for a file with any flaw."""
    if not is_plain(data, shape) or not (library := _simplejpeg()):
        return None
    try:
        return np.asarray(library.decode_jpeg(data, "RGB", fastdct=False, fastupsample=False, strict=True))
    except ValueError:
        return None
