"""What an MP4 file says of its video that PyAV tells only once a frame is decoded."""

import math
import os
import struct
from collections.abc import Iterator
from typing import Any

_MOST_BOXES = 64


def boxes(file: Any, start: int, stop: int, kind: bytes) -> Iterator[tuple[int, int]]:
    """Where the content of each box of this kind starts and ends."""
    for _ in range(_MOST_BOXES):
        file.seek(start)
        if start + 8 > stop or len(head := file.read(16)) < 8:
            return
        size, length = int.from_bytes(head[:4]), 8
        size, length = (int.from_bytes(head[8:]), 16) if size == 1 else (size or stop - start, length)
        if head[4:8] == kind:
            yield start + length, min(start + size, stop)
        start += max(size, length)


def rotation(file: Any) -> int:
    """By how many degrees clockwise a player turns the frames. It leaves the file at its start."""
    angles = [0]
    for movie in boxes(file, 0, file.seek(0, os.SEEK_END), b"moov"):
        for track in boxes(file, *movie, b"trak"):
            for start, stop in boxes(file, *track, b"tkhd"):
                if stop - start >= 44:  # The header ends with a matrix of nine numbers, the width and the height.
                    file.seek(stop - 44)
                    cosine, sine = struct.unpack(">ii", file.read(8))
                    angles.append(round(math.degrees(math.atan2(sine, cosine))) % 360)
        break
    file.seek(0)
    return max(angles)
