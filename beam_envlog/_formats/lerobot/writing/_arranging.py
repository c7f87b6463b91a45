"""Gives episodes the names and forms that they will have when they are read back from LeRobot's format."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats.lerobot import _features, _optional, _scores, _texts
from beam_envlog._formats.lerobot._features import CAMERAS, IMAGES, INDICES, TASK, VECTORS
from beam_envlog._formats.lerobot.writing import _cameras, _vectors
from beam_envlog._model import _columns, _images, _roles, _stand_ins, _tasks, _times, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import (
    CLOCK,
    FLAGS,
    METADATA,
    RATE_IS_STATED,
    RECORDED_TIME,
    TIMESTAMP,
    Legend,
    Note,
)
from beam_envlog._model._roles import CAMERA, NONE, OBSERVATION
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError
from beam_envlog.operations._common import require_rows
from beam_envlog.operations._operation import Edit

_SAME_RATE = 1e-6


class Sources(NamedTuple):
    """What must be decided for all sources of a job alike, so that their episodes get the same features."""

    any_is_lerobots: bool = False
    cameras: tuple[str, ...] = ()  # These pictures keep their keys.
    earlier_arrays: frozenset[str] | None = None  # The dataset that is appended to has these other features.

    @classmethod
    def of(cls, meaning: Legend, earlier: Schema | None) -> "Sources":
        kinds = (
            {_features.key_of(path): leaf.kind for path, leaf in _types.leaf_types(earlier.steps)} if earlier else {}
        )
        pictures = [key for key, kind in kinds.items() if kind == "image"]
        arrays = frozenset(kinds.keys() - pictures) if earlier else None
        return cls(meaning.note(TIMESTAMP) == CLOCK, (*meaning.values(CAMERAS), *pictures), arrays)


class _Field(NamedTuple):
    """A feature that is to be written, and the field that it is made of."""

    key: str
    name: str
    path: Path
    column: Array
    role: str | None
    note: Note

    @property
    def is_as_in_lerobot(self) -> bool:
        """Whether a LeRobot source had it under this key, and nobody has said its role."""
        return not self.note.role and _features.details_of(self.note).get("key") == self.key


@dataclass(frozen=True)
class Arrange(Edit):
    is_implied = ignores_pictures = True
    fps: float | None
    sources: Sources
    needs_vectors: bool = False  # Even a copy of a LeRobot dataset that lacks them gets them.

    @property
    def description(self) -> str:
        return "name the fields as LeRobot does"

    def edit(self, block: Block) -> Block:
        require_rows(block, "A LeRobot dataset", "rlds")
        legend, tasks = block.legend, _task_of_each_row(block)
        is_lerobots = legend.note(TIMESTAMP) == CLOCK
        listed = self._fields(block, is_lerobots)
        for role in VECTORS:
            listed = self._with_vector(role, listed, legend)
        fields: dict[str, _Field] = {}
        for field in listed:
            if (other := fields.setdefault(field.key, field)) is not field:
                raise UsageError(
                    f"{other.name} and {field.name} would both be LeRobot's {field.key}. Use `RenameFields`."
                )
        columns = {key: _without_lone_axis(field.column) for key, field in fields.items()}
        times = block.columns.get(TIMESTAMP) if is_lerobots else None
        needs = {
            _optional.DONE: _optional.with_done(block, columns, is_lerobots or bool(legend.event_fields)),
            RECORDED_TIME: _optional.with_recorded_time(block, columns, times, self.sources.any_is_lerobots),
        }
        legend = functools.reduce(_optional.needing, (key for key in needs if needs[key]), legend)

        paths = _features.paths_of(columns)
        tree: dict[Any, Any] = {}
        for key, column in columns.items():
            tree = _tree.replaced(tree, paths[key], column)
        legend = _renamed(legend, {_tree.name_of(paths[key]): field for key, field in fields.items()}, tree)
        scores = [path for path, _ in _tree.leaves(block.columns) if _scores.is_score(path, block.legend)]
        for path in scores:
            tree = _tree.replaced(tree, path, _tree.get(block.columns, path))
        legend = _scores.with_scorers(legend, {path: block.legend.note(_tree.name_of(path)) for path in scores})
        # From here on the task is the one that `task_index` gives.
        legend = legend.with_value("fps", self._fps(block)).replace(task_fields=())
        result = block.with_columns(*_texts.with_task_table(tree, legend, tasks))
        _features.features_of(Schema(result.type, _types.NONE, result.legend))
        return result

    def _fields(self, block: Block, is_lerobots: bool) -> list[_Field]:
        legend, tree, roles = block.legend, block.columns, _roles.of(block)
        implied = {(name,) for name in FLAGS[:3]} | ({(TIMESTAMP,)} if is_lerobots else set())
        if isinstance(column := tree.get(TASK), np.ndarray) and _tasks.as_texts(column, legend.note(TASK).labels):
            implied.add((TASK,))
        cameras, fields = (*self.sources.cameras, *legend.values(CAMERAS)), []
        for path, name in _tree.column_names(tree).items():
            if path in implied or _scores.is_score(path, legend):
                continue
            column, role, note = _tree.get(tree, path), roles.get(name), legend.note(name)
            key, form = _key(path, column), _cameras.form_of(role, column, note)
            if form == "picture" and key in (self.sources.earlier_arrays or ()):
                # A bare observation has the key of the state, which a camera of that name need not have taken.
                form = form if _picture_key(path, key, role, cameras) in self.sources.cameras else "array"
            if form == "array":
                role, note = (None, note._replace(role=NONE)) if role == CAMERA else (role, note)
                numbers = column if _stand_ins.first_in(column) else _columns.decoded(column)
                fields.append(_Field(key, name, path, numbers, role, note))
                continue
            key = _picture_key(path, key, role, cameras)
            frames = _cameras.frames_of(name, column, block) if role == CAMERA else {"": column}
            for ending, own in frames.items():
                own_note = (
                    _features.with_details(Note(), stacked_with=key) if ending else note._replace(is_grey_stack=False)
                )
                fields.append(_Field(key + ending, name, path, own, role, own_note))
        return fields

    def _with_vector(self, role: str, fields: list[_Field], legend: Legend) -> list[_Field]:
        key, earlier = VECTORS[role], self.sources.earlier_arrays
        parts = [field for field in fields if field.role == role]
        holder = next((field for field in fields if field.key == key), None)
        if len(parts) == 1 and parts[0] is holder:
            return fields
        aside = f"source_{_features.key_of(holder.path)}" if holder else key
        is_copy = not self.needs_vectors and all(field.is_as_in_lerobot for field in parts)
        is_new = earlier is not None and aside not in earlier
        # A field with gaps is refused by its own name later.
        if is_new or (parts and is_copy) or any(field.column.dtype == object for field in parts):
            return fields
        if not parts and not (holder and holder.note.role == NONE):
            return fields
        made = []
        if parts:
            column, note = _vectors.joined([(field.path, field.column) for field in parts], legend)
            made.append(_Field(key, "", (), column, role, note))
        plain = [f._replace(role=None, note=f.note._replace(role=NONE)) if f.role == role else f for f in fields]
        return [*(field._replace(key=aside) if field.key == key else field for field in plain), *made]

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


def _key(path: Path, column: Array) -> str:
    """For a field that is no picture."""
    key = _features.key_of(path)
    # LeRobot's training takes every feature whose name starts with "observation" for numbers, and fails on text.
    is_in_the_way = key.startswith(OBSERVATION) and isinstance(_images.first_value(column), str)
    if key.partition(".")[0] in (*INDICES, TASK, TIMESTAMP) or is_in_the_way:
        return f"source_{key}"
    is_numbers = column.dtype != object or _columns.is_encoded(column)
    return VECTORS[_roles.STATE] if key == OBSERVATION and is_numbers else key


def _picture_key(path: Path, otherwise: str, role: str | None, kept: tuple[str, ...]) -> str:
    """LeRobot's policies are given what lies under observation, and nothing else."""
    key = _features.key_of(path)
    group, _, rest = key.partition(".")
    if key == OBSERVATION:
        return f"{IMAGES}.main"
    is_shown = role == CAMERA and not _roles.is_of_next_step(_tree.name_of(path))
    if otherwise in kept or not (group == OBSERVATION or is_shown):
        return otherwise
    return f"{IMAGES}.{(rest if group == OBSERVATION else key).removeprefix('images.')}"


