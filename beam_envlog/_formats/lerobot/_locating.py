"""Reads single frames of an episode's video."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from beam_envlog._formats._locator import Locator, OpenFiles
from beam_envlog._formats.lerobot._depth import DepthFrame
from beam_envlog._formats.lerobot._meaning import Field
from beam_envlog._model._images import EncodedImage
from beam_envlog._system import _cache, _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._video import _clips
from beam_envlog._video._clips import Clip, Form
from beam_envlog._video._frames import VideoFrame
from beam_envlog._video._index import Index, Stretch
from beam_envlog.errors import DamageError, _MalformedError

_MOST_PACKETS_FOR_A_FRAME = 8


def _shape(field: Field, form: Form) -> Any:
    return form.height, form.width, *((1,) if field.depth else (3,) if field.shape is None else field.shape[2:])


def frames_of(field: Field, clip: Clip, numbers: Sequence[int]) -> list[VideoFrame]:
    shape = _shape(field, clip.form)
    if field.depth:
        return [DepthFrame(clip, number, shape, field.depth) for number in numbers]
    return [VideoFrame(clip, number, shape) for number in numbers]


def template_for(index: Index, file: Any) -> Clip:
    """A clip of one packet, which says how to decode this file and all others of its kind."""
    template: Clip | None = _cache.indexes.get(("template", index.description))
    if template is None:
        with _clips.open_video(file) as stream:
            template = _clips.from_packets(stream, [next(stream.container.demux(stream))])
        _cache.indexes.put(("template", index.description), template, 2 * len(template.sample))
    return template


@dataclass(frozen=True)
class FrameLocator(Locator):
    stamp: Stamp
    field: Field
    stretch: Stretch  # Its frames are those of the episode's rows.

    @property
    def slowness(self) -> str:  # type: ignore[override]
        count = self.stretch.packets_for_a_frame
        is_slow = count > _MOST_PACKETS_FOR_A_FRAME
        return f"its video has few key frames, so about {count:.0f} frames are decoded for one" if is_slow else ""

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        location, form = self.stamp.location, self.stretch.form
        read = functools.partial(_files.read, location)
        self.stamp.check_if_cheap()
        try:
            if form.codec == "mjpeg" and not self.field.depth:
                return [
                    EncodedImage(file, _shape(self.field, form), "uint8") for file in self.stretch.files(rows, read)
                ]
            excerpts = self.stretch.excerpts(rows, read, _files.shown(location))
            return [frame for clip, numbers in excerpts for frame in frames_of(self.field, clip, numbers)]
        except _MalformedError as error:
            raise DamageError(f"{_files.shown(location)}: {error}") from None
