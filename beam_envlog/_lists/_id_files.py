"""Reads a list of episode ids, or a table with a row for each, as an editor or a spreadsheet saves it."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from beam_envlog._model import _episode_keys
from beam_envlog._system import _files, _stored_paths
from beam_envlog._system._files import PathLike
from beam_envlog.errors import UsageError

_HEADING = re.compile(r"(episode[ _-]?)?ids?:?", re.IGNORECASE)
# A spreadsheet may pass over blank and invisible characters, and takes other forms of a sign for that sign.
# The report's page gets this pattern too, so it keeps to what JavaScript reads in the same way.
FORMULA_START = (
    r"(?='*[\t\r\n]|['\x00-\x20\x7f-\xa0\xad\u1680\u180e\u2000-\u200f\u2028-\u202f\u205f-\u206f\u3000\ufeff]*"
    r"[=+\-@\u2212\ufe62\ufe63\ufe66\ufe6b\uff0b\uff0d\uff1d\uff20])"
)
_NEEDS_GUARD = re.compile(f"^{FORMULA_START}")
_FORMULA_GUARD = re.compile(f"^'{FORMULA_START}")  # We and spreadsheets mark a cell as text in this way.
_SOURCE, _STEPS = re.compile(r"source:?", re.IGNORECASE), re.compile(r"num[ _-]?steps:?", re.IGNORECASE)
_KEY = re.compile(r"(episode[ _-]?)?keys?:?", re.IGNORECASE)
_FENCED = re.compile(r"```\w*(\r?\n.*\n)```\s*", re.DOTALL)  # A list that is copied from a chat comes like this.
_SEPARATORS = (",", ";", "\t", "|")
_SPACES = [space for space in map(chr, range(0x3001)) if space.isspace() and space not in "\r\n"]
_FORMS = "Give an id or a key on each line, or a CSV with the column episode_id or key."
_MOST_TITLE_LINES = 20
TICKED = "ticked"
HEADINGS = ("episode_id", "source", "num_steps", "key")  # Every list that we write starts with these.
_TICKS = dict.fromkeys(("yes", "y", "x", "true", "1", "1.0"), True) | dict.fromkeys(
    ("", "no", "n", "false", "0", "0.0"), False
)


class ListRow(NamedTuple):
    """A row that says more than an id."""

    id: str
    source: str = ""  # This is the end of a path.
    num_steps: int | None = None
    key: str = ""

    @property
    def name(self) -> str:
        return self.id or self.key

    @property
    def stored(self) -> list[str | int | None]:
        """For a manifest. A row without a key is as earlier releases stored it, so that their recipes compare equal."""
        return list(self if self.key else self[:-1])

    @property
    def source_end(self) -> str:
        """The source may have been copied from an output's table of episodes, where it is relative to that output."""
        return _stored_paths.known_end(self.source.replace("\\", "/")).strip("/")

    def matches(self, source: str, num_steps: int | None) -> bool:
        """A piece of an episode has no `num_steps` to compare."""
        if self.source and (end := self.source_end) and not f"/{source.rstrip('/')}".endswith(f"/{end}"):
            return False
        return self.num_steps is None or num_steps in (None, self.num_steps)


def entries_of(
    ids: Iterable[str], sources: Iterable[str], counts: Iterable[int | None], keys: Iterable[str] | None = None
) -> list[ListRow]:
    return list(map(ListRow._make, zip(ids, sources, counts, keys or itertools.repeat(""))))


def is_key(text: str) -> bool:
    return bool(_episode_keys.PATTERN.fullmatch(text))


def ids_and_entries(rows: Iterable[ListRow]) -> tuple[frozenset[str], frozenset[ListRow]]:
    """The plain ids, and the other rows. A cell that may be a repeated header counts among those."""
    every = set(rows)
    ids = frozenset(row.id for row in every if row == ListRow(row.id) and not is_heading(row.id))
    return ids, frozenset(every - set(map(ListRow, ids)))


def is_heading(id: str) -> bool:
    return bool(_HEADING.fullmatch(id))


def trimmed(cell: str) -> str:
    """A cell that needed a guard stays as it was written."""
    return cell if cell.strip() and _NEEDS_GUARD.match(cell) else cell.strip()


def guarded(cell: str) -> str:
    return _NEEDS_GUARD.sub("'", cell)


def as_heading(names: Iterable[str]) -> str:
    file = io.StringIO()
    csv.writer(file).writerow(map(guarded, names))
    return file.getvalue().removesuffix("\r\n") + "\n"


