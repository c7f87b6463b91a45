"""Operations on images."""

from collections.abc import Callable
from typing import Any

import numpy as np

from beam_envlog._formats._segment import field_names
from beam_envlog._model import _columns, _images, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, at_least_one, columns_of, rebuilt


def _change_images(episode: Episode, fields: Names | None, change: Callable[[str, Any], Any]) -> Episode:
    """Changes each field that is named itself, and whatever looks like an image in the named groups or anywhere."""
    named = None if fields is None else field_names(fields)

    def apply(path: Path, column: Array) -> Array:
        name = _tree.name_of(path)
        in_scope = named is None or _tree.is_within(name, named)
        if name not in (named or ()) and not (in_scope and _images.holds_images(column)):
            return column
        return _columns.object_array([None if value is None else change(name, value) for value in column])

    return rebuilt(episode, _tree.map_paths(apply, columns_of(episode)))


def resize_images(episode: Episode, height: int, width: int, fields: Names | None = None) -> Episode:
    """Resizes images `[H, W]` or `[H, W, C]` with Pillow's bilinear filter, which also smooths when it shrinks."""
    from PIL import Image

    at_least_one(height=height, width=width)

    def resized(plane: Array) -> Array:
        return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))

    def resize(name: str, value: Any) -> Any:
        if getattr(value, "shape", ())[:2] == (height, width):
            return value
        pixels = value.pixels() if isinstance(value, EncodedImage) else value
        if not isinstance(pixels, np.ndarray) or pixels.ndim not in (2, 3) or pixels.dtype == object:
            raise UsageError(f"{name} is not an image of shape [H, W] or [H, W, C]. Name only images.")
        if pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)):
            return resized(pixels)
        planes = np.moveaxis(np.atleast_3d(pixels).astype(np.float32), 2, 0)  # apart, so that none acts as alpha
        result = np.stack([resized(plane) for plane in planes], axis=2).reshape(height, width, *pixels.shape[2:])
        return (result if pixels.dtype.kind == "f" else np.rint(result)).astype(pixels.dtype)

    return _change_images(episode, fields, resize)


def check_encoding(encoding: str, quality: int) -> None:
    if encoding not in ("png", "jpeg") or not 1 <= quality <= 100:
        raise UsageError(f"Images are 'png' or 'jpeg' with a quality of 1 to 100, not {encoding!r} with {quality}.")


def encode_images(episode: Episode, encoding: str = "png", fields: Names | None = None, quality: int = 95) -> Episode:
    """Has writers store images as PNG or JPEG files. `Episode.steps` still gives their pixels.

    With "jpeg", images that JPEG cannot hold (16 bits, or four channels) become PNG.
    """
    check_encoding(encoding, quality)

    def encode(name: str, value: Any) -> EncodedImage:
        if isinstance(value, EncodedImage):
            if value.encoding == encoding or not _images.can_encode(value.shape, np.dtype(value.dtype), encoding):
                return value
            value = value.pixels()
        if not isinstance(value, np.ndarray) or not _images.can_encode(value.shape, value.dtype):
            raise UsageError(f"{name} is not uint8 with 1, 3 or 4 channels, or uint16 with one. Name only such images.")
        return _images.encode(
            value, encoding if _images.can_encode(value.shape, value.dtype, encoding) else "png", quality
        )

    return _change_images(episode, fields, encode)
