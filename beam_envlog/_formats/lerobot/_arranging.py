"""Gives episodes the names and forms that they will have when they are read back from LeRobot's format."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats.lerobot import _features
from beam_envlog._formats.lerobot._features import CAMERAS, CLOCK, INDICES, TASK, TASK_INDEX, TIMESTAMP
from beam_envlog._model import _columns, _images, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, METADATA, Legend, Note
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._common import require_rows
from beam_envlog.operations._step import Step

_TASK_NAMES = (TASK, "language_instruction", "natural_language_instruction")
_DONE = "next.done"


def is_picture(column: Array) -> bool:
    """One that an 8-bit file can hold. Others, such as depth, are stored as numbers."""
    value = _images.first_value(column)
    return _images.looks_like_image(value) and value.dtype == "uint8"


@dataclass(frozen=True)
class Arrange(Step):
    is_implied = True
    fps: float | None

    @property
    def description(self) -> str:
        return "name the fields as LeRobot does"

    def change(self, block: Block) -> Iterator[Block]:
        require_rows(block, "A LeRobot dataset", "rlds")
        legend, (tasks, used) = block.legend, _tasks(block)
        is_lerobots = legend.note(TIMESTAMP) == CLOCK
        implied = {(name,) for name in FLAGS[:3]} | {(TASK,)} & {used} | ({(TIMESTAMP,)} if is_lerobots else set())
        columns: dict[str, Array] = {}
        names: dict[str, str] = {}
        for path, column in _tree.leaves(block.columns):
            if path not in implied:
                key, name = _key(path, column, legend), _tree.name_of(path)
                if names.setdefault(key, name) != name or key in columns:
                    raise UsageError(f"{names[key]} and {name} would both be LeRobot's {key}. Use `RenameFields`.")
                columns[key] = _storable(column)
        ends = _rows.marks(block.last_rows[block.fact("ending") == "terminated"], block.num_rows)
        if not is_lerobots and _DONE not in columns:
            columns[_DONE] = ends
        elif _DONE in columns and columns[_DONE].shape == ends.shape and columns[_DONE].dtype == bool:
            columns[_DONE] = columns[_DONE] | ends

        labels = {task: number for number, task in enumerate(dict.fromkeys(tasks))}
        tree: dict[Any, Any] = {TASK_INDEX: np.array([labels[task] for task in tasks], np.int64)}
        paths = _features.paths_of(columns)
        for key, column in columns.items():
            tree = _tree.replaced(tree, paths[key], column)
        moved = {name: _tree.name_of(paths[key]) for key, name in names.items()}
        legend = legend.with_notes_moved(lambda name: name if _tree.is_within(name, [METADATA]) else moved.get(name))
        dataset = [entry for entry in legend.dataset if entry[0] != "fps"] + [("fps", self._fps(block))]
        legend = legend.replace(dataset=tuple(dataset)).with_notes({TASK_INDEX: Note(labels=tuple(labels))})
        result = block.with_columns(tree, legend)
        _features.features_of(result.type)
        yield result

    def _fps(self, block: Block) -> float:
        known = block.legend.values("fps")
        if self.fps is None and len(known) != 1:
            cause = (
                f"The sources have {' and '.join(f'{fps:g}' for fps in known)}"
                if known
                else "The source does not say its"
            )
            raise UsageError(f"{cause} frames a second, and a LeRobot dataset has one rate. Give it with `fps=`.")
        if self.fps is not None and known and known != [self.fps]:
            what = f"Episodes that now play at {self.fps:g} frames a second, although their source has another rate"
            _counting.count(len(block), what, "No row was dropped or added; `KeepEvery` drops some.")
        return float(self.fps or known[0])


def _key(path: Path, column: Array, legend: Legend) -> str:
    key = _features.key_of(path)
    group, _, rest = key.partition(".")
    if group in (*INDICES, TASK, TIMESTAMP):
        return f"source_{key}"
    if group != "observation":
        return key
    if not is_picture(column):
        return key if rest or column.dtype == object else "observation.state"
    if not rest:
        return "observation.images.main"
    return key if rest.startswith("images.") or key in legend.values(CAMERAS) else f"observation.images.{rest}"


def _storable(column: Array) -> Array:
    column = column if is_picture(column) else _columns.decoded(column)
    return column[:, 0] if column.shape[1:] == (1,) else column


def _tasks(block: Block) -> tuple[list[str], Path | None]:
    """The task of each row, and the field that it is from. The shallowest field counts first, and then metadata."""
    for path, column in _candidates(block.columns):
        if (texts := _as_texts(column, block.legend.note(_tree.name_of(path)))) is not None:
            return texts, path
    tasks = []
    for name, metadata, length in zip(block.ids, block.values("metadata"), block.lengths.tolist()):
        notes = ((value, block.legend.note(_tree.name_of((METADATA, *path)))) for path, value in _candidates(metadata))
        if not (found := next(filter(None, (_as_texts([value], note) for value, note in notes)), None)):
            raise UsageError(
                f"LeRobot needs a task, and episode {name} has no text in a field or metadata called task or "
                """language_instruction. Give one with `SetField("task", "'...'")`."""
            )
        tasks += found * length
    return tasks, None


def _candidates(tree: Any) -> list[tuple[Path, Any]]:
    found = [(path, value) for path, value in _tree.leaves(tree) if path and path[-1] in _TASK_NAMES]
    return sorted(found, key=lambda leaf: (len(leaf[0]), _TASK_NAMES.index(leaf[0][-1])))


def _as_texts(values: Any, note: Note) -> list[str] | None:
    if note.labels and all(isinstance(value, int | np.integer) and 0 <= value < len(note.labels) for value in values):
        return [note.labels[value] for value in values]
    return list(values) if all(type(value) is str for value in values) else None
