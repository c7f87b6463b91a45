"""The text of an episode: its task for the table, and what each field says at each step."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from beam_envlog._model import _images, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import METADATA

_MOST_IN_A_ROW, _LONGEST_TASK = 6, 20_000
_MOST_FIELDS, _LEAST_ROOM, _RUN_BYTES = 16, 600, 12


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def task_of(by_row: Iterable[str | None]) -> str:
    """A few tasks are given in their order, and of many each is given once."""
    runs = [text for text, _ in itertools.groupby(filter(None, by_row))]
    is_short = len(runs) <= _MOST_IN_A_ROW
    text = " → ".join(runs) if is_short else f"{len(runs) - 1:,} changes among: {' | '.join(dict.fromkeys(runs))}"
    return shortened(text, _LONGEST_TASK)


def _fields(block: Block) -> Iterator[tuple[str, list[str]]]:
    """Each field of text or labels with the text of each row, and any instruction in the metadata."""
    fields = [(_tree.name_of(path), column) for path, column in _tree.leaves(block.columns) if column.ndim == 1]
    in_metadata = _tasks.candidates(block.values("metadata")[0], (METADATA,))
    stated: list[tuple[str, Array]] = [(name, np.array([own], object)) for name, own in in_metadata if not np.ndim(own)]
    for name, column in [*fields, *stated]:
        labels = block.legend.note(name).labels
        if labels or isinstance(_images.first_value(column), str):
            named = (labels[v] if isinstance(v, int | np.integer) and 0 <= v < len(labels) else v for v in column)
            yield name, ["" if own is None else str(own) for own in named]


def by_step(block: Block, budget: int) -> list[dict[str, Any]]:
    """For each field, the step at which each run of one text starts. From `end` on, the runs did not fit."""
    fields = dict(_fields(block))
    if set(fields.get(_tasks.TASK, ())) == set(fields.get(_tasks.IN_METADATA, ())):
        fields.pop(_tasks.IN_METADATA, None)
    chosen, found = list(fields.items())[:_MOST_FIELDS], []
    for name, texts in chosen:
        room, runs, numbers = max(_LEAST_ROOM, budget // len(chosen)), list[list[int]](), dict[str, int]()
        longest, step, end = room // 2, 0, None
        for text, rows in itertools.groupby(texts):
            room -= _RUN_BYTES + (text not in numbers) * min(len(text), longest)
            if room < 0:
                end = step
                break
            runs.append([step, numbers.setdefault(text, len(numbers))])
            step += len(list(rows))
        found.append({"name": name, "texts": [shortened(own, longest) for own in numbers], "runs": runs, "end": end})
    return found
