"""Decodes the usual kind of JPEG without Pillow's parser, which takes a fifth of the time of a small picture."""

from typing import Any

_MOST_SIDE = 4096  # Larger pictures gain nothing, and go through Pillow's check of their size.
_START, _BASELINE_FRAME = b"\xff\xd8", 0xC0
# These are tables, comments and the segments of applications. Each says how long it is.
_PASSED_OVER = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))


def _is_plain(data: bytes, height: int, width: int) -> bool:
    """Whether it has three channels of 8 bits and this size. The decoder trusts the size that it is told."""
    if data[:2] != _START:
        return False
    position = 2
    while len(head := data[position : position + 4]) == 4 and head[0] == 0xFF and head[2:] >= b"\x00\x02":
        if head[1] == _BASELINE_FRAME:
            return data[position + 4 : position + 10] == b"\x08%b%b\x03" % (height.to_bytes(2), width.to_bytes(2))
        if head[1] not in _PASSED_OVER:
            break
        position += 2 + int.from_bytes(head[2:])
    return False


def plain_picture(data: bytes, shape: tuple[int, ...]) -> Any:
    """Pillow's image, or None for any other file, and for a damaged one."""
    from PIL import Image

    if shape[2:] != (3,) or not 0 < min(shape) <= max(shape) <= _MOST_SIDE or not _is_plain(data, *shape[:2]):
        return None
    image = Image.new("RGB", (shape[1], shape[0]), None)
    try:
        image.frombytes(data, "jpeg", "RGB", "")
    except ValueError:
        return None
    return image
