"""Brings cameras that are stored channel-first, as floats or stacked to what TFDS's Image feature holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._shared import _names
from beam_envlog._model import _columns, _images, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._picture_layout import Layout, white_of
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path, Tree
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._operation import Edit

_ROUNDING = 0.1  # Half-precision floats are this near to the levels that they were made of.


def is_channel_first(shape: tuple[int | None, ...]) -> bool:
    layout = Layout.of(tuple(size or 0 for size in shape))
    return bool(layout and layout.before in ((1,), (3,)) and not layout.after)


def _may_be_unusual(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.ndim < 2 or value.size < _images.LEAST_SIDE**2:
        return False
    return not (value.dtype == np.uint8 and value.ndim == 3 and _images.can_encode(value.shape, value.dtype))


@dataclass(frozen=True)
class PrepareCameras(Edit):
    """Without `for_vla` no value or shape changes. It then states the role, by which the features are chosen."""

    is_implied = True
    for_vla: bool

    @property
    def description(self) -> str:
        return "store the cameras as images"

    def apply(self, block: Block) -> Iterator[Block]:
        values = (_images.first_value(column) for _, column in _tree.leaves(tuple(block.trees)))
        is_unusual = any(map(_may_be_unusual, values)) or any(note.is_grey_stack for _, note in block.legend.notes)
        has_any = block.legend.rows in ("rlds", "transitions") and is_unusual
        return super().apply(block) if has_any else iter([block])

    def edit(self, block: Block) -> Block:
        columns, roles, cameras = block.columns, _roles.of(block), list[str]()
        for path, name in _tree.column_names(block.columns).items():
            column = _tree.get(columns, path)
            first, is_grey = _images.first_value(column), block.legend.note(name).is_grey_stack
            if roles.get(name) != _roles.CAMERA or not (_may_be_unusual(first) or is_grey):
                continue
            if self.for_vla:
                columns, paths = _with_frames(columns, path, _frames(name, column, is_grey))
                cameras += map(_tree.name_of, paths)
            else:
                columns = _tree.replaced(columns, path, _as_bytes_if_exact(column))
                cameras += [name] * is_channel_first(first.shape)
        split = {name: block.legend.note(name)._replace(is_grey_stack=False) for name in cameras if self.for_vla}
        return block.with_columns(
            columns, _roles.stated(block.legend.with_notes(split), dict.fromkeys(cameras, _roles.CAMERA))
        )


def _as_bytes_if_exact(column: Array) -> Array:
    if column.dtype.kind not in "fi" or (white_of(column) != 255 and column.any()):
        return column
    as_bytes = column.astype(np.uint8)
    return as_bytes if np.array_equal(as_bytes, column) else column


def _frames(name: str, column: Array, is_grey: bool) -> list[Array]:
    """A column of bytes `[H, W, C]` for each frame of a stack, the newest first."""
    values = [_images.pixels_of(value) for value in column]
    present = [value for value in values if value is not None]
    # Resizing can take a value just past black or white.
    extremes = np.array([[value.min(), value.max()] for value in present])
    if not (white := white_of(extremes.round(2) if extremes.dtype.kind == "f" else extremes)):
        raise UsageError(
            f"The camera {name} holds values from {extremes.min():g} to {extremes.max():g}, and a picture's lie "
            "between 0 "
            "and 1 or 255. Scale it with `SetField`, or say that it is no camera, with "
            f"`SetRoles({{{name!r}: 'none'}})`."
        )

    def stack(value: Array) -> Array:
        if value.dtype != np.uint8:
            levels = value.astype(np.float32) * (255 / white)
            value = np.rint(levels).clip(0, 255).astype(np.uint8)
            is_rounded = np.abs(levels - value).max() > _ROUNDING
            _counting.count(int(is_rounded), f"Rows of {name} that the vla preset rounded to 8 bits")
        layout = Layout.of(value.shape, is_grey)
        assert layout
        return layout.frames(value)

    stacks = [None if value is None else stack(value) for value in values]
    depth = max(len(own) for own in stacks if own is not None)
    return [
        _columns.from_values([None if own is None or age >= len(own) else own[-1 - age] for own in stacks])
        for age in range(depth)
    ]


def _with_frames(columns: Tree, path: Path, frames: list[Array]) -> tuple[Tree, list[Path]]:
    """The newest frame keeps the camera's name, and earlier ones lie beside it."""
    if len(frames) > 1 and not isinstance(path[-1], str):  # A tuple has no room beside its items.
        return _tree.replaced(columns, path, tuple(frames[::-1])), [(*path, place) for place in range(len(frames))]
    taken = _tree.get(columns, path[:-1])
    earlier = (_names.free_name(f"{path[-1]}_before_{age}", taken) for age in range(1, len(frames)))
    paths = [path, *((*path[:-1], name) for name in earlier)]
    for own, column in zip(paths, frames):
        columns = _tree.replaced(columns, own, column)
    return columns, paths


def require_images(schema: Schema) -> None:
    """For the vla preset. Some episodes may not have been taken for pictures, or an earlier release has written
    them.
    """
    for name, leaf in schema.leaves():
        is_mixed = leaf.kind == "json" or ("uint8" in leaf.seen and (len(leaf.seen) > 1 or leaf.shape[-1:] == (None,)))
        if is_mixed and leaf.kind != "image" and schema.legend.note(name).role == _roles.CAMERA:
            raise UsageError(
                f"{name} holds images in some episodes, and other numbers in others. Say what it is, with "
                f"`SetRoles({{{name!r}: 'camera'}})` or 'none'. A dataset that has it in another form needs "
                "`overwrite=True`."
            )
