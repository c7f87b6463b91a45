"""Where each packet of an MP4 file lies, from the file's own tables. A demuxer would read all of the video for that."""

import io
import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._video._clips import Clip, Form
from beam_envlog.errors import _MalformedError

_MOST_TABLE_BYTES = 256 << 20
_VISUAL_ENTRY_BYTES = 94  # In the box `stsd`, the boxes of the first video's entry start here.
_NORMAL_RATE = 1 << 16
PACKET = np.dtype([("start", "<i8"), ("size", "<i4"), ("frame", "<i4"), ("is_key", "?")])
_MOST_BOXES = 64


class Index(NamedTuple):
    description: bytes  # Videos that agree in this can share a decoder.
    packets: Array  # They are of the dtype PACKET, in the order of decoding.
    places: Array  # For each frame, this has its place among the packets.
    times: Array  # These are the frames' times in seconds, from 0.


class _UnusualError(Exception):
    """Only a demuxer can say what this file shows when."""


def read_index(file: Any) -> Index | None:
    """None for a file that is fragmented, is edited to show only a part, or has tables that contradict each other."""
    size = file.seek(0, os.SEEK_END)
    try:
        start, stop = next(boxes(file, 0, size, b"moov"), (0, 0))
        if stop - start > _MOST_TABLE_BYTES:
            return None
        file.seek(start)
        movie = file.read(stop - start)
        if _find(movie, b"mvex") is not None:
            return None
        tracks = [movie[slice(*place)] for place in boxes(io.BytesIO(movie), 0, len(movie), b"trak")]
        videos = [track for track in tracks if (_find(track, b"mdia", b"hdlr") or b"")[8:12] == b"vide"]
        return _index_of(videos[0], size) if videos else None
    except (_UnusualError, ValueError, IndexError, struct.error):
        return None
    finally:
        file.seek(0)


def _find(content: bytes, *kinds: bytes) -> bytes | None:
    """The content of the box that these kinds lead to."""
    for kind in kinds:
        if (place := next(boxes(io.BytesIO(content), 0, len(content), kind), None)) is None:
            return None
        content = content[slice(*place)]
    return content


def _require(holds: object) -> None:
    if not holds:
        raise _UnusualError


def _entries(box: bytes | None, dtype: str, width: int, start: int = 4) -> Array:
    """The rows of a table, which follow their count."""
    _require(box)
    assert box
    count = int.from_bytes(box[start : start + 4])
    return np.frombuffer(box, dtype, count * width, start + 4).reshape(count, width).astype(np.int64)


def _expanded(runs: Array, count: int) -> Array:
    _require(runs[:, 0].sum() == count and runs[:, 0].min() >= 0)
    return np.repeat(runs[:, 1], runs[:, 0])


def _index_of(track: bytes, file_size: int) -> Index:
    tables = _find(track, b"mdia", b"minf", b"stbl") or b""
    sizes = _sizes(_find(tables, b"stsz") or b"", file_size)
    packets = np.zeros(len(sizes), PACKET)
    packets["size"], packets["start"] = sizes, _starts(tables, sizes)
    _require((packets["start"] + sizes).max() <= file_size and packets["start"].min() >= 0)
    keys = _find(tables, b"stss")
    packets["is_key"][slice(None) if keys is None else _entries(keys, ">u4", 1)[:, 0] - 1] = True
    _require(packets["is_key"][0])

    durations = _expanded(_entries(_find(tables, b"stts"), ">i4", 2), len(sizes))
    ticks = np.cumsum(durations) - durations
    if (delays := _find(tables, b"ctts")) is not None:
        ticks += _expanded(_entries(delays, ">i4", 2), len(sizes))
    places = np.argsort(ticks, kind="stable")
    packets["frame"][places] = np.arange(len(places))
    _require(ticks[0] == ticks.min() == _first_tick_shown(track) and np.diff(ticks[places]).all())
    header = _find(track, b"mdia", b"mdhd") or b""
    (ticks_a_second,) = struct.unpack_from(">I", header, 20 if header[0] else 12)
    _require(ticks_a_second)
    return Index(_description(tables), packets, places, (ticks[places] - ticks[0]) / ticks_a_second)


