"""Reads some episodes that share a data file. Their videos are cut out, and not decoded."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._locator import Locator
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import _transitions
from beam_envlog._formats._shared._sidecar import Sidecar
from beam_envlog._formats.lerobot import _layouts, _locating, _meta, _rows, _stated
from beam_envlog._formats.lerobot._features import ENDS, INDICES, TASK, TASK_INDEX
from beam_envlog._formats.lerobot._meaning import Field
from beam_envlog._formats.lerobot._meta import about
from beam_envlog._formats.lerobot._placing_rows import OTHER_EPISODES, Placed
from beam_envlog._formats.lerobot._placing_videos import VideoSpan
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import TIMESTAMP
from beam_envlog._model._types import Leaf
from beam_envlog._system import _cache, _files, _meter, _pages
from beam_envlog._system._stamps import Stamp
from beam_envlog._video import _clips, _index, _tags
from beam_envlog._video._clips import Clip
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError, DataWarning, _MalformedError


class _LeftOutWarning(DataWarning):
    """The dataset is sound, and has something that we do not read."""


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
    fields: dict[str, Field]  # The keys are LeRobot's.
    is_counted: bool  # Otherwise each data file is still to be held against its episode's length.
    plan_id: str
    frame_shapes: dict[str, tuple[int | None, ...]]  # These are only what info.json claims.

    def tasks(self) -> dict[int, str]:
        if (tasks := _cache.indexes.get((self.plan_id, self.folder))) is None:
            tasks = _meta.read_texts(_files.join(self.folder, self.task_table), TASK)
            _cache.indexes.put((self.plan_id, self.folder), tasks, sum(len(task) + 100 for task in tasks.values()))
        return cast(dict[int, str], tasks)

    def warn(self, path: str, text: str, category: type[DataWarning] = DataWarning) -> None:
        warnings.warn(f"{_files.shown(_files.join(self.folder, path))}: {text}", category, stacklevel=1)


class Ours(NamedTuple):
    """What we keep beside a part, and where in it some episodes start."""

    sidecar: Sidecar
    colours: StoredFile | None
    first: int


@dataclass(frozen=True, eq=False, kw_only=True)
class DataFile(Segment):
    dataset: Dataset
    episodes: Sequence[Listed]
    ours: Ours | None
    num_steps: int
    table_bytes: int  # This much of `decoded_bytes` is not video.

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

    def episode_id(self, number: int) -> str:
        return episode_id(self.dataset.folder, self.episodes[number])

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

    def read_columns(self, start: int, stop: int, keys: Sequence[str], only: slice = slice(None)) -> dict[str, Any]:
        """Of all rows of these episodes, or of `only` some of them."""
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
        for key in set(contents.keys) - dataset.fields.keys() - set(INDICES):
            if not key.startswith("__index_level_"):
                dataset.warn(
                    _layouts.INFO, f"it does not declare the column {key}, which only some files have. It is left out."
                )
        return columns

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
        columns = self.read_columns(start, stop, [*stored, TIMESTAMP, TASK_INDEX], only)
        edges = np.cumsum(lengths)[:-1]
        if cameras := [key for key in wanted if fields[key].dtype == VIDEO]:
            with about(self.location, ""):
                times = np.split(columns[TIMESTAMP].astype(float), edges)
            columns |= {key: self._frames(start, stop, key, times, only) for key in cameras}
        tree: dict[Any, Any] = {TASK: self._tasks(start, columns[TASK_INDEX], edges)}
        for key in wanted:
            tree = _tree.replaced(tree, fields[key].path, columns[key])
        if self.ours:
            return tree, self.facts(start, stop)["ending"]
        done, success, truncated = (_facts.flag_at(columns, key, np.cumsum(lengths) - 1) for key in ENDS)
        return tree, _facts.endings_of(success | (done & ~truncated), np.ones(len(lengths), bool))

    def _tasks(self, start: int, numbers: Array, edges: Array) -> Array:
        tasks = self.dataset.tasks()
        if numbers is None or (unknown := set(numbers.tolist()) - tasks.keys()):
            name, table = _files.shown(self.location), self.dataset.task_table
            number = None if numbers is None else min(unknown, key=str)
            raise DamageError(f"{name}: it has the task {number}, which {table} does not list")
        for episode, own in zip(self.episodes[start:], np.split(numbers, edges)):
            if episode.tasks is not None and not episode.tasks.issuperset(map(tasks.get, set(own.tolist()))):
                self.dataset.warn(
                    episode.table,
                    f"it lists other tasks for some episodes than their rows have in {self.dataset.task_table}. "
                    "Those of the rows are read, as LeRobot does it.",
                )
        return _columns.object_array([tasks[number] for number in numbers.tolist()])

    def _frames(self, start: int, stop: int, key: str, times: list[Array], only: slice) -> Array:
        field, columns = self.dataset.fields[key], []
        for number, (clip, frames) in enumerate(self.clips(start, stop, key, times, only), start):
            if len(clip) == len(frames) == self.episodes[number].length and not field.depth:
                clip = self._with_statistics(clip, key, number)
            columns.append(_columns.object_array(_locating.frames_of(field, clip, frames.tolist())))
        return np.concatenate(columns)

    def _with_statistics(self, clip: Clip, key: str, number: int) -> Clip:
        dataset, episode, ours = self.dataset, self.episodes[number], self.ours
        place = dataset.folder, episode.table, dataset.plan_id, key, episode.number, episode.length
        colours = _colours(ours.colours, key, ours.first + number) if ours and ours.colours else None
        return dataclasses.replace(clip, colours=colours, stated=functools.partial(_stated.measures, *place))

    @contextlib.contextmanager
    def _video_file(self, key: str, span: VideoSpan) -> Iterator[tuple[Any, Stamp]]:
        location = _files.join(self.dataset.folder, span.path)
        if span.damage:
            raise DamageError(f"{_files.shown(location)}: {span.damage}")
        remedy = f". Restore it, or leave the camera out with `drop={_tree.name_of(self.dataset.fields[key].path)}`"
        stamp = next((stamp for stamp in self.stamps if stamp.location == location), None)
        with about(location, "" if stamp else remedy), _meter.timing("reading"):
            if stamp is None:
                raise FileNotFoundError
            with _pages.open_file(stamp) as file:
                yield file, stamp

    @contextlib.contextmanager
    def video(self, key: str, span: VideoSpan) -> Iterator[tuple[Any, int]]:
        """Gives the stream, and the rotation that its tag asks for."""
        with self._video_file(key, span) as (file, _):
            if degrees := _tags.rotation(file):
                self.dataset.warn(
                    "",
                    f"videos of {key} have a tag for a rotation by {degrees}°, which is left out. Frames stay as "
                    "stored.",
                    _LeftOutWarning,
                )
            with _clips.open_video(file) as stream:
                if stream.container.streams.audio:
                    self.dataset.warn("", f"videos of {key} have an audio track, which is left out.", _LeftOutWarning)
                yield stream, degrees

    def clips(
        self, start: int, stop: int, key: str, times: Sequence[Array], only: slice = slice(None)
    ) -> Iterator[tuple[Clip, Array]]:
        """For each episode a clip, and the number in it of the frame for each of the rows."""
        pairs = zip(self.episodes[start:stop], times)
        for _, run in itertools.groupby(pairs, lambda pair: _file_of(pair[0].videos[key])):
            own = list(run)
            with self.video(key, span := own[0][0].videos[key]) as (stream, degrees):
                found = [self._cut(stream, key, episode, own_times, only) for episode, own_times in own]
            origin = _files.shown(_files.join(self.dataset.folder, span.path))
            for clip, frames in found:
                yield dataclasses.replace(clip, origin=origin, form=clip.form._replace(rotation=degrees)), frames

    def _cut(self, stream: Any, key: str, episode: Listed, times: Array, only: slice) -> tuple[Clip, Array]:
        span, fps, rows = episode.videos[key], self.dataset.fps, np.arange(episode.length)[only]
        wanted = self._times_in_video(key, episode, times, rows, stream.frames)
        if wanted is None and (len(rows) == episode.length or not _is_on_clock(times, rows, fps) or stream.start_time):
            if len(clip := _clips.whole(stream)) < episode.length:
                raise _MalformedError(f"the video is too short: it is cut off after {len(clip):,} frames")
            return clip, rows
        return _clips.cut(stream, span.start + rows / fps if wanted is None else wanted, fps)[:2]

    def _times_in_video(self, key: str, episode: Listed, times: Array, rows: Array, in_file: int) -> Array | None:
        """Where a video has a frame for each row they go together in order, and otherwise by the rows' times.

        It gives None if the frames of the whole file, of which there are `in_file`, are those of the episode's rows.
        """
        span, fps = episode.videos[key], self.dataset.fps
        count, is_on_clock = in_file if span.frames is None else span.frames, _is_on_clock(times, rows, fps)
        if count == episode.length:
            if not is_on_clock:
                self.dataset.warn(
                    "",
                    f"the timestamps of some episodes do not lead to their frames of {key}. As there is a frame for "
                    "each row, they are matched in order. LeRobot's loader goes by the times, and shows other frames.",
                )
            return None if span.frames is None else span.start + rows / fps
        if span.frames is not None and not times.max() * fps < span.frames - 0.5:
            raise _MalformedError(
                f"the video is too short: episode {episode.number} has no frame at {times.max():.3f} s"
            )
        if count > episode.length and is_on_clock and span.frames is None:
            self.dataset.warn(
                "", f"some videos of {key} have more frames than their episodes have rows. Those are left out."
            )
        return span.start + times

    def locators(self, numbers: Sequence[int], names: tuple[str, ...]) -> list[dict[str, Locator]]:
        fields, episodes = self.dataset.fields, [self.episodes[number] for number in numbers]
        found: list[dict[str, Locator]] = [{} for _ in numbers]
        cameras = [key for key, field in fields.items() if field.dtype == VIDEO and _tree.name_of(field.path) in names]
        if not cameras:
            return found
        with about(self.location, ""):
            times = self.read_columns(numbers[0], numbers[-1] + 1, [TIMESTAMP])[TIMESTAMP].astype(float)
        for key in cameras:
            for _, run in itertools.groupby(zip(episodes, found), lambda pair: _file_of(pair[0].videos[key])):  # noqa: B023
                own = list(run)
                with self._video_file(key, own[0][0].videos[key]) as (file, stamp):
                    if (index := _index.read_index(file)) is None:
                        continue
                    template = _locating.template_for(index, file)
                    for episode, locators in own:
                        first = episode.first_row - episodes[0].first_row
                        frames = self._frames_in_file(key, episode, times[first : first + episode.length], index)
                        stretch = _index.Stretch.of(index, frames, template)
                        locators[_tree.name_of(fields[key].path)] = _locating.FrameLocator(stamp, fields[key], stretch)
        return found

    def _frames_in_file(self, key: str, episode: Listed, times: Array, index: _index.Index) -> Array:
        rows, fps = np.arange(episode.length), self.dataset.fps
        if (wanted := self._times_in_video(key, episode, times, rows, len(index.times))) is None:
            return rows
        low, high = index.times.searchsorted([wanted.min() - 1 / fps, wanted.max() + 1 / fps])
        return np.asarray(low + _clips.nearest(index.times[low:high], wanted, fps)[0])


def _file_of(span: VideoSpan) -> tuple[str, str | None]:
    return span.path, span.damage


def _is_on_clock(times: Array, rows: Array, fps: float) -> bool:
    return bool(np.abs(times * fps - rows).max() < 0.5)


def _colours(file: StoredFile, key: str, number: int) -> Array | None:
    if (table := _cache.indexes.get(file)) is None:
        with about(file.location, ""):
            table = pq.ParquetFile(pa.BufferReader(_files.read(file.location)), page_checksum_verification=True).read(
                use_threads=False
            )
        _cache.indexes.put(file, table, table.nbytes)
    content = table[key][number].as_py()
    return np.frombuffer(content, "<i8").reshape(3, 256) if content else None
