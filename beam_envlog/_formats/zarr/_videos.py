"""The cameras of a real-robot recording by diffusion_policy, which lie beside its buffer as videos/<episode>/<n>.mp4.

Each video starts with its episode's first row, and mostly runs at a higher rate than the rows.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import Locator
from beam_envlog._formats._shared._video_rows import VideoLocator, template_for
from beam_envlog._model._columns import Array
from beam_envlog._system import _files, _stamps
from beam_envlog._system._stamps import Stamp
from beam_envlog._video import _clips, _frames, _index
from beam_envlog._video._clips import Clip
from beam_envlog.errors import DamageError, UsageError, _MalformedError

FOLDER, RECORDED_BUFFER = "videos", "replay_buffer.zarr"
ROUNDING_SECONDS = 1e-3  # Times that differ by less are the same.
_VIDEO = re.compile(r"(?P<episode>[0-9]{1,9})/(?P<camera>[^/.][^/]*)\.mp4")
_BUFFER = re.compile(r".*\.zarr(\.zip)?|replay_buffer")
_SAMPLED_VIDEOS = 3
_SAME_RATE = 0.05
# A video that outlasts its episode by more than this share and these seconds is of another, or has another clock.
_SPARE_SHARE, _SPARE_SECONDS = 0.5, 2.0
_WITHOUT = "or name the other fields in `fields=`"


class Camera(NamedTuple):
    file_name: str
    shape: tuple[int, int, int]
    has_frame_for_each_row: bool  # Its sampled videos all do, so the rate that they state does not matter.

    @property
    def row_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]


@dataclass(frozen=True, eq=False)
class Videos:
    """Those of the episodes with these `bounds`, the first of which has the number `first`."""

    folder: str
    cameras: Mapping[str, Camera]
    files: Mapping[tuple[int, str], Stamp]  # They are by the episode's number and the camera's field.
    bounds: Array
    times: Array | None  # There is one for each row from `bounds[0]` on.
    first: int = 0
    damage: str = ""  # This holds for every video.

    def part(self, start: int, stop: int) -> "Videos":
        bounds, first = self.bounds[start : stop + 1], self.first + start
        keys = ((first + number, name) for number in range(len(bounds) - 1) for name in self.cameras)
        files = {key: self.files[key] for key in keys if key in self.files}
        times = None if self.times is None else self.times[bounds[0] - self.bounds[0] : bounds[-1] - self.bounds[0]]
        return dataclasses.replace(self, files=files, bounds=bounds, times=times, first=first)

    def _loss(self, number: int, name: str) -> str | None:
        stamp = self.files.get((self.first + number, name))
        if self.damage:
            return f"{_files.shown(self.folder)}: {self.damage}"
        if stamp and stamp.size:
            return None
        location = _files.join(self.folder, str(self.first + number), self.cameras[name].file_name)
        return f"{_files.shown(location)}: {'it is empty' if stamp else 'missing'}. Restore it, {_WITHOUT}"

    def losses(self) -> Iterator[str]:
        numbers = np.flatnonzero(np.diff(self.bounds)).tolist()
        return filter(None, (self._loss(number, name) for number in numbers for name in self.cameras))

    @contextlib.contextmanager
    def _file(self, number: int, name: str) -> Iterator[tuple[Any, Stamp]]:
        if loss := self._loss(number, name):
            raise DamageError(loss)
        stamp = self.files[self.first + number, name]
        try:
            with _stamps.open_file(stamp) as file:
                yield file, stamp
        except _MalformedError as error:
            raise DamageError(f"{_files.shown(stamp.location)}: {error}. Restore it, {_WITHOUT}") from None

    def _frames_for(self, number: int, name: str, shown: Array) -> Array:
        start, stop = (self.bounds[number : number + 2] - self.bounds[0]).tolist()
        times = None if self.times is None else self.times[start:stop] - self.times[start]
        return _frames_of_rows(shown, stop - start, times, self.cameras[name].has_frame_for_each_row)

    def column(self, start: int, stop: int, name: str) -> Array:
        """The frames of these episodes. None is decoded."""
        columns = []
        for number in range(start, stop):
            with self._file(number, name) as (file, stamp):
                clip, shown = _whole(file)
                frames = self._frames_for(number, name, shown)
            clip = dataclasses.replace(clip, origin=_files.shown(stamp.location))
            columns.append(_frames.column_of(_frames.VideoFrame, clip, frames, (clip.form.height, clip.form.width, 3)))
        return np.concatenate(columns)

    def locator(self, number: int, name: str) -> Locator | None:
        """It is None where the file has no index that can be read."""
        with self._file(number, name) as (file, stamp):
            if (index := _index.read_index(file)) is None:
                return None
            frames = self._frames_for(number, name, index.times)
            return VideoLocator(stamp, _index.Stretch.of(index, frames, template_for(index, file)))


def _whole(file: Any) -> tuple[Clip, Array]:
    """All frames, and the seconds from the first at which each is shown."""
    with _clips.open_video(file) as stream:
        packets = _clips.all_packets(stream)
        ticks = np.sort([packet.pts for packet in packets])
        return _clips.from_packets(stream, packets), (ticks - ticks[0]) * float(stream.time_base)


def _frames_of_rows(shown: Array, rows: int, times: Array | None, has_frame_for_each_row: bool) -> Array:
    """As in diffusion_policy's own conversion, a row has the first frame at or after its time."""
    counts = f"it has {len(shown):,} frames for {rows:,} rows"
    if rows == 1 or (len(shown) == rows and (has_frame_for_each_row or times is None)):
        return np.arange(rows)
    if times is None or not ((gaps := np.diff(times)) > 0).all():
        raise _MalformedError(f"{counts}, and no rising data/timestamp says which go together")
    row_seconds = float(np.median(gaps))
    frame_seconds = float(np.median(np.diff(shown))) if len(shown) > 1 else row_seconds
    if has_frame_for_each_row and abs(frame_seconds / row_seconds - 1) > _SAME_RATE:
        raise _MalformedError(f"{counts}, where the camera's other videos have one for each")
    # Times that were measured lie on either side of their frames, so those take the nearest.
    slack = ROUNDING_SECONDS if np.ptp(gaps) < ROUNDING_SECONDS else frame_seconds / 2
    frames = np.minimum(shown.searchsorted(times - slack), len(shown) - 1)
    is_far = np.abs(shown[frames] - times) > max(row_seconds, frame_seconds) + ROUNDING_SECONDS
    if is_far.any():
        raise _MalformedError(
            f"the video is too short, or has a gap: {counts}, and none at {times[is_far.argmax()]:.3f} s"
        )
    if shown[-1] > times[-1] * (1 + _SPARE_SHARE) + _SPARE_SECONDS:
        raise _MalformedError(f"the video lasts {shown[-1]:.1f} s, and its episode only {times[-1]:.1f} s")
    return np.asarray(frames)


