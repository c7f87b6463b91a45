"""Follows the task through steps that rename, copy or reshape it, so that a later correction reaches it there."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from beam_envlog._model import _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog.errors import UsageError

_TWINS = {_tasks.TASK, _tasks.IN_METADATA}


def _values(episode: Block) -> dict[str, Any]:
    """The fields and the metadata of one episode, by name."""
    leaves = (*_tree.leaves(episode.values("metadata")[0], (METADATA,)), *_tree.leaves(episode.columns))
    return {_tree.name_of(path): value for path, value in leaves}


def _as_texts(value: Any, labels: tuple[str, ...]) -> Array | None:
    """They have the shape of the value."""
    if not isinstance(value, str | int | np.integer | np.ndarray) or (cells := np.asarray(value)).size == 0:
        return None
    if not labels and not isinstance(cells.flat[0], str):
        return None
    texts = _tasks.as_texts(cells.ravel().tolist(), labels)
    return np.array(texts, object).reshape(cells.shape) if texts else None


def _texts(episode: Block) -> dict[str, Array]:
    found = ((name, _as_texts(value, episode.legend.note(name).labels)) for name, value in _values(episode).items())
    return {name: texts for name, texts in found if texts is not None}


def _said(texts: Array) -> set[str]:
    return set(filter(str.strip, set(texts.flat)))


def _holders(episode: Block, texts: dict[str, Array], follows: bool = True) -> list[str]:
    """The place of the task, as `tasks_of` would choose it in any shape, and then those that have a copy."""
    candidates = (*_tasks.candidates(episode.columns), *_tasks.candidates(episode.values("metadata")[0], (METADATA,)))
    usual = [name for name, _ in candidates if name in texts]
    was_set = [name for name in episode.legend.task_fields if name in (texts if follows else usual)]
    if not (ranked := [*was_set, *(name for name in usual if _said(texts[name])), *usual]):
        return []
    old, numbered = _said(texts[ranked[0]]), (name for name in texts if episode.legend.note(name).labels)
    copies = (name for name in (*ranked, *numbered) if old & _said(texts[name]))
    return list(dict.fromkeys([ranked[0], *copies]))


def _marked(legend: Legend, copies: Collection[str], computed: Collection[str] = ()) -> Legend:
    """A name that says what it holds needs no mark."""
    unusual = (name for name in copies if not _tasks.can_hold_task(name))
    return legend.replace(
        task_fields=tuple(dict.fromkeys([*legend.task_fields, *unusual])),
        from_task_fields=tuple(dict.fromkeys([*legend.from_task_fields, *computed])),
    )


def _by_legend(before: Block, after: Block, legend_of: Callable[[Block, Block], Legend]) -> Iterator[Block]:
    """Episodes may keep their tasks in different places."""
    legends = [legend_of(before.take([slot]), after.take([slot])) for slot in range(len(after))]
    for legend, group in itertools.groupby(range(len(after)), legends.__getitem__):
        slots = list(group)
        yield (after if len(slots) == len(after) else after.take(slots)).replace(legend=legend)


def _may_hold_task(block: Block, name: str) -> bool:
    return _tasks.can_hold_task(name) or name in block.legend.task_fields


def renamed(before: Block, after: Block, moved: Callable[[str], str]) -> Iterator[Block]:
    def legend_of(old: Block, new: Block) -> Legend:
        holders = _holders(old, _texts(old))
        return _marked(new.legend, [moved(name) for name in holders if moved(name) != name])

    names = _values(before.take([0])) if len(before) else {}
    in_metadata = (name for own in before.values("metadata") for name, _ in _tasks.candidates(own, (METADATA,)))
    if any(_tasks.can_hold_task(name) and not _tasks.can_hold_task(moved(name)) for name in (*names, *in_metadata)):
        return _by_legend(before, after, legend_of)
    return iter([after])


def is_among(block: Block, names: Iterable[str]) -> bool:
    """Whether one of these may hold the task, or something that was computed from it."""
    return any(_may_hold_task(block, name) or name in block.legend.from_task_fields for name in names)


def computed(before: Block, results: Iterable[Block], name: str, used: Collection[str]) -> Iterator[Block]:
    """`results` are the episodes of `before`, in which an expression that uses those names has set `name`."""

    def legend_of(old: Block, new: Block) -> Legend:
        texts, own = _texts(old), _texts(new).get(name)
        if own is not None and not set(used).isdisjoint(old.legend.from_task_fields):
            return _marked(new.legend, (), [name])
        if own is None or not (sources := [other for other in _holders(old, texts) if other in used]):
            return new.legend
        is_copy = any(_said(own) == _said(texts[other]) for other in sources)
        return _marked(new.legend, [name]) if is_copy else _marked(new.legend, (), [name])

    done = 0
    for after in results:
        is_number = getattr(_values(after.take([0])).get(name), "dtype", np.dtype(object)).kind in "biuf"
        if is_number and not after.legend.note(name).labels:
            yield after
        else:
            yield from _by_legend(before.take(range(done, done + len(after))), after, legend_of)
        done += len(after)


def _is_coded(name: str, before: dict[str, Any], after: dict[str, Any]) -> bool:
    return _as_texts(after[name], ()) is None and _as_texts(before[name], ()) is not None


def mapped(before: Block, after: Block) -> Block:
    """For one episode and what a function has made of it, where only the values show what became of the task."""
    known, now = _values(before), _values(after)
    legend = _marked(
        after.legend,
        [name for name in before.legend.task_fields if name in now],
        [name for name in before.legend.from_task_fields if name in now],
    )
    added = [name for name in now if name not in known or (_tasks.can_hold_task(name) and _is_coded(name, known, now))]
    if added and (holders := _holders(before, old := _texts(before))):
        said, texts = _said(old[holders[0]]), _texts(after)
        is_gone = not any(name in texts for name in holders) and not any(
            _tasks.can_hold_task(name) and name in texts for name in added
        )
        new = {name: _said(texts[name]) for name in added if name in texts}
        copies = [name for name, own in new.items() if own <= said and (own or (is_gone and not said))]
        quoting = [
            name
            for name, own in new.items()
            if name not in copies
            and not _tasks.can_hold_task(name)
            and any(task in text.split() or (" " in task and task in text) for task in said for text in own)
        ]
        legend = _marked(legend, copies, added if is_gone and not copies else quoting)
    return after if legend == after.legend else after.replace(legend=legend)


def joined(before: Block, legend: Legend, group: str, vector: str) -> Legend:
    """A task that is a number can become a dimension of a vector."""
    names = [name for name, note in before.legend.notes if note.labels and _may_hold_task(before, name)]
    is_within = any(_tree.is_within(name, [group]) for name in (*names, *before.legend.from_task_fields))
    return _marked(legend, (), [vector]) if is_within else legend


def with_next(legend: Legend, observed: Collection[str]) -> Legend:
    copies, others = (
        [f"next_{name}" for name in names if _tree.is_within(name, observed)]
        for names in (legend.task_fields, legend.from_task_fields)
    )
    return _marked(legend, copies, others)


def is_needed(block: Block, follows: bool) -> bool:
    """Whether the task may be where `tasks_of` does not look. The block's episodes must share their columns."""
    legend = block.legend
    if follows and (legend.from_task_fields or not all(map(_tasks.can_hold_task, legend.task_fields))):
        return True
    return any(
        (column.ndim > 1 or (legend.rows == "transitions" and name.startswith("next_")))
        and _as_texts(column[:1], legend.note(name).labels) is not None
        for name, column in _tasks.candidates(block.columns)
    )


