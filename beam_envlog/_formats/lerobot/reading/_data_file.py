"""Reads some episodes that share a data file. Their videos are cut out, and not decoded."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._abilities import HasCameraFiles, KnowsSizes, Locator, NumbersEpisodes, RandomAccess
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._shared import _transitions
from beam_envlog._formats.lerobot import _layouts, _scores, _statistics
from beam_envlog._formats.lerobot._features import ENDS, INDICES, TASK, TASK_INDEX
from beam_envlog._formats.lerobot.reading import _rows, _stated, _videos
from beam_envlog._formats.lerobot.reading._dataset import Dataset, Listed, episode_id
from beam_envlog._formats.lerobot.reading._meta import about
from beam_envlog._formats.lerobot.reading._placing_rows import OTHER_EPISODES
from beam_envlog._formats.lerobot.reading._score_files import ScoreFile
from beam_envlog._formats.lerobot.reading._videos import Videos
from beam_envlog._formats.parquet._sidecar import Sidecar
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import TIMESTAMP
from beam_envlog._model._types import Leaf
from beam_envlog._system import _cache, _files
from beam_envlog._video._clips import Clip
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError, UsageError, _MalformedError


class Ours(NamedTuple):
    """What we keep beside a part, and where in it some episodes start."""

    sidecar: Sidecar
    colours: StoredFile | None
    first: int


@dataclass(frozen=True, eq=False, kw_only=True)
class DataFile(KnowsSizes, NumbersEpisodes, HasCameraFiles, RandomAccess):
    dataset: Dataset
    episodes: Sequence[Listed]
    ours: Ours | None
    scores: tuple[ScoreFile, ...]  # Their bounds are those of these episodes.
    num_steps: int
    table_bytes: int  # This much of `decoded_bytes` is not video.

    @property
    def videos(self) -> Videos:
        return Videos(self.dataset, self.stamps)

    @property
    def largest_episode_bytes(self) -> int:
        """As stored, since only those who need the pixels decode them."""
        return 4 * self.stored_bytes * max(episode.length for episode in self.episodes) // max(self.num_steps, 1)

    def episode_bytes(self) -> Array:
        return np.array([episode.length * self.decoded_bytes / max(self.num_steps, 1) for episode in self.episodes])

    def sizes_as_read(self, options: ReadOptions) -> Array:
        if any(field.dtype == VIDEO and options.enters(field.path) for field in self.dataset.fields.values()):
            return self.episode_bytes()
        return np.asarray(self.known_lengths() * (self.table_bytes / max(self.num_steps, 1)))

    def known_lengths(self) -> Array:
        return np.array([episode.length for episode in self.episodes], np.int64)

    def least_episodes_read(self) -> int | None:
        if self.requests_are_slow:
            return None
        with about(self.location, ""):
            rows = int(np.diff(_rows.contents_of(self.stamps[0]).ends).max(initial=1))
        return max(1, rows * self.num_episodes // max(self.num_steps, 1))

    def declared_cameras(self) -> dict[_tree.Path, Leaf]:
        return {
            field.path: Leaf(
                "image",
                self.dataset.frame_shapes[key],
                frozenset(["uint16" if field.depth else "uint8"]),
                encoding=VIDEO,
            )
            for key, field in self.dataset.fields.items()
            if field.dtype == VIDEO
        }

    def losses(self) -> Iterator[str]:
        sizes = {stamp.location: stamp.size for stamp in self.stamps}
        for path, damage in dict.fromkeys((own.path, own.damage) for e in self.episodes for own in e.videos.values()):
            location = _files.join(self.dataset.folder, path)
            if damage or not sizes.get(location):
                yield f"{_files.shown(location)}: {damage or ('it is empty' if location in sizes else 'missing')}"

    def frame_places(self) -> str:
        has_image_files = any(field.dtype == "image" for field in self.dataset.fields.values())
        return "" if has_image_files else repr([episode.videos for episode in self.episodes])

    def episode_id(self, number: int) -> str:
        return episode_id(self.dataset.folder, self.episodes[number])

    def stored_ids(self) -> list[str] | None:
        return self.ours.sidecar.ids(self.ours.first, self.num_episodes) if self.ours else None

    def numbers_in_source(self, numbers: Array) -> Array:
        return np.array([self.episodes[number].number for number in numbers.tolist()], np.int64)

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        episodes = self.episodes[start:stop]
        lengths, entries = [episode.length for episode in episodes], [episode.entries for episode in episodes]
        if not self.ours:
            return {"num_steps": lengths, "has_filler": False, "metadata": entries}
        facts: dict[str, Any] = self.ours.sidecar.facts(self.ours.first + start, self.ours.first + stop)
        if facts["num_steps"].tolist() != lengths:
            raise DamageError(f"{_files.shown(self.location)}: its episodes have other lengths than we wrote")
        if any(entries):
            known = (own if isinstance(own, dict) else {} for own in facts["metadata"])
            facts["metadata"] = [own | (added or {}) for own, added in zip(known, entries)]
        return facts

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        tree, endings = self._decode(start, stop, options)
        lengths = np.array([episode.length for episode in self.episodes[start:stop]])
        return _transitions.flagged(tree, lengths, endings, False, self.legend)

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> _tree.Tree:
        tree, (ending,) = self._decode(number, number + 1, options, slice(start, stop))
        return tree | _transitions.flags_of_rows(start, stop, self.episodes[number].length, ending == "terminated")

    def read_columns(
        self, start: int, stop: int, keys: Sequence[str], only: slice = slice(None), options: ReadOptions | None = None
    ) -> dict[str, Any]:
        """Of all rows of these episodes, or of `only` some of them. `options` tell which other columns are wanted."""
        episodes, dataset = self.episodes[start:stop], self.dataset
        with about(self.location, ""):
            rows = range(episodes[0].first_row, episodes[-1].first_row + episodes[-1].length)[only]
            stored = sorted({*keys, "episode_index"})
            table, contents = _rows.read(self.stamps[0], stored, rows.start, rows.stop, may_return=only != slice(None))
            owners = np.repeat([episode.number for episode in episodes], [episode.length for episode in episodes])
            if not np.array_equal(np.ravel(_rows.values(table["episode_index"])), owners[only]):
                raise _MalformedError(OTHER_EPISODES)
            columns = {key: self._column(key, table[key]) for key in keys}
        if not dataset.is_counted and contents.ends[-1] != episodes[0].length:
            raise DamageError(
                f"{_files.shown(_files.join(dataset.folder, episodes[0].table))}: it gives episode "
                f"{episodes[0].number} the length {episodes[0].length:,}, and it has {contents.ends[-1]:,} rows"
            )
        others = set(contents.keys) - dataset.fields.keys() - set(INDICES)
        for key in sorted(key for key in others if not key.startswith("__index_level_")):
            self._pass_over(key, options)
        return columns

    def _pass_over(self, key: str, options: ReadOptions | None) -> None:
        if not options or not options.enters(tuple(key.split("."))):
            return
        cause = f"it does not declare the column {key}, which only some files have"
        if not options.skip_damaged:
            name = _files.shown(_files.join(self.dataset.folder, _layouts.INFO))
            raise UsageError(f"{name}: {cause}. Add it to all files, or name the other fields in `fields=`.")
        self.dataset.warn(_layouts.INFO, f"{cause}. It is left out.")

    def _column(self, key: str, chunks: Any) -> Any:
        field = self.dataset.fields.get(key)
        if field and field.dtype == "image":
            return _rows.pictures(chunks, self.dataset.folder, field.shape)
        if field and field.dtype == "language":
            return _rows.messages(chunks)
        column = _rows.values(chunks)
        return column[:, 0] if isinstance(column, np.ndarray) and column.shape[1:] == (1,) else column

    def _decode(self, start: int, stop: int, options: ReadOptions, only: slice = slice(None)) -> tuple[Any, Array]:
        """The columns without their flags, and each episode's ending as the last of these rows shows it."""
        fields = self.dataset.fields
        lengths = np.array([len(range(episode.length)[only]) for episode in self.episodes[start:stop]])
        wanted = [key for key, field in fields.items() if options.enters(field.path) or key in ENDS]
        stored = [key for key in wanted if fields[key].dtype != VIDEO and key != TIMESTAMP]
        columns = self.read_columns(start, stop, [*stored, TIMESTAMP, TASK_INDEX], only, options)
        edges = np.cumsum(lengths)[:-1]
        if cameras := [key for key in wanted if fields[key].dtype == VIDEO]:
            with about(self.location, ""):
                times = np.split(columns[TIMESTAMP].astype(float), edges)
            columns |= {key: self._frames(start, stop, key, times, only) for key in cameras}
        tree: dict[Any, Any] = {TASK: self._tasks(start, columns[TASK_INDEX], edges, options.enters((TASK,)))}
        for key in wanted:
            tree = _tree.replaced(tree, fields[key].path, columns[key])
        for file in self.scores:
            keys = [key for key in file.columns if options.enters((_scores.GROUP, file.name, key))]
            scored = file.of_episodes(start, stop).by_frame(keys, self.known_lengths()[start:stop], only)
            for key, column in scored.items():
                tree = _tree.replaced(tree, (_scores.GROUP, file.name, key), column)
        if self.ours:
            return tree, self.facts(start, stop)["ending"]
        done, success, truncated = (_facts.flag_at(columns, key, np.cumsum(lengths) - 1) for key in ENDS)
        return tree, _facts.endings_of(success | (done & ~truncated), np.ones(len(lengths), bool))

    def _tasks(self, start: int, numbers: Array, edges: Array, is_wanted: bool) -> Array:
        tasks = self.dataset.tasks()
        if numbers is None or (unknown := set(numbers.tolist()) - tasks.keys()):
            name, table = _files.shown(self.location), self.dataset.task_table
            number = None if numbers is None else min(unknown, key=str)
            raise DamageError(f"{name}: it has the task {number}, which {table} does not list")
        for episode, own in zip(self.episodes[start:], np.split(numbers, edges)):
            if is_wanted and episode.tasks and not episode.tasks.issuperset(map(tasks.get, set(own.tolist()))):
                self._settle_tasks(episode, episode.tasks, {tasks[number] for number in set(own.tolist())})
        return _columns.object_array([tasks[number] for number in numbers.tolist()])

    def _settle_tasks(self, episode: Listed, listed: frozenset[str], in_rows: set[str]) -> None:
        """The list may keep a task's words from before a correction. But a merge can leave wrong numbers in rows."""
        dataset = self.dataset
        if listed.isdisjoint(in_rows) and listed.issubset(dataset.tasks().values()):
            raise DamageError(
                f"{_files.shown(_files.join(dataset.folder, episode.table))}: it gives episode {episode.number} the "
                f"task {min(listed)[:60]!r}, and its rows have the number of {min(in_rows)[:60]!r} in "
                f"{dataset.task_table}. Correct one of them, or name the other fields in `fields=`"
            )
        dataset.warn(
            episode.table,
            f"it lists other tasks for some episodes than their rows have in {dataset.task_table}. Those of the rows "
            "are read, as LeRobot does it.",
        )

    def _frames(self, start: int, stop: int, key: str, times: list[Array], only: slice) -> Array:
        field, columns = self.dataset.fields[key], []
        for number, (clip, frames) in enumerate(self.videos.clips(self.episodes[start:stop], key, times, only), start):
            if len(clip) == len(frames) == self.episodes[number].length and not field.depth:
                clip = self._with_statistics(clip, key, number)
            columns.append(_columns.object_array(_videos.frames_of(field, clip, frames.tolist())))
        return np.concatenate(columns)

    def _with_statistics(self, clip: Clip, key: str, number: int) -> Clip:
        dataset, episode, ours = self.dataset, self.episodes[number], self.ours
        if episode.videos[key].path in dataset.changed_videos:
            return clip
        place = dataset.folder, episode.table, dataset.plan_id, key, episode.number, episode.length
        colours = _colours(ours.colours, key, ours.first + number) if ours and ours.colours else None
        return dataclasses.replace(clip, colours=colours, stated=functools.partial(_stated.measures, *place))

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        fields, episodes = self.dataset.fields, [self.episodes[number] for number in numbers]
        found: list[dict[str, Locator]] = [{} for _ in numbers]
        cameras = [key for key, field in fields.items() if field.dtype == VIDEO and _tree.name_of(field.path) in names]
        if not cameras:
            return found
        with about(self.location, ""):
            times = self.read_columns(numbers[0], numbers[-1] + 1, [TIMESTAMP])[TIMESTAMP].astype(float)
        own_times = [times[episode.first_row - episodes[0].first_row :][: episode.length] for episode in episodes]
        for key in cameras:
            for locators, locator in zip(found, self.videos.locators(episodes, key, own_times)):
                if locator:
                    locators[_tree.name_of(fields[key].path)] = locator
        return found


def _colours(file: StoredFile, key: str, number: int) -> Array | None:
    if (table := _cache.indexes.get(file)) is None:
        with about(file.location, ""):
            table = pq.ParquetFile(pa.BufferReader(_files.read(file.location)), page_checksum_verification=True).read(
                use_threads=False
            )
        _cache.indexes.put(file, table, table.nbytes)
    return _statistics.stored_colours(table[key][number].as_py())
