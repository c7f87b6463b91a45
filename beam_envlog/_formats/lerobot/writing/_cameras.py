"""Brings a camera's frames to the one form that LeRobot has: bytes, with the channels last, one frame a row."""

from dataclasses import dataclass

import numpy as np

from beam_envlog._formats.lerobot import _features
from beam_envlog._model import _columns, _images, _stand_ins
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import Note
from beam_envlog._model._picture_layout import Layout, white_of
from beam_envlog._model._roles import CAMERA, DEPTH
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting

_MOST_STACKED = 16
_SLACK = 1e-3  # Arithmetic leaves a float this share of white outside its range.
_LEAST_BRIGHT = 2  # Fractions that stay below this, and are well over 1, are on neither scale.
_EXACT = 0.13  # A byte that was stored as a float16 between 0 and 1 is off by up to half of this.


def form_of(role: str | None, column: Array, note: Note) -> str:
    """It is "picture" for what becomes video or 8-bit files, "depth" for LeRobot's depth maps, or else "array"."""
    value, details = _images.first_value(column), _features.details_of(note)
    if role == DEPTH and details.get("depth") == str(value.dtype) != "uint8":
        return "depth"
    if details.get("is_array") and isinstance(value, np.ndarray) and note.role != CAMERA:
        return "array"
    return "picture" if role == CAMERA or (role == DEPTH and is_ready(value)) else "array"


def is_ready(value: Array | EncodedImage) -> bool:
    """Whether an 8-bit file can hold it as it is."""
    if getattr(value, "dtype", None) != "uint8" or not (layout := Layout.of(value.shape)):
        return False
    return layout.is_usual or (isinstance(value, EncodedImage) and value.shape[2:] == (2,))


def frames_of(name: str, column: Array, block: Block) -> dict[str, Array]:
    """By the ending of each one's key. The newest of stacked frames has none, and the others get features too."""
    is_grey = block.legend.note(name).is_grey_stack
    if is_ready(_images.first_value(column)) and not is_grey:
        return {"": column}
    stand_in = _stand_ins.first_in(column)
    # Frames that are only referred to are taken apart when they are drawn. The scale of floats needs all of them.
    if stand_in and stand_in.dtype == "uint8" and _columns.is_regular(column):
        layout = Layout.of(stand_in.shape, is_grey)
    else:
        column = _columns.decoded(column, name)
        if column.dtype == object and np.ndim(_images.first_value(column)) > 1:
            return {"": column}  # It has gaps or several sizes, and is refused for that.
        layout = None if column.dtype == object else Layout.of(column.shape[1:], is_grey)
    if not layout:
        raise UsageError(f"{name} has the role camera, and holds no pictures. Give it the role none with `SetRoles`.")
    if (count := layout.num_frames) > _MOST_STACKED:
        raise UsageError(
            f"{name} has {count} frames in each step, and LeRobot has no stacks. Take the newest with `SetField`, or "
            "keep all as numbers by giving it the role none with `SetRoles`."
        )
    endings = [f"_before_{age}" if age else "" for age in range(count)]
    if stand_in:
        changes = (_Frame(layout, age) for age in range(count))
        return {ending: _stand_ins.changed(column, own, own) for ending, own in zip(endings, changes)}
    pixels = column if column.dtype == np.uint8 else _as_bytes(name, column, block)
    frames = layout.frames(pixels).reshape(len(column), count, layout.height, layout.width, layout.channels)
    return {ending: frames[:, -1 - age] for age, ending in enumerate(endings)}


@dataclass(frozen=True)
class _Frame:
    """Takes one frame of a stack."""

    layout: Layout
    age: int

    def __call__(self, value: Array | EncodedImage) -> Array:
        return np.ascontiguousarray(self.layout.frames(_images.pixels_of(value))[-1 - self.age])


def _as_bytes(name: str, column: Array, block: Block) -> Array:
    pixels, rounded = np.empty(column.shape, np.uint8), 0
    for slot, (start, stop) in enumerate(zip(block.bounds.tolist(), block.bounds[1:].tolist())):
        low, high = float(column[start:stop].min()), float(column[start:stop].max())
        near = 1 if high <= 1 + _SLACK else 255
        ends = np.array([0 if -near * _SLACK <= low < 0 else low, near if 0 < high - near <= near * _SLACK else high])
        if not (white := white_of(ends)) or (white == 255 and 1 < high < _LEAST_BRIGHT):
            raise UsageError(
                f"{block.episode_name(slot)} has values from {low:g} to {high:g} in the camera {name}, and brightness "
                "runs from 0 to 1 or to 255. Scale them with `SetField`, or keep them as numbers by giving it the "
                "role none or depth with `SetRoles`."
            )
        scale = np.float32(255 / white if column.dtype.kind in "fb" else 1)
        for row in range(start, stop):  # A whole episode of floats would take several times the memory.
            exact = column[row] * scale
            pixels[row] = np.rint(exact.clip(0, 255))
            rounded += bool(np.abs(exact - pixels[row]).max() > _EXACT)
    _counting.count(
        rounded,
        f"Frames of {name} whose floats were rounded to 256 levels, which is lossy",
        "With the role none, from `SetRoles`, they stay numbers.",
    )
    return pixels
