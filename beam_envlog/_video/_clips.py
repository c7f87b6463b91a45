"""The packets of one episode's video, cut out and joined without being decoded."""

import contextlib
import functools
import hashlib
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._system import _installation
from beam_envlog._system._limits import MAX_FRAME_SIDE
from beam_envlog.errors import _MalformedError

_CLIP_RATE = Fraction(30)  # A clip counts frames, and gets its real rate where it is joined.


def library() -> Any:
    return _installation.require("av", "Video")


class Form(NamedTuple):
    """Clips of one form can follow each other in a file."""

    codec: str
    pixel_format: str
    height: int
    width: int
    extradata: bytes
    colour_tags: tuple[int, ...]
    delay: int  # A frame comes at most this many packets late.
    rotation: int = 0  # A file has one tag for this, so those who copy its packets set it.


@dataclass(frozen=True, eq=False)
class Clip:
    """Some packets of a video, in the order of decoding.

    Attributes:
        sample: An MP4 file of one packet, which says how to decode them all.
        content: The bytes of the packets, end to end. `bounds` says where each starts.
        frames: For each packet, the number of the frame that it holds.
        colours: How often each value occurs in each channel of the frames that statistics are taken from.
        stated: Gives what its source states in place of `colours`, if anything.
        measures: What `stated` gave, once a writer has accepted that.
        origin: The file that it was cut from, for messages.
        hidden: How many of its first and last frames are no part of the episode, and only needed to decode it.
        is_excerpt: It is decoded once, in one go, so the next clip may take over its decoder.
    """

    sample: bytes
    content: Array
    bounds: Array
    frames: Array
    is_key: Array
    form: Form
    colours: Array | None = None
    origin: str = ""
    is_excerpt: bool = False
    stated: Callable[[], Array | None] | None = None
    measures: Array | None = None
    hidden: tuple[int, int] = (0, 0)

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def shown(self) -> range:
        return range(self.hidden[0], len(self) - self.hidden[1])

    def key_before(self, frame: int) -> int:
        """The packet at which decoding starts, to reach a frame."""
        return int(np.flatnonzero(self.is_key & (self.frames <= frame)).max(initial=0))

    @functools.cached_property
    def frame_digests(self) -> list[bytes]:
        """For each frame, of the codec's settings and of all packets from its key frame to its own."""
        settings = repr(self.form._replace(delay=0)).encode()
        digests, since_key = [b""] * len(self), hashlib.sha256(settings)
        latest_key_frame, since_earlier_key = 0, since_key.copy()
        for place, frame in enumerate(self.frames.tolist()):
            if self.is_key[place]:
                latest_key_frame, since_earlier_key, since_key = frame, since_key, hashlib.sha256(settings)
            since_key.update(self.packet_bytes(place))
            # In an open group of pictures, a frame that is shown before its key frame needs the group before too.
            earlier = since_earlier_key.digest() if frame < latest_key_frame else b""
            digests[frame] = since_key.digest() + earlier
        return digests

    def stands_alone(self, place: int) -> bool:
        """Whether this key frame may follow another clip. One of an open group of pictures may only start a file."""
        if self.form.codec not in ("h264", "hevc"):
            return True
        content, extradata = self.packet_bytes(place), self.form.extradata
        at = 4 if self.form.codec == "h264" else 21
        width, position = (extradata[at] & 3) + 1 if len(extradata) > at else 4, 0
        while position + width < len(content):
            header = content[position + width]
            if (header & 31 == 5) if self.form.codec == "h264" else (header >> 1 & 63 in (19, 20)):
                return True
            position += width + int.from_bytes(content[position : position + width])
        return False

    def with_packets(self, packets: Sequence[Any], frames: Array, is_key: Array) -> "Clip":
        return Clip(
            self.sample, *_joined(packets), frames, is_key, self.form._replace(delay=_delay(frames)), origin=self.origin
        )

    def packet_bytes(self, place: int) -> memoryview:
        return self.content[self.bounds[place] : self.bounds[place + 1]].data

    def packets(self, start: int = 0, first_frame: int = 0) -> Iterator[Any]:
        """New ones, from the packet `start` on, with times in frames."""
        for place in range(start, len(self)):
            shown, decoded = first_frame + int(self.frames[place]), first_frame + place - self.form.delay
            yield _packet(self.packet_bytes(place), shown, decoded, bool(self.is_key[place]))


@contextlib.contextmanager
def open_video(file: Any) -> Iterator[Any]:
    """Gives the video stream. Only MP4 is taken, since a playlist could name other files."""
    av = library()
    damaged = av.FFmpegError  # At exit, a module's names are gone.
    if not file.read(1):  # PyAV would raise an error of the system's, which is not taken for damage.
        raise _MalformedError("the video is empty")
    file.seek(0)
    try:
        with av.open(file, "r", format="mp4") as container:
            if not container.streams.video or not container.streams.video[0].codec_context:
                raise _MalformedError("it has no video that can be decoded")
            stream = container.streams.video[0]
            if max(stream.codec_context.width, stream.codec_context.height) > MAX_FRAME_SIDE:
                raise _MalformedError(f"its frames are past the limit of {MAX_FRAME_SIDE:,} pixels a side")
            yield stream
    except damaged as error:
        raise _MalformedError(f"the video is damaged: {error.strerror}") from None


