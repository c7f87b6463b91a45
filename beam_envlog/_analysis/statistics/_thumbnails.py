"""Small pictures of frames of any type."""

import numpy as np

from beam_envlog._model._columns import Array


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
