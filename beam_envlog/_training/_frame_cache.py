"""Keeps decoded frames, at the size asked for, so that each is decoded once however often and wherever it is used.

A frame is known by its field, its episode's slot and its row. After operations, those are the results'.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._abilities import Locator, OpenFiles
from beam_envlog._model import _images
from beam_envlog._model._columns import Array
from beam_envlog._model._picture_layout import PictureField
from beam_envlog._system._spare_file import DIGEST_BYTES, SpareFile
from beam_envlog._training._fields import AskedField
from beam_envlog._video._frames import VideoFrame
from beam_envlog.errors import DamageError
from beam_envlog.operations._converting._pictures import ResizeImages

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(slots=True)
class SizedFrame:
    """A picture that needs no more resizing. Whoever calls `pixels` owns the array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pixels: Callable[[], Array]


class _Camera(NamedTuple):
    """What the frames of one field are like in samples. Any that are otherwise are not kept."""

    picture: PictureField
    resize: ResizeImages | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int  # Its record lies this far into a row.

    @property
    def stop(self) -> int:
        return self.start + DIGEST_BYTES + math.prod(self.shape) * self.dtype.itemsize

    def fits(self, value: Any) -> bool:
        if not self.picture.layout(value) or np.dtype(value.dtype) != self.dtype:
            return False
        return bool((self.resize.shape_of(self.picture, value) if self.resize else value.shape) == self.shape)

    def is_ready(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.shape == self.shape

    def is_quick(self, value: Any) -> bool:
        """Keeping such a frame costs half as much as decoding it, which a run of one epoch would never get back."""
        return type(value) is _images.EncodedImage and value.shape == self.shape and value.encoding == "jpeg"

    def pixels(self, value: Any) -> Array:
        if self.resize and value.shape != self.shape:
            return self.resize.resized_pixels(self.picture, value)
        return np.asarray(value.copy() if isinstance(value, np.ndarray) else _images.pixels_of(value))


class FrameCache:
    """Each frame has a fixed place in one sparse file. Those whose place lies beyond its capacity are never kept.

    So nothing is evicted, which in a shuffled order would gain nothing, and the other frames cost what they would
    without it. In all methods, `rows` are rows of the episode in `slot`, and may repeat.
    """

    def __init__(
        self, fields: Sequence[AskedField], resize: ResizeImages | None, lengths: Array, scratch_bytes: int | None
    ) -> None:
        self._cameras: dict[str, _Camera] = {}
        self._row_bytes = 0
        for field in fields:
            if field.picture and field.stored_frame and not field.dtype and scratch_bytes != 0:
                stored = np.broadcast_to(np.zeros((), field.stored_frame.base), field.stored_frame.shape)
                if field.picture.layout(stored):
                    shape = resize.shape_of(field.picture, stored) if resize else stored.shape
                    camera = _Camera(field.picture, resize, shape, stored.dtype, self._row_bytes)
                    self._cameras[field.name], self._row_bytes = camera, camera.stop
        self._others = {field.name for field in fields} - self._cameras.keys()
        if not self._cameras:
            return
        least = min(camera.stop - camera.start for camera in self._cameras.values())
        self._file, self._lengths = SpareFile(scratch_bytes, least), lengths
        # In this order, the episodes that fit are spread evenly over all sources.
        order = (np.arange(len(lengths)) * _GOLDEN_RATIO % 1).argsort(kind="stable")
        self._first_rows = np.empty_like(lengths)
        self._first_rows[order] = lengths[order].cumsum() - lengths[order]

    def holds_all(self, name: str) -> bool:
        """For a stored field, which samples may have under another name."""
        is_camera = bool(self._cameras) and name not in self._others
        return is_camera and int(self._lengths.sum()) * self._row_bytes <= self._file.capacity

    def _place(self, camera: _Camera, slot: int, row: int) -> int | None:
        """For a row that the episode has."""
        start = (self._first_rows.item(slot) + row) * self._row_bytes
        return start + camera.start if start + self._row_bytes <= self._file.capacity else None

    def _places(self, name: str, slot: int, rows: Sequence[int]) -> dict[int, int]:
        """For those of the rows that have one."""
        if (camera := self._cameras.get(name)) is None:
            return {}
        first = self._first_rows.item(slot)
        count = min(self._file.capacity // self._row_bytes - first, self._lengths.item(slot))
        return {row: (first + row) * self._row_bytes + camera.start for row in rows if 0 <= row < count}

    def held(self, slot: int, rows: Mapping[str, Array]) -> dict[str, list[Any]]:
        """The frames of those fields for which it has all of the rows. No source is touched."""
        found: dict[str, list[Any]] = {}
        for name, own in rows.items():
            if (camera := self._cameras.get(name)) is None:
                continue
            if len(own) > 1:
                frames = self._read(name, self._places(name, slot, numbers := own.tolist()))
                if frames and len(frames) == len(set(numbers)):
                    found[name] = [frames[row] for row in numbers]
            elif (place := self._place(camera, slot, own.item())) is not None and (frame := self._frame(camera, place)):
                found[name] = [frame]
        return found

    def _frame(self, camera: _Camera, place: int) -> SizedFrame | None:
        pixels = self._file.read(place, camera.shape, camera.dtype)
        return None if pixels is None else SizedFrame(camera.shape, camera.dtype, pixels.view)

    def _read(self, name: str, places: Mapping[int, int]) -> dict[int, Any]:
        """Up to the first that is absent."""
        camera, frames = self._cameras[name], {}
        for row, place in places.items():
            if not (frame := self._frame(camera, place)):
                break
            frames[row] = frame
        return frames

    def fetched(self, name: str, slot: int, rows: Array, locator: Locator, files: OpenFiles) -> list[Any]:
        """The values of a located field that `held` has not given. Frames are decoded when they are used, together
        with their neighbours.
        """
        if len(numbers := rows.tolist()) == 1:
            return [self._fetched_one(name, slot, numbers[0], locator, files)]
        places = self._places(name, slot, distinct := sorted(set(numbers)))
        if len(places) < len(distinct) or not self._file.has_room():
            by_row = dict(zip(distinct, locator.fetch(distinct, files)))
            return [by_row[row] for row in numbers]
        by_row = self._read(name, {row: place for row, place in places.items() if self._file.has(place)})
        if lacking := [row for row in distinct if row not in by_row]:
            by_row |= self._with_neighbours(name, slot, lacking, locator.neighbours(lacking), locator, files)
        return [by_row[row] for row in numbers]

    def _fetched_one(self, name: str, slot: int, row: int, locator: Locator, files: OpenFiles) -> Any:
        """A small JPEG is decoded so soon that the bookkeeping for several rows would show."""
        camera = self._cameras.get(name)
        if camera is None or (place := self._place(camera, slot, row)) is None or not self._file.has_room():
            return locator.fetch([row], files)[0]
        if near := tuple(locator.neighbours([row])):
            return self._with_neighbours(name, slot, [row], near, locator, files)[row]
        (value,) = locator.fetch([row], files)
        if camera.is_quick(value) and not self._file.is_wanted_again(place):
            return value
        return self._to_be_kept(name, {row: place}, {row: value}, [row], False, lambda _: value)[row]

    def _with_neighbours(
        self, name: str, slot: int, rows: list[int], near: Iterable[int], locator: Locator, files: OpenFiles
    ) -> dict[int, Any]:
        def alone(row: int) -> Any:
            return locator.fetch([row], files)[0]

        places, values = self._places(name, slot, sorted({*rows, *near})), None
        if len(places) > len(rows):
            with contextlib.suppress(DamageError):  # It may touch only the neighbours.
                values = dict(zip(places, locator.fetch(list(places), files)))
        values = values or dict(zip(rows, locator.fetch(rows, files)))
        return self._to_be_kept(name, places, values, rows, len(values) > len(rows), alone)

    def passed(self, name: str, slot: int, rows: Array, values: Sequence[Any]) -> Sequence[Any]:
        """For values that were read without a locator. It gives them back, as frames that are kept once decoded."""
        if not (places := self._places(name, slot, numbers := rows.tolist())) or not self._file.has_room():
            return values
        stored = dict(zip(numbers, values))
        own = {row: stored[row] for row in sorted(places)}
        by_row = stored | self._to_be_kept(name, places, own, list(own), True, stored.__getitem__)
        return [by_row[row] for row in numbers]

    def _to_be_kept(
        self,
        name: str,
        places: Mapping[int, int],
        values: Mapping[int, Any],
        wanted: Sequence[int],
        is_slow_to_read: bool,
        alone: Callable[[int], Any],
    ) -> dict[int, Any]:
        """By wanted row. Raw frames of the right size are kept only if they are slow to read, and JPEGs if used
        again.
        """
        camera = self._cameras[name]
        frames = {
            row: (places[row], value)
            for row, value in values.items()
            if (not camera.is_quick(value) or self._file.is_wanted_again(places[row]))
            and camera.fits(value)
            and (is_slow_to_read or not camera.is_ready(value))
        }
        if not frames:
            return {row: values[row] for row in wanted}
        decoding = _Decoding(self._file, camera, frames, wanted, alone)
        return {
            row: SizedFrame(camera.shape, camera.dtype, functools.partial(decoding.pixels, row))
            if row in frames
            else values[row]
            for row in wanted
        }


class _Decoding:
    """Decodes and keeps some frames in one go, when the first of the wanted ones is used."""

    def __init__(
        self,
        file: SpareFile,
        camera: _Camera,
        frames: Mapping[int, tuple[int, Any]],
        wanted: Sequence[int],
        alone: Callable[[int], Any],
    ) -> None:
        self._file, self._camera, self._frames, self._wanted, self._alone = file, camera, frames, set(wanted), alone
        self._made: dict[int, Array] = {}
        self._is_done = False

    def pixels(self, row: int) -> Array:
        camera = self._camera
        if row not in self._made:
            # Another sample of the batch may have had it for a neighbour.
            if (pixels := self._file.read(self._frames[row][0], camera.shape, camera.dtype)) is not None:
                return pixels
            if not self._is_done:
                self._is_done = True
                with contextlib.suppress(DamageError):  # Only the frame on its own shows whether it is touched.
                    self._decode()
        return self._made.pop(row) if row in self._made else camera.pixels(self._alone(row))

    def _decode(self) -> None:
        last: tuple[Any, Array] | None = None
        for row, (place, value) in self._frames.items():
            is_wanted = row in self._wanted
            if not is_wanted and (not self._file.has_room() or self._file.has(place)):
                continue
            # Where rows share a frame, the decoder would go back to the key frame for each.
            last = value, last[1].copy() if last and _is_same(last[0], value) else self._camera.pixels(value)
            self._file.write(place, last[1])
            if is_wanted:
                self._made[row] = last[1]


def _is_same(one: Any, other: Any) -> bool:
    are_frames = isinstance(one, VideoFrame) and isinstance(other, VideoFrame)
    return are_frames and one.clip is other.clip and one.number == other.number
