"""Reads a list of episode ids, as an editor or a spreadsheet saves it."""

import csv
import json
import re
import warnings

from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog.errors import DataWarning, UsageError

_HEADING = re.compile(r"(episode[ _-]?)?ids?:?", re.IGNORECASE)
_FORMULA_GUARD = re.compile(r"^'(?='*[=+\-@])")  # The report and spreadsheets mark a cell as text in this way.
_SEPARATORS = (",", ";", "\t", "|")
_FORMS = "Give an id on each line, or a CSV with the column episode_id."
_MOST_TITLE_LINES = 20


def read_ids(path: PathLike) -> frozenset[str]:
    location = _files.locate(path)
    name = _files.shown(location)
    try:
        content = _files.read(location)
        text = content.decode(json.detect_encoding(content))
        if "\0" in text:
            raise ValueError("it is not text")
        lines = [line for line in map(str.strip, text.splitlines()) if line.strip('",;\t| ')]
        ids = frozenset(filter(None, _column(text) if _heading(text) else _single_ids(lines)))
    except UnicodeDecodeError:
        raise UsageError(f"{name}: this is not text in UTF-8. Save it as CSV UTF-8.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{name}: cannot read ids ({getattr(error, 'strerror', error)}). {_FORMS}") from None
    if not ids:
        warnings.warn(f"{name}: it lists no ids. {_FORMS}", DataWarning, stacklevel=2)
    return ids


def _cells(lines: list[str], separator: str) -> list[list[str]]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _heading(text: str) -> tuple[int, str, int] | None:
    """The header's line, its separator, and the place of the ids in it."""
    filled = [(number, line) for number, line in enumerate(text.splitlines()) if line.strip()]
    for number, line in filled[:_MOST_TITLE_LINES]:
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            (cells,) = _cells([line], separator)
            if named := [(len(cell), place) for place, cell in enumerate(cells) if _HEADING.fullmatch(cell)]:
                # The column episode_id counts before the column id.
                places = [place for size, place in named if size == max(named)[0]]
                if len(places) > 1:
                    raise ValueError("two columns have the heading of the ids")
                return number, separator, places[0]
    return None


def _column(text: str) -> list[str]:
    heading = _heading(text)
    assert heading
    number, separator, place = heading
    rows = _cells(text.splitlines(keepends=True)[number + 1 :], separator)
    cells = (row[place] for row in rows if len(row) > place and not _HEADING.fullmatch(row[place]))
    return [_FORMULA_GUARD.sub("", cell) for cell in cells]


def _single_ids(lines: list[str]) -> list[str]:
    ids = [line.rstrip(",;\t ") for line in lines]
    if table_row := next((line for line in ids if re.search(r"[,;\t]", line) and line.count('"') != 2), None):
        raise ValueError(f"the line {table_row[:60]!r} has several columns, and no header says which holds the ids")
    return [line.strip('"').strip() for line in ids]
