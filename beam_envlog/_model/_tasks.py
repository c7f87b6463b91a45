"""The one rule for which field or metadata holds an episode's task."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model import _columns, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._tree import Path, Tree

TASK = "task"
IN_METADATA = f"{METADATA}/{TASK}"
_USUAL_NAMES = (TASK, "language_instruction", "natural_language_instruction")
_NAME = re.compile(r"task|(\w+_)?instruction", re.IGNORECASE)


class Tasks(NamedTuple):
    by_row: Array  # It is None in an episode that has no place for a task, and empty where that place is.
    places: list[str | None]  # This is the name of the field or metadata that each episode's task is from.


@functools.lru_cache(maxsize=4096)
def can_hold_task(name: str) -> bool:
    return bool(_NAME.fullmatch(name.rpartition("/")[2]))


def with_task_set(legend: Legend, name: str) -> Legend:
    """Notes that a field or metadata has just been given a value, in case that is the task."""
    if not can_hold_task(name):
        return legend
    return legend.replace(task_fields=tuple(dict.fromkeys([name, *legend.task_fields])))


def candidates(tree: Tree, prefix: Path = ()) -> list[tuple[str, Any]]:
    """The shallowest come first, and among those the most usual names."""

    def rank(leaf: tuple[Path, Any]) -> tuple[int, int, str]:
        key = leaf[0][-1]
        return len(leaf[0]), _USUAL_NAMES.index(key) if key in _USUAL_NAMES else len(_USUAL_NAMES), str(leaf[0])

    found = [(path, value) for path, value in _tree.leaves(tree, prefix) if path and can_hold_task(str(path[-1]))]
    return [(_tree.name_of(path), value) for path, value in sorted(found, key=rank)]


def _may_have_candidates(every: list[dict[Any, Any]]) -> bool:
    """Most metadata is flat and has none, which is quick to see for a whole block."""
    types = set(map(type, itertools.chain.from_iterable(map(dict.values, every))))
    keys = set(itertools.chain.from_iterable(every))
    return any(issubclass(type_, dict | tuple) for type_ in types) or any(can_hold_task(str(key)) for key in keys)


def has_other_place_in_metadata(block: Block, name: str) -> bool:
    every = [own for own in block.values("metadata") if isinstance(own, dict)]
    keys = set(itertools.chain.from_iterable(every)) - {name.removeprefix(f"{METADATA}/")}
    is_nested = any(isinstance(own.get(key), dict) for own in every[:1] for key in keys)
    return is_nested or any(can_hold_task(str(key)) for key in keys)


def as_texts(values: Any, labels: tuple[str, ...]) -> list[str] | None:
    if labels and all(isinstance(value, int | np.integer) and 0 <= value < len(labels) for value in values):
        return [labels[value] for value in values]
    return list(values) if all(type(value) is str for value in values) else None


def tasks_of(block: Block) -> Tasks:
    """What was set last wins. Otherwise it is the first place with any text, among the fields and then the metadata.

    The block's episodes must share their columns.
    """
    legend, by_row, places = block.legend, np.full(block.num_rows, None, object), list[str | None]()
    fields, edges = candidates(block.columns), block.bounds.tolist()

    every = block.values("metadata")
    may_have_any = _may_have_candidates([own for own in every if isinstance(own, dict)])
    if not fields and not may_have_any:
        return Tasks(by_row, [None] * len(block))
    in_metadata = [candidates(own, (METADATA,)) if may_have_any and isinstance(own, dict) else [] for own in every]

    def stated(start: int, stop: int, values: list[tuple[str, Any]]) -> Iterator[tuple[str, list[str]]]:
        for name, column in fields:
            if texts := as_texts(column[start:stop], legend.note(name).labels):
                yield name, texts
        for name, value in values:
            if texts := as_texts([value], legend.note(name).labels):
                yield name, texts * (stop - start)

    for start, stop, values in zip(edges, edges[1:], in_metadata):
        own = dict(stated(start, stop, values))
        was_set = (name for name in legend.task_fields if name in own)
        has_text = (name for name, texts in own.items() if any(map(str.strip, texts)))
        places.append(place := next(was_set, None) or next(has_text, None) or next(iter(own), None))
        if place:
            by_row[start:stop] = _columns.object_array(own[place])
    return Tasks(by_row, places)


def changed_places(before: Tree, after: Tree, prefix: Path = ()) -> list[str]:
    """Those that can hold a task, and have other values than they had. The likeliest is the last."""
    old = dict(candidates(before, prefix))
    return [name for name, value in candidates(after, prefix)[::-1] if not _columns.equal(value, old.get(name))]
