"""Numbers, booleans and text, alone, in arrays or in structures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._formats.ros.messages import _paths, _reading, _vectors
from beam_envlog._formats.ros.messages._decoder import NUMBERS, TEXT, Data
from beam_envlog._formats.ros.messages._paths import Place, Steps
from beam_envlog._formats.ros.messages._types import STRING, Codec
from beam_envlog._model import _columns
from beam_envlog._model._columns import Array
from beam_envlog.errors import UsageError, _MalformedError


class Plain(_reading.PartDecoder):
    def __init__(self, topic: str, codec: Codec, place: Place) -> None:
        while place.type.item and not place.type.item.is_number:
            place = _vectors.unwrapped(place.at(slice(None)))
        super().__init__(topic, codec, place)
        self._leaves: list[Steps] = []
        self._dtype = (place.type.item or place.type).plain
        self.kind = TEXT if self._dtype == STRING else NUMBERS
        if not self._dtype:
            if not (each := _vectors.leaves(place)):
                paths = ", ".join(_paths.below(place)[:20])
                remedy = f"Add one of these paths: {paths}." if paths else "Choose another topic or path."
                raise UsageError(f"{topic}: {str(place) or 'the message'} is not just numbers or text. {remedy}")
            self._leaves = [leaf.steps[len(place.steps) :] for leaf in each]
            self._dtype = np.result_type(*{leaf.type.plain for leaf in each}).name
            self.note = self.note if place.is_many else _vectors.note(place, each)
        # Several publishers share /tf, so the transform at one index may be of another frame each time.
        holders = [place.first(count) for count in range(len(place.steps) + 1)]
        frames = [own.at("child_frame_id") for own in holders if "child_frame_id" in own.type.fields][:1]
        # Coordinates mean something else in another frame.
        if self._leaves or any(set("xyz") <= set(own.fields) for own in place.types):
            holders += [own.at("header") for own in holders if "header" in own.type.fields]
            frames += [
                own.at(name)
                for own in holders
                for name in ("frame_id", "parent_frame_id")
                if name in own.type.fields and not own.is_many
            ]
        self._frame_steps = [own.steps for own in frames]
        self._frames: dict[int, Any] = {}

    def _column(self, messages: Sequence[Data]) -> Array:
        rows = [self._row(self._codec.read(data)) for data in messages]
        if self.kind == TEXT and not self._place.is_many:
            return _columns.object_array(rows)
        return np.stack(rows) if len({row.shape for row in rows}) == 1 else _columns.object_array(rows)

    def _row(self, message: Any) -> Any:
        for number, steps in enumerate(self._frame_steps):
            if (frame := _paths.value_at(message, steps)) and self._frames.setdefault(number, frame) != frame:
                raise _MalformedError(
                    f"it is of the frame {frame!r}, and an earlier one is of {self._frames[number]!r}"
                )
        value = _paths.value_at(message, self._place.steps)
        if self.kind == TEXT:
            if not self._place.is_many:
                return _reading.text(value)
            texts = np.array(value, object)
            return _columns.object_array(list(map(_reading.text, texts.flat))).reshape(texts.shape)
        found = _reading.numbers(self._vectors(value) if self._leaves else value, self._dtype)
        rank = sum(isinstance(step, slice) for step in self._place.steps) + (not self._place.type.plain)
        if found.size and found.ndim != rank:
            raise _MalformedError("its arrays are not those of its definition")
        return found.reshape(0, len(self._leaves)) if self._leaves and found.shape == (0,) else found

    def _vectors(self, value: Any) -> list[Any]:
        if isinstance(value, list):
            return [self._vectors(item) for item in value]
        return [_paths.value_at(value, steps) for steps in self._leaves]
