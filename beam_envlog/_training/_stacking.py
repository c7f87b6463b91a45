"""Makes samples and batches of gathered values. Pictures are decoded and resized here, straight into their places."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _images
from beam_envlog._model._columns import Array
from beam_envlog._training._fields import AskedField
from beam_envlog._training._frame_cache import SizedFrame
from beam_envlog._training._gathering import Gathered
from beam_envlog.operations._converting._pictures import ResizeImages


class Stacker:
    def __init__(self, fields: Sequence[AskedField], resize: ResizeImages | None) -> None:
        self._fields, self._resize = {field.name: field for field in fields}, resize
        self._size = (resize.height, resize.width) if resize else None
        self._resized = {field.name for field in fields if resize and field.picture}

    def sample(self, gathered: Gathered, number: int) -> dict[str, Any]:
        sample = {}
        for name, values in gathered.items():
            if isinstance(values, list):
                sample[name] = self._value(self._fields[name], values[number])
            elif name in self._resized and self._needs_resizing(name, values):
                sample[name] = self._value(self._fields[name], self._windows(name, values)[number])
            else:
                sample[name] = values[number]
        return sample

    def batches(self, gathered: Gathered, size: int) -> list[dict[str, Array]]:
        """A batch's types depend on its own samples alone."""

        def cut(name: str, values: Array | list[Sequence[Any]]) -> Any:
            if isinstance(values, np.ndarray) and not (name in self._resized and self._needs_resizing(name, values)):
                return values.reshape(len(values) // size, size, *values.shape[1:])
            field, windows = self._fields[name], self._windows(name, values)
            return [self._of_batch(field, windows[at : at + size]) for at in range(0, len(windows), size)]

        return [dict(zip(gathered, own)) for own in zip(*itertools.starmap(cut, gathered.items()))]

    def _needs_resizing(self, name: str, values: Array) -> bool:
        """Raw pictures that fit the cache come as one array, in their stored size."""
        field = self._fields[name]
        value = values[(0,) * (1 + field.offsets.ndim)]
        return bool(self._shape(field, value) != value.shape)

    def _shape(self, field: AskedField, value: Any) -> tuple[int, ...]:
        """That of the value in a sample."""
        if isinstance(value, SizedFrame):
            return value.shape
        return self._resize.shape_of(field.picture, value) if self._resize and field.picture else value.shape

    def _windows(self, name: str, values: Array | list[Sequence[Any]]) -> Any:
        """For each sample, its values at the field's offsets."""
        return values if isinstance(values, list) or self._fields[name].offsets.ndim else values[:, np.newaxis]

    def _value(self, field: AskedField, window: Sequence[Any]) -> Any:
        if not field.offsets.ndim:
            value = self._pixels(field, window[0])
            is_shared = isinstance(value, np.ndarray) and (value is window[0] or not value.flags.writeable)
            return _copy(value) if is_shared else value
        if (regular := self._regular(field, window)) is not None:
            return regular
        if isinstance(window, np.ndarray) and not field.picture:
            return _copy(window)
        return _stacked([_copy(self._pixels(field, value)) for value in window])

    def _of_batch(self, field: AskedField, windows: list[Sequence[Any]]) -> Array:
        if (regular := self._regular(field, [value for window in windows for value in window])) is not None:
            return regular.reshape(len(windows), *field.offsets.shape, *regular.shape[1:])
        return _stacked([self._value(field, window) for window in windows])

    def _regular(self, field: AskedField, values: Sequence[Any]) -> Array | None:
        """One array of a large field's values, if they will all have one shape and type."""
        if field.is_kept and not field.picture:
            return None
        kinds = {(*self._shape(field, v), np.dtype(v.dtype)) if hasattr(v, "dtype") else None for v in values}
        if len(kinds) > 1 or (kind := kinds.pop()) is None:
            return None
        stack, places = np.empty((len(values), *kind[:-1]), kind[-1]), dict[int, int]()
        # An array makes a new view for each row that is taken. The list keeps them alive, so their ids stay distinct.
        for place, value in enumerate(list(values)):
            first = places.setdefault(id(value), place)  # The row that pads a window is decoded once.
            stack[place] = self._pixels(field, value) if first == place else stack[first]
        return stack

    def _pixels(self, field: AskedField, value: Any) -> Any:
        if isinstance(value, SizedFrame):
            return value.pixels()
        if isinstance(value, _images.EncodedImage) and value.shape[:2] == self._size:
            return value.pixels()
        if self._resize and field.picture and value is not None and self._shape(field, value) != value.shape:
            return self._resize.resized_pixels(field.picture, value)
        return _images.pixels_of(value)


def _copy(value: Any) -> Any:
    """Trainers change samples in place, which must not reach what is kept."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype != object:
        return value.copy()
    return _columns.object_array(list(map(_copy, value.flat))).reshape(value.shape)


def _stacked(values: list[Any]) -> Array:
    """One array, if the values have one shape and a type holds them all exactly. Otherwise it is one of objects."""
    if all(isinstance(value, np.ndarray | np.generic) for value in values) and len({v.shape for v in values}) == 1:
        dtypes = {value.dtype for value in values}
        if len(dtypes) == 1:
            return np.stack(values)
        if np.dtype(object) not in dtypes and (joined := _columns.from_values(values)).dtype != object:
            return np.asarray(joined)
    return _columns.object_array(values)
