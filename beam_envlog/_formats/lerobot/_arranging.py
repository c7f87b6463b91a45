"""Gives episodes the names and forms that they will have when they are read back from LeRobot's format."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.lerobot import _features
from beam_envlog._formats.lerobot._features import CAMERAS, CLOCK, INDICES, TASK, TASK_INDEX, TIMESTAMP
from beam_envlog._model import _columns, _images, _rows, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import FLAGS, METADATA, Legend, Note
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._common import require_rows
from beam_envlog.operations._step import Step

_DONE = "next.done"


def is_picture(column: Array) -> bool:
    """One that an 8-bit file can hold. Others, such as depth, are stored as numbers."""
    value = _images.first_value(column)
    return _images.looks_like_image(value) and value.dtype == "uint8"


class Sources(NamedTuple):
    """What must be decided for all sources of a job alike, so that their episodes get the same features."""

    any_is_lerobots: bool = False
    any_has_rate: bool = False
    cameras: tuple[str, ...] = ()

    @classmethod
    def of(cls, meaning: Legend) -> "Sources":
        return cls(meaning.note(TIMESTAMP) == CLOCK, bool(meaning.values("fps")), tuple(meaning.values(CAMERAS)))


@dataclass(frozen=True)
class Arrange(Step):
    is_implied = True
    fps: float | None
    sources: Sources

    @property
    def description(self) -> str:
        return "name the fields as LeRobot does"

    def change(self, block: Block) -> Iterator[Block]:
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
                key, name = _key(path, column, cameras), _tree.name_of(path)
                if names.setdefault(key, name) != name or key in columns:
                    raise UsageError(f"{names[key]} and {name} would both be LeRobot's {key}. Use `RenameFields`.")
                columns[key] = _storable(column)
        ends = _rows.marks(block.last_rows[block.fact("ending") == "terminated"], block.num_rows)
        if not is_lerobots and not self.sources.any_is_lerobots and _DONE not in columns:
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
        legend = legend.with_value("fps", self._fps(block)).with_notes({TASK_INDEX: Note(labels=tuple(labels))})
        legend = legend.replace(task_fields=())  # From here on the task is the one that `task_index` gives.
        result = block.with_columns(tree, legend)
        _features.features_of(result.type)
        yield result

    def _fps(self, block: Block) -> float | None:
        """None leaves it to the other sources."""
        known = block.legend.values("fps")
        if self.fps is not None:
            what = f"Episodes that now play at {self.fps:g} frames a second, although their source has another rate"
            changed = len(block) if known and known != [self.fps] else 0
            _counting.count(changed, what, "No row was dropped or added; `KeepEvery` drops some.")
            return self.fps
        if not known and self.sources.any_has_rate:
            what = "Episodes whose source does not say its frames a second, and that now play at the rate of the others"
            _counting.count(len(block), what)
            return None
        return one_rate(known)


def one_rate(rates: list[float]) -> float:
    if len(rates) != 1:
        listed = " and ".join(f"{fps:g}" for fps in rates)
        cause = f"The sources have {listed}" if rates else "The source does not say its"
        raise UsageError(f"{cause} frames a second, and a LeRobot dataset has one rate. Give it with `fps=`.")
    return float(rates[0])


def _key(path: Path, column: Array, cameras: tuple[str, ...]) -> str:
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
    return key if rest.startswith("images.") or key in cameras else f"observation.images.{rest}"


def _storable(column: Array) -> Array:
    column = column if is_picture(column) else _columns.decoded(column)
    return column[:, 0] if column.shape[1:] == (1,) else column


def _task_of_each_row(block: Block) -> list[str]:
    tasks = _tasks.tasks_of(block)
    if None in tasks.places:
        raise UsageError(
            f"LeRobot needs a task, and episode {block.ids[tasks.places.index(None)]} has no text in a field or "
            """metadata called task or language_instruction. Give one with `SetField("task", "'...'")`."""
        )
    return list(tasks.by_row)
