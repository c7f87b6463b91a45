"""Gives episodes the names and forms that they will have when they are read back from LeRobot's format."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.lerobot import _features, _optional, _texts
from beam_envlog._formats.lerobot._features import CAMERAS, INDICES, TASK
from beam_envlog._model import _columns, _images, _tasks, _times, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import CLOCK, FLAGS, METADATA, RATE_IS_STATED, RECORDED_TIME, TIMESTAMP, Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import require_rows
from beam_envlog.operations._operation import Edit

_SAME_RATE = 1e-6
_TOUCH = re.compile(r"tactile|taxel|touch|pressure", re.IGNORECASE)


def form_of(name: str, column: Array, legend: Legend) -> str:
    """It is "picture" for what an 8-bit file can hold, "depth" for LeRobot's own depth maps, and otherwise "array"."""
    value, details = _images.first_value(column), _features.details_of(legend.note(name))
    if details.get("depth") and details["depth"] == str(getattr(value, "dtype", "")):
        return "depth"
    if getattr(value, "dtype", None) != "uint8" or not isinstance(value, np.ndarray | _images.EncodedImage):
        return "array"
    if isinstance(value, np.ndarray) and not (
        _images.can_encode(value.shape, value.dtype) and min(value.shape[:2]) >= _images.LEAST_SIDE
    ):
        return "array"
    is_sensor = details.get("is_array") or (_TOUCH.search(name) and value.shape[2:] != (3,))
    return "array" if is_sensor and isinstance(value, np.ndarray) else "picture"


class Sources(NamedTuple):
    """What must be decided for all sources of a job alike, so that their episodes get the same features."""

    any_is_lerobots: bool = False
    cameras: tuple[str, ...] = ()

    @classmethod
    def of(cls, meaning: Legend) -> "Sources":
        return cls(meaning.note(TIMESTAMP) == CLOCK, tuple(meaning.values(CAMERAS)))


@dataclass(frozen=True)
class Arrange(Edit):
    is_implied = ignores_pictures = True
    fps: float | None
    sources: Sources

    @property
    def description(self) -> str:
        return "name the fields as LeRobot does"

    def edit(self, block: Block) -> Block:
        require_rows(block, "A LeRobot dataset", "rlds")
        legend, tasks = block.legend, _task_of_each_row(block)
        is_lerobots = legend.note(TIMESTAMP) == CLOCK
        implied = {(name,) for name in FLAGS[:3]} | ({(TIMESTAMP,)} if is_lerobots else set())
        if isinstance(column := block.columns.get(TASK), np.ndarray) and _tasks.as_texts(
            column, legend.note(TASK).labels
        ):
            implied.add((TASK,))
        cameras = (*self.sources.cameras, *legend.values(CAMERAS))
        columns: dict[str, Array] = {}
        names: dict[str, str] = {}
        for path, column in _tree.leaves(block.columns):
            if path not in implied:
                form = form_of(name := _tree.name_of(path), column, legend)
                key = _key(path, column, form != "array", cameras)
                if names.setdefault(key, name) != name or key in columns:
                    raise UsageError(f"{names[key]} and {name} would both be LeRobot's {key}. Use `RenameFields`.")
                columns[key] = _storable(column) if form == "array" else column
        times = block.columns.get(TIMESTAMP) if is_lerobots else None
        needs = {
            _optional.DONE: _optional.with_done(block, columns, is_lerobots or bool(legend.event_fields)),
            RECORDED_TIME: _optional.with_recorded_time(block, columns, times, self.sources.any_is_lerobots),
        }
        legend = functools.reduce(_optional.needing, (key for key in needs if needs[key]), legend)

        paths = _features.paths_of(columns)
        moved = {name: _tree.name_of(paths[key]) for key, name in names.items()}
        legend = legend.with_notes_moved(lambda name: name if _tree.is_within(name, [METADATA]) else moved.get(name))
        # From here on the task is the one that `task_index` gives.
        legend = legend.with_value("fps", self._fps(block)).replace(task_fields=())
        tree: dict[Any, Any] = {}
        for key, column in columns.items():
            tree = _tree.replaced(tree, paths[key], column)
        result = block.with_columns(*_texts.with_task_table(tree, legend, tasks))
        _features.features_of(Schema(result.type, _types.NONE, result.legend))
        return result

    def _fps(self, block: Block) -> float:
        """LeRobot's rows follow each other at one rate, so any other would make the robot seem faster or slower."""
        known, name = block.legend.values("fps"), _times.time_field(block)
        fps = one_rate(known) if self.fps is None or len(known) > 1 else self.fps
        if known and not math.isclose(fps, known[0], rel_tol=_SAME_RATE):
            raise UsageError(
                f"{block.episode_name(0)} has {known[0]:g} steps a second, so `fps={fps:g}` would stretch its time. "
                f"Leave `fps=` out{f', or keep time with `Resample({fps:g})`' * (fps < known[0])}. If the source's own "
                "rate is wrong, correct it with `SetFps`."
            )
        if name and not block.legend.values(RATE_IS_STATED):
            for slot, times in enumerate(np.split(block.columns[name].reshape(-1), block.bounds[1:-1])):
                if cause := _times.contradiction(times, fps):
                    raise UsageError(
                        f"{block.episode_name(slot)} would play at {fps:g} steps a second, and its {name} {cause}. "
                        f"`Resample` keeps time. If the recorded times are wrong, say so with `SetFps({fps:g})`."
                    )
        return fps


def one_rate(rates: list[float]) -> float:
    if len(rates) > 1:
        raise UsageError(
            f"The sources have {' and '.join(f'{fps:g}' for fps in rates)} frames a second, and a LeRobot dataset has "
            f"one rate. Bring them to one with `Resample({min(rates):g})`."
        )
    if not rates:
        raise UsageError("A source does not say its frames a second, and LeRobot needs a rate. Give it with `fps=`.")
    return float(rates[0])


def _key(path: Path, column: Array, is_picture: bool, cameras: tuple[str, ...]) -> str:
    key = _features.key_of(path)
    group, _, rest = key.partition(".")
    # LeRobot's training takes every feature whose name starts with "observation" for numbers, and fails on text.
    is_in_the_way = key.startswith("observation") and isinstance(_images.first_value(column), str)
    if group in (*INDICES, TASK, TIMESTAMP) or is_in_the_way:
        return f"source_{key}"
    if group != "observation":
        return key
    if not is_picture:
        return key if rest or column.dtype == object else "observation.state"
    if not rest:
        return "observation.images.main"
    return key if rest.startswith("images.") or key in cameras else f"observation.images.{rest}"


def _storable(column: Array) -> Array:
    column = _columns.decoded(column)
    return column[:, 0] if column.shape[1:] == (1,) else column


def _task_of_each_row(block: Block) -> list[str]:
    tasks = _tasks.tasks_of(block)
    if None in tasks.places:
        raise UsageError(
            f"LeRobot needs a task, and episode {block.ids[tasks.places.index(None)]} has no text in a field or "
            """metadata called task or language_instruction. Give one with `SetField("task", "'...'")`."""
        )
    return list(tasks.by_row)
