"""What follows when a step has given the episodes another task."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from beam_envlog._model import _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._tasks import TASK
from beam_envlog.operations import _counting


def finished(before: Block, results: Iterable[Block], name: str) -> Iterator[Block]:
    """`results` are the episodes of `before`, in which the field or metadata `name` has just been set."""
    old_tasks, done = functools.cache(lambda: _tasks.tasks_of(before).by_row), 0
    for block in results:
        block = block.replace(legend=_tasks.with_task_set(block.legend, name))
        if any(_text_fields(block)) and set((tasks := _tasks.tasks_of(block)).places) == {name}:
            block = _with_twin_set(block, name, tasks.by_row)
            _count_stale_fields(block, name, old_tasks()[done : done + block.num_rows], tasks.by_row)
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


def _count_stale_fields(block: Block, name: str, old_tasks: Array, tasks: Array) -> None:
    """Some trainers read another field than `task`, and would still get the old text there."""
    for field, texts in _text_fields(block):
        is_stale = (texts == old_tasks) & (texts != tasks) & (texts != "")
        if field != name and (_tasks.can_hold_task(field) or block.legend.note(field).labels):
            _counting.count(
                int(np.logical_or.reduceat(is_stale, block.bounds[:-1]).sum()),
                f"Episodes in which {field} still holds another task than {name}",
                "A trainer may read it. Set it too, or leave it out with `DropFields`.",
            )