def as_text(rows: Iterable[Sequence[object]]) -> str:
    """A list that `read_list` reads, and that a spreadsheet shows without running any of it."""
    file = io.StringIO()
    safe = ([guarded(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(safe)
    return file.getvalue()


class Sheet(NamedTuple):
    """A list as its file has it, for those who write it again."""

    above: str  # These are the lines before the header.
    separator: str
    header: list[str]
    rows: list[list[str]]
    places: list[int | None]  # These are the columns of `HEADINGS`.


class Table(NamedTuple):
    """A list with a header. Its `headings` and `columns` are those that do not say which episode a row means."""

    separator: str
    entries: list[ListRow]
    headings: list[str]
    columns: list[Sequence[str]]
    sheet: Sheet | None = None

    def ticks(self) -> list[bool] | None:
        """For each row whether it is ticked, if the list has such a column. The others are there for their labels."""
        cells = next((own for name, own in zip(self.headings, self.columns) if name.lower() == TICKED), None)
        return None if cells is None else list(map(_is_ticked, cells, self.entries))


def _is_ticked(cell: str, entry: ListRow) -> bool:
    if (word := cell.strip().lower()) not in _TICKS:
        raise ValueError(f"{TICKED} of {entry.name} is {cell[:60]!r}, and neither yes nor no")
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
        yield fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
    except UnicodeDecodeError:
        raise UsageError(f"{name}: this is not text in UTF-8. Save it as CSV UTF-8.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{name}: cannot read {what} ({getattr(error, 'strerror', error)}). {remedy}") from None


def read_list(path: PathLike) -> tuple[frozenset[str], frozenset[ListRow]]:
    """As `ids_and_entries` gives them."""
    with _text_of(path, "ids", _FORMS) as text:
        lines = [line for line in map(str.strip, text.splitlines()) if line.strip('",;\t| ')]
        entries = table.entries if (table := _table(text)) else map(_of_line, _single_ids(lines))
        ticks = table.ticks() if table else None
        if table:
            _check_ids(table)
        rows = entries if ticks is None else itertools.compress(entries, ticks)
        return ids_and_entries(row for row in rows if row.name)


def _of_line(text: str) -> ListRow:
    return ListRow("", key=text.lower()) if is_key(text) else ListRow(text)


def read_table(path: PathLike, what: str, is_strict: bool = True) -> Table:
    """Unless it `is_strict`, rows may lack an id."""
    with _text_of(path, what, "Save it as a CSV with the column episode_id or key.") as text:
        if not text.strip():  # The viewer takes this for a file of ticks in which nothing is ticked yet.
            return Table(",", [], [TICKED], [[]])
        if not (table := _table(text)):
            raise ValueError(f"none of its first {_MOST_TITLE_LINES} lines is a header with episode_id")
        table.ticks()  # It raises here, where the error gets the file's name.
        if is_strict:
            _check_ids(table)
        return table


def _check_ids(table: Table) -> None:
    """A row without an id or a key says something of an episode, and not of which."""
    for row in (row for row, entry in enumerate(table.entries) if not entry.name):
        entry, others = table.entries[row], zip(table.headings, table.columns)
        cells = [own[row] for name, own in others if name.lower() != TICKED or _is_ticked(own[row], entry)]
        if said := next(filter(str.strip, [*cells, entry.source, str(entry.num_steps or "")]), None):
            raise ValueError(f"the row with {said[:60]!r} has no episode_id. Give it one, or remove it")


def _unpadded(text: str, separator: str) -> list[str]:
    """The lines. Spaces around a cell count only within quotes."""
    mark, blank = re.escape(separator), "[^\\S\\r\\n" + "\\t" * (separator == "\t") + "]"
    padding = rf"""((?:^|(?<={mark})){blank}*"(?:[^"]|"")*+")|(?<!{blank}){blank}++(?={mark}|\r|$)"""
    # Most files have no padding, which is far quicker to see.
    spaces = [space for space in _SPACES if space != separator and space in text]
    if any(text.endswith(space) or any(space + end in text for end in (separator, "\r", "\n")) for space in spaces):
        text = re.sub(padding, r"\1", text, flags=re.MULTILINE)
    return io.StringIO(text, newline="").readlines()


def _rows(text: str, separator: str, place: int, first_line: int) -> list[list[str]]:
    """A stray quote must not make one cell of the rows after it. `place` is that of the ids."""
    lines, rows, ends = _unpadded(text, separator), [], [0]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error as error:
        raise ValueError(
            f"a quote in line {first_line + ends[-1]:,} is not closed at the end of its cell: {error}. Close it, and "
            "double each quote within a cell"
        ) from None
    if len(rows) == len(lines):
        return rows
    forms = _forms(row[place] for row in rows[1:] if place < len(row))
    for row, start, stop in zip(rows, ends, ends[1:]):
        id = row[place] if place < len(row) else ""
        # Whoever quotes even the id quotes every text, as we do, and a stray quote would then have raised above.
        if stop - start == 1 or (len(row) > 1 and '"' + id.replace('"', '""') + '"' in "".join(lines[start:stop])):
            continue
        inner = (line.replace('"', "").split(separator) for line in lines[start + 1 : stop])
        if re.search(r"[\r\n]", id) or any(_is_row(cells, place, len(rows[0]), forms) for cells in inner):
            raise ValueError(
                f"a quote in line {first_line + start:,} is closed only in line {first_line + stop - 1:,}, and those "
                "lines look like rows. Close it, or if they are one cell, put quotes around that row's id too"
            )
    return rows


def _forms(ids: Iterable[str]) -> set[str]:
    """The ids of one source differ only in their numbers."""
    return {re.sub(r"\d+", "0", id.strip()) for id in ids} - {""}


def _is_row(cells: Sequence[str], place: int, width: int, forms: set[str]) -> bool:
    id = cells[place].strip() if place < len(cells) else ""
    return not forms.isdisjoint(_forms([id])) or (len(cells) == width and len(id.split()) == 1)


def _heading(text: str, pattern: re.Pattern[str]) -> tuple[int, str, int] | None:
    """The header's line, its separator, and the place of the ids or keys in it."""
    filled = [(number, line) for number, line in enumerate(text.splitlines()) if line.strip()]
    for number, line in filled[:_MOST_TITLE_LINES]:
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            (cells,) = csv.reader(_unpadded(line, separator), delimiter=separator, skipinitialspace=True)
            if named := [(len(cell), place) for place, cell in enumerate(cells) if pattern.fullmatch(cell.strip())]:
                # The column episode_id counts before the column id.
                places = [place for size, place in named if size == max(named)[0]]
                if len(places) > 1:
                    raise ValueError("two columns have the heading of the ids")
                return number, separator, places[0]
    return None


def _table(text: str) -> Table | None:
    of_ids = _heading(text, _HEADING)
    # Without any key below it, that word may be an id.
    may_list_keys = not of_ids and (_episode_keys.PATTERN.search(text) or len(text.strip().splitlines()) == 1)
    if not (heading := _heading(text, _KEY) if may_list_keys else of_ids):
        return None
    number, separator, place = heading
    lines = text.splitlines(keepends=True)
    header, *rows = _rows("".join(lines[number:]), separator, place, number + 1)
    optional = (
        next((n for n, cell in enumerate(header) if own.fullmatch(cell.strip())), None) for own in (_SOURCE, _STEPS)
    )
    places, width = [place if of_ids else None, *optional], max(map(len, (header, *rows)))
    if len(header) > 1 or not of_ids:  # Two files may have been pasted together.
        rows = [row for row in rows if row != header]
    columns: list[Sequence[str]] = list(itertools.zip_longest(*rows, fillvalue=""))
    columns += [[""] * len(rows)] * (width - len(columns))
    if "'" in text:
        columns = [[_FORMULA_GUARD.sub("", cell) for cell in column] for column in columns]
    places.append(_place_of_keys(header, columns, is_needed=not of_ids))
    ids, sources, steps, keys = ([""] * len(rows) if n is None else columns[n] for n in places)
    keys = [key.strip().lower() for key in keys]
    counts = [_count(cell, id or key) if cell else None for cell, id, key in zip(map(str.strip, steps), ids, keys)]
    above = [cells[place] for line in lines[:number] if place < len(cells := line.split(separator))]
    if above and (not _forms(above).isdisjoint(_forms(ids)) or any(is_key(cell.strip()) for cell in above)):
        raise ValueError(f"it has ids above its header in line {number + 1}. Move the header to the top")
    others = [n for n in range(width) if n not in places]
    headings = [_FORMULA_GUARD.sub("", header[n]).strip() if n < len(header) else "" for n in others]
    sheet = Sheet("".join(lines[:number]), separator, [_FORMULA_GUARD.sub("", own) for own in header], rows, places)
    return Table(separator, entries_of(ids, sources, counts, keys), headings, [columns[n] for n in others], sheet)


def _place_of_keys(header: Sequence[str], columns: Sequence[Sequence[str]], is_needed: bool) -> int | None:
    """A column of that name with nothing like a key in it is the user's own, such as a label."""
    for place in (place for place, heading in enumerate(header) if _KEY.fullmatch(heading.strip())):
        filled = list(filter(None, map(str.strip, columns[place])))
        if not (others := [cell for cell in filled if not is_key(cell)]):
            return place
        if is_needed or len(others) < len(filled):
            raise ValueError(f"{others[0][:60]!r} is no key, which is k and 16 letters or digits")
    return None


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
