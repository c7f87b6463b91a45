"""How a field holds its pictures: with channels first or last, alone or stacked, as bytes or as floats."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._model._images import LEAST_SIDE, EncodedImage

CHANNELS = (1, 3, 4)
_MOST_STACKED = 64  # With more channels than this, an array is taken for a map of features.


class Layout(NamedTuple):
    """The axes of one value are `before`, its height, its width and `after`."""

    before: tuple[int, ...]
    height: int
    width: int
    after: tuple[int, ...]
    is_grey: bool = False  # Each frame is known to have one channel, whatever the shape suggests.

    @classmethod
    def of(cls, shape: tuple[int, ...], is_grey: bool = False) -> "Layout | None":
        """The picture lies on the two neighbouring axes that hold the most. It is None with fewer than two."""
        places = range(max(0, len(shape) - 4), len(shape) - 1)
        if not places or 0 in shape:
            return None
        if len(shape) > 2 and shape[-1] in CHANNELS and (len(shape) == 3 or min(shape[-3:-1]) >= LEAST_SIDE):
            places = range(len(shape) - 3, len(shape) - 2)

        def likelihood(place: int) -> tuple[int, ...]:
            height, width = shape[place : place + 2]
            return min(height, width), height == width, height * width, -place

        first = max(places, key=likelihood)
        return cls(shape[:first], shape[first], shape[first + 1], shape[first + 2 :], is_grey)

    @property
    def is_usual(self) -> bool:
        """Whether it is one picture as image files have it, `[H, W]` or `[H, W, C]`."""
        return not self.before and not self.is_grey and self.after in ((), *((size,) for size in CHANNELS))

    @property
    def has_channels_last(self) -> bool:
        return len(self.after) == 1

    @property
    def is_plausible(self) -> bool:
        """Whether an array of this shape is likelier to be pictures than a table."""
        depth = math.prod(self.after) * math.prod(self.before[-1:])
        least = LEAST_SIDE if self.num_frames == 1 else 2 * LEAST_SIDE
        return min(self.height, self.width) >= least and (depth <= _MOST_STACKED or self.after[:1] in ((1,), (3,)))

    @property
    def channels(self) -> int:
        """Of each frame. Several frames on the axis of the channels, as in `[9, H, W]`, are in colour if they can
        be.
        """
        size = 1 if self.is_grey else (self.after or self.before[-1:] or (1,))[0]
        if size in (1, 3) or (size == 4 and self.after == (4,)):
            return size
        return 3 if size % 3 == 0 and len(self.after) < 2 else 1

    @property
    def num_frames(self) -> int:
        """The frames in one value. The last is the newest."""
        return math.prod((*self.before, *self.after)) // self.channels

    def frames(self, pixels: Array) -> Array:
        """One value as `[num_frames, H, W, channels]`."""
        size, channels = (self.height, self.width), self.channels
        if not self.after:
            return np.moveaxis(pixels.reshape(-1, channels, *size), 1, -1)
        if len(self.after) == 2:  # Whole frames were stacked on a new last axis.
            stacked = np.moveaxis(pixels.reshape(-1, *size, *self.after), -1, 1)
        else:
            stacked = np.moveaxis(pixels.reshape(-1, *size, self.after[0] // channels, channels), 3, 1)
        if stacked.shape[-1] != channels:
            stacked = np.moveaxis(stacked, -1, 2)
        return stacked.reshape(-1, *size, channels)

    def newest(self, pixels: Array) -> Array:
        """The last frame of one value, as `[H, W, channels]`."""
        return np.atleast_3d(pixels) if self.is_usual else np.asarray(self.frames(pixels)[-1])

    def by_channel(self, numbers: Array) -> Array:
        """A number for each channel, shaped to broadcast against a value."""
        return self.restored(np.broadcast_to(numbers, (self.num_frames, 1, 1, self.channels)))

    def restored(self, frames: Array) -> Array:
        """The reverse of `frames`, for frames of any height and width."""
        size = frames.shape[1:3]
        if not self.after:
            return np.moveaxis(frames, -1, 1).reshape(*self.before, *size)
        if len(self.after) == 1:
            stacked = np.moveaxis(frames.reshape(-1, self.after[0] // self.channels, *size, self.channels), 1, 3)
        elif self.after[0] == self.channels:
            stacked = np.moveaxis(frames.reshape(-1, self.after[1], *size, self.channels), 1, -1)
        else:
            stacked = frames.reshape(-1, self.after[1], self.after[0], *size).transpose(0, 3, 4, 2, 1)
        return stacked.reshape(*self.before, *size, *self.after)


layout_of = functools.lru_cache(maxsize=1024)(Layout.of)


class PictureField(NamedTuple):
    """A field whose role is camera or depth. `_roles.pictures` gives these."""

    name: str
    is_depth: bool
    is_stated: bool  # A reader or the user has said its role, which is otherwise a guess.
    is_windowed: bool  # Each value has the rows of a window on its first axis.
    is_grey: bool = False

    def layout(self, value: Any) -> Layout | None:
        """It is None for a value that holds no picture."""
        if isinstance(value, EncodedImage):
            return Layout((), value.shape[0], value.shape[1], value.shape[2:])
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            return None
        layout = layout_of(value.shape[self.is_windowed :], self.is_grey)
        return layout._replace(before=(len(value), *layout.before)) if layout and self.is_windowed else layout


def white_of(pixels: Any) -> int | None:
    """The value that is white: 255, or 1 for floats up to 1. It is None for values that are no brightness."""
    if pixels.dtype == np.uint8:
        return 255
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255:
        return None
    # Resampling overshoots a little, and no picture of 256 levels is that dark.
    return 1 if high <= 1.25 and pixels.dtype.kind in "fb" else 255
