"""Reads a spreadsheet with values for episodes."""

import functools
import itertools
import json
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from beam_envlog._lists import _cells
from beam_envlog._lists._id_files import TICKED, ListRow, Table, entries_of, read_table, trimmed
from beam_envlog._model._tasks import TASK
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog.errors import UsageError

NOTE = "note"
_MOST_NESTING = 16
_AS_TEXT = re.compile(r"(?<!\s)\s*\(text\)$", re.IGNORECASE)  # After a heading, this keeps the column's cells as text.


class Labels(NamedTuple):
    entries: list[ListRow]
    columns: dict[str, list[Any]]  # Each has a value for every entry, which is None for an empty cell.

    def values(self, row: int) -> dict[str, Any]:
        return {key: column[row] for key, column in self.columns.items() if column[row] is not None}

    def take(self, rows: Sequence[int]) -> "Labels":
        columns = {key: [column[row] for row in rows] for key, column in self.columns.items()}
        return Labels([self.entries[row] for row in rows], columns)


def key_of(heading: str) -> str:
    """Headings that differ only in case or in spaces are the same."""
    name = re.sub(r"^metadata[./]", "", _AS_TEXT.sub("", heading.strip()).lower())
    return re.sub(r"\s+", "_", name.rstrip(":").strip())


def read_labels(path: PathLike) -> str:
    """The rows, as `as_text` gives them."""
    name = _files.shown(_files.locate(path))
    table = _without_blank_rows(read_table(path, "labels"))
    entries = [entry._replace(source=entry.source_end) if entry.source else entry for entry in table.entries]
    labels = Labels(entries, dict(_columns(table, name)))
    if (ticks := table.ticks()) is not None:
        labelled = [row for row in range(len(entries)) if labels.values(row)]
        labels = Labels(entries, labels.columns | {TICKED: [tick or None for tick in ticks]}).take(labelled)
    elif not (any(map(key_of, table.headings)) and not entries) and all(
        column.count(None) == len(column) for column in labels.columns.values()
    ):
        raise UsageError(f"{name}: it holds no labels. Beside episode_id, give it a column such as task or success.")
    if len({entry.name for entry in labels.entries}) < len(labels.entries):
        labels = with_repeats_joined(labels, name)
    return as_text(labels)


def as_text(labels: Labels) -> str:
    """One text is quick to copy, compare and store, however many rows there are. Their order does not change it."""
    names = [f"{id}\0{source}\0{num_steps}\0{key}" for id, source, num_steps, key in labels.entries]
    entries, columns = labels.take(sorted(range(len(names)), key=names.__getitem__))
    stated: dict[str, Any] = {field: list(map(operator.attrgetter(field), entries)) for field in ListRow._fields}
    if not any(stated["key"]):  # The text is then that of earlier releases, whose recipes must compare equal.
        del stated["key"]
    stated["labels"] = {key: column for key, column in columns.items() if column.count(None) < len(column)}
    return json.dumps(stated, sort_keys=True, separators=(",", ":"))


@functools.lru_cache(maxsize=2)  # Beam makes several copies of a step in each process.
def from_text(text: str) -> Labels:
    stated = json.loads(text)
    return Labels(entries_of(stated["id"], stated["source"], stated["num_steps"], stated.get("key")), stated["labels"])


def checked(text: str) -> str:
    """Labels from a manifest, which someone may have edited."""
    entries, columns = from_text(text)
    if any(len(column) != len(entries) for column in columns.values()):
        raise ValueError("a column of labels has another length than the ids")
    return text


def _without_blank_rows(table: Table) -> Table:
    has_id = [bool(entry.name) for entry in table.entries]
    if all(has_id):
        return table
    columns: list[Sequence[str]] = [list(itertools.compress(column, has_id)) for column in table.columns]
    return table._replace(entries=list(itertools.compress(table.entries, has_id)), columns=columns)


def _columns(table: Table, name: str) -> Iterator[tuple[str, list[Any]]]:
    keys = [key_of(heading) for heading in table.headings]
    texts: tuple[str, ...] = (TASK, NOTE, TICKED) if TICKED in keys else (TASK,)
    texts += tuple(key for key, heading in zip(keys, table.headings) if _AS_TEXT.search(heading))
    mark = _cells.decimal_mark([own for key, own in zip(keys, table.columns) if key not in texts], table.separator)
    for place, (heading, key, own) in enumerate(zip(table.headings, keys, table.columns)):
        filled = list(filter(None, map(str.strip, own)))
        is_index = not key and place == 0 and all(map(str.isdigit, filled))  # pandas writes its index there.
        if not filled or is_index or key == TICKED:
            continue
        if not key:
            raise UsageError(
                f"{name}: {filled[0][:60]!r} stands in a column without a heading. Give that one, or put quotes around "
                f"cells that hold {table.separator!r}."
            )
        if keys.count(key) > 1 or any(other.startswith(f"{key}/") for other in keys):
            raise UsageError(f"{name}: two columns are called {heading}. Rename one.")
        if not all(key.split("/")) or key.count("/") > _MOST_NESTING:
            raise UsageError(f"{name}: {heading[:60]!r} cannot name metadata. Use a heading such as success.")
        if key in texts:
            yield key, [trimmed(cell) or None for cell in own]
            continue
        text_remedy = f"To keep the column as text, call it {f'{heading} (text)'!r}."
        distinct = list(dict.fromkeys(own))
        try:
            values = list(map(dict(zip(distinct, _cells.typed(distinct, mark))).__getitem__, own))
        except ValueError as error:
            raise UsageError(f"{name}: in the column {heading}, {error}. {text_remedy}") from None
        words = [value for value in values if isinstance(value, str) and not _cells.looks_like_number(value)]
        if 0 < 2 * len(words) < len(filled):
            cause = f"the column {heading} holds numbers, and {words[0][:60]!r} is none"
            raise UsageError(f"{name}: {cause}. Correct it, or leave its cell empty. {text_remedy}")
        yield key, values


def with_repeats_joined(labels: Labels, name: str) -> Labels:
    joined: dict[ListRow, dict[str, Any]] = {}
    for row, entry in enumerate(labels.entries):
        known, values = joined.setdefault(entry, {}), labels.values(row)
        check_agreement(name, entry, known, values)
        known |= values
    _check_overlaps(name, joined)
    return Labels(list(joined), {key: [values.get(key) for values in joined.values()] for key in labels.columns})


def check_agreement(name: str, entry: ListRow, some: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    for key in some.keys() & others.keys():
        if some[key] != others[key]:
            raise UsageError(
                f"{name}: two rows for {entry.name} disagree, as its {key} is {some[key]!r} and {others[key]!r}. "
                "Remove "
                "one, or tell their episodes apart in a column source."
            )


def _check_overlaps(name: str, labels: Mapping[ListRow, Mapping[str, Any]]) -> None:
    """A row that gives less of the source's path can mean the same episode as one that gives more."""
    by_place: dict[tuple[str, str, str], list[ListRow]] = {}
    for entry in labels:
        by_place.setdefault((entry.id, entry.key, entry.source), []).append(entry)
    for entry, values in labels.items():
        parts = entry.source.split("/")
        for end in {"/".join(parts[start:]) for start in range(len(parts) + 1)}:
            for other in by_place.get((entry.id, entry.key, end), ()):
                if other is not entry and other.matches(entry.source, entry.num_steps):
                    check_agreement(name, entry, values, labels[other])
