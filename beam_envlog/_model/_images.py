"""Images that stay encoded until someone needs their pixels."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from beam_envlog.errors import DamageError

LEAST_SIDE = 8  # smaller arrays are taken for tables of numbers
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True, slots=True)
class EncodedImage:
    """A PNG or JPEG file, with the shape and dtype of the array that it stands for."""

    data: bytes
    shape: tuple[int, ...]
    dtype: str

    @property
    def encoding(self) -> str:
        return "png" if self.data.startswith(b"\x89PNG") else "jpeg" if self.data.startswith(b"\xff\xd8") else ""

    def pixels(self) -> npt.NDArray[Any]:
        image = _open(self.data)
        try:
            if self.dtype == "float32":  # TFDS keeps a float's four bytes in the four channels
                return np.asarray(image.convert("RGBA")).view("<f4").reshape(self.shape)
            if self.dtype == "uint16":
                if not image.mode.startswith("I"):
                    raise ValueError("16-bit colour is not supported")
                return np.asarray(image).astype(np.uint16).reshape(self.shape)
            mode = _MODES[self.shape[2] if len(self.shape) == 3 else 1]
            return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(self.shape)
        except (OSError, ValueError, SyntaxError, KeyError) as error:
            raise DamageError(f"An image of shape {self.shape} cannot be decoded ({error}). Drop its field.") from None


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


def can_encode(shape: tuple[int | None, ...], dtype: np.dtype[Any], encoding: str = "png") -> bool:
    channels = 1 if len(shape) == 2 else shape[2] if len(shape) == 3 else None
    if 0 in shape:
        return False
    if encoding == "jpeg":
        return dtype == np.uint8 and channels in (1, 3)
    return (dtype == np.uint8 and channels in (1, 3, 4)) or (dtype == np.uint16 and channels == 1)


def encode(pixels: npt.NDArray[Any], encoding: str = "png", quality: int = 95) -> EncodedImage:
    from PIL import Image

    file = io.BytesIO()
    flat = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    options = {"compress_level": 2} if encoding == "png" else {"quality": quality}
    Image.fromarray(flat).save(file, encoding, **options)
    return EncodedImage(file.getvalue(), pixels.shape, pixels.dtype.name)


def looks_like_image(value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return isinstance(value, EncodedImage)
    return can_encode(value.shape, value.dtype) and min(value.shape[:2]) >= LEAST_SIDE


def holds_images(column: npt.NDArray[Any]) -> bool:
    return any(map(looks_like_image, column if column.dtype == object else column[:1]))
