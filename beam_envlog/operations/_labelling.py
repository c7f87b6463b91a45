"""Sets metadata and tasks from the rows of a spreadsheet."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from beam_envlog._model import _columns, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode
from beam_envlog._model._legend import METADATA
from beam_envlog._model._tasks import TASK
from beam_envlog._model._tree import Tree
from beam_envlog._system._files import PathLike
from beam_envlog._system._flags import Flag, path
from beam_envlog.errors import UsageError
from beam_envlog.operations import _label_files, _retasking
from beam_envlog.operations._id_files import TICKED, Entry
from beam_envlog.operations._label_files import Labels, key_of, read_labels
from beam_envlog.operations._listed import ByListedIds
from beam_envlog.operations._registry import PICKING, StepFlag, register
from beam_envlog.operations._step import result, undigested


@register(
    StepFlag(
        Flag(
            "--label",
            path("FILE"),
            "A CSV with episode_id. Its other columns become metadata, and task the task. Repeatable.",
            "table",
            read_labels,
        ),
        (PICKING, 25),
        each=True,
    )
)
@dataclass(frozen=True)
class LabelEpisodes(ByListedIds):
    what_is_listed = "rows of labels"
    reads_only_its_names = True
    table: str

    @functools.cached_property
    def _labels(self) -> Labels:
        return _label_files.from_text(self.table)

    @functools.cached_property
    def _keys(self) -> list[str]:
        return sorted({key for values in self._labels.values() for key in values} - {TICKED})

    @property
    def description(self) -> str:
        return f"label with {','.join(self._keys) or 'nothing'}"

    def listed(self) -> Iterable[Entry]:
        return self._labels

    def warnings_about(self, observed: Set[Any]) -> Iterator[str]:
        """A row that is ticked need match nothing, as the same file may have excluded its episode."""
        unseen = {entry for entry, values in self._labels.items() if TICKED in values} - {own[0] for own in observed}
        return super().warnings_about({*observed, *((entry, "", True) for entry in unseen)})

    def as_json(self) -> dict[str, Any]:
        digest, rows = hashlib.sha256(self.table.encode()).hexdigest(), list(map(json.loads, self.table.splitlines()))
        return self._entry(table={"count": len(rows), "sha256": digest, "value": rows})

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        def restore(rows: list[list[Any]]) -> str:
            return _label_files.as_text({Entry(*row[:3]): dict(row[3]) for row in rows})

        return super().from_json(undigested(arguments, "table", restore))

    def apply(self, block: Block) -> Iterator[Block]:
        given: list[dict[str, Any]] = [{} for _ in range(len(block))]
        for slot, entry, _, matches in self.candidates(block):
            given[slot] |= self._labels[entry] if matches else {}
            given[slot].pop(TICKED, None)
        tasks = [values.pop(TASK, None) for values in given]
        for name, note in block.legend.notes:
            if note.labels and _tree.is_within(name, [METADATA]) and key_of(name) in set(self._keys) - {TASK}:
                block = _with_names_for_numbers(block, name)
        if any(given):
            block = block.replace(metadata=list(map(_with_values, block.values("metadata"), given)))
        if TASK not in self._keys or not (any(tasks) or any(note.labels for _, note in block.legend.notes)):
            return iter([block])
        remaining = iter(tasks)
        runs = (run for whole in block.runs() for run in _by_place_of_task(whole))
        return (
            own for run, place in runs for own in _retasked(run, place, list(itertools.islice(remaining, len(run))))
        )


def _with_values(metadata: Tree, values: Mapping[str, Any]) -> Tree:
    for key, value in values.items():
        metadata = _with_value(metadata, key.split("/"), value)
    return metadata


def _with_value(group: Tree, path: list[str], value: Any) -> Tree:
    """A key that is there already keeps its own spelling."""
    if not isinstance(group, dict | None):
        raise UsageError(f"The label {path[0]} cannot be set, as the metadata above it is no group. Rename one.")
    group = group or {}
    key = path[0] if path[0] in group else next((own for own in group if key_of(str(own)) == path[0]), path[0])
    return {**group, key: _with_value(group.get(key), path[1:], value) if path[1:] else value}


def _with_names_for_numbers(block: Block, name: str) -> Block:
    """A label of a field that numbers its texts may be a new text, so that field comes to hold the texts themselves."""
    if not (labels := block.legend.note(name).labels):
        return block
    legend = block.legend.without_notes(name)
    if field := not _tree.is_within(name, [METADATA]) and _tree.find(block.columns, name):
        texts = _columns.object_array(_tasks.as_texts(_tree.get(block.columns, field), labels) or [])
        return block.with_columns(_tree.replaced(block.columns, field, texts), legend)

    def named(path: _tree.Path, value: Any) -> Any:
        return (_tasks.as_texts([value], labels) or [value])[0] if _tree.name_of(path) == name else value

    metadata = [_tree.map_paths(named, own, (METADATA,)) for own in block.values("metadata")]
    return block.replace(legend=legend, metadata=metadata)


def _by_place_of_task(block: Block) -> Iterator[tuple[Block, str]]:
    places = _tasks.tasks_of(block).places
    for place, slots in itertools.groupby(range(len(block)), places.__getitem__):
        yield block.take(list(slots)), place or f"{METADATA}/{TASK}"


def _retasked(before: Block, place: str, tasks: list[str | None]) -> Iterable[Block]:
    """The new task goes where the old one is, which is where a trainer looks for it."""
    block = _with_names_for_numbers(before, place)
    if not any(tasks):
        return [block]
    if _tree.is_within(place, [METADATA]):
        block = block.replace(metadata=[_with_task(*own, place) for own in zip(block.values("metadata"), tasks)])
    else:
        field, new = _tree.find(block.columns, place) or (place,), block.by_row(_columns.object_array(tasks))
        texts = np.where(_columns.is_present(new), new, _tree.get(block.columns, field))
        block = block.with_columns(_tree.replaced(block.columns, field, texts))
    return _retasking.finished(before, [block], place)


def _with_task(metadata: Tree, task: str | None, place: str) -> Tree:
    if task and (found := _tree.find({METADATA: metadata}, place)):
        return _tree.replaced(metadata, found[1:], task)
    return _with_values(metadata, {TASK: task} if task else {})


def label_episode(episode: Episode, labels: PathLike) -> Episode:
    """Sets metadata, and from a column `task` the task, by the episode's row in a CSV with the column `episode_id`.

    The optional columns `source` and `num_steps` must match too. An empty cell changes nothing.

        label_episode(episode, "examples/merge/labels.csv")
    """
    return result(LabelEpisodes(read_labels(labels)), episode)
