"""Columns that index a table of texts: the task, GR00T's annotations, and such as `subtask_index`.

In a legend, the table of such a column is its labels, so it points to the same text in every format.
"""

import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._shared import _arrow
from beam_envlog._formats.lerobot import _features
from beam_envlog._formats.lerobot._features import TASK, TASK_INDEX, Feature
from beam_envlog._model import _columns, _naming, _tree
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._tree import Tree

_MOST_GAPS = 100_000


def is_annotation(key: str) -> bool:
    """GR00T numbers these by the table of tasks."""
    return key.startswith("annotation.")


def subject_of(key: str) -> str | None:
    """What the table that a column indexes lists: "subtask" for `subtask_index`."""
    return TASK if is_annotation(key) else match[1] if (match := re.fullmatch(r"(\w+)_index", key)) else None


def table_file(subject: str, is_v3: bool, present: Container[str] = ()) -> str:
    """The version's own kind of file, unless only the other is there."""
    own, other = (f"meta/{subject}s.{end}" for end in (("parquet", "jsonl") if is_v3 else ("jsonl", "parquet")))
    return other if other in present and own not in present else own


def as_labels(texts: Mapping[int, str]) -> tuple[str, ...]:
    count = min(max(texts, default=-1) + 1, len(texts) + _MOST_GAPS)
    return tuple(texts.get(number, f"(no text {number})") for number in range(count))


def with_task_table(tree: Tree, legend: Legend, tasks: Sequence[str]) -> tuple[Tree, Legend]:
    """Adds `task_index`. It and all annotations get the same labels, and so keep sharing them in any union."""
    annotations = {
        path: labels
        for path, _ in _tree.leaves(tree)
        if is_annotation(_features.key_of(path)) and (labels := legend.note(_tree.name_of(path)).labels)
    }
    texts = dict.fromkeys([*(label for labels in annotations.values() for label in labels), *tasks])
    numbers = {text: number for number, text in enumerate(texts)}
    notes = {TASK_INDEX: Note(labels=tuple(numbers))}
    for path, labels in annotations.items():
        column = _naming.renumbered(np.array([numbers[label] for label in labels]), _tree.get(tree, path))
        tree, name = _tree.replaced(tree, path, column), _tree.name_of(path)
        notes[name] = legend.note(name)._replace(labels=tuple(numbers))
    return tree | {TASK_INDEX: np.array([numbers[task] for task in tasks], np.int64)}, legend.with_notes(notes)


def files(features: Sequence[Feature], legend: Legend, is_v3: bool) -> Iterator[tuple[str, bytes]]:
    for feature in features:
        subject, texts = subject_of(feature.key), legend.note(_tree.name_of(feature.path)).labels
        if subject and not is_annotation(feature.key) and (texts or subject == TASK):
            yield table_file(subject, is_v3), (_as_table if is_v3 else _as_lines)(subject, texts)


def _as_lines(subject: str, texts: Sequence[str]) -> bytes:
    lines = (json.dumps({f"{subject}_index": number, subject: text}) + "\n" for number, text in enumerate(texts))
    return "".join(lines).encode()


def _as_table(subject: str, texts: Sequence[str]) -> bytes:
    """LeRobot reads it with pandas, and wants the text as the index."""
    kinds = {f"{subject}_index": ("int64", "int64"), subject: ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, (kind, dtype) in kinds.items()
    ]
    described: dict[str, Any] = {"index_columns": [subject], "column_indexes": [], "columns": columns}
    arrays = [
        _arrow.primitives(np.arange(len(texts)), pa.int64()),
        _arrow.primitives(_columns.object_array(texts), pa.string()),
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_arrays(arrays, list(kinds), metadata={"pandas": json.dumps(described)}), sink)
    return bytes(sink.getvalue())
