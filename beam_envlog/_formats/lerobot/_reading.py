"""Reads some episodes that share a data file. Their videos are cut out, and not decoded."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import _transitions
from beam_envlog._formats._shared._sidecar import Sidecar
from beam_envlog._formats.lerobot import _meta, _rows
from beam_envlog._formats.lerobot._features import ENDS, TASK, TASK_INDEX, TIMESTAMP
from beam_envlog._formats.lerobot._meta import Listed, about
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Path
from beam_envlog._system import _cache, _files, _meter, _pages
from beam_envlog._video import _clips, _frames
from beam_envlog._video._clips import Clip
from beam_envlog._video._frames import VIDEO, VideoFrame
from beam_envlog.errors import DamageError, UsageError, _MalformedError


class Field(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int | None, ...] | None = None  # A picture that we wrote may have been grey.
    is_depth: bool = False


class Dataset(NamedTuple):
    folder: str
    is_v3: bool
    fps: float
    fields: dict[str, Field]  # The keys are LeRobot's.
    plan_id: str

    def tasks(self) -> dict[int, str]:
        if (tasks := _cache.indexes.get((self.plan_id, self.folder))) is None:
            tasks = _meta.read_tasks(self.folder, self.is_v3)
            _cache.indexes.put((self.plan_id, self.folder), tasks, sum(len(task) + 100 for task in tasks.values()))
        return cast(dict[int, str], tasks)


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

    @property
    def largest_episode_bytes(self) -> int:
        """As stored, since only those who need the pixels decode them."""
        return 4 * self.stored_bytes * max(episode.length for episode in self.episodes) // max(self.num_steps, 1)

    def episode_bytes(self) -> Array:
        return np.array([episode.length * self.decoded_bytes / max(self.num_steps, 1) for episode in self.episodes])

    def episode_id(self, number: int) -> str:
        return f"{_files.basename(self.dataset.folder)}/{self.episodes[number].number}"

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        if self.ours:
            return self.ours.sidecar.facts(self.ours.first + start, self.ours.first + stop)
        return {"num_steps": [episode.length for episode in self.episodes[start:stop]], "has_filler": False}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        tree, endings = self._decode(start, stop, options)
        lengths = np.array([episode.length for episode in self.episodes[start:stop]])
        return _transitions.flagged(tree, lengths, endings, False, self.legend)

    def decode_rows(self, number: int, start: int, stop: int, options: ReadOptions) -> _tree.Tree:
        tree, (ending,) = self._decode(number, number + 1, options, slice(start, stop))
        return tree | _transitions.flags_of_rows(start, stop, self.episodes[number].length, ending == "terminated")

    def read_columns(self, start: int, stop: int, keys: Sequence[str], only: slice = slice(None)) -> dict[str, Any]:
        """Of all rows of these episodes, or of `only` some of them."""
        episodes, fields = self.episodes[start:stop], self.dataset.fields
        with about(self.location, ""):
            rows = range(episodes[0].first_row, episodes[-1].first_row + episodes[-1].length)[only]
            table = _rows.read(self.stamps[0], sorted({*keys, "episode_index"}), rows.start, rows.stop)
            owners = np.repeat([episode.number for episode in episodes], [episode.length for episode in episodes])
            if not np.array_equal(np.ravel(_rows.values(table["episode_index"])), owners[only]):
                raise _MalformedError("its rows are of other episodes than the dataset's list of episodes says")
            return {
                key: _rows.pictures(table[key], self.dataset.folder, fields[key].shape)
                if key in fields and fields[key].dtype == "image"
                else _single(_rows.values(table[key]))
                for key in keys
            }

    def _decode(self, start: int, stop: int, options: ReadOptions, only: slice = slice(None)) -> tuple[Any, Array]:
        """The columns without their flags, and each episode's ending as the last of these rows shows it."""
        fields = self.dataset.fields
        lengths = np.array([len(range(episode.length)[only]) for episode in self.episodes[start:stop]])
        wanted = [key for key, field in fields.items() if options.enters(field.path) or key in ENDS]
        stored = [key for key in wanted if fields[key].dtype != VIDEO and key != TIMESTAMP]
        columns = self.read_columns(start, stop, [*stored, TIMESTAMP, TASK_INDEX], only)
        for key in (key for key in wanted if fields[key].dtype == VIDEO):
            columns[key] = self._frames(start, stop, key, np.split(columns[TIMESTAMP], np.cumsum(lengths)[:-1]))
        tasks = self.dataset.tasks()
        if unknown := set(columns[TASK_INDEX].tolist()) - tasks.keys():
            name = _files.shown(self.location)
            raise DamageError(f"{name}: it has the task {min(unknown)}, which the dataset does not list")
        tree: dict[Any, Any] = {TASK: _columns.object_array([tasks[number] for number in columns[TASK_INDEX].tolist()])}
        for key in wanted:
            tree = _tree.replaced(tree, fields[key].path, columns[key])
        if self.ours:
            return tree, self.facts(start, stop)["ending"]
        done, success, truncated = (_facts.flag_at(columns, key, np.cumsum(lengths) - 1) for key in ENDS)
        return tree, _facts.endings_of(success | (done & ~truncated), np.ones(len(lengths), bool))

    def _frames(self, start: int, stop: int, key: str, times: list[Array]) -> Array:
        field, columns = self.dataset.fields[key], []
        if field.is_depth:
            raise UsageError(
                f"{_files.shown(self.dataset.folder)}: {key} is a depth video, whose quantised values are not read. "
                "Name the other fields with `fields=`."
            )
        for number, (clip, frames, _) in enumerate(self.clips(start, stop, key, times), start):
            if self.ours and self.ours.colours and len(clip) == len(frames) == self.episodes[number].length:
                clip = dataclasses.replace(clip, colours=_colours(self.ours.colours, key, self.ours.first + number))
            shape = (clip.form.height, clip.form.width, *((3,) if field.shape is None else field.shape[2:]))
            columns.append(_frames.column_of(VideoFrame, clip, frames, shape))  # type: ignore[arg-type]
        return np.concatenate(columns)

    def clips(self, start: int, stop: int, key: str, times: Sequence[Array]) -> Iterator[tuple[Clip, Array, float]]:
        """For each episode, what `_clips.cut` gives."""
        stamps = {stamp.location: stamp for stamp in self.stamps}
        for path, run in itertools.groupby(zip(self.episodes[start:stop], times), lambda pair: pair[0].videos[key][0]):
            location = _files.join(self.dataset.folder, path)
            with about(location, ""), contextlib.ExitStack() as stack, _meter.timing("reading"):
                if location not in stamps:
                    raise FileNotFoundError
                file = stack.enter_context(_pages.open_file(stamps[location]))
                stream = stack.enter_context(_clips.open_video(file))
                found = [
                    _clips.cut(stream, own.astype(float) + episode.videos[key][1], self.dataset.fps)
                    for episode, own in run
                ]
            yield from found


def _single(column: Any) -> Any:
    return column[:, 0] if isinstance(column, np.ndarray) and column.shape[1:] == (1,) else column


def _colours(file: StoredFile, key: str, number: int) -> Array:
    if (table := _cache.indexes.get(file)) is None:
        with about(file.location, ""):
            table = pq.ParquetFile(pa.BufferReader(_files.read(file.location)), page_checksum_verification=True).read(
                use_threads=False
            )
        _cache.indexes.put(file, table, table.nbytes)
    return np.frombuffer(table[key][number].as_py(), "<i8").reshape(3, 256)
