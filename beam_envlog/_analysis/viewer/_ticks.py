"""The file that holds what is ticked, corrected and noted. `--exclude-ids` and `--label` both take it."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from beam_envlog._lists import _id_files
from beam_envlog._lists._id_files import TICKED, ListRow
from beam_envlog._lists._label_files import NOTE, key_of
from beam_envlog._lists._locating import IdIndex, Located
from beam_envlog._model._tasks import TASK
from beam_envlog._system import _files
from beam_envlog.errors import UsageError

COLUMNS = (TICKED, TASK, NOTE)


class Ticks:
    """Someone may edit the file meanwhile, so it is read again before each change. Their rows and columns stay."""

    def __init__(self, path: str) -> None:
        self.path, self._read_at = path, (0, -1)
        self._headings = {key: key for key in COLUMNS}
        self._rows: dict[ListRow, dict[str, str]] = {}
        self._locate: Callable[[dict[int, ListRow]], Located] = lambda rows: {}
        self._index_rows()
        self.refresh()

    def locate_with(self, locate: Callable[[dict[int, ListRow]], Located]) -> None:
        """From now on, a row with a key marks the episode that the flags would take it for, under any id."""
        self._locate = locate
        self._index_rows()

    def _index_rows(self) -> None:
        self._entries = list(self._rows)
        meant = self._locate({row: entry for row, entry in enumerate(self._entries) if entry.key})
        self._index = IdIndex((row, entry.id) for row, entry in enumerate(self._entries) if row not in meant)
        self._by_name: dict[tuple[str, str], list[ListRow]] = {}
        for row, episodes in meant.items():
            for episode in episodes:
                self._by_name.setdefault(episode[:2], []).append(self._entries[row])

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path)

    def _version(self) -> tuple[int, int]:
        return ((status := os.stat(self.path)).st_mtime_ns, status.st_size) if self.exists else (0, 0)

    def refresh(self) -> None:
        if (version := self._version()) == self._read_at:
            return
        rows: dict[ListRow, dict[str, str]] = {}
        if version[1]:
            table = _id_files.read_table(self.path, "ticks")
            if (ticks := table.ticks()) is None:
                raise UsageError(
                    f"{self.path}: it has no column {TICKED}, so it may list what to exclude, or only labels. Add that "
                    "column, or name another file."
                )
            keys = list(map(key_of, table.headings))
            self._headings |= {key: heading for key, heading in zip(keys, table.headings) if key}
            for entry, cells, is_ticked in zip(table.entries, zip(*table.columns), ticks):
                values = dict(zip(keys, cells)) | {TICKED: "yes" * is_ticked}
                if entry.name:
                    known = rows.setdefault(entry, {})
                    known |= {key: cell for key, cell in values.items() if key and cell.strip()}
        self._rows, self._read_at = rows, version
        self._index_rows()

    def _rows_for(self, episode: ListRow) -> list[dict[str, str]]:
        named = (self._entries[row] for row in self._index.naming(episode.id, episode.source))
        found = [*self._by_name.get(episode[:2], ()), *(own for own in named if own.matches(*episode[1:3]))]
        return [self._rows[own] for own in found if not (own.key and episode.key) or own.key == episode.key]

    def _added(self, episode: ListRow) -> dict[str, str]:
        if episode not in self._rows:
            self._by_name.setdefault(episode[:2], []).append(episode)
        return self._rows.setdefault(episode, {})

    def lists(self, episode: ListRow) -> bool:
        return episode[:2] in self._by_name or bool(self._index.naming(episode.id, episode.source))

    def marks_of(self, episode: ListRow) -> dict[str, Any]:
        values = {key: cell for row in self._rows_for(episode) for key, cell in row.items()}
        return {TICKED: TICKED in values, "newTask": values.get(TASK, ""), NOTE: values.get(NOTE, "")}

    def change(self, episodes: Iterable[ListRow], cells: Mapping[str, str]) -> None:
        """An empty cell clears what was there. The file is whole whenever this stops."""
        self.refresh()
        try:
            for episode in episodes:
                for row in self._rows_for(episode) or [self._added(episode)]:
                    row.update(cells)
                    for key in [key for key, cell in row.items() if not cell]:
                        del row[key]
            self._write()
            self._read_at = self._version()
        except OSError as error:
            self._read_at = (0, -1)
            raise UsageError(
                f"{self.path}: it cannot be written ({error.strerror}). Give --ticks another file."
            ) from None

    def _write(self) -> None:
        heading = _id_files.as_heading([*_id_files.HEADINGS, *self._headings.values()])
        filled = ((entry, row) for entry, row in self._rows.items() if row)
        rows = ([*entry, *(row.get(key, "no" * (key == TICKED)) for key in self._headings)] for entry, row in filled)
        text = heading + _id_files.as_text(rows)
        _files.replace(os.path.abspath(self.path), text.encode(errors="backslashreplace"))
