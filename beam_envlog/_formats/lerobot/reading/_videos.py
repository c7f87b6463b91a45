"""Finds the frames of episodes in their videos, and cuts out whole episodes or single frames without decoding them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._abilities import Locator
from beam_envlog._formats._shared._video_rows import VideoLocator, template_for
from beam_envlog._formats.lerobot._depth import DepthFrame
from beam_envlog._formats.lerobot.reading._dataset import Dataset, Listed
from beam_envlog._formats.lerobot.reading._fields import StoredField
from beam_envlog._formats.lerobot.reading._meta import about
from beam_envlog._formats.lerobot.reading._placing_videos import VideoSpan
from beam_envlog._model import _tree
from beam_envlog._model._columns import Array
from beam_envlog._system import _files, _meter, _stamps
from beam_envlog._system._stamps import Stamp
from beam_envlog._video import _clips, _index
from beam_envlog._video._clips import Clip, Form
from beam_envlog._video._frames import VideoFrame
from beam_envlog.errors import DamageError, DataWarning, _MalformedError


def _shape(field: StoredField, form: Form) -> Any:
    return form.height, form.width, *((1,) if field.depth else (3,) if field.shape is None else field.shape[2:])


def frames_of(field: StoredField, clip: Clip, numbers: Sequence[int]) -> list[VideoFrame]:
    shape = _shape(field, clip.form)
    if field.depth:
        return [DepthFrame(clip, number, shape, field.depth) for number in numbers]
    return [VideoFrame(clip, number, shape) for number in numbers]


@dataclass(frozen=True)
class FrameLocator(VideoLocator):
    field: StoredField

    @property
    def shape(self) -> Any:
        return _shape(self.field, self.stretch.form)

    @property
    def holds_jpegs(self) -> bool:
        return super().holds_jpegs and not self.field.depth

    def frames_of(self, clip: Clip, numbers: Sequence[int]) -> list[VideoFrame]:
        return frames_of(self.field, clip, numbers)


class _LeftOutWarning(DataWarning):
    """The dataset is sound, and has something that we do not read."""


@dataclass(frozen=True)
class Videos:
    dataset: Dataset
    stamps: tuple[Stamp, ...]  # A file without a stamp was missing when the dataset was planned.

    @contextlib.contextmanager
    def _file(self, key: str, span: VideoSpan) -> Iterator[tuple[Any, Stamp]]:
        location = _files.join(self.dataset.folder, span.path)
        if span.damage:
            raise DamageError(f"{_files.shown(location)}: {span.damage}")
        camera = _tree.name_of(self.dataset.fields[key].path)
        remedy = f". Restore it, or name the other fields in `fields=`. Or leave the camera out with `drop={camera!r}`"
        stamp = next((stamp for stamp in self.stamps if stamp.location == location), None)
        with about(location, "" if stamp else remedy), _meter.timing("reading"):
            if stamp is None:
                raise FileNotFoundError
            with _stamps.open_file(stamp) as file:
                yield file, stamp

    @contextlib.contextmanager
    def stream(self, key: str, span: VideoSpan) -> Iterator[tuple[Any, int]]:
        """Gives the stream, and the rotation that its tag asks for."""
        with self._file(key, span) as (file, _):
            if degrees := _index.rotation(file):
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
        self, episodes: Sequence[Listed], key: str, times: Sequence[Array], only: slice = slice(None)
    ) -> Iterator[tuple[Clip, Array]]:
        """For each episode a clip, and the number in it of the frame for each of the rows."""
        for own in _by_file(episodes, key, times):
            with self.stream(key, span := own[0][0].videos[key]) as (stream, degrees):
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

    def locators(self, episodes: Sequence[Listed], key: str, times: Sequence[Array]) -> Iterator[Locator | None]:
        """One for each episode, or None where its file has no index that can be read."""
        field = self.dataset.fields[key]
        for own in _by_file(episodes, key, times):
            found: list[Locator | None] = [None] * len(own)
            with self._file(key, own[0][0].videos[key]) as (file, stamp):
                if (index := _index.read_index(file)) is not None:
                    template = template_for(index, file)
                    frames = (self._frames_in_file(key, *pair, index) for pair in own)
                    stretches = (_index.Stretch.of(index, numbers, template) for numbers in frames)
                    found = [FrameLocator(stamp, stretch, field) for stretch in stretches]
            yield from found

    def _frames_in_file(self, key: str, episode: Listed, times: Array, index: _index.Index) -> Array:
        rows, fps = np.arange(episode.length), self.dataset.fps
        if (wanted := self._times_in_video(key, episode, times, rows, len(index.times))) is None:
            return rows
        low, high = index.times.searchsorted([wanted.min() - 1 / fps, wanted.max() + 1 / fps])
        return np.asarray(low + _clips.nearest(index.times[low:high], wanted, fps)[0])


def _by_file(episodes: Sequence[Listed], key: str, times: Sequence[Array]) -> Iterator[list[tuple[Listed, Array]]]:
    """Neighbours whose frames lie in one file, each with the times of its rows."""

    def file_of(pair: tuple[Listed, Array]) -> tuple[str, str | None]:
        return pair[0].videos[key].path, pair[0].videos[key].damage

    return (list(run) for _, run in itertools.groupby(zip(episodes, times), file_of))


def _is_on_clock(times: Array, rows: Array, fps: float) -> bool:
    return bool(np.abs(times * fps - rows).max() < 0.5)
