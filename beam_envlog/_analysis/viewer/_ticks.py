"""The marks of each episode, kept in step with the file of ticks, which someone may edit meanwhile."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from beam_envlog._lists._id_files import TICKED, ListRow
from beam_envlog._lists._label_files import NOTE
from beam_envlog._lists._locating import IdIndex, Located, piece_of, whole_ids
from beam_envlog._lists._tick_files import Row, TicksFile
from beam_envlog._model._tasks import TASK
from beam_envlog._system import _files
from beam_envlog.errors import UsageError

UNMARKED = {TICKED: False, "newTask": "", NOTE: ""}


class Ticks:
    """It finds a row's episodes as the flags do. `edits` counts the changes that others have made to the file."""

    def __init__(self, path: str) -> None:
        self.path, self.edits = path, 0
        self._read_at: object = None
        self._locate: Callable[[dict[int, ListRow]], Located] = lambda rows: {}
        self._is_whole_id: Callable[[str], bool] = lambda id: False
        self.refresh()

    def locate_with(
        self, locate: Callable[[dict[int, ListRow]], Located], is_whole_id: Callable[[str], bool] = lambda id: False
    ) -> None:
        """From now on, a row with a key marks its episode under any id, and a whole id wins over the end of another."""
        self._locate, self._is_whole_id = locate, is_whole_id
        self._index_rows()

    def _index_rows(self) -> None:
        self._rows = [row for row in self._file.rows if row.entry.name]
        meant = self._locate({number: row.entry for number, row in enumerate(self._rows) if row.entry.key})
        self._index = IdIndex(whole_ids((n, row.entry.id) for n, row in enumerate(self._rows) if n not in meant))
        self._by_name: dict[tuple[str, str], list[tuple[Row, str]]] = {}  # Each has the key that it needs, if any.
        for number, episodes in meant.items():
            for episode in episodes:
                self._by_name.setdefault(episode[:2], []).append((self._rows[number], episode.key))

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path)

    def version(self) -> object:
        return ((status := os.stat(self.path)).st_mtime_ns, status.st_size, status.st_ino) if self.exists else ()

    def refresh(self) -> bool:
        """Whether the file has changed."""
        if (version := self.version()) == self._read_at:
            return False
        self._file, self._read_at = TicksFile(self.path if version else None), version
        self._changed: set[int] = set()  # Of these rows, one that has come to say nothing is not written.
        self._index_rows()
        self.edits += 1
        return True

    def _rows_for(self, episode: ListRow) -> list[Row]:
        found = [row for row, key in self._by_name.get(episode[:2], ()) if key in ("", episode.key) or not episode.key]
        for row in map(self._rows.__getitem__, self._index.naming(episode.id, episode.source)):
            entry = row.entry
            if entry.key and episode.key:
                found += [row] * (entry.key == episode.key)
            elif entry.matches(*episode[1:3]) and (entry.id == episode.id or not self._is_whole_id(entry.id)):
                found.append(row)
        return found

    def marks_of(self, episode: ListRow, piece: str = "") -> dict[str, Any]:
        """`piece` is the end of a piece's id, which a row may name too."""
        if not (rows := self._rows_for(episode)):
            return UNMARKED
        own = (row for row in rows if piece_of(row.entry.id, episode.id) in ("", piece))
        marks = {key: text for row in own for key, text in row.marks.items()}
        return {TICKED: TICKED in marks, "newTask": marks.get(TASK, ""), NOTE: marks.get(NOTE, "")}

    def change(self, episodes: Iterable[ListRow], marks: Mapping[str, str]) -> None:
        """An empty mark clears what was there. The file is whole whenever this stops."""
        self.refresh()
        file, changed = self._file, self._changed
        for episode in episodes:
            rows = self._rows_for(episode)
            # A row that names one piece does not stand for the others.
            if any(marks.values()) and all(piece_of(row.entry.id, episode.id) for row in rows):
                rows.append(file.add(episode))
                self._by_name.setdefault(episode[:2], []).append((rows[-1], episode.key))
            for row in rows:
                file.change(row, marks)
                changed.add(id(row))
        content = file.to_bytes(without=lambda row: id(row) in changed and file.is_idle(row))
        try:
            _files.replace(os.path.abspath(self.path), content)
        except OSError as error:
            self._read_at = None
            raise UsageError(
                f"{self.path}: it cannot be written ({error.strerror}). Give --ticks another file."
            ) from None
        self._read_at = self.version()
