"""Pictures that stay in their recording until they are needed, so that a long episode takes little memory."""

import dataclasses
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import Locator, OpenFiles
from beam_envlog._formats.ros import messages
from beam_envlog._formats.ros._choosing import Field, naming
from beam_envlog._formats.ros._scanning import Track
from beam_envlog._formats.ros.containers import Message, Recording
from beam_envlog._formats.ros.messages import Data, Decoder
from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._streams import SECOND
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._video import _frames
from beam_envlog.errors import _SKIP_ADVICE, DamageError

_KEPT_BYTES = 40 << 20  # A writer takes up to 32 MB of rows, one camera after the other.
_MOST_CURSORS = 2
_NEAR = 2 * SECOND  # Reading on for so long costs less than starting anew.
# A message is known by its topic, its arrival, and how many of that topic's came before it with the same arrival.
Place = tuple[str, int, int]


class Film(NamedTuple):
    """The picture topics of a recording, which lie side by side and so are read together."""

    recording: Recording
    stamps: tuple[Stamp, ...]
    topics: frozenset[str]


def _placed(every: Iterator[Message]) -> Iterator[tuple[Place, Data]]:
    last: dict[str, Place] = {}
    for topic, arrival, data in every:
        before = last.get(topic)
        place = last[topic] = topic, arrival, before[2] + 1 if before and before[1] == arrival else 0
        yield place, data


