"""The file that holds what is ticked, corrected and noted. `--exclude-ids` and `--label` both take it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from beam_envlog._lists import _id_files
from beam_envlog._lists._id_files import TICKED, ListRow
from beam_envlog._lists._label_files import NOTE, key_of
from beam_envlog._model._tasks import TASK
from beam_envlog._system import _files
from beam_envlog.errors import UsageError

COLUMNS = (TICKED, TASK, NOTE)


class Ticks:
    """Someone may edit the file meanwhile, so it is read again before each change. Their rows and columns stay."""

    def __init__(self, path: str) -> None:
        self.path, self._read_at = path, (0, -1)
        self._headings = {key: key for key in COLUMNS}
        self._by_id: dict[str, dict[ListRow, dict[str, str]]] = {}
        self.refresh()

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path)

    def _version(self) -> tuple[int, int]:
        return ((status := os.stat(self.path)).st_mtime_ns, status.st_size) if self.exists else (0, 0)

    def refresh(self) -> None:
        if (version := self._version()) == self._read_at:
            return
        by_id: dict[str, dict[ListRow, dict[str, str]]] = {}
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
                if entry.id:
                    known = by_id.setdefault(entry.id, {}).setdefault(entry, {})
                    known |= {key: cell for key, cell in values.items() if key and cell.strip()}
        self._by_id, self._read_at = by_id, version

    def _rows_for(self, episode: ListRow) -> list[dict[str, str]]:
        listed = self._by_id.get(episode.id, {})
        return [values for entry, values in listed.items() if entry.matches(episode.source, episode.num_steps)]

    def lists(self, id: str) -> bool:
        return id in self._by_id

    def marks_of(self, episode: ListRow) -> dict[str, Any]:
        values = {key: cell for row in self._rows_for(episode) for key, cell in row.items()}
        return {TICKED: TICKED in values, "newTask": values.get(TASK, ""), NOTE: values.get(NOTE, "")}

    def change(self, episodes: Iterable[ListRow], cells: Mapping[str, str]) -> None:
        """An empty cell clears what was there. The file is whole whenever this stops."""
        self.refresh()
        try:
            for episode in episodes:
                for row in self._rows_for(episode) or [self._by_id.setdefault(episode.id, {}).setdefault(episode, {})]:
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
        heading = _id_files.as_heading(["episode_id", "source", "num_steps", *self._headings.values()])
        filled = ((entry, row) for listed in self._by_id.values() for entry, row in listed.items() if row)
        rows = ([*entry, *(row.get(key, "no" * (key == TICKED)) for key in self._headings)] for entry, row in filled)
        text = heading + _id_files.as_text(rows)
        _files.replace(os.path.abspath(self.path), text.encode(errors="backslashreplace"))