def beside(buffer: str, bounds: Array, times: Array | None, arrays: Collection[str]) -> Videos | None:
    """A camera that is among the buffer's `arrays` has been converted already."""
    # A buffer of another name may be a whole download, which has nothing of its own beside it.
    if not _BUFFER.fullmatch(_files.basename(buffer)):
        return None
    folder, count = _files.child(_files.parent(buffer), FOLDER), len(bounds) - 1
    files, file_names = dict[tuple[int, str], Stamp](), dict[str, str]()
    for path, entry in sorted(_files.list_files(folder).items()):
        if match := _VIDEO.fullmatch(path):
            name = f"camera_{match['camera']}" if match["camera"].isdigit() else match["camera"]
            if name not in arrays:
                files[int(match["episode"]), name] = Stamp.unread(_files.join(folder, path), entry)
                file_names[name] = f"{match['camera']}.mp4"
    if not files or not _owns_videos(buffer):
        return None
    # A recording that is broken off leaves the videos of one more episode.
    numbers, damage = {number for number, _ in files}, ""
    if max(numbers) > count or (count in numbers and count and 0 not in numbers):
        damage = (
            f"it has the episodes {min(numbers)} to {max(numbers)}, and the buffer 0 to {count - 1}, so nothing shows "
            f"which go together. Number its folders as the buffer's episodes are, {_WITHOUT}"
        )
    cameras, lengths = {}, np.diff(bounds).tolist()
    for name, file_name in file_names.items():
        if own := [(files[number, name], rows) for number, rows in enumerate(lengths) if (number, name) in files]:
            cameras[name] = _camera(file_name, own)
        elif damage:
            cameras[name] = _camera(file_name, [])
    return Videos(folder, cameras, files, bounds, times, damage=damage) if cameras else None


def _owns_videos(buffer: str) -> bool:
    above = _files.parent(buffer)
    if _files.basename(buffer) == RECORDED_BUFFER or _files.kind(_files.child(above, RECORDED_BUFFER)):
        return _files.basename(buffer) == RECORDED_BUFFER
    found = _files.store_of(above).glob(_files.child(above, "*.zarr*"))
    names = {name.removesuffix(".zip") for name in map(_files.basename, found) if name.endswith((".zarr", ".zip"))}
    if others := sorted(names - {_files.basename(buffer).removesuffix(".zip")}):
        raise UsageError(
            f"{_files.shown(buffer)}: the {FOLDER}/ beside it may be its cameras, or those of {others[0]}. Call the "
            f"buffer that they belong to {RECORDED_BUFFER}, or give each a folder of its own."
        )
    return True


def _camera(file_name: str, videos: Sequence[tuple[Stamp, int]]) -> Camera:
    """From the headers of a few videos, each of which comes with its episode's rows."""
    shape, matches = (0, 0, 3), []
    for stamp, rows in videos[:: -(-len(videos) // _SAMPLED_VIDEOS) or 1]:
        # Reading will name a video that is damaged.
        with contextlib.suppress(_MalformedError), _stamps.open_file(stamp) as file, _clips.open_video(file) as stream:
            shape = (stream.codec_context.height, stream.codec_context.width, 3)
            matches.append((stream.frames or len(_clips.all_packets(stream))) == rows)
    return Camera(file_name, shape, bool(matches) and all(matches))
