"""The frames of an episode as files that a browser shows: every one from a server, and some in a report."""

import base64
import math
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics._display import DEPTH_COLOURS, Display
from beam_envlog._model import _images, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._picture_layout import PictureField

_MOST_FRAMES, _MOST_PREVIEW_SIDE, _LEAST_PREVIEW_SIDE = 120, 256, 48
_MOST_SERVED_SIDE, _MOST_EXACT_PIXELS, _SERVED_QUALITY = 2048, 256 * 256, 85
_LEAST_COLOUR_SIDE, _LEAST_GREY_SIDE = 16, 32


def cameras_of(block: Block) -> dict[str, Display]:
    """A window is shown by its last row that is no padding."""
    found = {}
    for path, field in (_roles.pictures(block.legend, block.columns) | _grids(block)).items():
        column = _tree.get(block.columns, path)
        if field.is_windowed and column.dtype != object:
            last = block.columns["mask"].sum(axis=1) - 1 if "mask" in block.columns else -1
            found[field.name] = Display(field._replace(is_windowed=False), column[np.arange(len(column)), last])
        else:
            found[field.name] = Display(field, column)
    return found


def _grids(block: Block) -> dict[_tree.Path, PictureField]:
    """Fields without a role that are shaped like pictures, such as normalised ones. As lines they show nothing."""
    found, roles = dict[_tree.Path, PictureField](), _roles.of(block)
    for path, name in _tree.column_names(block.columns).items():
        field = PictureField(name, False, False, block.legend.rows == "windows")
        layout = field.layout(_images.first_value(_tree.get(block.columns, path)))
        if layout and layout.is_plausible and name not in roles and not block.legend.note(name).role:
            least = _LEAST_COLOUR_SIDE if layout.channels == 3 else _LEAST_GREY_SIDE
            found |= {path: field} if min(layout.height, layout.width) >= least else {}
    return found


def described(camera: Display) -> dict[str, Any]:
    """Its size as it is stored, and whatever the page must say of how it is shown."""
    layout = next(filter(None, map(camera.field.layout, camera.column)), None)
    found: dict[str, Any] = {"name": camera.field.name, "size": layout and [layout.width, layout.height]}
    if layout and (camera.newest_channel is not None or layout.num_frames > 1):
        stacked = layout.num_frames if camera.newest_channel is None else layout.channels
        found["remark"] = f"the newest of {stacked} stacked frames"
    elif camera.shows_channels_apart:
        found["remark"] = "its 4 channels apart"
    if camera.scale:
        found |= {"scale": camera.scale, "colours": DEPTH_COLOURS if camera.has_depth_colours else None}
    return found


def served_file(camera: Display, row: int) -> bytes:
    """It is empty for a row without a picture."""
    if not camera.has_picture(row):
        return b""
    value = camera.column[row]
    if type(value) is EncodedImage and value.dtype == "uint8" and value.shape[2:] == (3,) and value.encoding:
        return value.data
    pixels = camera.pixels(row, _MOST_SERVED_SIDE)
    is_small = pixels.shape[0] * pixels.shape[1] <= _MOST_EXACT_PIXELS
    return _images.encode(pixels, "png" if is_small or camera.field.is_depth else "jpeg", _SERVED_QUALITY).data


def previews(camera: Display, budget: int, wanted_steps: list[int]) -> dict[str, Any]:
    """As many small frames as fit, evenly spaced, and those of the `wanted_steps`."""
    present = np.flatnonzero(list(map(camera.has_picture, range(len(camera.column)))))
    # About a sixth of a byte for each pixel, and at least a dozen frames before they get any larger.
    side = int(np.clip(math.sqrt(6 * max(budget, 0) / min(len(present), 12)), _LEAST_PREVIEW_SIDE, _MOST_PREVIEW_SIDE))

    def file(row: int) -> str:
        return base64.b64encode(_images.encode(camera.pixels(row, side), "jpeg", 70).data).decode()

    count = min(len(present), _MOST_FRAMES, max(1, budget // (len(file(present[len(present) // 2])) + 16)))
    frames = {row: file(row) for row in present[np.linspace(0, len(present) - 1, count).round().astype(int)].tolist()}
    while len(frames) > 1 and sum(map(len, frames.values())) > 1.05 * budget:
        frames = dict(list(frames.items())[::2])
    frames |= {row: file(row) for row in wanted_steps if row in present and row not in frames}
    return {"steps": sorted(frames), "frames": [frames[row] for row in sorted(frames)], "count": len(present)}
