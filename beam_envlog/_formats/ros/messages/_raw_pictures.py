"""The pixels of an uncompressed picture. Colours become RGB without alpha, and all else keeps its values."""

import re
from typing import Any

import numpy as np

from beam_envlog._formats.ros.messages import _reading
from beam_envlog._model._columns import Array
from beam_envlog._system._limits import MAX_FRAME_SIDE
from beam_envlog.errors import _MalformedError

_CHANNELS = re.compile(r"(rgba?|bgra?|mono|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)")
_SINGLE = {"8uc1": "u1", "16uc1": "u2", "16sc1": "i2", "32sc1": "i4", "32fc1": "f4", "64fc1": "f8"}
_OPENCV_COLOURS = {"8uc3": "bgr8", "8uc4": "bgra8"}
# These are the places of the first Y, of U and of V among the four bytes of two pixels.
_PACKED_YUV = {"yuv422": (1, 0, 2), "uyvy": (1, 0, 2), "yuv422_yuy2": (0, 1, 3), "yuyv": (0, 1, 3), "yuy2": (0, 1, 3)}


def check_size(height: int, width: int) -> None:
    if not 0 < min(height, width) <= max(height, width) <= MAX_FRAME_SIDE:
        raise _MalformedError(f"a picture of {height} by {width} is empty, or past the limit of {MAX_FRAME_SIDE:,}")


def pixels(message: Any, is_big_endian: bool) -> Array:
    """They are `[height, width, channels]`, and may share the message's memory and byte order."""
    height, width, step = (int(message[name]) for name in ("height", "width", "step"))
    check_size(height, width)
    data = np.frombuffer(_reading.octets(message["data"]), np.uint8)
    encoding = _reading.text(message["encoding"]).strip().lower()
    encoding = _OPENCV_COLOURS.get(encoding, encoding)

    def plane(code: str, channels: int, rows: int = height) -> Array:
        dtype = np.dtype((">" if is_big_endian else "<") + code)
        used = width * channels * dtype.itemsize
        if step < used or len(data) != rows * step:
            raise _MalformedError(f"{len(data):,} bytes in rows of {step} are not {height} by {width} in {encoding}")
        return data.reshape(rows, step)[:, :used].view(dtype).reshape(rows, width, channels)

    if encoding in _SINGLE:
        return plane(_SINGLE[encoding], 1)
    if found := _CHANNELS.fullmatch(encoding):
        order, code = found[1], "u1" if found[2] == "8" else "u2"
        if order.startswith("bayer"):
            return demosaiced(plane(code, 1)[..., 0], order[-4:])
        if order == "mono":
            return plane(code, 1)
        return plane(code, len(order))[..., slice(3) if order[0] == "r" else slice(2, None, -1)]
    if encoding in _PACKED_YUV and width % 2 == 0:
        row, (y, u, v) = plane("u1", 2).reshape(height, -1), _PACKED_YUV[encoding]
        return _rgb(row[:, y::2], row[:, u::4].repeat(2, 1), row[:, v::4].repeat(2, 1))
    if encoding in ("nv12", "nv21") and width % 2 == height % 2 == 0:
        planes = plane("u1", 1, height * 3 // 2)[..., 0]
        first, second = (planes[height:, start::2].repeat(2, 0).repeat(2, 1) for start in (0, 1))
        return _rgb(planes[:height], *((first, second) if encoding == "nv12" else (second, first)))
    raise _MalformedError(f"a picture of {height} by {width} in {encoding!r} is not supported")


def _rgb(y: Array, u: Array, v: Array) -> Array:
    """By BT.601 in its limited range, as cv_bridge converts."""
    light = np.float32(1.164) * np.maximum(y.astype(np.float32) - 16, 0)
    blue, red = u.astype(np.float32) - 128, v.astype(np.float32) - 128
    colours = np.stack([light + 1.596 * red, light - 0.813 * red - 0.391 * blue, light + 2.018 * blue], axis=-1)
    return np.asarray(np.rint(colours).clip(0, 255), np.uint8)


def demosaiced(mosaic: Array, pattern: str) -> Array:
    """Each missing colour is the mean of its nearest samples. `pattern` has the colours of the first 2 by 2 pixels."""
    if min(mosaic.shape) < 2:
        raise _MalformedError("a Bayer picture is smaller than its pattern")
    colours = np.empty((*mosaic.shape, 3), mosaic.dtype.name)
    for channel, colour in enumerate("rgb"):
        samples = np.zeros(mosaic.shape, np.uint32)
        for row, column in (divmod(place, 2) for place, own in enumerate(pattern) if own == colour):
            samples[row::2, column::2] = mosaic[row::2, column::2]
        wide = np.pad(samples, 1, "reflect")
        if colour == "g":
            total = 4 * samples + wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]
        else:
            across = wide[:, :-2] + 2 * wide[:, 1:-1] + wide[:, 2:]
            total = across[:-2] + 2 * across[1:-1] + across[2:]
        colours[..., channel] = (total + 2) // 4
    return colours
