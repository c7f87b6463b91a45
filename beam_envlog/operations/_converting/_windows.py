"""Operations that regroup an episode's rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _images, _roles, _rows, _tree
from beam_envlog._model._block import Block, spans
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, place_of
from beam_envlog._model._tree import Path
from beam_envlog._system._flags import COUNT, NAMES, SWITCH, Flag, choice
from beam_envlog._system._limits import MAX_STACKED_FRAMES, MAX_WINDOW_ROWS
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import Names, at_least_one, changed_columns, rebuilt, require_room, require_rows
from beam_envlog.operations._operation import (
    Edit,
    Reshape,
    Uses,
)
from beam_envlog.operations._registry import CONVERTING, OperationFlag, register

_AXES = {"first": 0, "last": -1}


@register(
    OperationFlag(
        Flag("--window", COUNT, "Make windows of N rows, with a mask.", "length"),
        (CONVERTING, 90),
        [
            Flag("--stride", COUNT, "Rows between windows. By default their length."),
            Flag("--pad", SWITCH, "Keep the windows that run past an episode's end, padded with zeros."),
        ],
    )
)
@dataclass(frozen=True)
class ToWindows(Reshape):
    """Makes a row for each run of `length` rows, `stride` apart (by default, `length`). Leaves are `[W, length, ...]`.

    With `pad`, windows that run past the end are filled with zeros; otherwise they are left out, and an episode that
    is too short is dropped. The new field `mask` is False on padding.

        ToWindows(8, pad=True)
    """

    is_costly = True
    length: int
    stride: int | None = None
    pad: bool = False

    def __post_init__(self) -> None:
        at_least_one(MAX_WINDOW_ROWS, length=self.length)
        at_least_one(stride=self.stride)

    @property
    def description(self) -> str:
        return f"{'padded ' if self.pad else ''}windows of {self.length} every {self.stride or self.length}"

    @property
    def growth(self) -> float:
        return self.length if self.pad else max(1, self.length / (self.stride or self.length))

    def reshape(self, block: Block) -> Iterator[Block]:
        require_rows(block, "Windows", "rlds", "logged", "transitions")
        return map(self._windows, block.filter(block.lengths >= (1 if self.pad else self.length)))

    def _windows(self, block: Block) -> Block:
        if "mask" in block.columns:
            raise UsageError("Windows add the field mask, and there already is one. Rename it first.")
        stride = min(self.stride or self.length, block.num_rows)
        counts = (block.lengths - (1 if self.pad else self.length)) // stride + 1
        require_room(
            int(counts.sum()) * self.length * (8 + _columns.pixel_bytes(block.columns) / block.num_rows), "Windows"
        )
        starts = np.repeat(block.bounds[:-1], counts) + spans(np.zeros_like(counts), counts) * stride
        rows = starts[:, np.newaxis] + np.arange(self.length)
        mask = rows < np.repeat(block.bounds[1:], counts)[:, np.newaxis]
        rows[~mask] = block.num_rows

        def gather(column: Array) -> Array:
            column = _columns.decoded(column)
            return np.asarray((column if mask.all() else _columns.extended(column))[rows])

        columns = _tree.map_leaves(gather, block.columns)
        legend = _roles.with_pictures_kept(block, block.legend.replace(rows="windows"), columns)
        # `has_filler` stays, and now says that the row inside a window which has `is_last` is filler.
        return block.with_rows(columns | {"mask": mask}, legend, num_steps=counts)


@register(
    OperationFlag(
        Flag("--stack-frames", COUNT, "Replace each observation by the last N.", "count"),
        (CONVERTING, 60),
        [
            Flag("--stack-fields", NAMES, "What to stack. By default observation.", "fields"),
            Flag("--stack-axis", choice(*_AXES), "Where the new axis goes. By default first.", "axis", _AXES.get),
        ],
    )
)
class StackFrames(Edit):
    """Replaces each value by the last `count` values, oldest first, on a new `axis` (0 or -1).

    The first step's value stands in for those before the episode began.

        StackFrames(4)
    """

    is_costly = True

    def __init__(self, count: int, fields: Names = "observation", axis: int = 0) -> None:
        self.count, self.fields, self.axis = count, _tree.as_names(fields), axis
        at_least_one(MAX_STACKED_FRAMES, count=self.count)
        if self.axis not in (0, -1):
            raise UsageError(f"Frames are stacked on axis 0 or -1, not {self.axis}.")

    @property
    def description(self) -> str:
        return f"stack {self.count} of {','.join(self.fields)} on axis {self.axis}"

    @property
    def uses(self) -> Uses:
        return Uses(self.fields)

    @property
    def spans_rows(self) -> bool:
        return True

    @property
    def growth(self) -> float:
        return self.count

    def edit(self, block: Block) -> Block:
        require_rows(block, "Stacks of frames", "rlds", "logged")
        require_room(self.count * _columns.pixel_bytes(_tree.selected(block.columns, self.fields)), "Stacking")
        earlier = np.arange(block.num_rows)[:, np.newaxis] + np.arange(1 - self.count, 1)
        rows = np.maximum(earlier, block.by_row(block.bounds[:-1])[:, np.newaxis])

        def stack(path: Path, column: Array) -> Array:
            stacked: Array = _columns.decoded(column).take(rows, axis=0)
            return np.moveaxis(stacked, 1, -1) if self.axis else stacked

        # Names are those of the last axis, which stays where it is only if the new axis comes first.
        moved = [name for name in block.legend.vectors if self.axis and _tree.is_within(name, self.fields)]
        legend = block.legend.with_dimension_names(dict.fromkeys(moved, ())).with_groups(dict.fromkeys(moved, ()))
        columns = _rows.blank_filler(block, changed_columns(block, self.fields, stack))
        for path, own in _roles.pictures(block.legend, block.columns).items():
            is_grey = len(getattr(_images.first_value(_tree.get(block.columns, path)), "shape", ())) == 2
            if is_grey and self.count > 1 and _tree.is_within(own.name, self.fields):
                legend = legend.with_notes({own.name: legend.note(own.name)._replace(is_grey_stack=True)})
        return rebuilt(block, columns, _roles.with_pictures_kept(block, legend, columns))


def to_steps(episode: Episode) -> Iterator[dict[Any, Any]]:
    """Yields each row as a dict, nested like `Episode.steps`, with `episode_index` and `step_index`.

    to_steps(episode)
    """
    block, slot = place_of(episode)
    steps, first = episode.steps, max(0, block.values("first_step")[slot])
    for row in range(episode.num_steps):
        yield {"episode_index": episode.index, "step_index": first + row, **_row(steps, row)}


def _row(steps: Any, row: int) -> Any:
    return _tree.map_leaves(lambda column: column[row], steps)
