"""The packets of one episode's video, cut out and joined without being decoded."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._system import _extras
from beam_envlog._system._limits import MAX_FRAME_SIDE
from beam_envlog.errors import _MalformedError

_CLIP_RATE = Fraction(30)  # a clip counts frames, and gets its real rate where it is joined


def library() -> Any:
    return _extras.require("av", "Video")


class Form(NamedTuple):
    """Clips of one form can follow each other in a file."""

    codec: str
    pixel_format: str
    height: int
    width: int
    extradata: bytes
    delay: int  # the most packets by which a frame comes late


@dataclass(frozen=True, eq=False)
class Clip:
    content: bytes  # an MP4 file
    frames: Array  # the frame that each packet holds
    is_key: Array
    form: Form
    colours: Array | None = None  # how often each value occurs in each channel of its sampled frames

    def __len__(self) -> int:
        return len(self.frames)

    def key_before(self, frame: int) -> int:
        """The packet at which decoding starts, to reach a frame."""
        return int(np.flatnonzero(self.is_key & (self.frames <= frame)).max(initial=0))

    def part(self, frames: Array) -> "Clip | None":
        """A clip of just these frames, unless they need others to be decoded."""
        if np.array_equal(frames, np.arange(len(self))):
            return self
        if self.is_key.all() and not self.form.delay:
            places = frames
        else:
            places = self.key_before(int(frames[0])) + np.arange(len(frames))
            if places[-1] >= len(self) or not np.array_equal(np.sort(self.frames[places]), frames):
                return None
        with self.opened() as (stream, packets):
            return from_packets(stream, [packets[place] for place in places.tolist()], keeps_order=places is frames)

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[Any, list[Any]]]:
        with open_video(io.BytesIO(self.content)) as stream:
            yield stream, [packet for packet in stream.container.demux(stream) if packet.size]


@contextlib.contextmanager
def open_video(file: Any) -> Iterator[Any]:
    """Gives the video stream. Only MP4 is taken, since a playlist could name other files."""
    av = library()
    try:
        with av.open(file, "r", format="mp4") as container:
            if not container.streams.video or not container.streams.video[0].codec_context:
                raise _MalformedError("it has no video that can be decoded")
            stream = container.streams.video[0]
            if max(stream.width, stream.height) > MAX_FRAME_SIDE:
                raise _MalformedError(f"its frames are past the limit of {MAX_FRAME_SIDE:,} pixels a side")
            yield stream
    except av.FFmpegError as error:
        raise _MalformedError(f"the video is damaged: {error.strerror}") from None


class Muxer:
    """Writes packets to an MP4 file. Time is counted in whole frames, so that it never drifts."""

    def __init__(self, file: Any, rate: Fraction) -> None:
        self._container, self._rate = library().open(file, "w", format="mp4"), rate
        self._stream: Any = None
        self.count = 0

    def add(self, template: Any, packets: Sequence[Any], frames: Array) -> None:
        if self._stream is None:
            self._stream = self._container.add_stream_from_template(template, opaque=True)
            self._stream.time_base = 1 / self._rate
        delay = _delay(frames)
        for place, (packet, frame) in enumerate(zip(packets, frames.tolist())):
            own = library().Packet(bytes(packet))  # as a packet may be wanted twice, and muxing empties it
            own.stream, own.time_base, own.is_keyframe, own.duration = (
                self._stream,
                1 / self._rate,
                packet.is_keyframe,
                1,
            )
            own.pts, own.dts = self.count + frame, self.count + place - delay
            self._container.mux_one(own)
        self.count += len(packets)

    def close(self) -> None:
        self._container.close()


def _delay(frames: Array) -> int:
    return int((np.arange(len(frames)) - frames).max())


def from_packets(stream: Any, packets: Sequence[Any], keeps_order: bool = False) -> Clip:
    """Unless they keep their order, the packets' times say which frame each holds."""
    frames = np.arange(len(packets)) if keeps_order else np.argsort(np.argsort([packet.pts for packet in packets]))
    file, codec = io.BytesIO(), stream.codec_context
    muxer = Muxer(file, _CLIP_RATE)
    muxer.add(stream, packets, frames)
    muxer.close()
    name = codec.codec.canonical_name
    form = Form(name, codec.pix_fmt or "", codec.height, codec.width, codec.extradata or b"", _delay(frames))
    return Clip(file.getvalue(), frames, np.array([packet.is_keyframe for packet in packets]), form)


def cut(stream: Any, times: Array, fps: float) -> tuple[Clip, Array, float]:
    """The clip that holds the frames nearest to these times, their numbers in it, and the widest miss in seconds."""
    unit, slack = float(stream.time_base), 0.5 / fps
    packets: list[Any] = []
    for start in (times.min() + slack, 0):  # where frames are reordered, seeking can overshoot
        stream.container.seek(max(0, int(start / unit)), stream=stream)
        packets = []
        for packet in stream.container.demux(stream):
            if not packet.size or packet.is_corrupt or packet.pts is None or packet.dts * unit > times.max() + slack:
                break
            packets.append(packet)
        if not packets or packets[0].pts * unit <= times.min() + slack:
            break
    shown = np.sort([packet.pts * unit for packet in packets] or [-np.inf])
    frames = ((shown[1:] + shown[:-1]) / 2).searchsorted(times)
    misses = np.abs(shown[frames] - times)
    if not misses.max() < slack:
        raise _MalformedError(
            f"the video is too short, or has a gap: it has no frame at {times[misses.argmax()]:.3f} s"
        )
    return from_packets(stream, packets), frames, float(misses.max())