def corrected(episode: Block, task: str, follows: bool) -> Block:
    """With `follows`, the task is also corrected under the other names that steps have given it."""
    values, texts, legend = _values(episode), _texts(episode), episode.legend
    changed = (name for name in legend.task_fields if name not in texts and not _tasks.can_hold_task(name))
    for name in (name for name in (*legend.from_task_fields, *changed) if follows and name in values):
        raise UsageError(
            f"The task of {episode.ids[0]} cannot be corrected after the other steps, as one of them has computed "
            f"{name} from the old task. Leave its task out of the ticks, and give it to `LabelEpisodes` before that "
            "step."
        )
    if not (holders := _holders(episode, texts, follows)):
        metadata = episode.values("metadata")[0] or {}
        if not isinstance(metadata, dict):
            raise UsageError(f"The task of {episode.ids[0]} cannot be set, as its metadata is no group. Drop that.")
        legend = _tasks.with_task_set(legend, _tasks.IN_METADATA)
        return episode.replace(legend=legend, metadata=[metadata | {_tasks.TASK: task}])
    old, same = _said(texts[holders[0]]), {holders[0]}
    if not old:  # No text shows which are its copies, so they are the marked ones and the one that a trainer looks in.
        usual = _holders(episode, texts, follows=False)[:1]
        same |= {own for own in (*usual, *legend.task_fields * follows) if own in texts and not _said(texts[own])}
    same = {own.removeprefix("next_") for own in (same | _TWINS if same & _TWINS else same)}
    whole = {name for name in texts if name.removeprefix("next_") in same}
    for name in dict.fromkeys([*holders, *sorted(whole)]):
        is_stale = np.vectorize(old.__contains__, otypes=[bool])(texts[name]) | (name in whole)
        episode = _with_text(episode, name, np.asarray(values[name]), is_stale, task)
    return episode.replace(legend=_tasks.with_task_set(episode.legend, holders[0]))


