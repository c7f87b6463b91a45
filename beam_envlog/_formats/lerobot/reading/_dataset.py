"""What a plan knows of a LeRobot dataset, and of each of its episodes."""

import warnings
from collections.abc import Container
from typing import Any, NamedTuple, cast

from beam_envlog._formats.lerobot._features import TASK
from beam_envlog._formats.lerobot.reading import _meta
from beam_envlog._formats.lerobot.reading._fields import StoredField
from beam_envlog._formats.lerobot.reading._placing_rows import Placed
from beam_envlog._formats.lerobot.reading._placing_videos import VideoSpan
from beam_envlog._system import _cache, _files
from beam_envlog.errors import DataWarning


class Listed(NamedTuple):
    """An episode, and where it is."""

    number: int
    length: int
    data: str
    first_row: int
    videos: dict[str, VideoSpan]
    tasks: frozenset[str] | None
    entries: dict[str, Any] | None
    table: str
    damage: str | None

    @classmethod
    def of(cls, placed: Placed, videos: dict[str, VideoSpan], known_entries: Container[str]) -> "Listed":
        """Entries that we wrote are taken from the metadata beside them, which has their exact types."""
        number, claim, rows, damage = placed
        entries = {key: value for key, value in claim.entries.items() if key not in known_entries} or None
        return cls(number, rows.length, rows.data, rows.first_row, videos, claim.tasks, entries, claim.table, damage)


def episode_id(folder: str, episode: Listed) -> str:
    return f"{_files.basename(folder)}/{episode.number}"


class Dataset(NamedTuple):
    folder: str
    task_table: str
    fps: float
    fields: dict[str, StoredField]  # The keys are LeRobot's.
    is_counted: bool  # Otherwise each data file is still to be held against its episode's length.
    plan_id: str
    frame_shapes: dict[str, tuple[int | None, ...]]  # These are only what info.json claims.
    changed_videos: frozenset[str]  # These are no longer the files that we wrote.

    def tasks(self) -> dict[int, str]:
        if (tasks := _cache.indexes.get((self.plan_id, self.folder))) is None:
            tasks = _meta.read_texts(_files.join(self.folder, self.task_table), TASK)
            _cache.indexes.put((self.plan_id, self.folder), tasks, sum(len(task) + 100 for task in tasks.values()))
        return cast(dict[int, str], tasks)

    def warn(self, path: str, text: str, category: type[DataWarning] = DataWarning) -> None:
        warnings.warn(f"{_files.shown(_files.join(self.folder, path))}: {text}", category, stacklevel=1)