class _Cursor:
    """It reads on from where it is, and keeps the latest messages for the other cameras."""

    def __init__(self, film: Film) -> None:
        self._film, self._kept, self._kept_bytes = film, OrderedDict[Place, bytes](), 0
        self._following: Iterator[tuple[Place, Data]] = iter(())
        self._reached: int | None = None

    def message(self, wanted: Place) -> bytes:
        if (found := self._kept.get(wanted)) is not None:
            return found
        recording, arrival, reached = self._film.recording, wanted[1], self._reached
        if reached is None or arrival <= reached or (recording.is_indexed and arrival > reached + _NEAR):
            for stamp in self._film.stamps:
                stamp.check_if_cheap()
            self._following = _placed(recording.messages(self._film.topics, max(0, arrival - SECOND // 10)))
        self._reached = None  # After an error it starts anew.
        for place, data in self._following:
            if place not in self._kept:
                self._kept[place] = bytes(data)
                self._kept_bytes += len(data)
            while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
                self._kept_bytes -= len(self._kept.popitem(last=False)[1])
            if place == wanted:
                self._reached = arrival - 1
                return self._kept[place]
            if place[1] > arrival:
                break
        if reached is not None:  # It may have passed the message, and dropped it since.
            return self.message(wanted)
        raise DamageError(f"a message of {wanted[0]} is no longer there")


class _Cursors(threading.local):
    def __init__(self) -> None:
        self.by_film: dict[Any, _Cursor] = {}


_cursors = _Cursors()
if hasattr(os, "register_at_fork"):  # A child opens files of its own.
    os.register_at_fork(after_in_child=lambda: _Cursors.__init__(_cursors))


def _cursor(film: Film) -> _Cursor:
    held, key = _cursors.by_film, (film.stamps, film.topics)
    if key not in held:
        if len(held) >= _MOST_CURSORS:
            del held[next(iter(held))]
        held[key] = _Cursor(film)
    return held[key]


def _kind_of(value: Any) -> tuple[tuple[int, ...], str]:
    return value.shape, value.dtype if isinstance(value, EncodedImage) else value.dtype.name


class _Camera:
    """One field's pictures. Its first shows what all are like."""

    def __init__(self, film: Film, field: Field, first: Place) -> None:
        self._film = film
        with naming(film.recording):
            data = _cursor(film).message(first)
            self._decoder = messages.decoder(film.recording.topics[field.topic], field.path, data)
            value = self._decoder.values([data])[0]
        self.kind = _kind_of(value)
        self.is_raw = not isinstance(value, EncodedImage)
        self.encoding = "png" if self.is_raw else value.encoding

    def picture(self, place: Place) -> Any:
        try:
            with naming(self._film.recording):
                value = self._decoder.values([_cursor(self._film).message(place)])[0]
                if (kind := _kind_of(value)) != self.kind:
                    raise DamageError(
                        f"the pictures of {place[0]} change from {self.kind[1]} {list(self.kind[0])} to {kind[1]} "
                        f"{list(kind[0])} within an episode"
                    )
        except DamageError as error:
            raise DamageError(f"{str(error).rstrip('.')}. {_SKIP_ADVICE}") from None
        return value


class RecordedPicture(EncodedImage):
    """As a file, it is the one in its message, or else a PNG of its pixels."""

    __slots__ = ("_camera", "_hash", "_place", "_size")

    def __init__(self, camera: _Camera, place: Place, size: int, hash_: int) -> None:
        super().__init__(b"", *camera.kind)
        self._camera, self._place, self._size, self._hash = camera, place, size, hash_

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedImage, (self.data, self.shape, self.dtype)

    @property
    def data(self) -> bytes:
        value = self._camera.picture(self._place)
        if isinstance(value, EncodedImage):
            return value.data
        if self.dtype == "float32":  # A float's four bytes become four channels, as in TFDS.
            value = np.ascontiguousarray(value, "<f4").view(np.uint8).reshape(*self.shape[:2], 4)
        return _images.encode(value).data

    @property
    def encoding(self) -> str:
        return self._camera.encoding

    @property
    def nbytes(self) -> int:
        """What it will take once a writer has it."""
        return self.pixel_bytes if self._camera.is_raw else self._size

    def stored_digest(self) -> bytes:
        value = self._camera.picture(self._place)
        return value.stored_digest() if isinstance(value, EncodedImage) else hashlib.sha256(value.tobytes()).digest()

    def fingerprint(self) -> bytes:
        return self._hash.to_bytes(8)

    def picture(self) -> Any:
        return EncodedImage(self.data, self.shape, self.dtype).picture()

    def pixels(self) -> Array:
        return np.asarray(_images.pixels_of(self._camera.picture(self._place)))


class Shots(NamedTuple):
    """For each row, the message of a camera that it takes."""

    arrivals: Array
    ranks: Array
    sizes: Array
    hashes: Array

    @classmethod
    def of(cls, track: Track, taken: Array) -> "Shots":
        arrivals = track.arrivals[taken]
        return cls(arrivals, taken - track.arrivals.searchsorted(arrivals), track.sizes[taken], track.hashes[taken])

    def places(self, topic: str, rows: Any = slice(None)) -> list[Place]:
        return [(topic, *pair) for pair in zip(self.arrivals[rows].tolist(), self.ranks[rows].tolist())]


def pictures(film: Film, field: Field, shots: Shots) -> Array:
    places = shots.places(field.topic)
    camera = _Camera(film, field, places[0])
    shape, dtype = camera.kind
    is_float_map = dtype == "float32" and shape[2:] in ((), (1,))
    if camera.is_raw and not (is_float_map or _images.can_encode(shape, np.dtype(dtype))):
        return np.stack(list(map(camera.picture, places)))  # No file can stand for these pixels.
    rows = zip(places, shots.sizes.tolist(), shots.hashes.tolist())
    return _columns.object_array([RecordedPicture(camera, *row) for row in rows])


def video(recording: Recording, field: Field, key: Place, shots: Shots) -> Array:
    """The packets are held, from the key frame on, as those of any episode's video are."""
    wanted = shots.places(field.topic)
    last = max(wanted)
    every = _placed(recording.messages([field.topic], key[1], last[1] + 1))
    packets = {place: bytes(data) for place, data in every if key <= place <= last}
    numbers = dict(zip(packets, range(len(packets))))
    decoder = messages.decoder(recording.topics[field.topic], field.path, packets[key])
    first = decoder.values(list(packets.values()))[0]
    clip = dataclasses.replace(first.clip, origin=f"{_files.shown(recording.location)}, {field.topic}")
    return _frames.column_of(_frames.VideoFrame, clip, np.array([numbers[place] for place in wanted]), first.shape)


@dataclass(frozen=True)
class PictureLocator(Locator):
    film: Film
    field: Field
    shots: Shots

    @property
    def slowness(self) -> str:  # type: ignore[override]
        return "" if self.film.recording.is_indexed else "its recording has no index"

    def fetch(self, rows: Sequence[int], files: OpenFiles) -> Sequence[Any]:
        recording, topic, places = self.film.recording, self.field.topic, self.shots.places(self.field.topic, rows)
        for stamp in self.film.stamps:
            stamp.check_if_cheap()
        wanted, found = set(places), dict[Place, Any]()
        arrivals = np.unique(self.shots.arrivals[rows])
        with naming(recording):
            for run in np.split(arrivals, np.flatnonzero(np.diff(arrivals) > SECOND // 2) + 1):
                for place, data in _placed(recording.messages([topic], int(run[0]), int(run[-1]) + 1)):
                    if place in wanted:
                        found[place] = self._decoder(data, files).values([data])[0]
            if len(found) < len(wanted):
                raise DamageError(f"a message of {topic} is no longer there")
        return [found[place] for place in places]

    def _decoder(self, example: Data, files: OpenFiles) -> Decoder:
        topic = self.film.recording.topics[self.field.topic]
        return files.get((topic, self.field.path), lambda: messages.decoder(topic, self.field.path, example))
