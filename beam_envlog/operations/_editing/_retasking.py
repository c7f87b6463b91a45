"""What follows when a step has given the episodes another task."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from beam_envlog._model import _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._tasks import TASK
from beam_envlog._model._tree import Tree


def finished(before: Block, results: Iterable[Block], name: str) -> Iterator[Block]:
    """`results` are the episodes of `before`, in which the field or metadata `name` has just been set."""
    old_tasks, done = functools.cache(lambda: _tasks.tasks_of(before).by_row), 0
    for block in results:
        block = block.replace(legend=_tasks.with_task_set(block.legend, name))
        has_others = any(_text_fields(block)) or _tasks.has_other_place_in_metadata(block, name)
        if has_others and set((tasks := _tasks.tasks_of(block)).places) == {name}:
            block = _with_twin_set(block, name, tasks.by_row)
            block = _with_copies_set(block, name, old_tasks()[done : done + block.num_rows], tasks.by_row)
        done += block.num_rows
        yield block


def _with_twin_set(block: Block, name: str, tasks: Array) -> Block:
    """The field `task` and the metadata `task` are one thing under two names, so they never disagree."""
    if name == _tasks.IN_METADATA and TASK in dict(_text_fields(block)):
        return block.with_columns(block.columns | {TASK: tasks}, block.legend.without_notes(TASK))
    if name != TASK or block.legend.note(_tasks.IN_METADATA).labels:
        return block
    metadata = [
        own | {TASK: task} if isinstance(own, dict) and isinstance(own.get(TASK), str) else own
        for own, task in zip(block.values("metadata"), tasks[block.bounds[:-1]])
    ]
    return block.replace(metadata=metadata)


def _text_fields(block: Block) -> Iterator[tuple[str, Array]]:
    for path, column in _tree.leaves(block.columns):
        labels = block.legend.note(name := _tree.name_of(path)).labels
        if column.ndim == 1 and (labels or column.dtype == object) and (texts := _tasks.as_texts(column, labels)):
            yield name, np.array(texts, object)


def _with_copies_set(block: Block, name: str, old_tasks: Array, tasks: Array) -> Block:
    """Some trainers read another place than `task`, so each that holds the old text gets the new one."""
    for field, texts in list(_text_fields(block)):
        is_stale, note = (texts == old_tasks) & (texts != tasks) & (texts != ""), block.legend.note(field)
        if field != name and (_tasks.can_hold_task(field) or note.labels) and is_stale.any():
            path, column = _tree.find(block.columns, field) or (field,), np.where(is_stale, tasks, texts)
            if note.labels:
                numbers = {label: number for number, label in enumerate(dict.fromkeys([*note.labels, *column]))}
                column, note = np.array([numbers[text] for text in column]), note._replace(labels=tuple(numbers))
            block = block.with_columns(
                _tree.replaced(block.columns, path, column), block.legend.with_notes({field: note})
            )
    starts = block.bounds[:-1]
    return block.replace(metadata=list(map(_with_text, block.values("metadata"), old_tasks[starts], tasks[starts])))


def _with_text(metadata: Tree, old: str | None, new: str) -> Tree:
    def changed(path: _tree.Path, value: Any) -> Any:
        return new if isinstance(value, str) and value == old and _tasks.can_hold_task(_tree.name_of(path)) else value

    return _tree.map_paths(changed, metadata) if old and old != new else metadata
