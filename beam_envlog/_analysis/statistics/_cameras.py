"""Looks at each frame of a camera once, for its statistics and for its faults."""

import itertools
from collections.abc import Callable, Iterator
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
_STACKED_FRAMES = 8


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
    counts, found = np.zeros((3, 256), np.int64), list[tuple[int, bool, bool]]()
    first_of_run: Any = None
    for frames in _stacks(map(_images.thinned, column)):
        own_counts, every_cell = _counts_and_cells(frames)
        counts += own_counts
        may_be_blank = (np.ptp(every_cell[..., 1], axis=1) < _BLANK_NOISE).tolist()
        for pixels, cells, is_even in zip(frames, every_cell, may_be_blank):
            is_new = len(found) in starts or len(cells) != len(first_of_run) or _is_change(np.abs(cells - first_of_run))
            first_of_run = cells if is_new else first_of_run
            found.append((_checksum(pixels), is_even and _is_blank(pixels), is_new))
    add_counts(counts)
    checksums, blanks, is_new = np.array(found, np.int64).T
    return Prints(checksums, blanks.astype(bool), is_new.astype(bool))


def _stacks(frames: Iterator[Array]) -> Iterator[Array]:
    """A few neighbours of one size at a time, as each call of Pillow costs more than one small frame does."""
    for _, alike in itertools.groupby(frames, np.shape):
        while some := list(itertools.islice(alike, _STACKED_FRAMES)):
            yield np.stack(some)


def _counts_and_cells(frames: Array) -> tuple[Array, Array]:
    """How often each level occurs in each channel, and the cells' means as `[frames, cells, 3]`."""
    from PIL import Image

    count, height, width, _ = frames.shape
    side = max(1, min(height, max(height, width) // _CELLS))
    strip = whole_rows = Image.fromarray(frames.reshape(-1, width, 3))
    if height % side:  # No cell may reach into the next frame.
        whole_rows = Image.fromarray(frames[:, : height - height % side].reshape(-1, width, 3))
    cells = np.asarray(whole_rows.reduce(side)).reshape(count, -1, 3)
    return np.array(strip.histogram()).reshape(3, 256), cells.astype(np.int16)


def _is_change(moves: Array) -> bool:
    largest = moves.max()
    return bool(largest > _EDGE_NOISE or (largest > _CODEC_NOISE and moves.mean() > _MEAN_NOISE))


def _is_blank(pixels: Array) -> bool:
    return all(np.ptp(pixels[..., channel]) < _BLANK_NOISE for channel in range(3))


def _checksum(pixels: Array) -> int:
    return isal_zlib.crc32(np.ascontiguousarray(pixels).data)


def displayable(pixels: Array, side: int) -> Array:
    """At most this large, in 8 bits, and grey or RGB."""
    step = -(-max(pixels.shape[:2]) // side)
    pixels = np.atleast_3d(pixels[::step, ::step])
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8 or (
        pixels.ndim == 2 and 0 < pixels.max() < 32
    ):  # Depth or a mask would look black as it is.
        pixels = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
        pixels = ((pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))).astype(np.uint8)
    return np.ascontiguousarray(pixels)
