"""Looks at each frame of a camera once, for its statistics, its faults and its timing."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from beam_envlog._model import _columns, _images, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._picture_layout import Layout, PictureField
from beam_envlog._model._tree import Path
from beam_envlog._video import _frames

_CELLS = 16  # Frames are compared by the means of about this many cells along their longer side.
_CODEC_BLOCK = 8  # Cells of whole blocks average out a codec's errors best.
_SAMPLES = 4  # Of an exact frame, a cell takes at least this many pixels along each side.
_CODEC_NOISE = 3  # A codec moves the mean of a cell by up to this many levels when it is given the same frame again.
# When it changes its quantiser, a few cells at sharp edges move further, and the cells on average hardly at all.
_EDGE_NOISE, _MEAN_NOISE = 10, 0.25
# A key frame is quantised anew. That moves all cells, and none by more than so many times the mean, or by these levels.
_KEY_SPREAD, _KEY_NOISE, _KEY_COLOUR_NOISE = 8, 10.5, 40
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BLANK_NOISE = 4
_STACKED_FRAMES = 8
_LEAST_ROWS = 4  # In fewer rows, stillness means nothing.
_LEAST_FROZEN_ROWS = 30  # A shorter freeze counts only if it is the whole episode.


class Prints(NamedTuple):
    """Each of the first four has a value for every frame."""

    checksums: Array
    is_blank: Array
    is_new: Array  # The frame differs from those just before it.
    cells: list[Array]  # These are the brightness of its cells.
    is_lossy: bool

    def freeze(self, start: int, stop: int) -> range:
        """The steps of the episode in these rows at which the camera is frozen."""
        length = stop - start
        changes = np.append(np.flatnonzero(self.is_new[start:stop]), length)
        steps = range(*changes[(longest := int(np.diff(changes).argmax())) : longest + 2].tolist())
        is_long = 2 * len(steps) > length and len(steps) >= _LEAST_FROZEN_ROWS
        return steps if is_long or len(steps) == length >= _LEAST_ROWS else range(0)


def may_freeze(picture: PictureField, column: Array) -> bool:
    """Whether it has a picture in every row, and is a camera, or depth in whole numbers as a sensor gives it."""
    is_sensed = _columns.is_regular(column) and np.dtype(column[0].dtype).kind == "u"
    return is_sensed or (column.dtype != object and not picture.is_depth)


def of_cameras(block: Block) -> dict[Path, Prints]:
    found = {}
    for path, picture in _roles.pictures(block.legend, block.columns).items():
        column = _tree.get(block.columns, path)
        if picture.is_depth or block.legend.goes_with_action(path) or not may_freeze(picture, column):
            continue
        if layout := picture.layout(column[0]):
            found[path] = look_at(column, layout, block.bounds[:-1])
    return found


def look_at(
    column: Array,
    layout: Layout,
    starts: Array,
    add_pixels: Callable[[Array], None] | None = None,
    add_counts: Callable[[Array], None] | None = None,
) -> Prints:
    """`starts` are the episodes' first rows. Of lossy video, the callbacks get only a sample of each frame's pixels."""
    if getattr(column[0], "is_lossy_video", False):
        return _look_at_video(column, set(starts.tolist()), add_counts)
    if add_pixels and column.dtype != object:
        add_pixels(column)
    found = []

    def samples() -> Iterator[Array]:
        for pixels in map(_images.pixels_of, column):
            if add_pixels and column.dtype == object:
                add_pixels(pixels[np.newaxis])
            frame, checksum = layout.newest(pixels), _checksum(pixels)
            is_blank = (frame[::8, ::8] == frame[0, 0]).all() and (frame == frame[0, 0]).all()
            found.append((checksum, _checksum(frame) if layout.num_frames > 1 else checksum, is_blank))
            step = max(1, max(frame.shape[:2]) // (_CELLS * _SAMPLES))
            yield frame[::step, ::step, :3]

    cells = [own for frames in _stacks(samples()) for own in _exact_cells(frames)]
    checksums, of_newest, blanks = np.array(found, np.int64).T
    is_new = np.diff(of_newest, prepend=-1) != 0
    is_new[starts] = True
    return Prints(checksums, blanks.astype(bool), is_new, cells, is_lossy=False)


def _exact_cells(frames: Array) -> Array:
    count, height, width, channels = frames.shape
    side = max(1, min(height, width, max(height, width) // _CELLS))
    rows = frames[:, : height - height % side, : width - width % side].reshape(count, height // side, side, -1)
    weights = np.tile(_LUMA if channels == 3 else np.full(channels, 1 / channels, np.float32), side) / side**2
    with np.errstate(all="ignore"):
        cells = rows.sum(axis=2, dtype=np.float32).reshape(-1, side * channels) @ weights
    return np.where(np.isfinite(cells), cells, 0).reshape(count, -1)


def _look_at_video(column: Array, starts: set[int], add_counts: Callable[[Array], None] | None) -> Prints:
    from PIL import Image

    counts, found, brightness = np.zeros(3 * 256, np.int64), list[tuple[int, bool, bool]](), list[Array]()
    first_of_run: Any = None
    for frames in _frames.thinned_stacks(column, _STACKED_FRAMES):
        if add_counts:  # Pillow keeps four bytes for a pixel, so it takes these without a copy.
            size = frames.shape[2], len(frames) * frames.shape[1]
            counts += Image.frombuffer("RGBX", size, np.ascontiguousarray(frames), "raw", "RGBX", 0, 1).histogram()[
                : len(counts)
            ]
        every_cell = _coloured_cells(frames)
        brightness += list(every_cell @ _LUMA)
        may_be_blank = (np.ptp(every_cell[..., 1], axis=1) < _BLANK_NOISE).tolist()
        for pixels, cells, is_even in zip(frames, every_cell, may_be_blank):
            is_new = len(found) in starts or len(cells) != len(first_of_run) or _is_change(cells - first_of_run)
            first_of_run = cells if is_new else first_of_run
            found.append((_checksum(pixels), is_even and _is_blank(pixels), is_new))
    if add_counts:
        add_counts(counts.reshape(3, 256))
    checksums, blanks, is_new = np.array(found, np.int64).T
    return Prints(checksums, blanks.astype(bool), is_new.astype(bool), brightness, is_lossy=True)


def _coloured_cells(frames: Array) -> Array:
    """The mean red, green and blue of each cell, in whole levels."""
    count, height, width, channels = frames.shape
    blocks = max(1, round(max(height, width) / _CELLS / _CODEC_BLOCK))
    side = max(1, min(blocks * _CODEC_BLOCK, min(height, width) // 4))
    rows = frames[:, : height - height % side, : width - width % side].reshape(count, height // side, side, -1)
    sums = rows.sum(axis=2, dtype=np.uint16).astype(np.float32).reshape(-1, side * channels)
    sums = sums @ np.tile(np.eye(channels, 3, dtype=np.float32), (side, 1))
    return np.asarray(np.floor(sums / side**2 + 0.5).reshape(count, -1, 3))


def _stacks(frames: Iterator[Array]) -> Iterator[Array]:
    """A few neighbours of one size at a time, as each call of NumPy costs more than one small frame does."""
    for _, alike in itertools.groupby(frames, np.shape):
        while some := list(itertools.islice(alike, _STACKED_FRAMES)):
            yield np.stack(some)


def _is_change(moves: Array) -> bool:
    """Whether cells have moved by more than a codec would move those of one picture."""
    sizes = np.abs(moves)
    if not _CODEC_NOISE < (largest := sizes.max()) <= _KEY_COLOUR_NOISE:
        return bool(largest > _CODEC_NOISE)
    if largest <= _EDGE_NOISE and sizes.sum() <= _MEAN_NOISE * sizes.size:
        return False
    luma = np.abs(moves @ _LUMA)  # Colour is quantised far more coarsely than brightness.
    return bool(luma.max() > min(_KEY_NOISE, _CODEC_NOISE + _KEY_SPREAD * luma.sum() / len(luma)))


def _is_blank(pixels: Array) -> bool:
    return all(np.ptp(pixels[..., channel]) < _BLANK_NOISE for channel in range(3))


def _checksum(pixels: Array) -> int:
    return isal_zlib.crc32(np.ascontiguousarray(pixels).data)