def _sizes(box: bytes, file_size: int) -> Array:
    common, count = struct.unpack_from(">II", box, 4)
    _require(count and common * count <= file_size and count <= _MOST_TABLE_BYTES // 4)
    sizes = np.full(count, common) if common else _entries(box, ">i4", 1, 8)[:, 0]
    _require(sizes.min() > 0)
    return sizes


def _starts(tables: bytes, sizes: Array) -> Array:
    """Packets lie end to end in chunks. One table says where each chunk starts, and one how many packets it has."""
    wide = _find(tables, b"co64")
    chunks = (_entries(wide, ">i8", 1) if wide else _entries(_find(tables, b"stco"), ">u4", 1))[:, 0]
    first_chunks, counts, descriptions = _entries(_find(tables, b"stsc"), ">u4", 3).T
    _require((descriptions == 1).all())
    by_chunk = _expanded(np.stack([np.diff([*first_chunks, len(chunks) + 1]), counts], axis=1), len(chunks))
    _require(by_chunk.sum() == len(sizes))
    before = np.cumsum(sizes) - sizes
    return np.asarray(before + np.repeat(chunks - before[np.cumsum(by_chunk) - by_chunk], by_chunk))


def _first_tick_shown(track: bytes) -> int:
    if (edits := _find(track, b"edts", b"elst")) is None:
        return 0
    count, _, first, rate = struct.unpack_from(">IQqI" if edits[0] else ">IIiI", edits, 4)
    _require(count == 1 and rate == _NORMAL_RATE)
    return int(first)


def _description(tables: bytes) -> bytes:
    """Without the bit rate, which differs between the files of one camera."""
    box = _find(tables, b"stsd") or b""
    start, stop = next(boxes(io.BytesIO(box), _VISUAL_ENTRY_BYTES, len(box), b"btrt"), (0, 0))
    return box[:start] + box[stop:]


class Stretch(NamedTuple):
    """The packets that some frames of a file need, from a key frame on."""

    sample: bytes
    form: Form
    packets: Array
    places: Array  # For each of those frames, this has the place of its own packet and of its key frame's.

    @classmethod
    def of(cls, index: Index, frames: Array, template: Clip) -> "Stretch":
        own = index.places[frames]
        keys = np.flatnonzero(index.packets["is_key"][: own.max() + 1])
        before = keys.searchsorted(own, "right") - 1
        # A frame that is shown before the key frame that it follows needs the key frame before that one.
        before -= index.packets["frame"][keys[before]] > frames
        places = np.stack([own, keys[before]], axis=1)
        first = int(places.min())
        packets = index.packets[first : own.max() + 1].copy()
        return cls(template.sample, template.form, packets, (places - first).astype(np.int32))

    @property
    def packets_for_a_frame(self) -> float:
        """How many are decoded, on average, to reach one frame."""
        return float((self.places[:, 0] - self.places[:, 1]).mean() + 1)

    def groups_of(self, wanted: Sequence[int]) -> list[int]:
        """All of its frames that are decoded from the same key frames as these."""
        keys = self.places[:, 1]
        own = {keys.item(number) for number in wanted}
        return [number for key in own for number in (keys == key).nonzero()[0].tolist()]

    def files(self, wanted: Sequence[int], read: Callable[[int, int], bytes]) -> list[bytes]:
        """The packets of some of its frames, for a video whose packets are whole pictures."""
        packets = (self.packets.item(self.places.item(number, 0)) for number in wanted)
        return [_read_all(read, start, start + size) for start, size, *_ in packets]

    def excerpts(
        self, wanted: Sequence[int], read: Callable[[int, int], bytes], origin: str
    ) -> Iterator[tuple[Clip, list[int]]]:
        """As few packets as some of its frames need, as clips, each with the numbers in it of those frames."""
        runs: list[list[list[int]]] = []
        reach = 0
        for place, key in (self.places[number].tolist() for number in wanted):
            if not runs or key > reach + 1:
                runs.append([])
            runs[-1].append([place, key])
            reach = max(reach, place)
        for run in runs:
            first = min(key for _, key in run)
            clip = self._clip(self.packets[first : max(place for place, _ in run) + 1], read, origin)
            yield clip, [clip.frames.item(place - first) for place, _ in run]

    def _clip(self, packets: Array, read: Callable[[int, int], bytes], origin: str) -> Clip:
        spans = [(start, start + size) for start, size, *_ in packets.tolist()]
        base, bounds = min(spans)[0], [0]
        content = _read_all(read, base, max(spans)[1])
        for start, stop in spans:
            bounds.append(bounds[-1] + stop - start)
        if bounds[:-1] != [start - base for start, _ in spans]:  # Sound can lie between the packets.
            content = b"".join(content[start - base : stop - base] for start, stop in spans)
        frames, is_key = packets["frame"].argsort().argsort(), packets["is_key"]
        joined = np.frombuffer(content, np.uint8)
        return Clip(self.sample, joined, np.array(bounds), frames, is_key, self.form, origin=origin, is_excerpt=True)


def _read_all(read: Callable[[int, int], bytes], start: int, stop: int) -> bytes:
    if len(content := read(start, stop)) < stop - start:
        raise _MalformedError("the video is cut off")
    return content


def boxes(file: Any, start: int, stop: int, kind: bytes) -> Iterator[tuple[int, int]]:
    """Where the content of each box of this kind starts and ends."""
    for _ in range(_MOST_BOXES):
        file.seek(start)
        if start + 8 > stop or len(head := file.read(16)) < 8:
            return
        size, length = int.from_bytes(head[:4]), 8
        size, length = (int.from_bytes(head[8:]), 16) if size == 1 else (size or stop - start, length)
        if head[4:8] == kind:
            yield start + length, min(start + size, stop)
        start += max(size, length)


def rotation(file: Any) -> int:
    """By how many degrees clockwise a player turns the frames. It leaves the file at its start."""
    angles = [0]
    for movie in boxes(file, 0, file.seek(0, os.SEEK_END), b"moov"):
        for track in boxes(file, *movie, b"trak"):
            for start, stop in boxes(file, *track, b"tkhd"):
                if stop - start >= 44:  # The header ends with a matrix of nine numbers, the width and the height.
                    file.seek(stop - 44)
                    cosine, sine = struct.unpack(">ii", file.read(8))
                    angles.append(round(math.degrees(math.atan2(sine, cosine))) % 360)
        break
    file.seek(0)
    return max(angles)
