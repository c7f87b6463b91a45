"""Makes the values of a camera or a depth map fit to be shown, on one scale for all of its frames."""

import functools

import numpy as np

from beam_envlog._model import _images
from beam_envlog._model._columns import Array
from beam_envlog._model._picture_layout import PictureField, white_of

_SAMPLED_FRAMES, _SAMPLED_SIDE = 16, 128
_DARKEST_MASK = 32
# These run from near to far. Each is brighter than the one before, and none is the black of a pixel without a value.
DEPTH_COLOURS = ((60, 20, 110), (50, 95, 175), (30, 160, 150), (130, 205, 80), (250, 235, 60))
_RAMP = np.stack([np.interp(np.arange(256), np.linspace(0, 255, 5), own) for own in zip(*DEPTH_COLOURS)], axis=1)


class Display:
    """Shows the values of one column."""

    def __init__(self, field: PictureField, column: Array) -> None:
        self.field, self.column = field, column

    def has_picture(self, row: int) -> bool:
        return self.field.layout(self.column[row]) is not None

    def _frame(self, row: int, side: int) -> Array:
        layout = self.field.layout(self.column[row])
        assert layout
        step = -(-max(layout.height, layout.width) // side)
        return layout.newest(_images.pixels_of(self.column[row]))[::step, ::step]

    @functools.cached_property
    def _sampled_rows(self) -> list[int]:
        rows = [row for row in range(len(self.column)) if self.has_picture(row)]
        return sorted({*rows[:: -(-len(rows) // _SAMPLED_FRAMES) or 1], *rows[-1:]})

    @functools.cached_property
    def _sample(self) -> Array:
        frames = (self._frame(row, _SAMPLED_SIDE).ravel() for row in self._sampled_rows)
        values = np.concatenate([np.zeros(0, np.uint8), *frames])
        return np.asarray(values[np.isfinite(values)])

    @functools.cached_property
    def _first(self) -> tuple[np.dtype[np.generic], int]:
        """The type and the channels of its frames."""
        value = next((self.column[row] for row in range(len(self.column)) if self.has_picture(row)), np.zeros((1, 1)))
        layout = self.field.layout(value)
        return np.dtype(value.dtype), layout.channels if layout else 1

    @functools.cached_property
    def _white(self) -> int | None:
        """It is None for values that are no brightness. One dark frame of floats would not show that."""
        dtype, channels = self._first
        if self.field.is_depth and dtype == np.uint8:
            return 255 if channels > 1 or self._sample.max(initial=0) >= _DARKEST_MASK else None
        if self.field.is_depth:
            return None
        return 255 if dtype == np.uint8 or not len(self._sample) else white_of(self._sample)

    @functools.cached_property
    def scale(self) -> tuple[float, float] | None:
        """The values at the two ends of its colours, unless they are plain brightness."""
        if self._white:
            return None
        values = self._sample[self._sample != 0] if self.field.is_depth else self._sample
        return (float(values.min()), float(values.max())) if len(values) else (0, 0)

    @property
    def has_depth_colours(self) -> bool:
        return self.field.is_depth and self._first[1] == 1 and self.scale is not None

    @functools.cached_property
    def newest_channel(self) -> int | None:
        """Where the channels are a stack of grey frames, each takes its neighbour's place in the next row."""
        if (channels := self._first[1]) < 3 or (channels == 3 and self.column.dtype == object):
            return None
        rows = [row for row in self._sampled_rows if row + 1 < len(self.column) and self.has_picture(row + 1)]
        pairs = [(self._frame(row, _SAMPLED_SIDE), self._frame(row + 1, _SAMPLED_SIDE)) for row in rows]
        changed = [(old, new) for old, new in pairs if old.shape == new.shape and not np.array_equal(old, new)]
        for newest, order in ((-1, slice(None)), (0, slice(None, None, -1))):
            if changed and all(np.array_equal(a[..., order][..., 1:], b[..., order][..., :-1]) for a, b in changed):
                return newest
        return None

    @functools.cached_property
    def shows_channels_apart(self) -> bool:
        """A fourth channel that is not opaque means something, and the other three may then be no colours."""
        if self._first[1] != 4 or self.newest_channel is not None:
            return False
        return any((self._frame(row, _SAMPLED_SIDE)[..., 3] != self._white).any() for row in self._sampled_rows)

    def pixels(self, row: int, side: int) -> Array:
        """Its newest frame, at most this large, in 8 bits, and grey or RGB."""
        pixels = self._frame(row, side // 2 if self.shows_channels_apart else side)
        if self.newest_channel is not None:
            pixels = pixels[..., self.newest_channel]
        elif self.shows_channels_apart:
            pixels = np.block([[pixels[..., n] for n in pair] for pair in ((0, 1), (2, 3))])
        else:
            pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
        if pixels.dtype == np.uint8 and self._white:
            return np.ascontiguousarray(pixels)
        low, high = self.scale or (0, self._white or 1)
        values = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0)
        levels = np.rint((values - low) * (255 / (high - low or 1))).clip(0, 255).astype(np.uint8)
        if self.has_depth_colours:
            return np.asarray(_RAMP[levels] * (values != 0)[..., np.newaxis], np.uint8)
        return np.ascontiguousarray(levels)
