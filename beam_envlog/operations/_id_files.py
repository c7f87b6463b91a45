"""Reads a list of episode ids, or a table with a row for each, as an editor or a spreadsheet saves it."""

import contextlib
import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog.errors import DataWarning, UsageError

_HEADING = re.compile(r"(episode[ _-]?)?ids?:?", re.IGNORECASE)
_FORMULA_GUARD = re.compile(r"^'(?='*[=+\-@])")  # The report and spreadsheets mark a cell as text in this way.
_NEEDS_GUARD = re.compile(r"^(?='*[=+\-@])")
_SOURCE, _STEPS = re.compile(r"source:?", re.IGNORECASE), re.compile(r"num[ _-]?steps:?", re.IGNORECASE)
_SEPARATORS = (",", ";", "\t", "|")
_SPACES = [space for space in map(chr, range(0x3001)) if space.isspace() and space not in "\r\n"]
_FORMS = "Give an id on each line, or a CSV with the column episode_id."
_MOST_TITLE_LINES = 20
TICKED = "ticked"
_TICKS = dict.fromkeys(("yes", "y", "x", "true", "1", "1.0"), True) | dict.fromkeys(
    ("", "no", "n", "false", "0", "0.0"), False
)


class Entry(NamedTuple):
    """A row that says more than an id."""

    id: str
    source: str = ""  # This is the end of a path.
    num_steps: int | None = None

    @property
    def source_end(self) -> str:
        return self.source.replace("\\", "/").removeprefix("./").strip("/")

    def matches(self, source: str, num_steps: int | None) -> bool:
        """A piece of an episode has no `num_steps` to compare."""
        if self.source and (end := self.source_end) and not f"/{source.rstrip('/')}".endswith(f"/{end}"):
            return False
        return self.num_steps is None or num_steps in (None, self.num_steps)


def entries_of(ids: Iterable[str], sources: Iterable[str], counts: Iterable[int | None]) -> list[Entry]:
    return list(map(Entry._make, zip(ids, sources, counts)))


def is_heading(id: str) -> bool:
    return bool(_HEADING.fullmatch(id))


