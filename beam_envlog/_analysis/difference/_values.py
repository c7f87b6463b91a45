"""The values of episodes that `diff` looks at, in a form that does not depend on how a format numbers its labels."""

import itertools
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT, FINAL_STEPS
from beam_envlog._model._legend import METADATA, Legend

FACTS = ("num_steps", "ending", "final_step", "split")


def columns_of(run: Block) -> dict[str, Array]:
    """By name, for episodes that have the same types."""
    columns = run.columns
    names = _tree.column_names(columns)
    return {
        _apart_from_facts(name): _as_text(name, _tree.get(columns, path), run.legend) for path, name in names.items()
    }


def _apart_from_facts(name: str) -> str:
    return f"steps/{name}" if _is_taken(name) else name


def _is_taken(name: str) -> bool:
    """Whether a fact or metadata has this name, or a field that has made way for one of those."""
    is_moved = name.startswith("steps/") and _is_taken(name.removeprefix("steps/"))
    return is_moved or name in FACTS or _tree.is_within(name, [METADATA])


def name_to_read(name: str) -> str:
    """That of a field in `ReadOptions`."""
    return name.removeprefix("steps/") if _is_taken(name) else name


def single_values(run: Block) -> list[dict[str, Any]]:
    """For each episode, its facts and its metadata by name."""
    facts = zip(*map(run.values, ("num_steps", "ending", "has_filler", "split", "metadata")))
    found = []
    for num_steps, ending, has_filler, split, metadata in facts:
        own = dict(zip(FACTS, (num_steps, ending, FINAL_STEPS[has_filler], split or DEFAULT_SPLIT)))
        for name, value in _named(metadata).items():
            own[name] = _as_text(name, np.array([value]), run.legend)[0] if run.legend.note(name).labels else value
        found.append(own)
    return found


def _named(metadata: Any) -> dict[str, Any]:
    """Where two paths read the same, the later one has ~2, as among fields."""
    leaves = list(_tree.leaves(metadata, (METADATA,)))
    named = {_tree.name_of(path): value for path, value in leaves}
    if len(named) == len(leaves):
        return named
    names = _tree.column_names({METADATA: metadata})
    return {names[path]: value for path, value in leaves}


def meaning_of(run: Block) -> dict[str, Any]:
    """The rate and the names that these episodes have themselves, whatever others on their side have."""
    rates, named = run.legend.values("fps"), run.legend.dimension_names
    names = {
        f"dimensions of {name}": list(named.get(name, ())) or None for name in _tree.column_names(run.columns).values()
    }
    # A merged dataset has the robots and licences of all its sources, and cannot say which is an episode's own.
    stated = {key: value for key, value in run.legend.dataset_json().items() if not isinstance(value, list)}
    return stated | {"fps": rates[0] if len(rates) == 1 else rates or None} | names


def tasks_of(run: Block) -> dict[int, str | list[str]]:
    """By index, for the episodes that have a task. One whose task changes on the way has a list."""
    tasks, found = _tasks.tasks_of(run), dict[int, str | list[str]]()
    for index, place, (start, stop) in zip(run.values("index"), tasks.places, itertools.pairwise(run.bounds.tolist())):
        if place and any(texts := [text for text, _ in itertools.groupby(tasks.by_row[start:stop])]):
            found[index] = texts[0] if len(texts) == 1 else texts
    return found


def _as_text(name: str, column: Array, legend: Legend) -> Array:
    labels = legend.note(name).labels
    if not labels or column.dtype.kind not in "iu" or not ((column >= 0) & (column < len(labels))).all():
        return column
    return np.asarray(_columns.object_array(labels)[column])
