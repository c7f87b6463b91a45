"""Sets metadata and tasks from the rows of a spreadsheet."""

import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from typing import Any, Self

import numpy as np

from beam_envlog._lists import _label_files
from beam_envlog._lists._id_files import TICKED, ListRow
from beam_envlog._lists._label_files import Labels, key_of, read_labels
from beam_envlog._lists._locating import piece_of
from beam_envlog._model import _columns, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import METADATA
from beam_envlog._model._tasks import TASK
from beam_envlog._model._tree import Tree
from beam_envlog._system._files import PathLike
from beam_envlog._system._flags import Flag, path
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing import _retasking, _task_trail
from beam_envlog.operations._operation import (
    Edit,
    stored_value,
)
from beam_envlog.operations._picking._listed import ByListedIds, Sighting, matches_by_source
from beam_envlog.operations._registry import PICKING, OperationFlag, register


@register(
    OperationFlag(
        Flag(
            "--label",
            path("FILE"),
            "A CSV with episode_id or key. Its other columns become metadata, and task the task. Repeatable.",
            "labels",
        ),
        (PICKING, 25),
        each=True,
    )
)
class LabelEpisodes(ByListedIds, Edit):
    """Sets metadata, and from a column `task` the task, by the episode's row in a CSV with the column `episode_id`.

    The optional columns `source` and `num_steps` must match too, unless a column `key` decides. An empty cell changes
    nothing.

        LabelEpisodes("examples/merge/labels.csv")
    """

    what_is_listed = "rows of labels"
    is_review = False  # It stands last only so that no step sees its tasks, so it follows them to other names.

    def __init__(self, labels: PathLike) -> None:
        self.table = read_labels(labels)

    @classmethod
    def of_labels(cls, labels: Labels) -> Self:
        return cls._of(table=_label_files.as_text(labels))

    @functools.cached_property
    def _labels(self) -> Labels:
        return _label_files.from_text(self.table)

    @property
    def names(self) -> list[str]:
        return sorted(self._labels.columns.keys() - {TICKED})

    @property
    def description(self) -> str:
        return f"label with {','.join(self.names) or 'nothing'}"

    @property
    def listed(self) -> list[ListRow]:
        return self._labels.entries

    def labels_in(self, row: int) -> dict[str, Any]:
        return self._labels.values(row)

    def for_one(self, episode: ListRow, rows: list[int]) -> Self:
        """With only these rows, which mean the episode that has this id and source."""
        made = self.replace(meant=dict.fromkeys(range(len(rows)), (episode,)))
        vars(made)["_labels"] = self._labels.take(rows)
        return made

    def around_a_cut(self) -> tuple[Self, Self]:
        def part(of_pieces: bool) -> Any:
            rows = [n for n, row in enumerate(self.listed) if bool(piece_of(row.id)) == of_pieces]
            return self.of_labels(self._labels.take(rows)).replace(only=self.only, is_review=self.is_review)

        return part(False), part(True)

    def may_match_nothing(self, row: int) -> bool:
        """The same file may have excluded the episode of a row that is ticked."""
        return TICKED in self._labels.values(row)

    def _arguments(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.table.encode()).hexdigest()
        table = {"count": len(self.listed), "sha256": digest, "value": self.table}
        return {"table": table, **({"is_review": True} if self.is_review else {})}

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Self:
        table = _label_files.checked(stored_value(cls, arguments, "table"))
        return cls._of(table=table, is_review=bool(arguments.get("is_review")))

    def _given(self, block: Block) -> dict[str, list[Any]]:
        """For each key the label of each episode, or None."""
        matched = [(slot, row) for slot, row, matches in self.candidates(block) if matches]
        matched.sort(key=lambda pair: bool(piece_of(self.listed[pair[1]].id)))  # A piece's own row has the last word.
        given: dict[str, list[Any]] = {key: [None] * len(block) for key in self.names}
        for key, values in given.items():
            column = self._labels.columns[key]
            for slot, row in matched:
                if column[row] is not None:
                    values[slot] = column[row]
        return given

    def effect(self, block: Block) -> list[Hashable]:
        """The labels of each. They are given as text, as 1 and True would otherwise be equal."""
        given = self._given(block).items()
        return [
            tuple((key, repr(own[slot])) for key, own in given if own[slot] is not None) for slot in range(len(block))
        ]

    def refuse_shared_ids(self, sightings: Set[Sighting]) -> None:
        """Rows that look unlike may turn out to mean one episode, and must then agree."""
        super().refuse_shared_ids(sightings)
        for pairs in matches_by_source(sightings).values():
            origins, counts = np.unique(pairs[:, 1], return_counts=True)
            given: dict[tuple[int, str], dict[str, Any]] = {}
            for row, origin in pairs[np.isin(pairs[:, 1], origins[counts > 1])].tolist():
                known, values = given.setdefault((origin, piece_of(self.listed[row].id)), {}), self._labels.values(row)
                _label_files.check_agreement(self.title, self.listed[row], known, values)
                known |= values

    def apply(self, block: Block) -> Iterator[Block]:
        given = self._given(block)
        tasks = given.pop(TASK, [None] * len(block))
        for name, note in block.legend.notes:
            if note.labels and _tree.is_within(name, [METADATA]) and key_of(name) in given:
                block = _with_names_for_numbers(block, name)
        for key, values in given.items():
            block = block.replace(metadata=_with_values(block.values("metadata"), key.split("/"), values))
        if TASK not in self.names or not (any(tasks) or any(note.labels for _, note in block.legend.notes)):
            return iter([block])
        remaining = iter(tasks)
        return (own for run in block.runs() for own in self._with_tasks(run, remaining))

    def _with_tasks(self, block: Block, tasks: Iterator[str | None]) -> Iterator[Block]:
        if not _task_trail.is_needed(block, self.is_review):
            for run, place in _by_place_of_task(block):
                yield from _retasked(run, place, list(itertools.islice(tasks, len(run))))
            return
        for task, group in itertools.groupby(zip(range(len(block)), tasks), lambda pair: pair[1]):
            slots = [slot for slot, _ in group]
            if task:
                yield from (_task_trail.corrected(block.take([slot]), task, self.is_review) for slot in slots)
            else:
                yield block.take(slots)


def _with_values(metadata: list[Tree], path: list[str], values: list[Any]) -> list[Tree]:
    return [own if value is None else _with_value(own, path, value) for own, value in zip(metadata, values)]


def _with_value(group: Tree, path: list[str], value: Any) -> Tree:
    """A key that is there already keeps its own spelling."""
    key = path[0]
    if group is None:
        group = {}
    elif not isinstance(group, dict):
        raise UsageError(f"The label {key} cannot be set, as the metadata above it is no group. Rename one.")
    elif key not in group:
        key = _spelling(key, tuple(group))
    return {**group, key: _with_value(group.get(key), path[1:], value) if len(path) > 1 else value}


@functools.lru_cache(maxsize=256)
def _spelling(key: str, known: tuple[Any, ...]) -> Any:
    return next((own for own in known if key_of(str(own)) == key), key)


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
        yield block.take(list(slots)), place or _tasks.IN_METADATA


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
    if not task:
        return metadata
    if place != _tasks.IN_METADATA and (found := _tree.find({METADATA: metadata}, place)):
        return _tree.replaced(metadata, found[1:], task)
    return _with_value(metadata, [TASK], task)
