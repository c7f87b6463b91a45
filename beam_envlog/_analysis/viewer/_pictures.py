"""The frames of an episode as files that a browser shows: every one from a server, and some in a report."""

import base64
import math
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics._cameras import displayable
from beam_envlog._model import _images, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage

_MOST_FRAMES, _MOST_PREVIEW_SIDE, _LEAST_PREVIEW_SIDE = 120, 256, 48
_MOST_SERVED_SIDE, _MOST_EXACT_PIXELS, _SERVED_QUALITY = 2048, 256 * 256, 85


def cameras_of(block: Block) -> dict[str, Array]:
    columns = {name: _tree.get(block.columns, path) for path, name in _tree.column_names(block.columns).items()}
    return {name: own for name, own in columns.items() if _images.looks_like_picture(name, _images.first_value(own))}


def served_file(value: Any) -> bytes:
    """It is empty for a row without a picture."""
    if value is None:
        return b""
    if type(value) is EncodedImage and value.dtype == "uint8" and value.shape[2:] == (3,) and value.encoding:
        return value.data
    pixels = displayable(_images.pixels_of(value), _MOST_SERVED_SIDE)
    is_small = pixels.shape[0] * pixels.shape[1] <= _MOST_EXACT_PIXELS
    return _images.encode(pixels, "png" if is_small else "jpeg", _SERVED_QUALITY).data


def previews(column: Array, budget: int, wanted_steps: list[int]) -> dict[str, Any]:
    """As many small frames as fit, evenly spaced, and those of the `wanted_steps`."""
    present = (
        np.flatnonzero([value is not None for value in column]) if column.dtype == object else np.arange(len(column))
    )
    # About a sixth of a byte for each pixel, and at least a dozen frames before they get any larger.
    side = int(np.clip(math.sqrt(6 * max(budget, 0) / min(len(present), 12)), _LEAST_PREVIEW_SIDE, _MOST_PREVIEW_SIDE))

    def file(row: int) -> str:
        return base64.b64encode(
            _images.encode(displayable(_images.pixels_of(column[row]), side), "jpeg", 70).data
        ).decode()

    count = min(len(present), _MOST_FRAMES, max(1, budget // (len(file(present[len(present) // 2])) + 16)))
    frames = {row: file(row) for row in present[np.linspace(0, len(present) - 1, count).round().astype(int)].tolist()}
    while len(frames) > 1 and sum(map(len, frames.values())) > 1.05 * budget:
        frames = dict(list(frames.items())[::2])
    frames |= {row: file(row) for row in wanted_steps if row in present and row not in frames}
    return {"steps": sorted(frames), "frames": [frames[row] for row in sorted(frames)], "count": len(present)}