def _renamed(legend: Legend, fields: dict[str, _Field], tree: _tree.Tree) -> Legend:
    """For the fields under these names, each with the role that it had."""
    moved = {field.name: name for name, field in reversed(fields.items())}
    moves = [name for name, field in fields.items() if legend.goes_with_action(field.path)]
    is_difference = any(
        name in legend.difference_fields
        for field in fields.values()
        if field.role == _roles.ACTION and not field.name
        for name, _ in _features.details_of(field.note)["joined"]
    )
    legend = legend.with_notes_moved(lambda name: name if _tree.is_within(name, [METADATA]) else moved.get(name))
    legend = legend.with_notes({name: field.note for name, field in fields.items()}).replace(
        action_fields=(*legend.action_fields, *(n for n in moves if not _tree.is_within(n, legend.action_fields))),
        difference_fields=(*legend.difference_fields, *[VECTORS[_roles.ACTION]] * is_difference),
    )
    now = _roles.of_columns(legend, tree)
    return _roles.stated(legend, {name: own.role or NONE for name, own in fields.items() if now.get(name) != own.role})


def _without_lone_axis(column: Array) -> Array:
    return column[:, 0] if column.shape[1:] == (1,) else column


def _task_of_each_row(block: Block) -> list[str]:
    tasks = _tasks.tasks_of(block)
    if None in tasks.places:
        raise UsageError(
            f"LeRobot needs a task, and episode {block.ids[tasks.places.index(None)]} has no text in a field or "
            """metadata called task or language_instruction. Give one with `SetField("task", "'...'")`."""
        )
    return list(tasks.by_row)
