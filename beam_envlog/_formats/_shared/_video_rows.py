"""Locates the frames of an episode in an MP4 file, so that single rows can be read."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from beam_envlog._formats._abilities import Locator, OpenFiles
from beam_envlog._model._images import EncodedImage
from beam_envlog._system import _cache, _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._video import _clips
from beam_envlog._video._clips import Clip
from beam_envlog._video._frames import VideoFrame
from beam_envlog._video._index import Index, Stretch
from beam_envlog.errors import DamageError, _MalformedError

_MOST_PACKETS_FOR_A_FRAME = 8


def template_for(index: Index, file: Any) -> Clip:
    """A clip of one packet, which says how to decode this file and all others of its kind."""
    template: Clip | None = _cache.indexes.get(("template", index.description))
    if template is None:
        with _clips.open_video(file) as stream:
            template = _clips.from_packets(stream, [next(stream.container.demux(stream))])
        _cache.indexes.put(("template", index.description), template, 2 * len(template.sample))
    return template


@dataclass(frozen=True)
class VideoLocator(Locator):
    """For frames in colour. A subclass may make others of the same packets."""

    stamp: Stamp
    stretch: Stretch  # Its frames are those of the episode's rows.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stretch.form.height, self.stretch.form.width, 3

    @property
    def holds_jpegs(self) -> bool:
        return self.stretch.form.codec == "mjpeg"

    def frames_of(self, clip: Clip, numbers: Sequence[int]) -> list[VideoFrame]:
        return [VideoFrame(clip, number, self.shape) for number in numbers]

    @property
    def slowness(self) -> str:  # type: ignore[override]
        count = self.stretch.packets_for_a_frame
        is_slow = count > _MOST_PACKETS_FOR_A_FRAME
        return f"its video has few key frames, so about {count:.0f} frames are decoded for one" if is_slow else ""

    def neighbours(self, rows: Sequence[int]) -> Iterable[int]:
        return () if self.holds_jpegs else self.stretch.groups_of(rows)

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        location = self.stamp.location
        read = functools.partial(_files.read, location)
        self.stamp.check_if_cheap()
        try:
            if self.holds_jpegs:
                return [EncodedImage(file, self.shape, "uint8") for file in self.stretch.files(rows, read)]
            excerpts = self.stretch.excerpts(rows, read, _files.shown(location))
            return [frame for clip, numbers in excerpts for frame in self.frames_of(clip, numbers)]
        except _MalformedError as error:
            raise DamageError(f"{_files.shown(location)}: {error}") from None