class Muxer:
    """Writes packets to an MP4 file. Time is counted in whole frames, so that it never drifts."""

    def __init__(self, file: Any, rate: Fraction) -> None:
        self._container, self._rate = library().open(file, "w", format="mp4"), rate
        self._stream: Any = None
        self.count = 0

    def add(self, clip: Clip) -> None:
        if self._stream is None:
            with open_video(io.BytesIO(clip.sample)) as stream:
                self._stream = self._container.add_stream_from_template(stream, opaque=True)
            self._stream.time_base = 1 / self._rate
        unit = 1 / self._rate
        for packet in clip.packets(first_frame=self.count):
            packet.stream, packet.time_base = self._stream, unit
            self._container.mux_one(packet)
        self.count += len(clip)

    def close(self) -> None:
        self._container.close()


def copy_frames(stream: Any, file: Any, rate: Fraction, kept: Array) -> None:
    """Copies a file of a `Muxer` without some of its clips. `kept` has a bool for each frame, or for the first ones."""
    ticks, marks, copied = round(1 / (rate * stream.time_base)), kept.tolist(), 0
    with library().open(file, "w", format="mp4") as container:
        copy = container.add_stream_from_template(stream, opaque=True)
        copy.time_base = 1 / rate
        packets = (packet for packet in stream.container.demux(stream) if packet.size)
        for place, packet in itertools.compress(enumerate(packets), marks):
            gap = (place - copied) * ticks
            packet.pts, packet.dts, packet.stream = packet.pts - gap, packet.dts - gap, copy
            container.mux_one(packet)
            copied += 1
    if copied != sum(marks):
        raise _MalformedError("the video is too short, or cut off")


def _packet(content: memoryview, pts: int, dts: int, is_key: bool) -> Any:
    packet = library().Packet(len(content))  # One that is made in this way has the padding that decoders need.
    packet.update(content)
    packet.pts, packet.dts, packet.is_keyframe, packet.duration = pts, dts, is_key, 1
    return packet


def _joined(packets: Sequence[Any]) -> tuple[Array, Array]:
    """Their bytes end to end, and the bounds of each."""
    return np.frombuffer(b"".join(packets), np.uint8), np.cumsum([0, *map(len, packets)])


def _delay(frames: Array) -> int:
    return int((np.arange(len(frames)) - frames).max())


def _one_packet_file(stream: Any, content: memoryview, is_key: bool) -> bytes:
    """An MP4 file with the settings of this stream."""
    av, file = library(), io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        copy = container.add_stream_from_template(stream, opaque=True)
        copy.time_base = 1 / _CLIP_RATE
        packet = _packet(content, 0, 0, is_key)
        packet.stream, packet.time_base = copy, 1 / _CLIP_RATE
        container.mux_one(packet)
    return file.getvalue()


def from_packets(stream: Any, packets: Sequence[Any]) -> Clip:
    """Of some packets of this stream, in the order of decoding. Their times say which frame each holds."""
    contents, codec = [memoryview(packet) for packet in packets], stream.codec_context
    frames = np.argsort(np.argsort([packet.pts for packet in packets]))
    is_key = np.array([packet.is_keyframe for packet in packets])
    name, extradata = codec.codec.canonical_name, codec.extradata or b""
    tags = codec.colorspace, codec.color_range, codec.color_primaries, codec.color_trc
    form = Form(name, codec.pix_fmt or "", codec.height, codec.width, extradata, tuple(map(int, tags)), _delay(frames))
    return Clip(_one_packet_file(stream, contents[0], bool(is_key[0])), *_joined(contents), frames, is_key, form)


def all_packets(stream: Any) -> list[Any]:
    """Of a stream that has just been opened."""
    packets = [packet for packet in stream.container.demux(stream) if packet.size]
    if not packets or any(packet.is_corrupt or packet.pts is None for packet in packets):
        raise _MalformedError("the video is too short, or cut off")
    return packets


def whole(stream: Any) -> Clip:
    return from_packets(stream, all_packets(stream))


def cut(stream: Any, times: Array, fps: float) -> tuple[Clip, Array, float]:
    """The clip that holds the frames nearest to these times, their numbers in it, and the widest miss in seconds."""
    unit, slack = float(stream.time_base), 0.5 / fps
    packets: list[Any] = []
    for start in (times.min() + slack, 0):  # Where frames are reordered, seeking can overshoot.
        stream.container.seek(max(0, int(start / unit)), stream=stream)
        packets = []
        for packet in stream.container.demux(stream):
            if not packet.size or packet.is_corrupt or packet.pts is None or packet.dts * unit > times.max() + slack:
                break
            packets.append(packet)
        if not packets or packets[0].pts * unit <= times.min() + slack:
            break
    frames, miss = nearest(np.sort([packet.pts * unit for packet in packets]), times, fps)
    return from_packets(stream, packets), frames, miss


def nearest(shown: Array, times: Array, fps: float) -> tuple[Array, float]:
    """For each time, the nearest among the sorted times of some frames, and the widest miss in seconds."""
    shown = shown if len(shown) else np.array([-np.inf])
    frames = ((shown[1:] + shown[:-1]) / 2).searchsorted(times)
    misses = np.abs(shown[frames] - times)
    if not misses.max() < 0.5 / fps:
        raise _MalformedError(
            f"the video is too short, or has a gap: it has no frame at {times[misses.argmax()]:.3f} s"
        )
    return frames, float(misses.max())
