"""The pictures and video of ROS and Foxglove."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from beam_envlog._formats.ros.messages import _compressed_pictures, _h264, _raw_pictures, _reading, _vectors
from beam_envlog._formats.ros.messages._decoder import PICTURE, VIDEO, Data
from beam_envlog._formats.ros.messages._paths import Place
from beam_envlog._formats.ros.messages._types import Codec, Type
from beam_envlog._model import _columns, _roles
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Note
from beam_envlog._video import _frames
from beam_envlog.errors import _MalformedError

_RAW_FIELDS = {"height", "width", "encoding", "step", "data"}
_H264 = re.compile(r"h\.?264", re.IGNORECASE)
_UNITS = {"16uc1": "Depth in millimetres.", "32fc1": "Depth in metres."}


def is_camera(own: Type) -> bool:
    is_compressed = set(_vectors.content(own)) == {"format", "data"} and "Audio" not in own.name
    return is_compressed or set(own.fields) >= _RAW_FIELDS


class Camera(_reading.PartDecoder):
    def __init__(self, topic: str, codec: Codec, place: Place, example: Data | None) -> None:
        super().__init__(topic, codec, place)
        self._is_raw = "step" in place.type.fields
        self.kind = VIDEO if "Video" in place.type.name else PICTURE
        self._shape: tuple[int, ...] = ()
        try:
            self._learn(None if example is None else self._part(example))
        except _reading.FLAWS as error:
            raise self._damage(error) from None

    def _learn(self, message: Any) -> None:
        said = "" if message is None else _reading.text(message["encoding" if self._is_raw else "format"])
        if self.kind == VIDEO or _H264.search(said):
            self.kind, self.note = VIDEO, Note(role=_roles.CAMERA)
        elif message is not None:
            first = self._picture(message)
            role = _roles.CAMERA if first.dtype == "uint8" else _roles.DEPTH if first.shape[2] == 1 else ""
            self.note = Note(_UNITS.get(said.partition(";")[0].strip().lower(), ""), role=role)

    def _picture(self, message: Any) -> Any:
        if self._is_raw:
            has_order = "is_bigendian" in self._place.type.fields
            return _raw_pictures.pixels(message, has_order and bool(message["is_bigendian"]))
        data = bytes(_reading.octets(message["data"]))
        image = _compressed_pictures.picture(data, _reading.text(message["format"]), self._shape)
        self._shape = image.shape
        return image

    def _frame(self, data: Data) -> bytes:
        message = self._part(data)
        if not _H264.search(said := _reading.text(message["format"])):
            raise _MalformedError(f"its video is {said!r}, and only H.264 is supported")
        return bytes(_reading.octets(message["data"]))

    def is_key(self, data: Data) -> bool:
        try:
            return self.kind != VIDEO or _h264.is_key(self._frame(data))
        except _reading.FLAWS as error:
            raise self._damage(error) from None

    def _column(self, messages: Sequence[Data]) -> Array:
        if self.kind == VIDEO:
            clip = dataclasses.replace(_h264.clip([self._frame(data) for data in messages]), origin=self._topic)
            shape = (clip.form.height, clip.form.width, 3)
            return _frames.column_of(_frames.VideoFrame, clip, np.arange(len(clip)), shape)
        pictures = [self._picture(self._part(data)) for data in messages]
        if len(pictures) == 1 and not self._is_raw:
            return _columns.object_array(pictures)
        forms = list(dict.fromkeys((own.shape, np.dtype(own.dtype).name) for own in pictures))
        if len(forms) > 1:
            raise _MalformedError(f"its picture is {forms[1]}, and an earlier one is {forms[0]}")
        return np.stack(pictures, dtype=forms[0][1]) if self._is_raw else _columns.object_array(pictures)
