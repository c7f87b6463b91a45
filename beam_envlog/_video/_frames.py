"""Frames that stay in their video until someone needs their pixels."""

import contextlib
import functools
import hashlib
import io
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._video import _clips
from beam_envlog._video._clips import Clip
from beam_envlog._video._colours import Converter
from beam_envlog.errors import _SKIP_ADVICE, DamageError, _MalformedError

VIDEO = "video"
_BYTE_PLANES = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p")
_MOST_CURSORS = 4
_MOST_EXCERPT_CURSORS = 8  # Cameras need one each only where their codecs or sizes differ.


class VideoFrame(EncodedImage):
    """As a file, it is the JPEG that the video holds, or else a PNG of its pixels."""

    __slots__ = ("clip", "number")

    def __init__(self, clip: Clip, number: int, shape: tuple[int, ...]) -> None:
        super().__init__(b"", shape, "uint8")
        self.clip, self.number = clip, number

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.clip, self.number, self.shape)

    @property
    def is_jpeg(self) -> bool:
        return self.clip.form.codec == "mjpeg"

    @property
    def data(self) -> bytes:
        return bytes(self.clip.packet_bytes(self.number)) if self.is_jpeg else _images.encode(self.pixels()).data

    @property
    def encoding(self) -> str:
        return VIDEO

    @property
    def nbytes(self) -> int:
        """What it will take, as most writers need its pixels."""
        return self.pixel_bytes

    def stored_digest(self) -> bytes:
        return hashlib.sha256(self.data).digest() if self.is_jpeg else self.clip.frame_digests[self.number]

    def pixels(self) -> Array:
        if self.is_jpeg:  # Pillow decodes it, so that the pixels are those of the same JPEG anywhere else.
            return EncodedImage(self.data, self.shape, self.dtype).pixels()
        pixels = self.decoded("rgb24")
        return pixels if self.shape[2:] == (3,) else np.ascontiguousarray(pixels[..., 1]).reshape(self.shape)

    @property
    def is_lossy_video(self) -> bool:
        return self.shape[2:] == (3,) and self.clip.form.pixel_format.startswith("yuv") and not self.is_jpeg

    def can_scale(self, height: int, width: int) -> bool:
        return self.is_lossy_video and height % 2 == width % 2 == 0  # Two pixels may share their colour.

    def scaled(self, height: int, width: int, is_smooth: bool) -> Array | None:
        if not self.can_scale(height, width):
            return None
        return _cursor(self.clip).scaled(self.number, height, width, is_smooth).pixels()

    def decoded(self, pixel_format: str) -> Array:
        return _cursor(self.clip).pixels(self.number, pixel_format)

    def unconverted(self) -> "DecodedFrame | Array":
        """For an encoder. To go through RGB would lose a little of every colour."""
        return _cursor(self.clip).unconverted(self.number) if self.is_lossy_video else self.pixels()

    def check(self) -> None:
        if self.is_jpeg:
            self.pixels()
        else:
            _cursor(self.clip).frame(self.number)


class PackedFrame(VideoFrame):
    """One whose clip is its episode's video, ready to be written."""

    __slots__ = ()

    @property
    def nbytes(self) -> int:
        return len(self.clip.content) // len(self.clip.shown) + 64


class ScaledFrame(EncodedImage):
    """A frame of lossy video at another size. It is decoded and scaled each time that it is asked for."""

    __slots__ = ("_source",)

    def __init__(self, source: VideoFrame, height: int, width: int) -> None:
        super().__init__(b"", (height, width, 3), "uint8")
        self._source = source

    @property
    def data(self) -> bytes:
        return _images.encode(self.pixels()).data

    @property
    def encoding(self) -> str:
        return VIDEO

    def decoded(self) -> "DecodedFrame":
        return _cursor(self._source.clip).scaled(self._source.number, self.shape[0], self.shape[1], is_smooth=True)

    def pixels(self) -> Array:
        return self.decoded().pixels()


class DecodedFrame(EncodedImage):
    """It keeps its decoder's colour space, in which an encoder may take it as it is."""

    __slots__ = ("_converter", "frame")

    def __init__(self, frame: Any, converter: Converter) -> None:
        super().__init__(b"", (frame.height, frame.width, 3), "uint8")
        self.frame, self._converter = frame, converter

    def pixels(self) -> Array:
        return np.asarray(self._converter.convert(self.frame, "rgb24").to_ndarray())


def column_of(kind: type[VideoFrame], clip: Clip, numbers: Array, shape: tuple[int, ...]) -> Array:
    return _columns.object_array([kind(clip, number, shape) for number in numbers.tolist()])


