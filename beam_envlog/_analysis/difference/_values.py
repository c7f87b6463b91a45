"""The values of episodes that `diff` looks at, in a form that does not depend on how a format numbers its labels."""

from typing import Any

import numpy as np

from beam_envlog._model import _columns, _tree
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
    return f"steps/{name}" if name in FACTS or _tree.is_within(name, [METADATA]) else name


def name_to_read(name: str) -> str:
    """That of a field in `ReadOptions`."""
    rest = name.removeprefix("steps/")
    return rest if _apart_from_facts(rest) == name else name


def single_values(run: Block) -> list[dict[str, Any]]:
    """For each episode, its facts and its metadata by name."""
    facts = zip(*map(run.values, ("num_steps", "ending", "has_filler", "split", "metadata")))
    found = []
    for num_steps, ending, has_filler, split, metadata in facts:
        own = dict(zip(FACTS, (num_steps, ending, FINAL_STEPS[has_filler], split or DEFAULT_SPLIT)))
        for path, value in _tree.leaves(metadata, (METADATA,)):
            name = _tree.name_of(path)
            own[name] = _as_text(name, np.array([value]), run.legend)[0] if run.legend.note(name).labels else value
        found.append(own)
    return found


def _as_text(name: str, column: Array, legend: Legend) -> Array:
    labels = legend.note(name).labels
    if not labels or column.dtype.kind not in "iu" or not ((column >= 0) & (column < len(labels))).all():
        return column
    return np.asarray(_columns.object_array(labels)[column])