def _with_text(episode: Block, name: str, cells: Array, is_stale: Array, task: str) -> Block:
    legend, new = episode.legend, np.array(task, object)
    if (note := legend.note(name)).labels and cells.dtype.kind in "iu":
        labels = tuple(dict.fromkeys([*note.labels, task]))
        legend = legend.with_notes({name: note._replace(labels=labels)})
        if labels.index(task) > np.iinfo(cells.dtype).max:
            raise UsageError(f"{name} is {cells.dtype}, which has no number left for a new task. Cast to a wider type.")
        new = np.array(labels.index(task), cells.dtype)
    if path := _tree.find(episode.columns, name):
        column = np.where(is_stale & _is_recorded(episode, name, cells), new, cells)
        return episode.with_columns(_tree.replaced(episode.columns, path, column), legend)
    tree, value = {METADATA: episode.values("metadata")[0]}, np.where(is_stale, new, cells)
    tree = _tree.replaced(tree, _tree.find(tree, name) or (name,), value if value.ndim else value.item())
    return episode.replace(legend=legend, metadata=[tree[METADATA]])


def _is_recorded(episode: Block, name: str, cells: Array) -> Array:
    """Which cells are not the padding of a window."""
    if episode.legend.rows != "windows" or cells.ndim < 2:
        return np.ones(cells.shape, bool)
    mask = episode.columns.get("mask")
    if not isinstance(mask, np.ndarray) or mask.shape != cells.shape[:2]:
        # Padding is blank and ends a window, so a text that is there from each window's start shows where it begins.
        is_text = cells.dtype == object
        mask = (cells != ("" if is_text else 0)).reshape(*cells.shape[:2], -1).any(axis=2)
        if mask[:, -1].all() or cells.shape[1] == 1:
            return np.ones(cells.shape, bool)
        if not is_text or not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
            raise UsageError(
                f"The task of {episode.ids[0]} cannot be corrected in {name}, as only the field mask tells which rows "
                "of its windows are padding. Keep that field under its name."
            )
    return np.asarray(mask.astype(bool).reshape(*mask.shape, *[1] * (cells.ndim - 2)))