def thinned_stacks(column: Array, most: int) -> Iterator[Array]:
    """RGB pictures thinned as by `_images.thinned`, up to `most` neighbours at a time, and with opaque alpha."""

    def kind(value: Any) -> tuple[Clip | None, tuple[int, ...]]:
        is_video = isinstance(value, VideoFrame) and value.is_lossy_video
        is_planar = is_video and value.clip.form.pixel_format in _BYTE_PLANES
        return value.clip if is_planar and value.can_scale(*value.shape[:2]) else None, value.shape

    for (clip, shape), alike in itertools.groupby(column, kind):
        while some := list(itertools.islice(alike, most)):
            if clip is not None:
                yield _cursor(clip).thinned([own.number for own in some], _images.thinning_step(shape))
            else:
                pixels = np.stack([_images.thinned(own) for own in some])
                yield np.pad(pixels, [(0, 0)] * 3 + [(0, 1)], constant_values=255)


def _bytes_of(plane: Any) -> Array:
    return np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))


@functools.lru_cache(maxsize=64)
def _middles(length: int, count: int) -> slice | Array:
    """The middles of so many equal parts. NumPy copies a slice far sooner than it follows indices."""
    step, rest = divmod(length, count)
    return (2 * np.arange(count) + 1) * length // (2 * count) if rest else slice(step // 2, None, step)


class _Cursor:
    """A decoder that goes on from where it is, so that frames in order are each decoded once."""

    def __init__(self, clip: Clip) -> None:
        self.clip, self._stack = clip, contextlib.ExitStack()
        self._stream = self._stack.enter_context(_clips.open_video(io.BytesIO(clip.sample)))
        self._stream.codec_context.thread_count = 1  # Each worker has a core.
        self._converter = Converter()
        self._decoded: Iterator[Any] = iter(())
        self._next = len(clip)

    def move_to(self, clip: Clip) -> None:
        """Goes on with another clip that has the same `sample`, which spares the opening of a decoder."""
        self.clip, self._next, self._decoded = clip, len(clip), iter(())

    def frame(self, number: int) -> Any:
        clip, codec = self.clip, self._stream.codec_context
        try:
            if number != self._next and not clip.frames[start := clip.key_before(number)] <= self._next <= number:
                codec.flush_buffers()
                packets = itertools.chain(clip.packets(start), [None])
                self._decoded = (frame for packet in packets for frame in codec.decode(packet))
            self._next = len(clip)
            frame = next(frame for frame in self._decoded if frame.pts == number)
        except (StopIteration, _MalformedError, _clips.library().FFmpegError):
            frame = None
        if frame is None or frame.is_corrupt or (frame.height, frame.width) != (clip.form.height, clip.form.width):
            cause = "cannot be decoded" if frame is None or frame.is_corrupt else "has another size than the others"
            raise DamageError(f"{clip.origin or 'A video'}: a frame {cause}. {_SKIP_ADVICE}")
        self._next = number + 1
        return frame

    def pixels(self, number: int, pixel_format: str) -> Array:
        return np.asarray(self._converter.convert(self.frame(number), pixel_format).to_ndarray())

    def scaled(self, number: int, height: int, width: int, is_smooth: bool) -> DecodedFrame:
        return DecodedFrame(self._converter.scale(self.frame(number), height, width, is_smooth), self._converter)

    def unconverted(self, number: int) -> DecodedFrame:
        return DecodedFrame(self.frame(number), self._converter)

    def thinned(self, numbers: list[int], step: int) -> Array:
        """Picks from the planes into one tall frame, which is far quicker than to scale and convert each."""
        form = self.clip.form
        height, width = (2 * -(-side // (2 * step)) for side in (form.height, form.width))
        strip = _clips.library().VideoFrame(width, height * len(numbers), form.pixel_format)
        targets = [_bytes_of(plane).reshape(len(numbers), -1, plane.width) for plane in strip.planes]
        for place, number in enumerate(numbers):
            if (frame := self.frame(number)).format.name != form.pixel_format:
                frame = self._converter.convert(frame, form.pixel_format)
            for plane, target in zip(map(_bytes_of, frame.planes), targets):
                rows, columns = map(_middles, plane.shape, target.shape[1:])
                target[place] = plane[rows][:, columns]
        strip.colorspace, strip.color_range = frame.colorspace, frame.color_range
        return np.asarray(self._converter.convert(strip, "rgba").to_ndarray()).reshape(-1, height, width, 4)

    def close(self) -> None:
        self._stack.close()


class _Cursors(threading.local):
    def __init__(self) -> None:
        self.by_clip: dict[Clip, _Cursor] = {}
        self.for_excerpts: dict[bytes, _Cursor] = {}  # The keys are the clips' samples.


_cursors = _Cursors()
if hasattr(os, "register_at_fork"):  # A child opens decoders of its own.
    os.register_at_fork(after_in_child=lambda: _Cursors.__init__(_cursors))


def _cursor(clip: Clip) -> _Cursor:
    held: dict[Any, _Cursor] = _cursors.for_excerpts if clip.is_excerpt else _cursors.by_clip
    key = clip.sample if clip.is_excerpt else clip
    if key not in held:
        if len(held) >= (_MOST_EXCERPT_CURSORS if clip.is_excerpt else _MOST_CURSORS):
            held.pop(next(iter(held))).close()
        held[key] = _Cursor(clip)
    if held[key].clip is not clip:
        held[key].move_to(clip)
    return held[key]
