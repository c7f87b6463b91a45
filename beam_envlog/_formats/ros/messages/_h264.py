"""H.264 with a frame to a message, in the form of Annex B."""

import io
from collections.abc import Iterator, Sequence
from fractions import Fraction

from beam_envlog._system._limits import MAX_FRAME_SIDE
from beam_envlog._video import _clips
from beam_envlog.errors import _MalformedError

_START = b"\0\0\1"
_SLICE, _KEY_SLICE, _SETTINGS = 1, 5, 7
_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_MOST_HEADER_BYTES = 512
_TIME_UNIT = Fraction(1, 30)  # A clip counts frames, whatever their rate.


class _Bits:
    def __init__(self, content: bytes) -> None:
        content = content.replace(b"\0\0\3", b"\0\0")
        self._value, self._left = int.from_bytes(content), 8 * len(content)

    def fixed(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise _MalformedError("a header of its H.264 is cut off")
        return self._value >> self._left & (1 << count) - 1

    def golomb(self) -> int:
        zeros = 0
        while not self.fixed(1):
            zeros += 1
        return (1 << zeros) - 1 + self.fixed(zeros)


def _units(data: bytes) -> Iterator[tuple[int, bool, bytes]]:
    """The type of each, whether later frames may refer to it, and its start."""
    at = 0
    while (found := data.find(_START, at)) >= 0 and (at := found + len(_START)) < len(data):
        yield data[at] & 31, bool(data[at] & 0x60), data[at + 1 : at + _MOST_HEADER_BYTES]


def is_key(data: bytes) -> bool:
    return {_SETTINGS, _KEY_SLICE} <= {kind for kind, _, _ in _units(data)}


def _counter_place(settings: _Bits) -> tuple[int, int]:
    """How many bits come before a slice's frame number, and how many that has."""
    profile, _, _ = settings.fixed(8), settings.fixed(16), settings.golomb()
    before = 0
    if profile in _HIGH_PROFILES:
        is_full_colour = settings.golomb() == 3
        before = 2 * settings.fixed(1) if is_full_colour else 0
        settings.golomb(), settings.golomb(), settings.fixed(1)
        for table in range((12 if is_full_colour else 8) * settings.fixed(1)):
            scale = 8
            for _ in range((16 if table < 6 else 64) * settings.fixed(1)):
                code = settings.golomb()
                if not (scale := (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256):
                    break
    return before, settings.golomb() + 4


def _check(frames: Sequence[bytes]) -> None:
    """A decoder would hide a lost frame, by showing the next ones with parts of an older one."""
    before = size = last = 0
    for data in frames:
        count = 0
        for kind, is_reference, start in _units(data):
            if kind == _SETTINGS:
                before, size = _counter_place(_Bits(start))
            elif kind in (_SLICE, _KEY_SLICE) and (header := _Bits(start)).golomb() == 0:
                count += 1
                if header.golomb() % 5 == 1:
                    raise _MalformedError("its H.264 has B-frames, whose times are not known")
                header.golomb(), header.fixed(before)
                number = header.fixed(size)
                if kind == _SLICE and number != (last + 1) % (1 << size):
                    raise _MalformedError("an earlier frame of its H.264, which it needs, was not recorded")
                last = number if is_reference else last
        if count != 1:
            raise _MalformedError(f"it has {count} frames of H.264 in place of one")


def clip(frames: Sequence[bytes]) -> _clips.Clip:
    """The frames pass through an MP4 file, which gives them the form that all clips have."""
    if not is_key(frames[0]):
        raise _MalformedError("its H.264 does not start with a key frame")
    _check(frames)
    av, file = _clips.library(), io.BytesIO()
    limit = {"max_pixels": str(MAX_FRAME_SIDE**2)}
    try:
        with (
            av.open(io.BytesIO(frames[0]), "r", format="h264", options=limit) as first,
            av.open(file, "w", format="mp4") as container,
        ):
            stream = container.add_stream_from_template(first.streams.video[0], opaque=True)
            stream.time_base = _TIME_UNIT
            for number, data in enumerate(frames):
                packet = av.Packet(data)
                packet.pts, packet.dts, packet.duration, packet.is_keyframe = number, number, 1, is_key(data)
                packet.stream, packet.time_base = stream, _TIME_UNIT
                container.mux_one(packet)
    except av.FFmpegError as error:
        raise _MalformedError(f"its H.264 is damaged: {error.strerror}") from None
    file.seek(0)
    with _clips.open_video(file) as video:
        made = _clips.whole(video)
    if len(made) != len(frames):
        raise _MalformedError("its H.264 is damaged")
    return made
