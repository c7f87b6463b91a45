"""Looks at each frame of a camera once, for its statistics and for its faults."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from beam_envlog._model import _images
from beam_envlog._model._columns import Array
from beam_envlog._model._picture_layout import Layout, PictureField, white_of

_CELLS = 20  # Frames of lossy video are compared by the means of about this many cells along their longer side.
_CODEC_NOISE = 3  # A codec moves the mean of a cell by up to this many levels when it is given the same frame again.
# When it changes its quantiser, a few cells at sharp edges move further, and the cells on average hardly at all.
_EDGE_NOISE, _MEAN_NOISE = 10, 0.25
_BLANK_NOISE = 4
_STACKED_FRAMES = 8
_FRAMES_FOR_WHITE = 16
_DARKEST_MASK = 32


class Prints(NamedTuple):
    """Each has a value for every frame."""

    checksums: Array
    is_blank: Array
    is_new: Array  # The frame differs from those just before it.


def look_at(
    column: Array,
    layout: Layout,
    starts: Array,
    add_pixels: Callable[[Array], None],
    add_counts: Callable[[Array], None],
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
        frame, checksum = layout.newest(pixels), _checksum(pixels)
        is_blank = (frame[::8, ::8] == frame[0, 0]).all() and (frame == frame[0, 0]).all()
        found.append((checksum, _checksum(frame) if layout.num_frames > 1 else checksum, is_blank))
    checksums, of_newest, blanks = np.array(found, np.int64).T
    is_new = np.diff(of_newest, prepend=-1) != 0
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


class Display:
    """Shows the values of one column."""

    def __init__(self, field: PictureField, column: Array) -> None:
        self.field, self.column = field, column
        # One dark frame of floats would not show whether white is 1 or 255.
        some = column[:: -(-len(column) // _FRAMES_FOR_WHITE)]
        floats = (value for value in some if isinstance(value, np.ndarray) and value.dtype.kind == "f")
        self._white = 255 if not field.is_depth and 255 in map(white_of, floats) else 1

    def has_picture(self, row: int) -> bool:
        return self.field.layout(self.column[row]) is not None

    def pixels(self, row: int, side: int) -> Array:
        """Its newest frame, at most this large, in 8 bits, and grey or RGB."""
        layout = self.field.layout(self.column[row])
        assert layout
        step = -(-max(layout.height, layout.width) // side)
        pixels = layout.newest(_images.pixels_of(self.column[row]))[::step, ::step]
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
        is_dark_mask = self.field.is_depth and pixels.ndim == 2 and 0 < pixels.max() < _DARKEST_MASK
        if pixels.dtype == np.uint8 and not is_dark_mask:
            return np.ascontiguousarray(pixels)
        values = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
        if not self.field.is_depth and (white := white_of(values)):
            values = np.rint(values * (255 / max(white, self._white)))
        else:  # Depth, a mask or a normalised camera would look black as it is.
            values = (values - values.min()) * (255 / (np.ptp(values) or 1))
        return np.ascontiguousarray(values, np.uint8)
