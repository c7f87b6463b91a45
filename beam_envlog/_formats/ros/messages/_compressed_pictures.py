"""Compressed pictures and depth maps. A JPEG or PNG file that shows the true values keeps its bytes."""

import io
import struct

import numpy as np

from beam_envlog._formats.ros.messages import _raw_pictures
from beam_envlog._model import _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog.errors import _MalformedError

_PNG, _JPEG, _JPEG_END = b"\x89PNG", b"\xff\xd8", b"\xff\xd9"
_PNG_BITS_AT = 24
_DEPTH_HEADER = struct.Struct("<iff")
_MOST_NIBBLES = 11  # These hold a number of 32 bits.


def picture(data: bytes, said: str, likely_shape: tuple[int, ...]) -> EncodedImage:
    """`said` is the message's format, such as "rgb8; jpeg compressed bgr8"."""
    source, _, how = (part.strip() for part in said.lower().partition(";"))
    if "compresseddepth" in how:
        return _depth(data, source, is_rvl="rvl" in how)
    if data.startswith(_JPEG) and data.rfind(_JPEG_END) < 0:
        raise _MalformedError("its JPEG is cut off")
    is_likely = _images.is_plain(data, likely_shape)
    image = EncodedImage(data, likely_shape, "uint8") if is_likely else _file(data)
    if source in ("16uc1", "32fc1") and image.dtype == "uint8":
        raise _MalformedError("its depths were compressed to 8 bits, and have lost their unit")
    if source.startswith("bayer_") and image.shape[2] == 1:
        if image.dtype != "uint8" or sorted(pattern := source[6:10]) != sorted("rggb"):
            raise _MalformedError(f"a compressed picture in {source!r} is not supported")
        return _images.encode(_raw_pictures.demosaiced(image.pixels()[..., 0], pattern))
    return image


def _file(data: bytes) -> EncodedImage:
    from PIL import Image

    if data.startswith(_PNG) and data.rfind(b"IEND") < 0:
        raise _MalformedError("its PNG is cut off")
    try:
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP"))
        _raw_pictures.check_size(image.height, image.width)
        if image.mode.startswith("I"):
            return EncodedImage(data, (image.height, image.width, 1), "uint16")
        has_bytes = data.startswith(_JPEG) or (data.startswith(_PNG) and data[_PNG_BITS_AT] == 8)
        if has_bytes and image.mode in ("L", "RGB"):
            return EncodedImage(data, (image.height, image.width, len(image.mode)), "uint8")
        pixels = np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
        return _images.encode(np.atleast_3d(pixels))
    except Image.DecompressionBombError:
        raise _MalformedError("its picture is past the limit on pixels") from None
    except (OSError, SyntaxError):
        raise _MalformedError("it holds no JPEG, PNG or WebP file that can be read") from None


def _depth(data: bytes, source: str, is_rvl: bool) -> EncodedImage:
    has_header = not data.startswith(_PNG)
    content = data[_DEPTH_HEADER.size * has_header :]
    image = _images.encode(_rvl(content)) if is_rvl else _file(content)
    if image.dtype == "uint16" and source in ("16uc1", "mono16"):
        return image
    if image.dtype != "uint16" or source != "32fc1" or not has_header:
        raise _MalformedError(f"its compressed depth in {source!r} has no known unit")
    _, scale, offset = _DEPTH_HEADER.unpack_from(data)
    codes = image.pixels()
    with np.errstate(divide="ignore", invalid="ignore"):
        metres = (np.float32(scale) / (codes.astype(np.float32) - np.float32(offset))).astype("<f4")
    metres[codes == 0] = np.nan
    # A PNG keeps a float's four bytes in its four channels, so a long episode need not be held as pixels.
    return EncodedImage(_images.encode(metres.view(np.uint8)).data, metres.shape, "float32")


def _rvl(content: bytes) -> Array:
    """Runs of zeros alternate with runs of differences, all as numbers of three bits to a nibble."""
    width, height = struct.unpack_from("<II", content)
    _raw_pictures.check_size(height, width)
    octets = np.frombuffer(content, "<u4", (len(content) - 8) // 4, 8).astype(">u4").view(np.uint8)
    nibbles = np.stack([octets >> 4, octets & 15], axis=1).ravel()
    ends = np.flatnonzero(nibbles < 8) + 1
    sizes = np.diff(ends, prepend=0)
    if not len(ends) or sizes.max() > _MOST_NIBBLES:
        raise _MalformedError("its RVL is damaged")
    shifts = 3 * (np.arange(ends[-1]) - np.repeat(ends - sizes, sizes))
    numbers = np.add.reduceat((nibbles[: ends[-1]] & 7).astype(np.int64) << shifts, ends - sizes)
    is_measured, is_difference = np.zeros(height * width, bool), np.zeros(len(numbers), bool)
    at = pixel = 0
    while pixel < height * width and at + 2 <= len(numbers):
        zeros, count = numbers[at : at + 2].tolist()
        is_measured[pixel + zeros : pixel + zeros + count] = is_difference[at + 2 : at + 2 + count] = True
        at, pixel = at + 2 + count, pixel + zeros + count
    if pixel != height * width or at > len(numbers):
        raise _MalformedError("its RVL does not fill its picture")
    depths, zigzag = np.zeros(height * width, np.uint16), numbers[is_difference]
    depths[is_measured] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1)).astype(np.uint16)
    return depths.reshape(height, width, 1)