def as_text(rows: Iterable[Sequence[object]]) -> str:
    """A list that `read_list` reads, and that a spreadsheet shows without running any of it."""
    file = io.StringIO()
    guarded = ([_NEEDS_GUARD.sub("'", cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(guarded)
    return file.getvalue()


class Table(NamedTuple):
    """A list with a header. Its `headings` and `columns` are those that do not say which episode a row means."""

    separator: str
    entries: list[Entry]
    headings: list[str]
    columns: list[Sequence[str]]

    def ticks(self) -> list[bool] | None:
        """For each row whether it is ticked, if the list has such a column. The others are there for their labels."""
        cells = next((own for name, own in zip(self.headings, self.columns) if name.lower() == TICKED), None)
        return None if cells is None else list(map(_is_ticked, cells, self.entries))


def _is_ticked(cell: str, entry: Entry) -> bool:
    if (word := cell.strip().lower()) not in _TICKS:
        raise ValueError(f"{TICKED} of {entry.id} is {cell[:60]!r}, and neither yes nor no")
    return _TICKS[word]


@contextlib.contextmanager
def _text_of(path: PathLike, what: str, remedy: str) -> Iterator[str]:
    """A ValueError from within is given the file's name and the remedy."""
    location = _files.locate(path)
    name = _files.shown(location)
    try:
        content = _files.read(location)
        text = content.decode(json.detect_encoding(content))
        if "\0" in text:
            raise ValueError("it is not text")
        yield text
    except UnicodeDecodeError:
        raise UsageError(f"{name}: this is not text in UTF-8. Save it as CSV UTF-8.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{name}: cannot read {what} ({getattr(error, 'strerror', error)}). {remedy}") from None


def read_list(path: PathLike) -> tuple[frozenset[str], frozenset[Entry]]:
    """The plain ids, and the entries. A cell that may be a repeated header counts among the entries."""
    with _text_of(path, "ids", _FORMS) as text:
        lines = [line for line in map(str.strip, text.splitlines()) if line.strip('",;\t| ')]
        entries = table.entries if (table := _table(text)) else map(Entry, _single_ids(lines))
        ticks = table.ticks() if table else None
        rows = {row for row in (entries if ticks is None else itertools.compress(entries, ticks)) if row.id}
    if not rows and ticks is None:
        warnings.warn(f"{_files.shown(_files.locate(path))}: it lists no ids. {_FORMS}", DataWarning, stacklevel=2)
    ids = frozenset(row.id for row in rows if row == Entry(row.id) and not is_heading(row.id))
    return ids, frozenset(rows - set(map(Entry, ids)))


def read_table(path: PathLike, what: str) -> Table:
    with _text_of(path, what, "Save it as a CSV with the column episode_id.") as text:
        if not (table := _table(text)):
            raise ValueError(f"none of its first {_MOST_TITLE_LINES} lines is a header with episode_id")
        table.ticks()  # It raises here, where the error gets the file's name.
        return table


def _cells(lines: list[str], separator: str) -> list[list[str]]:
    """Spaces around a cell count only within quotes."""
    mark, blank = re.escape(separator), "[^\\S\\r\\n" + "\\t" * (separator == "\t") + "]"
    padding = rf"""((?:^|(?<={mark})){blank}*"(?:[^"]|"")*+")|(?<!{blank}){blank}++(?={mark}|\r|$)"""
    text = "".join(lines)
    # Most files have no padding, which is far quicker to see.
    spaces = [space for space in _SPACES if space != separator and space in text]
    if any(text.endswith(space) or any(space + end in text for end in (separator, "\r", "\n")) for space in spaces):
        text = re.sub(padding, r"\1", text, flags=re.MULTILINE)
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))


def _heading(text: str) -> tuple[int, str, int] | None:
    """The header's line, its separator, and the place of the ids in it."""
    filled = [(number, line) for number, line in enumerate(text.splitlines()) if line.strip()]
    for number, line in filled[:_MOST_TITLE_LINES]:
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            (cells,) = _cells([line], separator)
            if named := [(len(cell), place) for place, cell in enumerate(cells) if is_heading(cell.strip())]:
                # The column episode_id counts before the column id.
                places = [place for size, place in named if size == max(named)[0]]
                if len(places) > 1:
                    raise ValueError("two columns have the heading of the ids")
                return number, separator, places[0]
    return None


def _table(text: str) -> Table | None:
    if not (heading := _heading(text)):
        return None
    number, separator, place = heading
    header, *rows = _cells(text.splitlines(keepends=True)[number:], separator)
    optional = (
        next((n for n, cell in enumerate(header) if own.fullmatch(cell.strip())), None) for own in (_SOURCE, _STEPS)
    )
    places, width = [place, *optional], max(map(len, (header, *rows)))
    if len(header) > 1:  # Two files may have been pasted together.
        rows = [row for row in rows if row != header]
    columns: list[Sequence[str]] = list(itertools.zip_longest(*rows, fillvalue=""))
    columns += [[""] * len(rows)] * (width - len(columns))
    if "'" in text:
        columns = [[_FORMULA_GUARD.sub("", cell) for cell in column] for column in columns]
    ids, sources, steps = ([""] * len(rows) if n is None else columns[n] for n in places)
    counts = [_count(cell, name) if cell else None for cell, name in zip(map(str.strip, steps), ids)]
    others = [n for n in range(width) if n not in places]
    headings = [header[n].strip() if n < len(header) else "" for n in others]
    return Table(separator, entries_of(ids, sources, counts), headings, [columns[n] for n in others])


def _count(text: str, name: str) -> int:
    """A spreadsheet may have added a mark for thousands, or pandas a point."""
    if match := re.fullmatch(r"(\d+|\d{1,3}(?:[,.'\s]\d{3})+)(?:[.,]00?)?", text):
        return int(re.sub(r"\D", "", match[1]))
    raise ValueError(f"num_steps of {name} is {text!r}, and not a whole number")


def _single_ids(lines: list[str]) -> list[str]:
    ids = [line.rstrip(",;\t ") for line in lines]
    if table_row := next((line for line in ids if re.search(r"[,;\t]", line) and line.count('"') != 2), None):
        raise ValueError(f"the line {table_row[:60]!r} has several columns, and no header says which holds the ids")
    return [line[1:-1] if line[:1] == line[-1:] == '"' else line.strip('"').strip() for line in ids]
