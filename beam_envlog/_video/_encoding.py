"""Encodes an episode's frames straight from memory."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from beam_envlog._model import _images
from beam_envlog._model._columns import Array
from beam_envlog._video import _clips
from beam_envlog._video._clips import Clip, Form
from beam_envlog._video._colours import Converter, has_usual_colours
from beam_envlog._video._frames import DecodedFrame

# The encoder, its pixel format and its options. The first two are LeRobot's. Each worker has one core.
_CODECS = {
    "av1": ("libsvtav1", "yuv420p", {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}),
    "h264": ("libx264", "yuv420p", {"g": "2", "crf": "30", "threads": "1"}),
    "lossless": ("libx264rgb", "rgb24", {"g": "2", "qp": "0", "preset": "veryfast", "threads": "1"}),
}
_FINEST = {"crf": "1"}  # Below this, a video leaves the profile that all players decode.
_LEAST_LOSSY_SIDE = 64


def rate_of(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def codec_for(wanted: str, shape: tuple[int, ...]) -> str:
    """The lossy codecs need even sides, and SVT-AV1 crashes on tiny frames."""
    return wanted if min(shape[:2]) >= _LEAST_LOSSY_SIDE and shape[0] % 2 == shape[1] % 2 == 0 else "lossless"


def codec_of(clip: Clip) -> str:
    return "lossless" if clip.form.pixel_format == "gbrp" else clip.form.codec


@contextlib.contextmanager
def _usual_priority() -> Iterator[None]:
    """Run as root, SVT-AV1 gives the thread that opens it real-time priority."""
    before = (os.sched_getscheduler(0), os.sched_getparam(0)) if hasattr(os, "sched_getscheduler") else None
    yield
    if before and os.sched_getscheduler(0) != before[0]:
        os.sched_setscheduler(0, *before)


@contextlib.contextmanager
def _new_video(
    file: io.BytesIO, encoder: str, shape: tuple[int, ...], fps: float, like: Form | None = None, **settings: Any
) -> Iterator[Any]:
    os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 then prints only errors.
    with _clips.library().open(file, "w", format="mp4") as container:
        stream = container.add_stream(encoder, rate_of(fps), height=shape[0], width=shape[1], **settings)
        if like:
            codec = stream.codec_context
            codec.colorspace, codec.color_range, codec.color_primaries, codec.color_trc = like.colour_tags
        with _usual_priority():
            container.start_encoding()
        yield stream


def _as_clip(file: io.BytesIO) -> Clip:
    with _clips.open_video(io.BytesIO(file.getvalue())) as stream:
        return _clips.whole(stream)


def encode(frames: Iterable[Array | DecodedFrame], shape: tuple[int, ...], codec: str, fps: float) -> Clip:
    return _encode(frames, shape, codec, fps, _CODECS[codec][2])


def can_match(form: Form) -> bool:
    """Whether we have an encoder for video of this kind."""
    codec = "lossless" if form.pixel_format == "gbrp" else form.codec
    is_known = codec == "lossless" or (codec in _CODECS and _CODECS[codec][1] == form.pixel_format)
    return is_known and codec_for(codec, (form.height, form.width)) == codec


def encode_finely(frames: Array, codec: str, fps: float) -> Clip:
    """For frames of one video. They lose as little as the codec allows, and keep their colour space."""
    _, pixel_format, options = _CODECS[codec]
    form = frames[0].clip.form
    like = form if form.pixel_format == pixel_format and frames[0].is_lossy_video else None
    decoded = (frame.unconverted() for frame in frames)
    return _encode(decoded, frames[0].shape, codec, fps, options | (_FINEST if "crf" in options else {}), like)


def _encode(
    frames: Iterable[Array | DecodedFrame],
    shape: tuple[int, ...],
    codec: str,
    fps: float,
    options: dict[str, str],
    like: Form | None = None,
) -> Clip:
    encoder, pixel_format, _ = _CODECS[codec]
    file, converter = io.BytesIO(), Converter()
    with _new_video(file, encoder, shape, fps, like, options=options, pix_fmt=pixel_format) as stream:
        unit = 1 / rate_of(fps)
        for number, value in enumerate(frames):
            frame = _as_frame(value, pixel_format, converter, has_own_tags=like is not None)
            frame.pts, frame.time_base = number, unit
            stream.container.mux(stream.encode(frame))
        stream.container.mux(stream.encode())
    return _as_clip(file)


def _as_frame(value: Array | DecodedFrame, pixel_format: str, converter: Converter, has_own_tags: bool) -> Any:
    av = _clips.library()
    frame = value.frame if isinstance(value, DecodedFrame) else None
    if frame is not None and frame.format.name == pixel_format and (has_own_tags or has_usual_colours(frame)):
        frame.pict_type = av.video.frame.PictureType.NONE  # The encoder would follow the source's key frames.
        return frame
    pixels = _images.pixels_of(value)
    colour = pixels if pixels.shape[2:] == (3,) else np.repeat(np.atleast_3d(pixels), 3, axis=2)
    return converter.convert(av.VideoFrame.from_ndarray(np.ascontiguousarray(colour), "rgb24"), pixel_format)


def of_jpegs(files: Sequence[bytes], shape: tuple[int, ...], fps: float) -> Clip:
    """Each file becomes a packet, unchanged."""
    file = io.BytesIO()
    with _new_video(file, "mjpeg", shape, fps, pix_fmt="yuvj420p") as stream:
        packet = _clips.library().Packet(files[0])
        packet.stream, packet.time_base, packet.is_keyframe = stream, 1 / rate_of(fps), True
        packet.pts, packet.dts, packet.duration = 0, 0, 1
        stream.container.mux_one(packet)
    return _as_clip(file).with_packets(files, np.arange(len(files)), np.ones(len(files), bool))
