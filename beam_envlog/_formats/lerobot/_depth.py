"""LeRobot's depth maps: videos of 12-bit codes, or TIFF files."""

import functools
import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._video._clips import Clip
from beam_envlog._video._frames import VideoFrame
from beam_envlog.errors import DamageError

TIFF_STARTS = (b"II*\0", b"MM\0*")
_HIGHEST_CODE = 4095


class Quantisation(NamedTuple):
    """In metres. The defaults are LeRobot's."""

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Quantisation":
        made = cls(**{name: value for name in cls._fields if (value := info.get(f"video.{name}")) is not None})
        _millimetres(made)
        return made


@functools.lru_cache(maxsize=16)
def _millimetres(scale: Quantisation) -> Array:
    """The depth of each code. It is rounded to float32 at each step, as LeRobot's loader does it."""
    low, high = (math.log(end + scale.shift) if scale.use_log else end for end in (scale.depth_min, scale.depth_max))
    metres = np.arange(_HIGHEST_CODE + 1, dtype=np.float32) * np.float32((high - low) / _HIGHEST_CODE) + np.float32(low)
    if scale.use_log:
        metres = np.exp(metres) - np.float32(scale.shift)
    metres = metres.clip(np.float32(scale.depth_min), np.float32(scale.depth_max))
    return np.asarray(np.rint(metres * np.float32(1000)).clip(0, 65535), np.uint16)


class DepthFrame(VideoFrame):
    """Its pixels are millimetres."""

    __slots__ = ("_scale",)

    def __init__(self, clip: Clip, number: int, shape: tuple[int, ...], scale: Quantisation) -> None:
        super().__init__(clip, number, shape)
        self.dtype, self._scale = "uint16", scale

    def __reduce__(self) -> tuple[Any, ...]:
        return DepthFrame, (self.clip, self.number, self.shape, self._scale)

    def stored_digest(self) -> bytes:
        return super().stored_digest() + repr(self._scale).encode()

    def pixels(self) -> Array:
        return np.asarray(_millimetres(self._scale).take(self.decoded("gray12le"), mode="clip").reshape(self.shape))


class Tiff(EncodedImage):
    """Other formats get it as a PNG file, which their readers can decode. A float is then its four bytes."""

    __slots__ = ()

    @classmethod
    def of(cls, content: bytes) -> "Tiff":
        image = _open(content)
        dtype = "float32" if image.mode == "F" else "uint16" if image.mode.startswith("I;16") else "uint8"
        return cls(content, (image.height, image.width, len(image.getbands())), dtype)

    @property
    def data(self) -> bytes:
        pixels = np.ascontiguousarray(self.pixels())
        return _images.encode(pixels.view(np.uint8) if self.dtype == "float32" else pixels).data

    @property
    def encoding(self) -> str:
        return "png"

    def pixels(self) -> Array:
        try:
            return np.asarray(_open(self._data)).astype(self.dtype, casting="safe", copy=False).reshape(self.shape)
        except (OSError, ValueError, TypeError) as error:
            raise DamageError(f"A TIFF image cannot be decoded ({error}). Drop its field.") from None


class StoredTiff(Tiff):
    """One that is to be written as it is."""

    __slots__ = ()

    @classmethod
    def of_value(cls, value: Any) -> "StoredTiff":
        from PIL import Image

        if isinstance(value, Tiff):
            return cls(value._data, value.shape, value.dtype)  # noqa: SLF001
        pixels, file = np.atleast_3d(_images.pixels_of(value)), io.BytesIO()
        Image.fromarray(pixels[..., 0]).save(file, "tiff", compression="tiff_adobe_deflate")
        return cls(file.getvalue(), pixels.shape, pixels.dtype.name)

    @property
    def data(self) -> bytes:
        return self._data


def _open(content: bytes) -> Any:
    from PIL import Image

    try:
        return Image.open(io.BytesIO(content), formats=("TIFF",))
    except (OSError, Image.DecompressionBombError):
        raise DamageError("An image is not a TIFF file that can be read. Drop its field.") from None
