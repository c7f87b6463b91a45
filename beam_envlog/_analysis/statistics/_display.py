"""Makes the values of a camera or a depth map fit to be shown."""

import numpy as np

from beam_envlog._model import _images
from beam_envlog._model._columns import Array
from beam_envlog._model._picture_layout import PictureField, white_of

_FRAMES_FOR_WHITE = 16
_DARKEST_MASK = 32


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
