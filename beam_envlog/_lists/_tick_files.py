"""The file of a review: which episodes are ticked, and their corrected tasks and notes.

It is the user's file too. Whatever else they keep in it is passed over here, and stays when a mark is changed.
"""

import csv
import io
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from beam_envlog._lists import _id_files
from beam_envlog._lists._id_files import HEADINGS, TICKED, ListRow, Sheet
from beam_envlog._lists._label_files import NOTE, key_of
from beam_envlog._model._tasks import TASK
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog.errors import UsageError

MARKS = (TICKED, TASK, NOTE)


class Row(NamedTuple):
    entry: ListRow
    marks: dict[str, str]  # It has none that is empty, and "yes" for a tick.
    cells: list[str]  # These are as the file has them.


class TicksFile:
    def __init__(self, path: PathLike | None = None) -> None:
        """Without a path, it is empty."""
        self._sheet, self.rows = Sheet("", ",", [], [], [None] * len(HEADINGS)), list[Row]()
        self._places: dict[str, int] = {}
        if path is not None:
            self._read(path)

    def _read(self, path: PathLike) -> None:
        name, table = _files.shown(_files.locate(path)), _id_files.read_table(path, "ticks", is_strict=False)
        if (ticks := table.ticks()) is None:
            raise UsageError(
                f"{name}: it has no column {TICKED}, so it may list what to exclude, or only labels. Add that column, "
                "or name another file."
            )
        if not (sheet := table.sheet):
            return
        keys = [key_of(heading) for heading in sheet.header]
        for twice in (key for key in MARKS if keys.count(key) > 1):
            raise UsageError(f"{name}: two columns are called {twice}. Rename one.")
        self._sheet = sheet
        self._places = {key: place for key, place in zip(HEADINGS, sheet.places) if place is not None}
        self._places |= {key: keys.index(key) for key in MARKS if key in keys}
        texts = {key: own for key, own in zip(map(key_of, table.headings), table.columns) if key in (TASK, NOTE)}
        for number, (entry, cells) in enumerate(zip(table.entries, sheet.rows)):
            marks = {TICKED: "yes" * ticks[number]} | {key: _id_files.trimmed(texts[key][number]) for key in texts}
            if not entry.name and (marks[TICKED] or marks.get(TASK)):
                said = marks.get(TASK) or next(filter(str.strip, cells))
                raise UsageError(f"{name}: the row with {said[:60]!r} has no episode_id. Give it one, or remove it.")
            self.rows.append(Row(entry, {key: text for key, text in marks.items() if text}, cells))

    def _place(self, key: str) -> int:
        """A column that the file lacks is added after all others, also those without a heading."""
        if key not in self._places:
            header = self._sheet.header
            width = max([len(header), *(len(row.cells) for row in self.rows)])
            header += [*[""] * (width - len(header)), key]
            self._places[key] = width
        return self._places[key]

    def _set(self, row: Row, key: str, text: str) -> None:
        place = self._place(key)
        row.cells.extend([""] * (place + 1 - len(row.cells)))
        row.cells[place] = _id_files.guarded(text)

    def add(self, entry: ListRow) -> Row:
        has_own_keys = "key" not in self._places and "key" in map(key_of, self._sheet.header)
        row = Row(entry._replace(key="") if has_own_keys else entry, {}, [])
        for key, value in zip(HEADINGS, row.entry):
            if key != "key" or not has_own_keys:
                self._set(row, key, str(value or ""))
        self.change(row, dict.fromkeys(MARKS, ""))
        self.rows.append(row)
        return row

    def change(self, row: Row, marks: Mapping[str, str]) -> None:
        for key, text in marks.items():
            self._set(row, key, text or "no" * (key == TICKED))
            if text:
                row.marks[key] = text
            else:
                row.marks.pop(key, None)

    def is_idle(self, row: Row) -> bool:
        """Whether it says nothing but which episode it is about."""
        ours = set(self._places.values())
        return not row.marks and not any(cell.strip() for place, cell in enumerate(row.cells) if place not in ours)

    def to_bytes(self, without: Callable[[Row], bool]) -> bytes:
        for key in () if self._sheet.header else (*HEADINGS, *MARKS):
            self._place(key)
        file, (above, separator, header, *_) = io.StringIO(), self._sheet
        csv.writer(file, delimiter=separator, lineterminator="\n").writerow(map(_id_files.guarded, header))
        # With every id in quotes, a note of several lines cannot be taken for a quote that was left open.
        rows = csv.writer(file, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for row in itertools.filterfalse(without, self.rows):
            rows.writerow(row.cells and [*row.cells, *[""] * (len(header) - len(row.cells))])
        text = above + file.getvalue()
        # Without its mark, a spreadsheet would take UTF-8 for the system's own encoding.
        return text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace")
