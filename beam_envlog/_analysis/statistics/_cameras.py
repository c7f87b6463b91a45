"""Looks at each frame of a camera once, for its statistics and for its faults."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from beam_envlog._model import _images
from beam_envlog._model._columns import Array

_CELLS = 20  # Frames of lossy video are compared by the means of about this many cells along their longer side.
_CODEC_NOISE = 3  # A codec moves the mean of a cell by up to this many levels when it is given the same frame again.
# When it changes its quantiser, a few cells at sharp edges move further, and the cells on average hardly at all.
_EDGE_NOISE, _MEAN_NOISE = 10, 0.25
_BLANK_NOISE = 4


class Prints(NamedTuple):
    """Each has a value for every frame."""

    checksums: Array
    is_blank: Array
    is_new: Array  # The frame differs from those just before it.


def look_at(
    column: Array, starts: Array, add_pixels: Callable[[Array], None], add_counts: Callable[[Array], None]
) -> Prints:
    """`starts` are the episodes' first rows. Of lossy video, the callbacks get only a sample of each frame's pixels."""
    if getattr(column[0], "is_lossy_video", False):
        return _look_at_video(column, set(starts.tolist()), add_counts)
    if column.dtype != object:
        add_pixels(column)
    found = []
    for pixels in map(_images.pixels_of, column):
        if column.dtype == object:
            add_pixels(pixels[np.newaxis])
        is_blank = (pixels[::8, ::8] == pixels[0, 0]).all() and (pixels == pixels[0, 0]).all()
        found.append((_checksum(pixels), is_blank))
    checksums, blanks = np.array(found, np.int64).T
    is_new = np.diff(checksums, prepend=-1) != 0
    is_new[starts] = True
    return Prints(checksums, blanks.astype(bool), is_new)


def _look_at_video(column: Array, starts: set[int], add_counts: Callable[[Array], None]) -> Prints:
    from PIL import Image

    counts, found = np.zeros((3, 256), np.int64), []
    first_of_run: Any = None
    for row, frame in enumerate(column):
        picture = Image.fromarray(pixels := _images.thinned(frame))
        counts += (own := np.array(picture.histogram()).reshape(3, 256))
        cells = np.frombuffer(picture.reduce(max(1, max(picture.size) // _CELLS)).tobytes(), np.uint8).astype(np.int16)
        is_new = row in starts or len(cells) != len(first_of_run) or _is_change(np.abs(cells - first_of_run))
        first_of_run = cells if is_new else first_of_run
        found.append((_checksum(pixels), np.count_nonzero(own) <= 3 * _BLANK_NOISE and _is_narrow(own), is_new))
    add_counts(counts)
    checksums, blanks, is_new = np.array(found, np.int64).T
    return Prints(checksums, blanks.astype(bool), is_new.astype(bool))


def _is_change(moves: Array) -> bool:
    largest = moves.max()
    return bool(largest > _EDGE_NOISE or (largest > _CODEC_NOISE and moves.mean() > _MEAN_NOISE))


def _is_narrow(counts: Array) -> bool:
    return all(np.ptp(np.flatnonzero(channel)) < _BLANK_NOISE for channel in counts)


def _checksum(pixels: Array) -> int:
    return isal_zlib.crc32(np.ascontiguousarray(pixels).data)
