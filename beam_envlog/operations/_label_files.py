"""Reads a spreadsheet with values for episodes."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from beam_envlog._model._tasks import TASK
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog.errors import DataWarning, UsageError
from beam_envlog.operations import _cells
from beam_envlog.operations._id_files import TICKED, Entry, Table, read_table

Labels = dict[Entry, dict[str, Any]]  # Each row has its values by the keys of their columns.
NOTE = "note"
_MOST_NESTING = 16


def key_of(heading: str) -> str:
    """Headings that differ only in case or in spaces are the same."""
    return re.sub(r"\s+", "_", re.sub(r"^metadata[./]", "", heading.strip().lower()).rstrip(":").strip())


def read_labels(path: PathLike) -> str:
    """The rows, as `as_text` gives them."""
    table, name = read_table(path, "labels"), _files.shown(_files.locate(path))
    rows = [(entry, cells) for entry, cells in table.rows if entry.id]
    if stray := [cells for entry, cells in table.rows if not entry.id and any(map(str.strip, cells))]:
        example = next(filter(str.strip, stray[0]))[:60]
        message = (
            f"{name}: rows without an episode_id, which are left out: {len(stray):,}, such as that of {example!r}."
        )
        warnings.warn(message, DataWarning, stacklevel=2)
    table = table._replace(rows=rows)
    columns, labels, ticks = dict(_columns(table, name)), Labels(), table.ticks()
    for number, (entry, _) in enumerate(rows):
        values = {key: column[number] for key, column in columns.items() if column[number] is not None}
        if ticks is not None and not values:
            continue
        values |= {TICKED: True} if ticks and ticks[number] else {}
        known = labels.setdefault(entry._replace(source=entry.source_end), {})
        _check_agreement(name, entry, known, values)
        known |= values
    _check_overlaps(name, labels)
    if not any(labels.values()) and ticks is None:
        remedy = "Beside episode_id, give it a column such as task or success."
        warnings.warn(f"{name}: it holds no labels. {remedy}", DataWarning, stacklevel=2)
    return as_text(labels)


def as_text(labels: Labels) -> str:
    """One text is quick to copy, compare and hash, however many rows there are."""
    return "\n".join(sorted(json.dumps([*entry, values], sort_keys=True) for entry, values in labels.items()))


def from_text(text: str) -> Labels:
    return {Entry(*row[:3]): row[3] for row in json.loads(f"[{text.replace(chr(10), ',')}]")}


def _columns(table: Table, name: str) -> Iterator[tuple[str, list[Any]]]:
    cells = [[row[place] for _, row in table.rows] for place in range(len(table.columns))]
    keys = [key_of(heading) for heading in table.columns]
    texts = (TASK, NOTE, TICKED) if TICKED in keys else (TASK,)
    mark = _cells.decimal_mark([own for key, own in zip(keys, cells) if key not in texts], table.separator)
    for place, (heading, key, own) in enumerate(zip(table.columns, keys, cells)):
        filled = [cell.strip() for cell in own if cell.strip()]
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
        try:
            values = [cell.strip() or None for cell in own] if key in texts else _cells.typed(own, mark)
        except ValueError as error:
            raise UsageError(f"{name}: in the column {heading}, {error}.") from None
        words = [value for value in values if isinstance(value, str) and not _cells.looks_like_number(value)]
        if key not in texts and 0 < 2 * len(words) < len(filled):
            message = f"{name}: the column {heading} is read as text, as {words[0][:60]!r} is no number."
            warnings.warn(message, DataWarning, stacklevel=2)
        yield key, values


def _check_agreement(name: str, entry: Entry, some: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    for key in some.keys() & others.keys():
        if some[key] != others[key]:
            raise UsageError(
                f"{name}: two rows for {entry.id} disagree, as its {key} is {some[key]!r} and {others[key]!r}. Remove "
                "one, or tell their episodes apart in a column source."
            )


def _check_overlaps(name: str, labels: Labels) -> None:
    """A row that gives less of the source's path can mean the same episode as one that gives more."""
    by_place: dict[tuple[str, str], list[Entry]] = {}
    for entry in labels:
        by_place.setdefault((entry.id, entry.source), []).append(entry)
    for entry, values in labels.items():
        parts = entry.source.split("/")
        for end in {"/".join(parts[start:]) for start in range(len(parts) + 1)}:
            for other in by_place.get((entry.id, end), ()):
                if other is not entry and other.matches(entry.source, entry.num_steps):
                    _check_agreement(name, entry, values, labels[other])
